"""Pairs devices that cannot be probed yet, because they are down or absent.

A port that is down is usually just unused, so it is paired only on evidence that it is a rail: a
subnet in common with a device of the peer, or else the same name and a sign that it is expected.
"""

from collections.abc import Iterator

from allrail.discovery.table import Address, Device, Host
from allrail.name_filter import NameFilter
from allrail.plan.addresses import find_best_match, find_duplicate_ips
from allrail.plan.path import Endpoint, EndpointResult, Path, PathResult
from allrail.plan.path_selector import select_disjoint_paths


def find_unavailable_rails(
    hosts: tuple[Host, Host], purpose: str, taken_paths: list[Path], *, may_pair_by_name: bool
) -> list[PathResult]:
    """Return rails that share no device with `taken_paths`. `connect_error` has an end's state."""
    first_devices, second_devices = (
        [
            device
            for device in _list_devices(host, hosts[1 - side], purpose)
            if all(path.endpoints[side].device != device for path in taken_paths)
        ]
        for side, host in enumerate(hosts)
    )
    paths = [
        path
        for first in first_devices
        for second in second_devices
        if (first.state, second.state) != ("up", "up")
        and (path := _make_path(hosts, purpose, (first, second)))
        and (may_pair_by_name or not path.is_routed)
    ]
    paths.sort(key=lambda path: (path.is_routed, _have_different_labels(path)))
    return [
        PathResult(path, (_make_result(path.endpoints[0]), _make_result(path.endpoints[1])))
        for path in select_disjoint_paths(paths)
    ]


def _have_different_labels(path: Path) -> bool:
    return path.endpoints[0].device.label != path.endpoints[1].device.label


def _make_result(endpoint: Endpoint) -> EndpointResult:
    errors = {"up": "", "down": "is down or has no carrier", "absent": "has no device"}
    return EndpointResult(errors[endpoint.device.state])


def _list_devices(host: Host, peer: Host, purpose: str) -> Iterator[Device]:
    devices = host.get_devices(purpose)
    known_devices = [*devices.usable, *devices.down]
    yield from known_devices
    if purpose != "verbs":
        return
    known_names = {device.name for device in known_devices}
    for device in peer.verbs.usable:
        is_known = device.name in known_names or device.label in devices.excluded
        if not is_known and _may_appear(host, device):
            yield Device(device.name, (), device.port, state="absent")


def _may_appear(host: Host, peer_device: Device) -> bool:
    """Whether `host` should have a device with the name of `peer_device`."""
    name_filter = NameFilter.parse(host.hca)
    if not name_filter.accepts(peer_device.name, peer_device.port):
        return False
    if name_filter.entries and not name_filter.exclude:
        return True
    # An interface in the rail's subnet that has no RDMA device, on a host that has others.
    rdma_ips = {
        address.ip
        for device in (*host.verbs.usable, *host.verbs.down)
        for address in device.addresses
    }
    peer_interface = Device(
        peer_device.name,
        tuple(Address(address.ip, address.prefix) for address in peer_device.addresses),
    )
    return host.expects_verbs and any(
        not interface.is_management
        and not any(address.ip in rdma_ips for address in interface.addresses)
        and (match := find_best_match(interface, peer_interface, (None, None), set()))
        and match.is_same_subnet
        for interface in host.control.usable
    )


def _make_path(
    hosts: tuple[Host, Host], purpose: str, devices: tuple[Device, Device]
) -> Path | None:
    """A path that is paired by name has `is_routed` set, and no addresses."""
    first, second = devices
    # An address that both hosts have, such as docker0's, was never a rail.
    duplicate_ips = find_duplicate_ips(*hosts, purpose) | (
        {address.ip for address in first.addresses} & {address.ip for address in second.addresses}
    )
    # A LID identifies no subnet.
    match = (
        None
        if first.lid or second.lid
        else find_best_match(first, second, (hosts[0].gid_hint, hosts[1].gid_hint), duplicate_ips)
    )
    if match and match.is_same_subnet:
        addresses, is_routed = match.addresses, False
    elif purpose == "verbs" and first.label == second.label and _is_expected(devices):
        addresses = Address("", 0, hosts[0].gid_index), Address("", 0, hosts[1].gid_index)
        is_routed = True
    else:
        return None
    local, remote = (
        Endpoint(host.rank, host.name, device, address)
        for host, device, address in zip(hosts, devices, addresses, strict=True)
    )
    return Path(purpose, (local, remote), is_routed=is_routed)


def _is_expected(devices: tuple[Device, Device]) -> bool:
    """False only if both ports are down and no setting names them."""
    return any(device.state != "down" or device.is_named for device in devices)
