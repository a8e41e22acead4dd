"""Relaying in switchless rings and chains. tests/collectives also runs on these topologies."""

import os
import re
import signal
from contextlib import closing

import numpy as np
import pytest

from allrail import PeerError
from harness import load
from harness.lab import RING_OF_FOUR, Lab, require_qemu
from harness.reference import check_all_reduce

TCP = {"transport": "tcp"}
HOSTS = (0, 2, 3, 1)  # The links then connect the ranks in the order 0-3-1-2-0.


def get_relay_routes(ctx):
    links = ctx.group.stats()["links"]
    return {
        link["peer"]: link["via"] for link in links if link.get("via") and link["state"] == "up"
    }


def wait_for_routes(ctx, routes):
    ctx.wait_until(lambda: get_relay_routes(ctx) == routes[ctx.rank] or ctx.load.error)
    load.wait_for_progress(ctx)


RING_ROUTES = [{1: [2, 3]}, {0: [2, 3]}, {3: [0, 1]}, {2: [0, 1]}]
# The routes without the link between ranks 0 and 3.
CHAIN_ROUTES = [{1: [2], 3: [2]}, {0: [2]}, {3: [1]}, {0: [1], 2: [1]}]


@pytest.fixture
def ring(network):
    return network.add_ring(4).spawn_ranks(HOSTS)


def test_ring_starts_without_warnings_and_balances_its_links(ring):
    ring.start_group(**TCP, compression="none")
    assert ring.run(get_relay_routes) == RING_ROUTES
    assert ring.get_logs() == [[]] * 4
    ring.run(lambda ctx: ctx.group.all_reduce(np.ones(4 << 20, np.float32)).size)
    for sent in ring.run(lambda ctx: (ctx.barrier(), ctx.get_link_field("bytes_sent"))[1]):
        assert sent["next"] == pytest.approx(16 << 20, rel=0.02)
        assert sent["back"] == pytest.approx(16 << 20, rel=0.02)


@pytest.mark.parametrize("gpu", [None, "emulated"])
@pytest.mark.parametrize("fault", ["silent", "down"])
def test_link_failure_reroutes_as_a_chain_until_the_link_recovers(network, ring, fault, gpu):
    ring.start_group(gpu=gpu, **TCP)
    ring.run(load.start_replays if gpu else load.start_collectives)
    for _ in range(2):
        ring.run(wait_for_routes, RING_ROUTES)
        if fault == "silent":
            network.drop_packets(1, "back")
        else:
            network.run_shell(1, "ip link set back down")
        ring.run(wait_for_routes, CHAIN_ROUTES)
        if fault == "silent":
            assert network.stop_dropping(1, "back") > 0
        else:
            network.run_shell(1, "ip link set back up")
    ring.run(wait_for_routes, RING_ROUTES)
    ring.run(load.stop_collectives)


def test_triangle_survives_a_link_failure_for_longer_than_peer_timeout(network):
    ranks = network.add_ring(3).spawn_ranks(range(3))
    ranks.start_group(peer_timeout=4, **TCP)
    assert ranks.run(get_relay_routes) == [{}] * 3
    ranks.run(load.start_collectives)
    network.run_shell(0, "ip link set next down")
    ranks.run(wait_for_routes, [{1: [2]}, {0: [2]}, {}])
    assert "goes through other ranks" in str(ranks.get_logs("lost the rail", on=[0]))
    ranks.run(lambda ctx: ctx.load.join(4.5))
    ranks.run(load.stop_collectives)


def start_ring_with_standby(network):
    network.add_ring(4).add_switch(
        "lan", [(host, "lan", f"198.18.9.{host + 1}/24") for host in range(4)]
    )
    ranks = network.spawn_ranks(HOSTS)
    ranks.run(lambda ctx: os.environ.update(NCCL_SOCKET_IFNAME="^lan"))
    ranks.start_group(**TCP)
    return ranks


def test_relay_is_preferred_to_the_standby(network):
    ranks = start_ring_with_standby(network)
    ranks.run(load.start_collectives)

    def get_active_standby_links(ctx):
        links = ctx.group.stats()["links"]
        return [link for link in links if link["rail"] == "lan" and link["state"] == "up"]

    network.run_shell(0, "ip link set next down")
    ranks.run(wait_for_routes, CHAIN_ROUTES)
    assert not any(ranks.run(get_active_standby_links))
    network.run_shell(2, "ip link set next down")
    ranks.run(wait_for_routes, [{}] * 4)
    assert [len(links) for links in ranks.run(get_active_standby_links)] == [2] * 4
    network.run_shell(0, "ip link set next up")
    network.run_shell(2, "ip link set next up")
    ranks.run(wait_for_routes, RING_ROUTES)
    ranks.run(load.stop_collectives)


def test_zero_copy_send_completes_after_its_route_moves_to_the_standby(network):
    """A large call sends from the caller's memory, so it must wait for acknowledgements."""
    ranks = start_ring_with_standby(network)
    ranks.run(load.start_collectives, (1 << 19,))
    network.run_shell(0, "ip link set next down")
    for _ in range(4):
        ranks.run(wait_for_routes, CHAIN_ROUTES)
        network.drop_packets(2, "next")
        ranks.run(wait_for_routes, [{}] * 4)
        assert network.stop_dropping(2, "next") > 0
    ranks.run(load.stop_collectives)


def test_idle_ranks_relay(ring):
    def transfer_array(ctx):
        x = np.arange(1_000_003) * (ctx.rank == 0)
        ctx.group.recv(x, 0) if ctx.rank else ctx.group.send(x, 1)
        return int(x[-1])

    ring.start_group(**TCP)
    assert ring.run(transfer_array, on=[0, 1]) == [1_000_002] * 2


def test_rank_that_closes_first_does_not_block_ranks_it_relays_for(network):
    def broadcast_and_close(ctx):
        for seed in range(5):
            with ctx.start_group(**TCP):
                x = ctx.group.broadcast(np.full(600_001, ctx.rank + seed), root=0)
            assert (x == seed).all()

    network.add_ring(4, closed=False).spawn_ranks(range(4)).run(broadcast_and_close)


def test_peer_death_is_detected_across_the_ring(ring):
    ring.start_group(peer_timeout=100, **TCP)
    os.kill(ring.processes[1].pid, signal.SIGKILL)
    ring.run(lambda ctx: ctx.wait_until(lambda: ctx.group.stats()["lost"] == [1]), on=[0, 2, 3])
    (error,) = ring.try_run(lambda ctx: ctx.group.check(), on=[0])
    assert isinstance(error, PeerError)
    assert "rank 1 died" in str(error)

    def regroup_and_check(ctx):
        ctx.group = ctx.group.regroup()
        ctx.rank, ctx.size = ctx.group.rank, ctx.group.size
        check_all_reduce(ctx)
        # Start-up did not probe the ports that lead to the lost rank.
        assert all(
            result.passed
            for selector in ctx.group.startup_result.plan.rails.values()
            for result in selector.probe_results
        )
        return ctx.group.former_ranks, get_relay_routes(ctx)

    assert ring.run(regroup_and_check, on=[0, 2, 3]) == [
        ([0, 2, 3], routes) for routes in ({}, {2: [0]}, {1: [0]})
    ]


def test_two_link_failures_raise_peer_error_on_all_ranks(network, ring):
    ring.start_group(peer_timeout=2, **TCP)
    ring.run(load.start_collectives)
    for host in (0, 2):
        network.run_shell(host, "ip link set next down")
    assert all(isinstance(error, PeerError) for error in ring.try_run(load.wait_for_error))


def test_disconnected_fabric_error_lists_the_unreachable_pairs(network, ring):
    network.drop_packets(1, "back")
    network.drop_packets(3, "back")
    for error in ring.expect_startup_errors(**TCP):
        assert "the fabric is partitioned (ranks 0, 2; ranks 1, 3)" in str(error)
        pairs = re.findall(r"rank (\d) and rank (\d)", str(error))
        assert pairs == [("0", "1"), ("0", "3"), ("1", "2"), ("2", "3")]
        assert "Failed: rank 0" in str(error)


def test_dead_link_at_startup_logs_a_warning(network, ring):
    network.drop_packets(1, "back")
    ring.start_group(**TCP)
    assert ring.run(get_relay_routes) == CHAIN_ROUTES
    assert ["dropped the rail" in str(log) for log in ring.get_logs()] == [True, False, False, True]
    ring.run(check_all_reduce)


def test_single_subnet_ring_and_eight_host_ring_start_without_warnings(network):
    for host in range(4):
        endpoints = (host, "next", 2 * host + 1), ((host + 1) % 4, "back", 2 * host + 2)
        network.add_veth_pair(
            *((f"a{owner}", name, f"198.18.0.{octet}/24") for owner, name, octet in endpoints)
        )
    for ranks in (
        network.spawn_ranks([f"a{host}" for host in HOSTS]),
        network.add_ring(8).spawn_ranks(range(8)),
    ):
        ranks.start_group(**TCP)
        ranks.run(check_all_reduce, 500_003)
        assert ranks.get_logs() == [[]] * ranks.size


@pytest.mark.lab
@pytest.mark.slow
def test_ring_relays_on_soft_roce(tmp_path):
    require_qemu()

    def check_collectives(ctx):
        for count in (1, 2048, 200_003):
            check_all_reduce(ctx, count)
        x = np.arange(4 * 5000).reshape(4, -1)
        assert np.array_equal(ctx.group.all_gather(x[ctx.rank]), x.ravel())
        assert np.array_equal(ctx.group.all_to_all(x), np.tile(x[ctx.rank], (4, 1)))
        assert np.array_equal(ctx.group.broadcast(x * ctx.rank, root=2), x * 2)
        links = ctx.group.stats()["links"]
        routes = {link["peer"]: link["via"] for link in links if link.get("via")}
        return routes, set(ctx.get_link_field("transport").values())

    with closing(Lab(tmp_path, ring_size=4)) as lab, lab.spawn_ranks(RING_OF_FOUR) as ranks:
        ranks.start_group(transport="verbs", peer_timeout=30)
        assert "dropped the rail" not in str(ranks.get_logs())
        assert ranks.run(check_collectives) == [
            ({(rank + 2) % 4: sorted([(rank + 1) % 4, (rank + 3) % 4])}, {"verbs"})
            for rank in range(4)
        ]
        ranks.run(lambda ctx: ctx.run_shell("tc qdisc add dev eth0 root netem loss 100%"), on=[0])
        assert ranks.run(check_collectives)[0][0] == {1: [3], 2: [3]}
