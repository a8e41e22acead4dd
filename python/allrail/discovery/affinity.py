"""Selects the CPUs for the proxy thread, whose latency is part of every GPU collective."""

from collections.abc import Collection, Iterable

from allrail.discovery import sysfs

# GB10's little cores have about 0.7 of the capacity of its big ones, which differ among themselves
# by a few percent.
_MIN_FRACTION_OF_FASTEST = 0.85


def select_proxy_cpus(device_names: Iterable[str], allowed_cpus: Collection[int]) -> list[int]:
    """Return the big cores in `allowed_cpus`, and of those the ones near a device, if any is.

    `device_names` are RDMA devices or network interfaces. An empty result means no restriction.
    """
    big_cpus = _find_big_cpus(allowed_cpus)
    near_cpus = {
        cpu
        for name in device_names
        for device_class in ("class/infiniband", "class/net")
        for cpu in _parse_cpu_list(
            sysfs.read_text(sysfs.ROOT / device_class / name / "device/local_cpulist")
        )
    }
    cpus = big_cpus & near_cpus or big_cpus
    return sorted(cpus) if len(cpus) < len(allowed_cpus) else []


def _find_big_cpus(cpus: Collection[int]) -> set[int]:
    # Where the kernel reports one capacity for all cores, their frequencies may still differ.
    for attribute in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = {
            cpu: sysfs.read_integer(sysfs.ROOT / f"devices/system/cpu/cpu{cpu}" / attribute)
            for cpu in cpus
        }
        if all(speeds.values()) and len(set(speeds.values())) > 1:
            min_speed = max(speeds.values()) * _MIN_FRACTION_OF_FASTEST
            return {cpu for cpu, speed in speeds.items() if speed >= min_speed}
    return set(cpus)


def _parse_cpu_list(text: str) -> list[int]:
    """Parse the kernel's notation, such as `0-3,8`."""
    ranges = (item.split("-") for item in text.split(",") if item)
    return [cpu for bounds in ranges for cpu in range(int(bounds[0]), int(bounds[-1]) + 1)]
