"""Start-up on the kernel's own verbs, between two virtual machines."""

import json
import os
import resource
from ipaddress import IPv6Address

import pytest

from harness.lab import TWO_RAILS, read_packets_sent
from harness.rails import check_rail_joins
from harness.reference import check_all_reduce

PYVERBS = """
import json
from ipaddress import IPv6Address
from pyverbs.device import Context, get_device_list
from pyverbs.pyverbs_error import PyverbsRDMAError

def read_gids(context, count):
    for index in range(count):
        try:
            entry = context.query_gid_ex(1, index)
            gid = int(IPv6Address(context.query_gid(1, index).gid))
            yield [index, gid, entry.gid_type, entry.ndev_ifindex]
        except PyverbsRDMAError:
            pass

def describe_port(context):
    port = context.query_port(1)
    return [port.state == 4, 128 << port.active_mtu, list(read_gids(context, port.gid_tbl_len))]

names = [device.name.decode() for device in get_device_list()]
print(json.dumps({name: describe_port(Context(name=name)) for name in names}))
"""
# Node 0's address on eth0 ends up at GID index 3, after an empty slot at 2.
SHIFTED_GID = """
rdma link add rxe0 type rxe netdev eth0
rdma link add rxe1 type rxe netdev eth1
if [ $node = 0 ]; then ip addr add 198.18.7.1/24 dev eth0; ip addr add 198.18.8.1/24 dev eth0; fi
until ip addr show dev eth0 | grep -q fe80; do sleep 0.1; done
ip addr add 198.18.0.$((node + 1))/24 dev eth0
ip addr add 198.18.1.$((node + 1))/24 dev eth1
if [ $node = 0 ]; then ip addr del 198.18.8.1/24 dev eth0; fi
"""


def make_node_script(node, script):
    return f"if [ $node = {node} ]; then {script}; fi\n"


def make_drop_command(match):
    return (
        "nft 'add table ip lab; add chain ip lab in { type filter hook prerouting priority 0; }; "
        f"add rule ip lab in iifname eth1 {match} counter drop'"
    )


def get_verbs_links(stats, *fields):
    return sorted(
        tuple(link[field] for field in fields)
        for link in stats["links"]
        if link["transport"] == "verbs"
    )


def assert_traffic_on(ranks, devices):
    """Run an all-reduce, and check that the kernel counts packets only on `devices`."""
    before = ranks.run(read_packets_sent)
    ranks.run(check_all_reduce, 400_003)
    for old, new in zip(before, ranks.run(read_packets_sent), strict=True):
        assert sorted(name for name in new if new[name] - old[name] > 20) == devices


def test_discovery_matches_pyverbs(lab):
    def describe_ports(ctx):
        from allrail import _core

        ports = {name: _core.query_verbs_ports(name)[0] for name in _core.list_verbs_devices()}
        return {
            name: [
                port.active,
                port.mtu,
                [
                    [gid.index, int(IPv6Address(gid.gid)), gid.roce_version, gid.interface_index]
                    for gid in port.gids
                ],
            ]
            for name, port in ports.items()
        }

    with lab.spawn_ranks(
        SHIFTED_GID
        + "ip link set eth1 mtu 1500\nrdma link add rxe2 type rxe netdev eth2\nip link set eth2"
        " down"
    ) as ranks:
        expected = ranks.run(
            lambda ctx: json.loads(ctx.run_shell(f"/usr/bin/python3 - <<'END'\n{PYVERBS}\nEND"))
        )
        assert ranks.run(describe_ports) == expected
    assert [entry[0] for entry in expected[0]["rxe0"][2]] == [0, 1, 3]
    assert [expected[0][name][:2] for name in ("rxe0", "rxe1", "rxe2")] == [
        [True, 4096],
        [True, 1024],
        [False, 4096],
    ]


def test_auto_uses_both_rails_and_close_frees_rdma_resources(lab):
    with lab.spawn_ranks() as ranks:
        for stats in ranks.start_group():
            assert get_verbs_links(stats, "rail", "transport", "state") == [
                ("rxe0", "verbs", "up"),
                ("rxe1", "verbs", "up"),
            ]
        assert_traffic_on(ranks, ["rxe0", "rxe1"])
        list_resources_command = (
            "rdma resource show qp; rdma resource show mr; rdma resource show cq; rdma resource"
            " show pd"
        )
        assert all(
            "pid" in text for text in ranks.run(lambda ctx: ctx.run_shell(list_resources_command))
        )
        ranks.run(lambda ctx: ctx.group.close())
        assert not any(
            "pid" in text for text in ranks.run(lambda ctx: ctx.run_shell(list_resources_command))
        )


def test_devices_pair_despite_swapped_names(lab):
    crossed = TWO_RAILS.replace("rxe0", "rxe$node").replace("rxe1", "rxe$((1 - node))")
    with lab.spawn_ranks(crossed) as ranks:
        for stats in ranks.start_group():
            assert get_verbs_links(stats, "rail", "peer_rail") == [
                ("rxe0", "rxe1"),
                ("rxe1", "rxe0"),
            ]
        assert_traffic_on(ranks, ["rxe0", "rxe1"])


def test_gid_indices_may_differ_and_stale_hint_is_ignored(lab):
    with lab.spawn_ranks(SHIFTED_GID) as ranks:
        ranks.run(lambda ctx: os.environ.update(NCCL_IB_GID_INDEX="1"))
        assert [
            get_verbs_links(stats, "rail", "gid_index")[0] for stats in ranks.start_group()
        ] == [
            ("rxe0", 3),
            ("rxe0", 1),
        ]
        assert_traffic_on(ranks, ["rxe0", "rxe1"])
        assert ["NCCL_IB_GID_INDEX=1 is ignored" in str(log) for log in ranks.get_logs()] == [
            True,
            False,
        ]
        for error in ranks.expect_startup_errors(gid_index=2):
            assert "3 = 198.18.0.1 (RoCE v2)" in str(error)


def test_one_rail_excluded_on_one_rank(lab):
    with lab.spawn_ranks() as ranks:
        first, second = ranks.start_group(overrides={0: {"hca": "^rxe0"}})
        assert get_verbs_links(first, "rail") == get_verbs_links(second, "rail") == [("rxe1",)]
        assert first["left_out"] == [
            {"peer": 1, "rail": "rxe0", "reason": "it is excluded by hca=^rxe0"}
        ]
        assert_traffic_on(ranks, ["rxe1"])


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        pytest.param(
            "tc qdisc add dev eth1 root netem loss 100%", "does not answer ARP", id="black-hole"
        ),
        pytest.param(
            make_drop_command("udp dport 4791"),
            "rank 0 -> rank 1: connected, but no data arrived",
            id="udp-filtered",
        ),
        pytest.param(
            make_drop_command("ip length gt 1500"),
            "rank 0 -> rank 1: MTU fault",
            id="large-packets-dropped",
        ),
    ],
)
def test_rail_that_drops_packets_is_reported_at_startup(lab, fault, expected_text):
    with lab.spawn_ranks(TWO_RAILS + make_node_script(1, fault)) as ranks:
        assert [get_verbs_links(stats, "rail", "state") for stats in ranks.start_group()] == [
            [("rxe0", "up"), ("rxe1", "down")]
        ] * 2
        fragments = ("rxe1", "198.18.1.1", "198.18.1.2", "rank 0", "rank 1", expected_text)
        for warning, *_ in ranks.get_logs():
            assert all(fragment in warning for fragment in fragments), warning
        ranks.run(check_all_reduce, 400_003)
        assert ranks.run(lambda ctx: ctx.get_link_field("bytes_sent")["rxe1"]) == [0, 0]

        first, second = ranks.expect_startup_errors(min_rails=2)
        assert str(first) == str(second)
        assert all(fragment in str(first) for fragment in fragments)
        assert (first.rank, first.peer, first.rail) == (0, 1, "rxe1")

        repair = "nft flush ruleset; tc qdisc del dev eth1 root 2>/dev/null || true"
        ranks.run(lambda ctx: ctx.run_shell(repair))
        check_rail_joins(ranks, "rxe1")


def test_device_that_is_absent_on_one_host_joins(lab):
    with lab.spawn_ranks(TWO_RAILS + make_node_script(1, "rdma link delete rxe1")) as ranks:
        for stats in ranks.start_group():
            assert get_verbs_links(stats, "rail", "state") == [("rxe0", "up"), ("rxe1", "down")]
        ranks.get_logs("the rail rxe1 of rank 1 (node1) to rank 0 (node0) has no device")
        ranks.run(lambda ctx: ctx.run_shell("rdma link add rxe1 type rxe netdev eth1"), on=[1])
        check_rail_joins(ranks, "rxe1")


def test_pair_without_devices_moves_from_tcp_to_verbs(lab):
    with lab.spawn_ranks("") as ranks:
        ranks.run(lambda ctx: os.environ.update(NCCL_IB_HCA="rxe0"))
        ranks.start_group()
        ranks.get_logs("NCCL_IB_HCA=rxe0 is set, but the kernel has no RDMA device")
        assert (
            ranks.run(lambda ctx: ctx.get_link_field("state"))
            == [{"rxe0": "down", "eth2": "up"}] * 2
        )
        ranks.run(check_all_reduce)
        ranks.run(lambda ctx: ctx.run_shell(f"node={ctx.rank}\n{TWO_RAILS}"))
        check_rail_joins(ranks, "rxe0")
        assert ranks.run(lambda ctx: ctx.get_link_field("state")["eth2"]) == ["standby"] * 2


def test_two_rails_share_one_device_of_a_bond(lab):
    def report_two_members(ctx):
        from allrail.discovery import sysfs

        sysfs.count_bond_members = lambda name: 2

    with lab.spawn_ranks() as ranks:
        ranks.run(report_two_members)
        for stats in ranks.start_group(hca="rxe0", min_rails=2):
            assert get_verbs_links(stats, "rail", "state") == [("rxe0", "up"), ("rxe0#1", "up")]
        assert_traffic_on(ranks, ["rxe0"])


def test_unequal_mtus_use_the_smaller(lab):
    with lab.spawn_ranks(make_node_script(1, "ip link set eth1 mtu 1500") + TWO_RAILS) as ranks:
        for stats in ranks.start_group():
            assert get_verbs_links(stats, "rail", "mtu") == [("rxe0", 4096), ("rxe1", 1024)]
        ranks.run(check_all_reduce, 400_003)


def test_routed_rails_are_found_by_probe(lab):
    script = """
    for port in 0 1; do
      ip addr add 198.18.$((2 * node + port)).1/24 dev eth$port
      ip route add 198.18.$((2 * (1 - node) + port)).0/24 dev eth$port
      rdma link add rxe$((port ^ node)) type rxe netdev eth$port
    done
    """
    with lab.spawn_ranks(script) as ranks:
        assert get_verbs_links(ranks.start_group()[0], "rail", "peer_rail") == [
            ("rxe0", "rxe1"),
            ("rxe1", "rxe0"),
        ]
        assert_traffic_on(ranks, ["rxe0", "rxe1"])


def drop_privileges():
    os.seteuid(65534)  # Root may lock any amount, and open any node.


def test_low_memlock_limit_error_includes_the_required_bytes(lab):
    def limit_memlock(ctx):
        ctx.start_group().close()  # Imports modules that another user may be unable to read.
        ctx.run_shell("chmod a+rw /dev/infiniband/*")
        if ctx.rank == 1:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 << 20, 8 << 20))
            drop_privileges()
        return ctx.group.stats()["arena_bytes"]

    with lab.spawn_ranks() as ranks:
        arena_bytes, _ = ranks.run(limit_memlock)
        for error in ranks.expect_startup_errors():
            for fragment in (
                "rank 1 (node1)",
                f"needs {2 * arena_bytes} bytes",
                "limit is 8388608",
                "--ulimit memlock=-1",
            ):
                assert fragment in str(error)


@pytest.mark.parametrize(
    ("fault_command", "expected_text"),
    [
        ("mount --bind /dev/null /usr/lib/*/libibverbs.so.1", "libibverbs cannot be loaded"),
        ("mount -t tmpfs none /etc/libibverbs.d", "has no provider"),
        ("mount -t tmpfs none /dev/infiniband", "no device node"),
        ("chmod 600 /dev/infiniband/*", "no permission"),
    ],
)
def test_unusable_hardware_error_names_the_cause(lab, fault_command, expected_text):
    def inject_fault(ctx):
        import ctypes

        ctx.start_group(transport="tcp").close()
        if ctx.rank == 0:
            assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS: private mounts.
            ctx.run_shell(fault_command)
            if "chmod" in fault_command:
                drop_privileges()

    with lab.spawn_ranks() as ranks:
        ranks.run(inject_fault)
        for error in ranks.expect_startup_errors():
            assert expected_text in str(error)
            assert "ALLRAIL_TRANSPORT=tcp" in str(error)
