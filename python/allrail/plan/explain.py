"""Formats the reasons why a path failed or a device is unused."""

from allrail import _core
from allrail.discovery.table import Device
from allrail.plan.addresses import find_duplicate_ips
from allrail.plan.path import Endpoint, EndpointResult, PathResult
from allrail.plan.path_selector import PathSelector, select_disjoint_paths


def _format_direction(sender: Endpoint, receiver: Endpoint) -> str:
    return f"rank {sender.rank} -> rank {receiver.rank}"


def _describe_data_loss(result: PathResult, received: EndpointResult) -> str:
    is_verbs = result.path.purpose == "verbs"
    if not received.small_write_received:
        if result.path.endpoints[0].device.lid:
            checks = "the cable, and that ALLRAIL_PKEY_INDEX selects a partition of both ports"
        elif is_verbs:
            checks = "the cable, and that UDP port 4791 is not filtered"
        else:
            checks = "the cable and firewalls"
        return f"connected, but no data arrived (check {checks})"
    if received.has_mtu_fault:
        size_text = f" of {result.path.mtu} bytes" if is_verbs else ""
        return (
            f"MTU fault: small packets arrive but full-size packets{size_text} are dropped"
            " (give every port and switch on the path the same MTU)"
        )
    return "" if received.is_data_intact else "data arrived corrupted"


def describe_failure(result: PathResult) -> str:
    """Describe both endpoints, each direction that failed, and the cause."""
    endpoints, endpoint_results = result.path.endpoints, result.endpoint_results
    problems = []
    for side in (0, 1):
        sent, received = endpoint_results[side], endpoint_results[1 - side]
        problem = (
            _describe_data_loss(result, received) if result.is_connected else sent.connect_error
        )
        if problem:
            fault = f" [{sent.fault}]" if sent.fault else ""
            problems.append(
                f"{_format_direction(endpoints[side], endpoints[1 - side])}: {problem}{fault}"
            )
    problems = problems or [
        f"{_format_direction(endpoints[side], endpoints[1 - side])}: stalled under load"
        f" ({endpoint_results[side].fault or 'no acknowledgement'})"
        for side in (0, 1)
        if not endpoint_results[side].is_finished
    ]
    return f"{result.path}: {'; '.join(problems)}"


def find_failed_rails(selector: PathSelector) -> list[PathResult]:
    """Return the failed paths whose devices remain unused, with at most one path per device."""
    failed: dict[tuple[Endpoint, Endpoint], PathResult] = {}
    for result in selector.probe_results:
        if not result.passed and selector.has_unused_devices(result.path):
            failed.setdefault(result.path.endpoints, result)
    return [
        failed[path.endpoints]
        for path in select_disjoint_paths([result.path for result in failed.values()])
    ]


def describe_down_rails(selector: PathSelector) -> list[str]:
    """Describe each end of an unavailable rail that is down or absent."""
    descriptions = []
    for result in selector.unavailable:
        if result.path.purpose != selector.purpose:
            continue
        for side, endpoint in enumerate(result.path.endpoints):
            if state := result.endpoint_results[side].connect_error:
                address = f" [{endpoint.address.ip}]" if endpoint.address.ip else ""
                descriptions.append(
                    f"the rail {endpoint.device.label}{address} of {selector.hosts[side]} to"
                    f" {selector.hosts[1 - side]} {state}"
                )
    return descriptions


def find_management_substitutes(selector: PathSelector) -> list[PathResult]:
    """Return the management links among the selected paths, if one of the pair's rails failed."""
    management_links = [
        result
        for result in selector.selected
        if any(endpoint.device.is_management for endpoint in result.path.endpoints)
    ]
    has_failed_rail = management_links and (
        describe_down_rails(selector)
        or any(not path_result.path.is_routed for path_result in find_failed_rails(selector))
    )
    return management_links if has_failed_rail else []


def describe_excluded_devices(selector: PathSelector, side: int) -> dict[str, str]:
    """Return the reason, by label, for each device of `hosts[side]` that has no selected path."""
    if selector.is_local and selector.purpose != "verbs":
        return {}
    host = selector.hosts[side]
    devices = host.get_devices(selector.purpose)
    used_devices = [result.path.endpoints[side].device for result in selector.selected]
    excluded = (host.verbs.excluded if selector.purpose == "tcp" else {}) | devices.excluded
    # The plan may expect a device that the host itself does not know of.
    absent = {
        device.label: "it does not exist"
        for result in selector.unavailable
        if (device := result.path.endpoints[side].device).state == "absent"
    }
    reasons = absent | {label: str(reason) for label, reason in excluded.items()}
    return reasons | {
        device.label: _describe_unpaired_device(selector, side, device)
        for device in devices.usable
        if device not in used_devices
    }


def _describe_unpaired_device(selector: PathSelector, side: int, device: Device) -> str:
    peer = selector.hosts[1 - side]
    results = [
        result for result in selector.probe_results if result.path.endpoints[side].device == device
    ]
    if len(selector.selected) == _core.MAX_RAILS and any(result.passed for result in results):
        return f"the limit is {_core.MAX_RAILS} rails to a peer, and the others are faster"
    for result in results:
        if not result.passed:
            return f"it failed the probe: {describe_failure(result)}"
    for result in selector.unavailable:
        if result.path.endpoints[side].device == device:
            return f"its rail {result.endpoint_results[1 - side].connect_error} on {peer}"
    ips = list(dict.fromkeys(address.ip for address in device.addresses))
    if set(ips) <= find_duplicate_ips(*selector.hosts, selector.purpose):
        return f"{peer} has the same address, {ips[0]}"
    if any(
        not path.is_routed and path.endpoints[side].device == device for path in selector.candidates
    ):
        return f"{peer} has no free device to pair it with"
    return f"{peer} has no device in the subnet of {' or '.join(ips)}"
