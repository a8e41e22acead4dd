"""Distinguishes hosts that report the same boot id and network namespace, as VM clones do.

Each rank binds an abstract Unix socket, which only its own network namespace can reach.
"""

import secrets
import socket
from collections.abc import Sequence

from allrail.discovery.table import Host


def open_marker_socket() -> socket.socket:
    marker_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    marker_socket.bind(f"\0allrail-{secrets.token_hex(16)}")
    return marker_socket


def find_first_colocated_rank(socket_names: Sequence[bytes], rank: int) -> int:
    """Return the lowest rank in this network namespace."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
        for peer, name in enumerate(socket_names[:rank]):
            if name.startswith(b"\0allrail-") and client.connect_ex(name) == 0:
                return peer
    return rank


def has_shared_network(hosts: Sequence[Host]) -> bool:
    return len({(host.machine_id, host.network_namespace) for host in hosts}) < len(hosts)


def rename_clones(hosts: Sequence[Host], first_colocated_ranks: Sequence[int]) -> None:
    """Give each clone but the first a unique `machine_id`."""
    first_rank_by_namespace: dict[tuple[str, int], int] = {}
    for host, first_rank in zip(hosts, first_colocated_ranks, strict=True):
        namespace = host.machine_id, host.network_namespace
        if first_rank_by_namespace.setdefault(namespace, first_rank) != first_rank:
            host.machine_id += f"/{first_rank}"
