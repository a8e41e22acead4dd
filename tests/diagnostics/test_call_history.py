"""The calls that timeouts and mismatches name, and the statistics of finished calls."""

import json
import time

import numpy as np
import pytest

from allrail import MismatchError, PeerError
from harness import cuda
from harness.gpu_ranks import run_on_one_gpu, start_gpu_cpu_pair
from harness.ranks import spawn_local_ranks


def test_timeout_names_each_pending_call():
    def run_call(ctx):
        if ctx.rank == 1:
            ctx.group.recv(np.zeros((2, 2)), 0)
        elif ctx.rank == 0:
            ctx.group.all_reduce(np.zeros((3, 4)))

    with spawn_local_ranks(3) as ranks:
        ranks.start_group({0: {"timeout": 1}})
        ranks.run(lambda ctx: ctx.group.barrier())
        error = ranks.try_run(run_call)[0]
        warning = ranks.get_logs("has waited", on=[0])[0][0]
    assert isinstance(error, PeerError)
    assert "Pending calls: rank 0: all_reduce" in warning
    assert (
        "Pending calls: rank 0: all_reduce(12 x float64, op=sum) of shape (3, 4), sequence 2,"
        " waiting for ranks 1, 2; rank 1: recv(4 x float64, tag=0) of shape (2, 2) from rank 0;"
        " rank 2: none, after barrier. The calls first differ at sequence 2: rank 0: all_reduce(12"
        " x float64, op=sum) of shape (3, 4); ranks 1, 2: not called"
    ) in str(error)


@pytest.mark.parametrize("device", [None, "emulated"])
def test_mismatch_names_the_call_that_a_rank_skipped(device):
    def run_calls(ctx):
        for _ in range(70):  # The ring buffer wraps around.
            ctx.group.all_reduce(np.zeros(1, np.float32))
        for shape in [(2, 6), (3, 4), (1,) * 8 + (5,)][ctx.rank :]:
            ctx.group.all_reduce(np.zeros(shape, np.float32))
            ctx.group.check()

    with start_gpu_cpu_pair(device) as ranks:
        errors = ranks.try_run(run_calls)
    for error in errors:
        assert isinstance(error, MismatchError)
        assert "of shape (1, 1, 1, 1, 1, 1, 1, ...)" in str(error)
        assert (
            "first differ at sequence 71: rank 0: all_reduce(12 x float32, op=sum) of shape (2, 6);"
            " rank 1: all_reduce(12 x float32, op=sum) of shape (3, 4)"
        ) in str(error)


def count_slow_calls(stats):
    latency = stats["latency"]
    return sum(latency["counts"][latency["upper_bounds_seconds"].index(0.008192) + 1 :])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_waits_are_attributed_to_the_last_peer(transport):
    def run_calls(ctx):
        for _ in range(200):
            ctx.group.all_reduce(np.zeros(4))
        before = ctx.group.stats()
        for count in (4, 1 << 19):
            ctx.barrier()
            time.sleep([0, 0.05, 0.4][ctx.rank])
            ctx.group.all_reduce(np.zeros(count))
        return before, json.loads(json.dumps(ctx.group.stats()))

    with spawn_local_ranks(3) as ranks:
        assert sum(ranks.start_group(transport=transport)[0]["latency"]["counts"]) == 0
        before, after = ranks.run(run_calls)[0]
    waits = np.subtract(after["straggler_wait_seconds"], before["straggler_wait_seconds"])
    assert waits[0] == 0
    assert waits[2] > max(0.3, waits[1])
    assert sum(after["latency"]["counts"]) == after["collectives"] == 202
    assert count_slow_calls(after) == count_slow_calls(before) + 2
    assert after["latency"]["sum_seconds"] >= sum(after["straggler_wait_seconds"])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_graph_replays_are_measured(gpu, transport):
    def replay_graph(group):
        x = cuda.Tensor(np.zeros(1024, np.float32))
        replay = cuda.capture_graph(lambda: [group.all_reduce(x) for _ in range(3)])
        group.barrier()
        before = group.stats()
        for _ in range(2):
            time.sleep(0.3 * group.rank)
            replay()
            x.get()
        group.barrier()
        return before, group.stats()

    before, after = run_on_one_gpu(gpu, 2, replay_graph, transport=transport)[0]
    assert after["straggler_wait_seconds"][1] > before["straggler_wait_seconds"][1] + 0.2
    assert sum(after["latency"]["counts"]) == after["collectives"] == 8
    assert count_slow_calls(after) >= count_slow_calls(before) + 2
