"""Selects the pair of addresses, or GIDs, that two devices use to reach each other."""

import functools
from enum import IntEnum
from ipaddress import IPv4Interface, IPv6Interface, ip_interface
from typing import NamedTuple

from allrail.discovery.table import Address, Device, Host


class Reachability(IntEnum):
    """How two addresses relate, best first."""

    SHARED_IPV4 = 0
    SHARED_IPV6 = 1
    ROUTED_IPV4 = 2
    ROUTED_IPV6 = 3
    LINK_LOCAL_IPV4 = 4
    LINK_LOCAL_IPV6 = 5


class AddressMatch(NamedTuple):
    reachability: Reachability
    addresses: tuple[Address, Address]

    @property
    def is_same_subnet(self) -> bool:
        """False for IPv6 link-local addresses, since every port has one."""
        return self.reachability in (
            Reachability.SHARED_IPV4,
            Reachability.SHARED_IPV6,
            Reachability.LINK_LOCAL_IPV4,
        )


@functools.lru_cache(maxsize=4096)
def _parse_address(address: Address) -> IPv4Interface | IPv6Interface:
    return ip_interface((address.ip, address.prefix))


def _classify_reachability(first: Address, second: Address) -> Reachability | None:
    a, b = _parse_address(first), _parse_address(second)
    if first.roce_version != second.roce_version or a.version != b.version:
        return None
    if a.ip.is_link_local != b.ip.is_link_local:
        return None
    if a.ip.is_link_local:
        return Reachability.LINK_LOCAL_IPV4 if a.version == 4 else Reachability.LINK_LOCAL_IPV6
    if a.ip in b.network and b.ip in a.network:
        return Reachability.SHARED_IPV4 if a.version == 4 else Reachability.SHARED_IPV6
    return Reachability.ROUTED_IPV4 if a.version == 4 else Reachability.ROUTED_IPV6


def find_duplicate_ips(a: Host, b: Host, purpose: str) -> set[str]:
    """Return the IPs that both hosts have, such as docker0's. They cannot reach the peer."""
    if a.shares_network(b):
        return set()
    first, second = (
        {
            address.ip
            for devices in (host.get_devices(purpose), host.control)
            for device in devices.usable
            for address in device.addresses
        }
        for host in (a, b)
    )
    return first & second


def find_best_match(
    a: Device, b: Device, gid_hints: tuple[int | None, int | None], excluded_ips: set[str]
) -> AddressMatch | None:
    """Prefer RoCE v2 to v1, then the best reachability, then the hinted GID indices."""
    if a.lid or b.lid:
        # InfiniBand has no subnets to compare, so any two ports may be on one fabric.
        return (
            AddressMatch(Reachability.SHARED_IPV6, (a.addresses[0], b.addresses[0]))
            if a.lid and b.lid
            else None
        )
    matches = [
        AddressMatch(reachability, (first, second))
        for first in a.addresses
        for second in b.addresses
        if not {first.ip, second.ip} & excluded_ips
        and (reachability := _classify_reachability(first, second)) is not None
    ]

    def get_sort_key(match: AddressMatch) -> tuple[bool, Reachability, int]:
        missed_hint_count = sum(
            address.gid_index != hint
            for address, hint in zip(match.addresses, gid_hints, strict=True)
        )
        return match.addresses[0].roce_version == 1, match.reachability, missed_hint_count

    return min(matches, key=get_sort_key, default=None)
