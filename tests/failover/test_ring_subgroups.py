"""Subgroups on a ring of four hosts, where opposite hosts have no cable between them."""

import os
import signal
import threading

import numpy as np
import pytest

from allrail import ArgumentError, PeerError
from harness import cuda, load
from harness.reference import check_all_reduce

TCP = {"transport": "tcp"}


@pytest.fixture
def ring(network):
    return network.add_ring(4).spawn_ranks(range(4))


def start_subgroup(ctx, members, device=None):
    """Replace `ctx.group`, whose previous value is kept in `ctx.parent`."""
    ctx.parent = ctx.group
    ctx.group = ctx.parent.create_subgroup(members, device=device and cuda.select_runtime(device))
    if device:
        ctx.group = cuda.NumpyGpuGroup(ctx.group)


def run_in_subgroup(ctx, function, *arguments):
    ctx.rank, ctx.size = ctx.group.rank, ctx.group.size
    return function(ctx, *arguments)


def get_first_hops(ctx):
    """Ranks 2 and 3 of a pair are the other ranks of the parent group, which only relay."""
    links = ctx.group.stats()["links"]
    return next(link["via"] for link in links if link["peer"] < 2 and link["rail"] == "relay")


def count_relay_threads():
    return sum(thread.name == "allrail-relay" for thread in threading.enumerate())


@pytest.mark.parametrize("gpu", [None, "emulated"])
def test_a_pair_without_a_cable_fails_over_to_the_other_side_of_the_ring(network, ring, gpu):
    def wait_for_first_hops(ctx, first_hops):
        ctx.wait_until(lambda: get_first_hops(ctx) == first_hops or ctx.load.error)
        load.wait_for_progress(ctx)

    def run_on_pair(function, *arguments):
        return ring.run(run_in_subgroup, function, *arguments, on=[0, 2])

    ring.start_group(**TCP)
    ring.run(start_subgroup, [0, 2], gpu, on=[0, 2])
    assert ring.get_logs() == [[]] * 4
    run_on_pair(check_all_reduce, 500_003)
    run_on_pair(load.start_replays if gpu else load.start_collectives)
    run_on_pair(wait_for_first_hops, [2, 3])
    network.drop_packets(1, "back")
    run_on_pair(wait_for_first_hops, [3])
    assert network.stop_dropping(1, "back") > 0
    run_on_pair(wait_for_first_hops, [2, 3])
    os.kill(ring.processes[3].pid, signal.SIGKILL)
    run_on_pair(wait_for_first_hops, [2])
    run_on_pair(load.stop_collectives)
    assert (
        run_on_pair(lambda ctx: (ctx.group.check(), ctx.group.stats()["lost"])) == [(None, [])] * 2
    )
    assert ring.run(lambda ctx: count_relay_threads(), on=[1]) == [1]
    run_on_pair(lambda ctx: ctx.group.close())
    ring.run(lambda ctx: ctx.wait_until(lambda: count_relay_threads() == 0), on=[1])


def test_a_subgroup_outlives_its_parent_and_has_subgroups_and_successors(ring):
    def sum_in_nested_pair(ctx):
        with ctx.group.create_subgroup([2, 0]) as pair:  # Ranks 0 and 2 of the ring.
            return pair.rank, pair.all_reduce(np.array([ctx.rank + 1])).tolist()

    def regroup(ctx):
        with pytest.raises(PeerError, match="rank 1"):
            ctx.group.barrier()
        ctx.group = ctx.group.regroup()
        return ctx.group.former_ranks, get_first_hops(ctx)

    ring.start_group(**TCP)
    for members in ([0, 0], [0, 4], [1, 2], [0, -1], "01", None):
        (error,) = ring.try_run(
            lambda ctx, ranks: ctx.group.create_subgroup(ranks), members, on=[0]
        )
        assert isinstance(error, ArgumentError)
    ring.run(start_subgroup, [2, 1, 0], on=[0, 1, 2])
    ring.run(run_in_subgroup, check_all_reduce, 300_001, on=[0, 1, 2])
    assert ring.run(sum_in_nested_pair, on=[0, 2]) == [(0, [4]), (1, [4])]
    os.kill(ring.processes[1].pid, signal.SIGKILL)
    assert ring.run(regroup, on=[0, 2]) == [([0, 2], [2])] * 2
    ring.run(lambda ctx: getattr(ctx, "parent", ctx.group).close(), on=[0, 2, 3])
    ring.run(run_in_subgroup, check_all_reduce, on=[0, 2])
