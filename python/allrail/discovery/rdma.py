"""RDMA devices and their GIDs."""

import errno
import os
from collections.abc import Mapping, Sequence
from ipaddress import IPv6Address
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from allrail import _core
from allrail.config import Config
from allrail.discovery import sysfs
from allrail.discovery.interfaces import Interface
from allrail.discovery.table import Address, Device, Devices, format_label
from allrail.errors import Diagnosis
from allrail.name_filter import NameFilter

if TYPE_CHECKING:
    from allrail._core import GidEntry, PortInfo

_MAX_WRITE_BYTES = 1 << 20
_CONTAINER_ADVICE = "In a container, pass --device /dev/infiniband"
_SPARK_DEVICE_NAMES = ("rocep1s0f0", "rocep1s0f1", "roceP2p1s0f0", "roceP2p1s0f1")
_UNSUPPORTED_LINK_LAYER = Diagnosis("it is neither InfiniBand nor RoCE")


def list_kernel_devices() -> list[str]:
    """Return the names of the kernel's RDMA devices, including unusable ones."""
    return sorted(path.name for path in (sysfs.ROOT / "class/infiniband").glob("*"))


def _is_channel_adapter(name: str) -> bool:
    """False for EFA, iWARP and usNIC. This needs no provider and no access to the device."""
    node_type = sysfs.read_text(sysfs.ROOT / "class/infiniband" / name / "node_type")
    return not node_type or node_type.startswith("1:")


def assess_devices(devices: Devices, config: Config) -> tuple[bool, str]:
    """Return `Host.expects_verbs` and `Host.missing_verbs_reason`."""
    is_listed = config.hca is not None and not NameFilter.parse(config.hca).exclude
    kernel_names = list_kernel_devices()
    if any(map(_is_channel_adapter, kernel_names)) or (is_listed and config.is_explicit("hca")):
        return True, ""
    if kernel_names:
        return False, "; ".join(f"{name}: {devices.excluded[name]}" for name in kernel_names)
    if sysfs.has_hot_plug_nic():
        return False, "its NIC is absent, as on a DGX Spark with no cable plugged in"
    if is_listed:
        return False, f"{config.format_setting('hca')} is set, but the kernel has no RDMA device"
    return False, ""


def discover_devices(interfaces: list[Interface], config: Config) -> Devices:
    kernel_names = list_kernel_devices()
    adapter_names = [name for name in kernel_names if _is_channel_adapter(name)]
    unsupported_names = [name for name in kernel_names if name not in adapter_names]
    devices = _query_devices(adapter_names, unsupported_names, interfaces, config)
    devices.excluded |= dict.fromkeys(unsupported_names, _UNSUPPORTED_LINK_LAYER)
    # A device that is missing from sysfs may still have been found by libibverbs.
    present_names = [*kernel_names, *(device.name for device in (*devices.usable, *devices.down))]
    for device in list_absent_devices(present_names, config) if _core.HAS_VERBS else ():
        devices.down.append(device)
        devices.excluded[device.label] = Diagnosis("it does not exist")
    return devices


def list_absent_devices(present_names: list[str], config: Config) -> list[Device]:
    """Return the devices that `config.hca` or the platform predict and that do not exist."""
    name_filter = NameFilter.parse(config.hca)
    if sysfs.has_hot_plug_nic() and not present_names:
        ports = [(name, 1) for name in _SPARK_DEVICE_NAMES if name_filter.accepts(name, 1)]
    else:
        ports = []
    if not ports and not name_filter.exclude:
        ports = [
            (name, port or 1)
            for name, port in name_filter.entries
            if not any(
                present == name if name_filter.exact else present.startswith(name)
                for present in present_names
            )
        ]
    return [Device(name, (), port, state="absent") for name, port in dict.fromkeys(ports)]


def _query_devices(
    device_names: list[str], ignored_names: list[str], interfaces: list[Interface], config: Config
) -> Devices:
    if not device_names:
        kind = "InfiniBand or RoCE" if ignored_names else "RDMA"
        return Devices(problem=Diagnosis(f"the kernel has no {kind} device"))
    prefix = f"RDMA hardware is present ({', '.join(device_names)}) but"
    if not _core.HAS_VERBS:
        fix = "Install libibverbs-dev, then reinstall allrail"
        return Devices(problem=Diagnosis(f"{prefix} allrail was built without verbs", fix))
    try:
        verbs_device_names = _core.list_verbs_devices()
    except OSError as error:
        if error.errno == errno.ELIBACC:
            problem = f"{prefix} libibverbs cannot be loaded ({error.strerror})"
            fix = "Install libibverbs1, from rdma-core 35 or later"
            return Devices(problem=Diagnosis(problem, fix))
        verbs_device_names = []
    ports: dict[str, Sequence[PortInfo]] = {}
    unusable: dict[str, Diagnosis] = {}
    for name in sorted({*device_names, *verbs_device_names} - {*ignored_names}):
        try:
            ports[name] = _core.query_verbs_ports(name)
        except OSError as error:
            unusable[name] = _explain_open_failure(
                name, error, has_provider=name in verbs_device_names
            )
    devices = select_ports(ports, interfaces, config)
    devices.excluded |= unusable
    return devices


def _explain_open_failure(name: str, error: OSError, *, has_provider: bool) -> Diagnosis:
    nodes = Path("/sys/class/infiniband", name, "device/infiniband_verbs").glob("*")
    pattern = next((node.name for node in nodes), "uverbs*")
    if not (files := list(Path("/dev/infiniband").glob(pattern))):
        return Diagnosis(
            "it has no device node in /dev/infiniband",
            f"Load the ib_uverbs module. {_CONTAINER_ADVICE}",
        )
    has_access = any(os.access(file, os.R_OK | os.W_OK, effective_ids=True) for file in files)
    if not has_access or error.errno in (errno.EACCES, errno.EPERM):
        return Diagnosis(
            "no permission to open its node in /dev/infiniband",
            f"Give this user read and write access. {_CONTAINER_ADVICE}",
        )
    if not has_provider:
        return Diagnosis("libibverbs has no provider for it", "Install ibverbs-providers")
    return Diagnosis(str(error.strerror))


def select_ports(
    ports: "Mapping[str, Sequence[PortInfo]]", interfaces: list[Interface], config: Config
) -> Devices:
    name_filter = NameFilter.parse(config.hca)
    all_ports = [(name, port) for name, device_ports in ports.items() for port in device_ports]
    devices = Devices()
    empty_slot_details = []
    for name, port in all_ports:
        port_label = format_label(name, port.port_num)
        addresses = [
            address for gid in port.gids if (address := parse_gid_address(gid, interfaces))
        ]
        eligible_addresses = tuple(
            address for address in addresses if config.gid_index in (None, address.gid_index)
        )
        if not name_filter.accepts(name, port.port_num):
            devices.excluded[port_label] = Diagnosis(
                f"it is excluded by {config.format_setting('hca')}"
            )
        elif port.link_layer not in ("InfiniBand", "RoCE"):
            devices.excluded[port_label] = _UNSUPPORTED_LINK_LAYER
        elif not port.active:
            devices.excluded[port_label] = Diagnosis("its port is down")
            is_named = any(name == entry_name for entry_name, _ in name_filter.entries)
            devices.down.append(
                Device(name, eligible_addresses, port.port_num, state="down", is_named=is_named)
            )
        elif not addresses:
            devices.excluded[port_label] = Diagnosis(
                "its GID table is empty", "Give its interface an address"
            )
        elif port.infiniband and not port.lid:
            devices.excluded[port_label] = Diagnosis("it has no LID", "Start a subnet manager")
        elif port.max_message_size < _MAX_WRITE_BYTES:
            devices.excluded[port_label] = Diagnosis(
                f"its maximum message size is only {port.max_message_size} bytes"
            )
        elif not eligible_addresses:
            table = ", ".join(describe_gid(address) for address in addresses)
            empty_slot_details.append(f"on {port_label}, whose GIDs are: {table}")
        else:
            lid = port.lid if port.infiniband else 0
            device = Device(
                name, eligible_addresses, port.port_num, lid, port.mtu, port.nominal_gbps
            )
            devices.usable += _split_bond(device, port, interfaces)
    if empty_slot_details:
        details = "; and ".join(empty_slot_details)
        devices.problem = Diagnosis(
            f"{config.format_setting('gid_index')} is an empty slot {details}",
            "Unset it to select a GID per device",
        )
    if all_ports and not any(name_filter.accepts(name, port.port_num) for name, port in all_ports):
        available = ", ".join(f"{name}:{port.port_num}" for name, port in all_ports)
        devices.problem = Diagnosis(
            f"{config.format_setting('hca')} matches no RDMA device",
            f"Available devices: {available}",
        )
    return devices


def _split_bond(device: Device, port: "PortInfo", interfaces: list[Interface]) -> list[Device]:
    """Return one device for each member if the port's interface is a bond, or else `device`."""
    interface_indices = {gid.interface_index for gid in port.gids}
    member_counts = (
        sysfs.count_bond_members(interface.name)
        for interface in interfaces
        if interface.index in interface_indices
    )
    member_count = min(max(member_counts, default=1), _core.MAX_RAILS)
    if member_count == 1:
        return [device]
    return [replace(device, bond_member=index) for index in range(member_count)]


def describe_gid(address: Address) -> str:
    kind = f"RoCE v{address.roce_version}" if address.roce_version else "InfiniBand"
    return f"{address.gid_index} = {address.ip} ({kind})"


def parse_gid_address(gid: "GidEntry", interfaces: list[Interface]) -> Address | None:
    ipv6 = IPv6Address(gid.gid)
    if ipv6.is_unspecified:
        return None
    ip = ipv6.ipv4_mapped or ipv6
    prefixes = (
        address.network.prefixlen
        for interface in interfaces
        if interface.index == gid.interface_index
        for address in interface.addresses
        if address.ip == ip
    )
    return Address(
        str(ip), next(prefixes, 32 if ip.version == 4 else 64), gid.index, gid.roce_version
    )
