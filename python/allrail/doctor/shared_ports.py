"""Finds the port that causes the same fault on several rails."""

from collections import defaultdict
from collections.abc import Iterator

from allrail.doctor import Finding
from allrail.plan.path import Endpoint, Path

_WARNING_FAULTS = ("slow", "miscabled", "MTU mismatch")
_MTU_FAULTS = ("MTU fault", "MTU mismatch")


def _format_port(endpoint: Endpoint) -> str:
    return f"{endpoint.device.label} of rank {endpoint.rank} ({endpoint.hostname})"


def find_shared_ports(faults_by_path: dict[Path, set[str]]) -> Iterator[Finding]:
    """`faults_by_path` has every rail, with an empty set if it is healthy.

    A port is reported if all of its rails have one fault, and the port of one of its peers has a
    rail without that fault. Otherwise a switch between the ports is as likely to be the cause.
    """
    # For each port, the peer's endpoint and the faults of each of its rails.
    rails_by_port: dict[str, list[tuple[Endpoint, set[str]]]] = defaultdict(list)
    for path, faults in faults_by_path.items():
        for local, remote in (path.endpoints, path.endpoints[::-1]):
            rails_by_port[_format_port(local)].append((remote, faults))
    common_faults = {
        port: set.intersection(*(faults for _, faults in rails))
        for port, rails in rails_by_port.items()
    }
    for port, rails in rails_by_port.items():
        for fault in sorted(common_faults[port]) if len(rails) > 1 else ():
            if all(fault in common_faults[_format_port(remote)] for remote, _ in rails):
                continue
            peers = ", ".join(f"rank {remote.rank}" for remote, _ in rails)
            yield Finding(
                "warning" if fault in _WARNING_FAULTS else "error",
                f"{len(rails)} findings ({fault}) share the port {port}: its rails to {peers}",
                "Check the MTU of this port and of its switch port first"
                if fault in _MTU_FAULTS
                else "Check this port, its cable and its switch port first",
            )
