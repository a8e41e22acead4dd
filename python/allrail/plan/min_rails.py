"""The number of rails that a pair of ranks requires, and the error if it has fewer."""

from allrail.errors import Diagnosis, StartupError
from allrail.plan import explain
from allrail.plan.path_selector import PathSelector, get_filter_variable
from allrail.plan.sysctl_advice import format_sysctl_advice


def format_tcp_advice(selector: PathSelector) -> str:
    return ". To run without RDMA, set ALLRAIL_TRANSPORT=tcp" if selector.purpose == "verbs" else ""


def get_required_rail_count(selector: PathSelector) -> int:
    is_remote_rail = not selector.is_local and selector.purpose != "control"
    return max(host.min_rails for host in selector.hosts) if is_remote_rail else 1


def count_rails(selector: PathSelector) -> int:
    """Where several rails are required, a management link cannot replace a failed one."""
    if get_required_rail_count(selector) == 1:
        return len(selector.selected)
    return len(selector.selected) - len(explain.find_management_substitutes(selector))


def make_missing_rails_error(selector: PathSelector, rank: int, preface: str) -> StartupError:
    a, b = selector.hosts
    if selector.purpose == "control":
        details = [
            f"no TCP connection could be made between {a} and {b}, and every transport needs one"
            " for control"
        ]
    else:
        details = [
            f"{count_rails(selector)} {selector.purpose} rails verified between {a} and {b}, but"
            f" {get_required_rail_count(selector)} required (ALLRAIL_MIN_RAILS)"
        ]
        details += [
            f"{result.path} is a management link (it has the default route), so it does not replace"
            " a failed rail unless ALLRAIL_IFNAME names it"
            for result in explain.find_management_substitutes(selector)
        ]
    failed_rails = explain.find_failed_rails(selector)
    details += [f"Failed: {explain.describe_failure(result)}" for result in failed_rails]
    for side, host in enumerate(selector.hosts):
        reported_devices = {result.path.endpoints[side].device.label for result in failed_rails}
        details += [
            f"Not used on {host}: {device}, as {reason}"
            for device, reason in explain.describe_excluded_devices(selector, side).items()
            if device not in reported_devices
        ]
    details += dict.fromkeys(format_sysctl_advice(selector, result) for result in failed_rails)
    variable_name = get_filter_variable(selector.purpose)
    fix = f"Repair the links, or check {variable_name}{format_tcp_advice(selector)}"
    is_in_pair = rank in (a.rank, b.rank)
    return StartupError(
        Diagnosis(". ".join(filter(None, [preface, *details])), fix),
        peer=a.rank + b.rank - rank if is_in_pair else None,
        rail=failed_rails[0].path.get_endpoints_from(rank)[0].device.label
        if is_in_pair and failed_rails
        else None,
    )
