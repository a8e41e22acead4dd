"""Failover on Soft-RoCE, with every result checked."""

from pathlib import Path

import pytest

from allrail import PeerError
from harness import load
from harness.lab import count_verbs_resources, read_packets_sent, replug_rxe0

SIZES = (1, 2048, 40_001)
BOTH_UP = {"rxe0": "up", "rxe1": "up"}
BLACK_HOLE = (
    "tc qdisc add dev {} root netem loss 100%",
    "tc -s qdisc show dev {0} | grep -q 'dropped [1-9]'; tc qdisc del dev {0} root",
)
LINK_DOWN = "ip link set {} down", "ip link set {} up"


@pytest.fixture
def ranks(lab):
    with lab.spawn_ranks() as ranks:
        yield ranks


@pytest.fixture(params=[None, "emulated"], ids=["cpu", "gpu-graph"])
def start_load(request, ranks):
    def start_load(**settings):
        ranks.start_group(gpu=request.param, **settings)
        ranks.run(load.start_replays if request.param else load.start_collectives, SIZES)

    return start_load


def run_shell_on(ranks, node, script):
    ranks.run(lambda ctx: ctx.run_shell(script), on=[node])


def wait_for_traffic(ctx, device):
    """Wait until both the kernel and the group count more traffic than heartbeats and probes."""
    before = read_packets_sent(ctx)[device], ctx.get_link_field("bytes_sent")[device]
    ctx.wait_until(
        lambda: (
            read_packets_sent(ctx)[device] > before[0] + 50
            and ctx.get_link_field("bytes_sent")[device] > before[1]
        ),
        60,
    )


@pytest.mark.parametrize("fault", [BLACK_HOLE, LINK_DOWN], ids=["black-hole", "link-down"])
def test_each_rail_fails_over_and_reconnects(ranks, start_load, fault):
    start_load(transport="verbs")
    for rail in (0, 1):
        run_shell_on(ranks, rail, fault[0].format(f"eth{rail}"))
        ranks.run(load.wait_for_link_states, {f"rxe{rail}": "down", f"rxe{1 - rail}": "up"})
        run_shell_on(ranks, rail, fault[1].format(f"eth{rail}"))
        ranks.run(load.wait_for_link_states, BOTH_UP)
    ranks.run(wait_for_traffic, "rxe1")
    ranks.run(load.stop_collectives)
    ranks.run(lambda ctx: ctx.group.close())
    assert not any(
        "pid" in text
        for text in ranks.run(
            lambda ctx: ctx.run_shell("rdma resource show qp; rdma resource show mr")
        )
    )


def test_rail_reconnects_after_its_gid_index_changes(ranks, start_load):
    start_load(transport="verbs")
    (before,) = ranks.run(lambda ctx: ctx.get_link_field("gid_index")["rxe0"], on=[0])
    run_shell_on(ranks, 0, "ip addr del 198.18.0.1/24 dev eth0")
    ranks.run(load.wait_for_link_states, {"rxe0": "down"})
    run_shell_on(ranks, 0, "ip addr add 198.18.7.1/24 dev eth0; ip addr add 198.18.0.1/24 dev eth0")
    ranks.run(load.wait_for_link_states, BOTH_UP)
    assert ranks.run(lambda ctx: ctx.get_link_field("gid_index")["rxe0"], on=[0]) != [before]
    ranks.run(wait_for_traffic, "rxe0")
    ranks.run(load.stop_collectives)


@pytest.mark.parametrize("unordered_ranks", [(0,), (0, 1)], ids=["one-rank", "both-ranks"])
def test_unordered_mode_needs_both_ranks(ranks, unordered_ranks):
    def count_receives(ctx):
        return sum(
            int(path.read_text())
            for path in Path("/sys/class/infiniband").glob("*/ports/1/hw_counters/rdma_recvs")
        )

    def start_group(ctx):
        ctx.start_group(transport="verbs", assume_write_order=ctx.rank in unordered_ranks)

    ranks.run(start_group)
    ranks.run(load.start_collectives, SIZES)
    ranks.run(load.wait_for_progress)
    ranks.run(load.stop_collectives)
    # Only the ordered mode uses SENDs.
    assert [count > 0 for count in ranks.run(count_receives)] == [len(unordered_ranks) == 1] * 2


def test_port_loss_is_reported_while_the_group_is_idle(ranks):
    ranks.start_group(transport="verbs")
    run_shell_on(ranks, 0, "ip link set eth0 down")
    ranks.get_logs("port 1 of rxe0 went down", on=[0])
    run_shell_on(ranks, 0, "ip link set eth0 up")


def test_removed_device_is_released_by_all_groups_and_used_again(ranks):
    def start_idle_group(ctx):
        ctx.idle_group = ctx.start_group(transport="verbs")

    def count_resources():
        def wait_for_both_groups(ctx):
            ctx.wait_until(
                lambda: all(
                    link["state"] == "up"
                    for group in (ctx.group, ctx.idle_group)
                    for link in group.stats()["links"]
                )
            )

        ranks.run(wait_for_both_groups)
        return ranks.run(count_verbs_resources)

    ranks.run(start_idle_group)
    ranks.start_group(transport="verbs")
    ranks.run(load.start_collectives, SIZES)
    before = count_resources()
    for devices, *_ in before:  # Two groups share each device and its two domains.
        assert all(" ctx 1" in device and " pd 3 " in device for device in devices), devices
    seconds = []
    for node in (0, 1, 0):
        seconds += ranks.run(replug_rxe0, on=[node])
        ranks.run(load.wait_for_link_states, BOTH_UP)
    assert min(seconds) < 5  # A busy machine can delay a cycle. The benchmark has the maximum.
    assert count_resources() == before
    ranks.get_logs("the device rxe0 was removed")
    ranks.run(load.stop_collectives)
    ranks.run(lambda ctx: ctx.idle_group.close())


def test_failover_from_verbs_to_tcp_and_back(ranks, start_load):
    start_load()
    ranks.run(load.wait_for_link_states, BOTH_UP | {"eth2": "standby"})
    # On a DGX Spark, both rails share one cable.
    run_shell_on(ranks, 1, "ip link set eth0 down; ip link set eth1 down")
    ranks.run(
        load.wait_for_link_states,
        {"rxe0": "down", "rxe1": "down", "eth0": "down", "eth1": "down", "eth2": "up"},
    )
    assert min(ranks.run(lambda ctx: ctx.get_link_field("bytes_sent")["eth2"])) > 0
    ranks.get_logs("goes over the TCP standby on eth2")
    run_shell_on(ranks, 1, "ip link set eth0 up; ip link set eth1 up")
    ranks.run(load.wait_for_link_states, BOTH_UP | {"eth2": "standby"})
    ranks.run(load.stop_collectives)


def test_verbs_only_transport_never_fails_over_to_tcp(ranks, start_load):
    start_load(transport="verbs", peer_timeout=4)
    assert ranks.run(lambda ctx: set(ctx.get_link_field("transport").values())) == [{"verbs"}] * 2
    run_shell_on(ranks, 1, "ip link set eth0 down; ip link set eth1 down")
    for error in ranks.try_run(load.stop_collectives):
        assert isinstance(error, PeerError)
        assert "is running, but no rail to it has worked for 4 s" in str(error)
        assert str(error).count(" is down (") == 2
    # Soft-RoCE cannot destroy a queue pair whose packets are stuck in a port.
    run_shell_on(ranks, 1, "ip link set eth0 up; ip link set eth1 up")
