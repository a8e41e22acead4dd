"""What this host knows about why one of its rails has failed or is slow."""

import array
import fcntl
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from allrail.plan.path import Path as RailPath

_SIOCGIFFLAGS, _SIOCGIFMTU, _SIOCETHTOOL = 0x8913, 0x8921, 0x8946
_ETHTOOL_GLINK = 0xA
_IFF_UP, _IFF_RUNNING = 0x1, 0x40


class Cause(NamedTuple):
    name: str  # The log record's `cause`.
    description: str = ""  # Empty if the message already says it.


class CauseFinder:
    def __init__(self, paths: list[RailPath], rank: int) -> None:
        self._rdma_ports: dict[str, Path] = {}
        self._interfaces: dict[str, tuple[str, int]] = {}  # Its name and its MTU at start-up.
        for path in paths:
            device = path.get_endpoints_from(rank)[0].device
            with suppress(OSError):  # InfiniBand and shared memory have no network interface.
                name = device.name
                if path.transport == "verbs":
                    port = Path(f"/sys/class/infiniband/{device.name}/ports/{device.port}")
                    self._rdma_ports[device.label] = port
                    name = (port / "gid_attrs/ndevs/0").read_text().strip()
                if path.transport != "shm":
                    self._interfaces[device.label] = name, _query_interface(name, _SIOCGIFMTU)

    def find_cause(self, rail: str, message: str) -> Cause | None:
        with suppress(OSError):
            if rail in self._interfaces:
                name, initial_mtu = self._interfaces[rail]
                flags = _query_interface(name, _SIOCGIFFLAGS)
                if not flags & _IFF_UP:
                    return Cause("interface_down", f"{name} is administratively down")
                if not flags & _IFF_RUNNING or _has_lost_link(name):
                    return Cause("carrier_lost", f"{name} has lost its carrier")
                if (mtu := _query_interface(name, _SIOCGIFMTU)) != initial_mtu:
                    return Cause("mtu", f"the MTU of {name} changed from {initial_mtu} to {mtu}")
            port = self._rdma_ports.get(rail)
            if port and "LinkUp" not in (port / "phys_state").read_text():
                return Cause("carrier_lost", f"{rail} has lost its carrier")
        if "closed by rank" in message or "reset by peer" in message:
            return Cause("peer_closed")
        return None


def _has_lost_link(name: str) -> bool:
    """Asks the driver, since IFF_RUNNING follows the carrier with a delay of up to a second."""
    ethtool_value = array.array("I", [_ETHTOOL_GLINK, 1])
    with suppress(OSError):  # Not every driver supports it.
        _query_interface(name, _SIOCETHTOOL, ethtool_value.buffer_info()[0])
    return not ethtool_value[1]


def _query_interface(name: str, request: int, data_address: int = 0) -> int:
    """Unlike sysfs, an ioctl always refers to the calling thread's network namespace."""
    with socket.socket(socket.AF_UNIX) as query_socket:
        response = fcntl.ioctl(
            query_socket, request, struct.pack("16sP16x", os.fsencode(name), data_address)
        )
    return int(struct.unpack_from("i", response, 16)[0])
