"""Checks one host: its devices, limits, build and settings."""

import os
import resource
import socket
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from ipaddress import ip_interface
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from allrail import _core, gpu
from allrail.config import SETTINGS, Config, find_unknown_variables, get_variable_name
from allrail.discovery import discover_host, interfaces, rdma
from allrail.discovery.table import Devices, format_label
from allrail.doctor import Finding, inventory
from allrail.doctor.inventory import read_file
from allrail.errors import AllrailError
from allrail.startup.arena import has_cma_fault

# Enough for a group of eight, on each device.
_ARENA_BYTES = 64 << 20


class PortReport(Struct):
    """A network interface, or a port of an RDMA device."""

    name: str
    kind: str
    state: str
    subnets: list[str]
    mtu: int | None
    exclusion_reason: str | None = field(name="left_out")
    interface: str | None = None
    gigabits: float | None = None
    gids: list[str] = []
    shares_cable_with: list[str] = []
    hardware: dict[str, str] = {}


class HostReport(Struct):
    name: str
    build_info: dict[str, Any] = field(name="built")
    versions: dict[str, str]
    gpu: str
    memlock: int | None  # None if it is unlimited.
    ports: list[PortReport]
    settings: list[dict[str, Any]]
    nccl_settings: dict[str, str]
    findings: list[Finding]


def _format_subnets(addresses: Any) -> list[str]:
    usable = (address for address in addresses if address.version == 4 or not address.is_link_local)
    return list(dict.fromkeys(str(address.network) for address in usable))


def get_cable_id(interface: str) -> str:
    """The PCIe functions of one physical port have the same switch id and port name."""
    port = [
        read_file("/sys/class/net", interface, name)
        for name in ("phys_switch_id", "phys_port_name")
    ]
    return "/".join(port) if all(port) else interface


def _get_exclusion_reason(devices: Devices, name: str) -> str | None:
    return str(devices.excluded[name]) if name in devices.excluded else None


def _list_rdma_ports(
    all_interfaces: list[interfaces.Interface], devices: Devices
) -> list[PortReport]:
    ports, names = [], {interface.index: interface.name for interface in all_interfaces}
    for device in rdma.list_kernel_devices():
        try:
            port_infos = _core.query_verbs_ports(device) if _core.HAS_VERBS else []
        except OSError:
            port_infos = []
        if not port_infos:
            ports.append(
                PortReport(
                    device,
                    "RDMA",
                    "unusable",
                    [],
                    None,
                    str(devices.excluded.get(device) or devices.problem or ""),
                    hardware=inventory.read_hardware("infiniband", device),
                )
            )
        for port in port_infos:
            name = format_label(device, port.port_num)
            addresses = [
                address
                for gid in port.gids
                if (address := rdma.parse_gid_address(gid, all_interfaces))
            ]
            ports.append(
                PortReport(
                    name,
                    "InfiniBand" if port.infiniband else "RoCE",
                    "active" if port.active else "down",
                    _format_subnets(
                        ip_interface((address.ip, address.prefix)) for address in addresses
                    ),
                    port.mtu,
                    _get_exclusion_reason(devices, name),
                    next(filter(None, (names.get(gid.interface_index) for gid in port.gids)), None),
                    port.nominal_gbps or None,
                    [rdma.describe_gid(address) for address in addresses],
                    hardware=inventory.read_hardware("infiniband", device),
                )
            )
    return _annotate_shared_cables(ports)


def _annotate_shared_cables(ports: list[PortReport]) -> list[PortReport]:
    cable_ids = {port.name: get_cable_id(port.interface) for port in ports if port.interface}
    for port in ports:
        cable_id = cable_ids.get(port.name)
        port.shares_cable_with = [
            name for name in cable_ids if cable_ids[name] == cable_id and name != port.name
        ]
    return ports


def _check_rdma_ports(
    ports: list[PortReport], devices: Devices, memlock: int | None
) -> Iterator[Finding]:
    if devices.problem:
        fix = devices.problem.fix or "Install a driver, or unset ALLRAIL_HCA"
        yield Finding("error", devices.problem.problem, fix)
        return
    severity = "warning" if devices.usable else "error"
    for port in ports:
        if (reason := devices.excluded.get(port.name)) and reason.fix:
            yield Finding(severity, f"{port.name}: {reason.problem}", reason.fix)
    if not devices.usable:
        fix = "Connect a cable and bring its interface up, or set ALLRAIL_TRANSPORT=tcp"
        yield Finding("error", "no RDMA port can be used", fix)
    used_ports = [port for port in ports if not port.exclusion_reason]
    if (
        memlock is not None
        and memlock < (required_bytes := _ARENA_BYTES * len(used_ports))
        and not _has_cap_ipc_lock()
    ):
        yield Finding(
            "error",
            f"the memlock limit is {memlock:,} bytes, and a group may need {required_bytes:,}",
            "Run `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`",
        )
    if has_cma_fault(read_file("/proc/meminfo")):
        yield Finding(
            "error",
            "CmaFree is above CmaTotal, a kernel bug that breaks registration",
            "Boot with kho=off",
        )
    interfaces_by_subnet = defaultdict(set)
    for port in used_ports:
        if port.kind == "RoCE" and port.mtu and port.mtu < 4096:
            yield Finding(
                "warning",
                f"{port.name} has a RoCE MTU of {port.mtu}, which costs bandwidth",
                f"Run `ip link set {port.interface} mtu 9000` at both ends, and on any switch",
            )
        for subnet in port.subnets if port.interface else ():
            interfaces_by_subnet[subnet].add(port.interface)
    for subnet, names in interfaces_by_subnet.items():
        if len(names) > 1 and read_file("/proc/sys/net/ipv4/conf/all/arp_ignore") == "0":
            yield Finding(
                "warning",
                f"{' and '.join(sorted(map(str, names)))} are both in {subnet}, so either may"
                " answer ARP for the other",
                "Give each a subnet, or run `sysctl net.ipv4.conf.all.arp_ignore=1"
                " net.ipv4.conf.all.arp_announce=2`",
            )


def _has_cap_ipc_lock() -> bool:
    capabilities = read_file("/proc/self/status").partition("CapEff:")[2].split()
    return bool(int(capabilities[0], 16) >> 14 & 1)  # CAP_IPC_LOCK.


def _check_gpu() -> tuple[str, list[Finding]]:
    try:
        return gpu.open_gpu(gpu.CURRENT_DEVICE).name, []
    except AllrailError as error:
        problem = error.diagnosis.problem
        fix = error.diagnosis.fix or "Check the driver with nvidia-smi, and the allrail build"
        finding = Finding("warning", f"the GPU cannot be used: {problem}", fix)
        return f"none: {problem}", [finding] if Path("/dev/nvidiactl").exists() else []


def _format_setting(value: object) -> object:
    return "-".join(map(str, value)) if isinstance(value, tuple) else value


def examine_host(config: Config, *, has_engine_settings: bool = True) -> HostReport:
    all_interfaces, host = interfaces.read_interfaces(), discover_host(0, config)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    memlock = None if limit == resource.RLIM_INFINITY else limit
    ports = _list_rdma_ports(all_interfaces, host.verbs)
    for port in ports if "verbs" not in config.transports else ():
        port.exclusion_reason = f"it is excluded by {config.format_setting('transport')}"
    gpu_name, findings = _check_gpu()
    if host.expects_verbs or config.transports == ("verbs",):
        findings += _check_rdma_ports(ports, host.verbs, memlock)
    if host.missing_verbs_reason:
        problem = f"TCP is used instead of verbs: {host.missing_verbs_reason}"
        findings.append(
            Finding("warning", problem, "If that is intended, set ALLRAIL_TRANSPORT=tcp")
        )
    if host.tcp.problem:
        findings.append(Finding("error", str(host.tcp.problem), "Name one of them, or unset it"))
    findings += [
        Finding("warning", f"{name} is not a setting", f"Did you mean {closest_name}?")
        for name, closest_name in find_unknown_variables()
    ]
    ports += [
        PortReport(
            interface.name,
            "TCP",
            "up" if interface.is_running else "down",
            _format_subnets(interface.addresses),
            inventory.read_mtu(interface.name),
            _get_exclusion_reason(host.tcp, interface.name),
            hardware=inventory.read_hardware("net", interface.name),
        )
        for interface in all_interfaces
        if interface.addresses and interface.name != "lo"
    ]
    settings = [
        {
            "name": get_variable_name(name),
            "value": (
                "(hidden)"
                if setting.is_secret and getattr(config, name)
                else _format_setting(getattr(config, name))
            ),
            "from": (
                f"--{name.replace('_', '-')}"
                if config.origins.get(name) == name
                else config.origins.get(name, "default")
            ),
        }
        for name, setting in SETTINGS.items()
        if has_engine_settings or not setting.is_engine_only
    ]
    build_info = {
        "version": version("allrail"),
        "verbs": _core.HAS_VERBS,
        "cuda": gpu.LIBRARY.exists(),
        "reductions": _core.INSTRUCTION_SET,
        "machine": os.uname().machine,
    }
    return HostReport(
        socket.gethostname(),
        build_info,
        inventory.read_versions(),
        gpu_name,
        memlock,
        ports,
        settings,
        inventory.read_nccl_settings(),
        findings,
    )
