"""Warnings about a plan that is usable but degraded."""

from collections.abc import Iterator

from allrail.discovery.table import Host
from allrail.plan import explain
from allrail.plan.group_plan import Plan
from allrail.plan.path import PathResult
from allrail.plan.path_selector import MIN_FRACTION_OF_BEST, PathSelector
from allrail.plan.sysctl_advice import format_sysctl_advice

# A port is slow below this fraction of its nominal rate.
# A DGX Spark's healthy rail gives half of its port's rate, since two rails share the port.
_MIN_FRACTION_OF_NOMINAL = 1 / 8
_BYTES_PER_GIGABIT = 1e9 / 8


def collect_warnings(plan: Plan, rank: int) -> list[str]:
    messages = []
    host = plan.hosts[rank]
    for selector in plan.get_rail_selectors(rank).values():
        for result in plan.find_dropped_rails(selector):
            sentences = (
                f"dropped the rail {explain.describe_failure(result)}",
                format_sysctl_advice(selector, result),
                "It joins once it passes a probe" if result in selector.pending else "",
            )
            messages.append(". ".join(filter(None, sentences)))
        messages += explain.describe_down_rails(selector)
        messages += _collect_tcp_fallback_warnings(host, selector)
        messages += _collect_gid_hint_warnings(host, selector)
        for result in selector.selected:
            if description := describe_slow_rail(plan, selector, result):
                messages.append(
                    f"{description}. It gets less traffic. Check it with ib_write_bw -b"
                )
    return list(dict.fromkeys(messages))


def _collect_tcp_fallback_warnings(host: Host, selector: PathSelector) -> Iterator[str]:
    if selector.purpose != "tcp" or selector.is_local:
        return
    side = selector.hosts.index(host)
    peer = selector.hosts[1 - side]
    if host.missing_verbs_reason:
        message = f"{host} uses TCP to {peer}, as it cannot use verbs: {host.missing_verbs_reason}"
    elif host.expects_verbs:
        reason = (
            peer.missing_verbs_reason
            or peer.verbs.problem
            or "its ALLRAIL_TRANSPORT excludes verbs"
        )
        message = f"{host} uses TCP to {peer}, which cannot use verbs: {reason}"
    else:
        return
    labels = [
        result.path.endpoints[side].device.label
        for result in selector.pending
        if result.path.purpose == "verbs"
    ]
    yield f"{message}. Verbs is used once one of {', '.join(labels)} works" if labels else message


def _collect_gid_hint_warnings(host: Host, selector: PathSelector) -> Iterator[str]:
    for result in selector.selected if selector.purpose == "verbs" else ():
        endpoint, _ = result.path.get_endpoints_from(host.rank)
        if host.gid_hint not in (None, endpoint.address.gid_index) and not endpoint.device.lid:
            yield (
                f"NCCL_IB_GID_INDEX={host.gid_hint} is ignored for {endpoint}, which matches the"
                " peer's address better. ALLRAIL_GID_INDEX pins an index"
            )


def describe_slow_rail(plan: Plan, selector: PathSelector, result: PathResult) -> str:
    """Return "" if the rail is not slow."""
    if selector.is_local:
        return ""

    # The rails of all ranks were measured at once, so those on one port shared its rate.
    def compute_unshared_rate(rail: PathResult) -> float:
        return rail.bytes_per_second * max(map(len, plan.get_port_rates(rail.path)))

    best = selector.selected[0]
    best_rate = best.bytes_per_second
    device_rate = max(map(sum, plan.get_port_rates(result.path)))
    nominal_gigabits = min(path_endpoint.device.gigabits for path_endpoint in result.path.endpoints)
    gigabits = result.bytes_per_second / _BYTES_PER_GIGABIT
    measurement = f"the rail {result.path} carried {gigabits:.3g} Gb/s under two-way load"
    if (
        result.bytes_per_second < best_rate * MIN_FRACTION_OF_BEST
        and compute_unshared_rate(result) < compute_unshared_rate(best) * MIN_FRACTION_OF_BEST
    ):
        return f"{measurement}, against {best_rate / _BYTES_PER_GIGABIT:.3g} Gb/s on the best rail"
    if (
        nominal_gigabits >= 25
        and device_rate < nominal_gigabits * _BYTES_PER_GIGABIT * _MIN_FRACTION_OF_NOMINAL
    ):
        return f"{measurement} on a {nominal_gigabits:g} Gb/s link"
    return ""
