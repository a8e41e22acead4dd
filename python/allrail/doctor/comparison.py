"""Finds the versions and settings that differ between hosts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from allrail.config import get_variable_name
from allrail.doctor import Finding
from allrail.doctor.host import HostReport

# The other settings name a host's own devices, addresses or indices, or affect only that host.
_GROUP_WIDE_SETTINGS = (
    "transport",
    "min_rails",
    "peer_timeout",
    "timeout",
    "traffic_class",
    "service_level",
    "assume_write_order",
    "compression",
    "enable",
)


def describe_differences(
    hostnames: Sequence[str], values_by_rank: Sequence[Mapping[str, object]]
) -> Iterator[str]:
    """Describe each name that has several values. A rank that lacks the name is not compared."""
    ranks_by_name_and_value: dict[str, dict[str, list[str]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for rank, (hostname, values) in enumerate(zip(hostnames, values_by_rank, strict=True)):
        for name, value in values.items():
            ranks_by_name_and_value[name][str(value)].append(f"rank {rank} ({hostname})")
    for name, ranks_by_value in ranks_by_name_and_value.items():
        if len(ranks_by_value) > 1:
            # The rarest value comes first, as it is the likeliest to be wrong.
            groups = sorted(ranks_by_value.items(), key=lambda item: len(item[1]))
            details = "; ".join(f"{value} on {', '.join(ranks)}" for value, ranks in groups)
            yield f"{name} differs between ranks: {details}"


def _get_versions(host: HostReport) -> dict[str, str]:
    versions = {"allrail": host.build_info["version"]} | host.versions
    firmware_by_model = defaultdict(set)
    for port in host.ports:
        if "firmware" in port.hardware and not port.exclusion_reason:
            firmware_by_model[port.hardware.get("model", "NIC")].add(port.hardware["firmware"])
    for model, firmware_versions in firmware_by_model.items():
        versions[f"{model} firmware"] = " and ".join(sorted(firmware_versions))
    return {f"the {name} version": version for name, version in versions.items()}


def _get_group_wide_settings(host: HostReport) -> dict[str, object]:
    names = set(map(get_variable_name, _GROUP_WIDE_SETTINGS))
    return {
        setting["name"]: setting["value"] for setting in host.settings if setting["name"] in names
    }


def compare_hosts(hosts: list[HostReport]) -> list[Finding]:
    """`hosts` is indexed by rank. Start-up has already rejected the differences that are fatal."""
    hostnames = [host.name for host in hosts]
    return [
        Finding("warning", problem, fix)
        for get_values, fix in (
            (_get_versions, "Install the same version on every host"),
            (_get_group_wide_settings, "Set the same value on every host"),
        )
        for problem in describe_differences(hostnames, [get_values(host) for host in hosts])
    ]
