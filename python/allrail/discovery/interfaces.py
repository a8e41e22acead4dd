"""Network interfaces, for TCP rails and control paths."""

from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Interface, IPv6Interface, ip_interface
from pathlib import Path

from allrail import _core
from allrail.config import Config
from allrail.discovery import sysfs
from allrail.discovery.table import Address, Device, Devices, Sysctls
from allrail.errors import Diagnosis
from allrail.name_filter import NameFilter


@dataclass
class Interface:
    name: str
    index: int
    is_running: bool
    addresses: list[IPv4Interface | IPv6Interface] = field(default_factory=list)
    has_default_route: bool = False


def _read_default_route_interfaces() -> set[str]:
    names = set()
    # The columns of the interface and of the netmask or prefix length.
    for table, name_column, mask_column in (("route", 0, 7), ("ipv6_route", 9, 1)):
        with suppress(OSError):  # IPv6 may be disabled.
            text = Path("/proc/thread-self/net", table).read_text(errors="replace")
            rows = (line.split() for line in text.splitlines())
            names |= {row[name_column] for row in rows if not row[mask_column].strip("0")}
    return names


def read_interfaces() -> list[Interface]:
    interfaces: dict[str, Interface] = {}
    for name, index, is_running, address in _core.list_interface_addresses():
        interface = interfaces.setdefault(name, Interface(name, index, is_running))
        if address:
            interface.addresses.append(ip_interface(address))
    for name in _read_default_route_interfaces() & interfaces.keys():
        interfaces[name].has_default_route = True
    return list(interfaces.values())


def read_sysctls(interfaces: list[Interface]) -> dict[str, Sysctls]:
    """Return the sysctls of each running interface, by IPv4 address."""

    def read_value(interface: Interface, name: str) -> int:
        # For these three, the kernel uses the larger of the two values.
        return max(
            sysfs.read_integer(Path("/proc/sys/net/ipv4/conf", scope, name))
            for scope in ("all", interface.name)
        )

    return {
        str(address.ip): Sysctls(
            interface.name,
            *(read_value(interface, name) for name in ("arp_ignore", "arp_announce", "rp_filter")),
        )
        for interface in interfaces
        for address in interface.addresses
        if interface.is_running and address.version == 4 and not address.is_loopback
    }


def select_interfaces(interfaces: list[Interface], config: Config | None) -> Devices:
    """Select the interfaces that can reach another host. Without `config`, no filter applies."""
    name_filter = NameFilter.parse(config.ifname if config else None)
    is_named = bool(config and config.is_explicit("ifname") and not name_filter.exclude)
    devices = Devices()
    for interface in interfaces:
        addresses = tuple(
            Address(str(address.ip), address.network.prefixlen)
            for address in interface.addresses
            if not address.is_loopback and not (address.version == 6 and address.is_link_local)
        )
        if config and not name_filter.accepts(interface.name):
            devices.excluded[interface.name] = Diagnosis(
                f"it is excluded by {config.format_setting('ifname')}"
            )
        elif not interface.is_running:
            devices.excluded[interface.name] = Diagnosis("it is down or has no carrier")
            if addresses:
                devices.down.append(Device(interface.name, addresses, state="down"))
        elif not addresses:
            devices.excluded[interface.name] = Diagnosis(
                "it has no address that another host could use"
            )
        else:
            is_management = interface.has_default_route and not is_named
            devices.usable.append(Device(interface.name, addresses, is_management=is_management))
    if config and not any(name_filter.accepts(interface.name) for interface in interfaces):
        available = ", ".join(interface.name for interface in interfaces)
        devices.problem = Diagnosis(
            f"{config.format_setting('ifname')} matches no interface",
            f"Available interfaces: {available}",
        )
    return devices
