"""Reads a host's versions and hardware. Only the items that are named here are reported."""

import fcntl
import os
import platform
import socket
import struct
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from allrail import _core
from allrail.config import normalize_value
from allrail.nccl_settings import read_nccl_variables

SYSFS_CLASS_DIRECTORY = Path("/sys/class")
_SIOCGIFMTU = 0x8921
_IFREQ = struct.Struct("16si20x")  # The name and ifr_mtu of `struct ifreq`.
_PACKAGES = ("numpy", "torch", "nvidia-nccl-cu12", "nvidia-nccl-cu13", "vllm", "sglang")
_KERNEL_MODULES = ("nvidia", "mlx5_core")
_HARDWARE_FILES = {
    "firmware": "fw_ver",
    "model": "hca_type",
    "board": "board_id",
    "pcie_speed": "device/current_link_speed",
    "pcie_width": "device/current_link_width",
}
_NCCL_VARIABLES = (
    "NCCL_ALGO",
    "NCCL_CROSS_NIC",
    "NCCL_IB_DISABLE",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "NCCL_IB_MERGE_NICS",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_IB_RETRY_CNT",
    "NCCL_IB_SL",
    "NCCL_IB_TC",
    "NCCL_IB_TIMEOUT",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NET",
    "NCCL_NET_GDR_LEVEL",
    "NCCL_NET_PLUGIN",
    "NCCL_P2P_DISABLE",
    "NCCL_PROTO",
    "NCCL_SHM_DISABLE",
    "NCCL_SOCKET_IFNAME",
)


def read_file(*parts: str | Path) -> str:
    """Return "" if the file cannot be read."""
    with suppress(OSError):
        return Path(*parts).read_text(errors="replace").strip()
    return ""


def read_mtu(interface: str) -> int | None:
    """Query the kernel, as sysfs may have been mounted in another network namespace."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        request = _IFREQ.pack(os.fsencode(interface), 0)
        return int(_IFREQ.unpack(fcntl.ioctl(handle, _SIOCGIFMTU, request))[1])
    return None


def read_versions() -> dict[str, str]:
    versions = {
        "protocol": str(_core.PROTOCOL_VERSION),
        "python": platform.python_version(),
        "kernel": platform.release(),
    }
    with suppress(OSError):
        versions["os"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    for module in _KERNEL_MODULES:
        if module_version := read_file("/sys/module", module, "version"):
            versions[module] = module_version
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def read_hardware(device_class: str, name: str) -> dict[str, str]:
    """`device_class` is "infiniband" or "net". Attributes that the device lacks are omitted."""
    directory = SYSFS_CLASS_DIRECTORY / device_class / name
    hardware = {key: read_file(directory, path) for key, path in _HARDWARE_FILES.items()}
    with suppress(OSError):
        hardware["driver"] = (directory / "device/driver").readlink().name
    return {key: value for key, value in hardware.items() if value}


def read_nccl_settings() -> dict[str, str]:
    variables = read_nccl_variables(normalize_value(os.environ.get("NCCL_CONF_FILE")))
    return {name: variables[name].text for name in _NCCL_VARIABLES if name in variables}


def read_rdma_counters() -> dict[str, int]:
    """Return the kernel's counters of each RDMA port, by "device:port/counter"."""
    return {
        f"{path.parts[-5]}:{path.parts[-3]}/{path.name}": int(text)
        for path in sorted(SYSFS_CLASS_DIRECTORY.glob("infiniband/*/ports/*/*counters/*"))
        if (text := read_file(path)).isdecimal()
    }
