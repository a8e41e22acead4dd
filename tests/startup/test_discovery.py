"""Discovery on a made-up sysfs."""

import pytest

from allrail import Config
from allrail.discovery import discover_host, sysfs
from allrail.discovery.affinity import select_proxy_cpus
from allrail.plan.warnings import collect_warnings
from harness.plans import build_plan, get_exclusion_reasons, get_pending_rails, make_host


@pytest.fixture
def write_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "ROOT", tmp_path)

    def write_files(files):
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    return write_files


def make_cpu_files(attribute, values):
    return {f"devices/system/cpu/cpu{cpu}/{attribute}": value for cpu, value in enumerate(values)}


GB10 = make_cpu_files("cpu_capacity", [718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024])
TWO_NODES = {
    "class/infiniband/near/device/local_cpulist": "0-1,4",
    "class/net/far/device/local_cpulist": "2-3,5",
}
TWO_FREQUENCIES = make_cpu_files("cpu_capacity", [1024] * 6) | make_cpu_files(
    "cpufreq/cpuinfo_max_freq", [2808000, 3900000] * 3
)


@pytest.mark.parametrize(
    ("files", "devices", "allowed_cpus", "expected"),
    [
        (GB10, [], range(20), [*range(5, 10), *range(15, 20)]),
        (GB10, [], [0, 1, 7], [7]),
        (GB10, [], [0, 10], []),
        (TWO_FREQUENCIES, [], range(6), [1, 3, 5]),
        (TWO_NODES, ["near"], range(6), [0, 1, 4]),
        (TWO_NODES, ["far", "virtual"], range(5), [2, 3]),
        (TWO_NODES, ["near", "far"], range(6), []),
        (TWO_NODES, ["near"], [2, 3], []),
        (TWO_NODES | TWO_FREQUENCIES, ["near"], range(6), [1]),
        ({}, ["near"], range(6), []),
    ],
)
def test_proxy_runs_on_big_cores_near_its_nic(write_sysfs, files, devices, allowed_cpus, expected):
    write_sysfs(files)
    assert select_proxy_cpus(devices, allowed_cpus) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"bonding/mode": "802.3ad 4", "bonding/ad_num_ports": 2}, 2),
        ({"lower_bond0/bonding/mode": "802.3ad 4", "lower_bond0/bonding/ad_num_ports": 4}, 4),
        (
            {"bonding/mode": "balance-xor 2", "lower_c/operstate": "down"}
            | {"lower_a/operstate": "up", "lower_b/operstate": "up"},
            2,
        ),
        ({"bonding/mode": "active-backup 1", "bonding/ad_num_ports": ""}, 1),
        ({}, 1),
    ],
)
def test_bond_members_are_counted(write_sysfs, files, expected):
    write_sysfs({f"class/net/eth0/{name}": value for name, value in files.items()})
    assert sysfs.count_bond_members("eth0") == expected


def plan_discovered_pair():
    """Plan two hosts that have this process's RDMA devices and a made-up management network."""
    hosts = [make_host(rank, {}) for rank in (0, 1)]
    for host in hosts:
        discovered = discover_host(host.rank, Config())
        for field in ("verbs", "expects_verbs", "missing_verbs_reason", "hca"):
            setattr(host, field, getattr(discovered, field))
    return build_plan(hosts)


def test_host_with_only_efa_uses_tcp_and_says_why(write_sysfs):
    write_sysfs({"class/infiniband/rdmap0s6/node_type": "7: unspecified"})
    plan = plan_discovered_pair()
    assert [result.path.purpose for result in plan.get_links(0)] == ["tcp"]
    assert get_exclusion_reasons(plan) == {"rdmap0s6": "it is neither InfiniBand nor RoCE"}
    (warning,) = collect_warnings(plan, 0)
    assert "cannot use verbs: rdmap0s6: it is neither InfiniBand nor RoCE" in warning


@pytest.mark.parametrize(
    ("is_spark", "hca", "expected_text", "expected_devices"),
    [
        (True, "", "no cable", ["roceP2p1s0f0", "roceP2p1s0f1", "rocep1s0f0", "rocep1s0f1"]),
        (True, "rocep1", "no cable", ["rocep1s0f0", "rocep1s0f1"]),
        (False, "mlx5_0:2", "NCCL_IB_HCA=mlx5_0:2 is set", ["mlx5_0:2"]),
        (False, "^mlx5_0", None, []),
        (False, "", None, []),
    ],
)
def test_absent_nic_causes_a_warning_and_pending_rails(
    write_sysfs, monkeypatch, is_spark, hca, expected_text, expected_devices
):
    write_sysfs({"devices/platform/MTKP0001:00/uevent": ""} if is_spark else {})
    monkeypatch.setenv("NCCL_IB_HCA", hca)
    plan = plan_discovered_pair()
    assert get_pending_rails(plan) == [(name, name) for name in expected_devices]
    assert [expected_text in warning for warning in collect_warnings(plan, 0)] == (
        [True] if expected_text else []
    )
    tcp_rail = plan.get_links(0)[-1]
    assert tcp_rail.passed
    assert plan.is_standby(tcp_rail.path) == bool(expected_devices)
