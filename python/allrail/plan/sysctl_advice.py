"""Finds the sysctls that can explain a failed probe."""

from collections.abc import Iterator
from ipaddress import ip_address, ip_interface

from allrail.discovery.table import Host
from allrail.plan.path import Endpoint, PathResult
from allrail.plan.path_selector import PathSelector


def format_sysctl_advice(selector: PathSelector, result: PathResult) -> str:
    """Return "" if the sysctls of both hosts are correct, or cannot have caused the failure."""
    if all(endpoint_result.small_write_received for endpoint_result in result.endpoint_results):
        return ""
    return ". ".join(
        advice
        for host, endpoint in zip(selector.hosts, result.path.endpoints, strict=True)
        for advice in _check_endpoint(host, endpoint, is_routed=result.path.is_routed)
    )


def _check_endpoint(host: Host, endpoint: Endpoint, *, is_routed: bool) -> Iterator[str]:
    own = host.sysctls_by_ip.get(endpoint.address.ip)
    if not own:  # These sysctls apply only to IPv4.
        return
    subnet = ip_interface((endpoint.address.ip, endpoint.address.prefix)).network
    # Any interface that is on the same network may answer ARP for the address, or be the route to
    # the peer.
    siblings = {
        sysctls.interface: sysctls
        for ip, sysctls in host.sysctls_by_ip.items()
        if is_routed or ip_address(ip) in subnet
    }
    if len(siblings) < 2:
        return
    values = [
        ("arp_ignore", 1, [item for item in siblings.values() if item.arp_ignore not in (1, 2)]),
        ("arp_announce", 2, [item for item in siblings.values() if item.arp_announce != 2]),
        # In strict mode the kernel drops packets from a peer whose route uses another interface.
        ("rp_filter", 2, [own] if own.rp_filter == 1 else []),
    ]
    wrong = [(name, expected, items[0]) for name, expected, items in values if items]
    if wrong:
        situation = "routed rails" if is_routed else f"several ports in {subnet}"
        found = ", ".join(
            f"{name}={getattr(item, name)} on {item.interface}" for name, _, item in wrong
        )
        fix = " ".join(f"net.ipv4.conf.all.{name}={expected}" for name, expected, _ in wrong)
        yield f"{host} has {situation}, and {found}. Run `sysctl {fix}` there"
