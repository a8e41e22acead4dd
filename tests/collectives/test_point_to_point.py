"""Blocking sends whose receives are posted only after other calls."""

import numpy as np
import pytest

from allrail import MismatchError
from harness.ranks import spawn_local_ranks


@pytest.fixture(scope="module", params=["shm", "tcp", "emulated"])
def ranks(request):
    settings = {"gpu": "emulated"} if request.param == "emulated" else {"transport": request.param}
    with spawn_local_ranks(3) as ranks:
        ranks.start_group(timeout=30, **settings)
        yield ranks


@pytest.mark.parametrize("count", [0, 1, 700_001])
def test_ring_does_not_deadlock_if_every_rank_sends_first(ranks, count):
    def check_rank(ctx):
        for index in range(3):
            ctx.group.send(np.arange(count) + ctx.rank + index, (ctx.rank + 1) % 3, tag=index // 2)
        source = (ctx.rank - 1) % 3
        for index in (2, 0, 1):
            received = ctx.group.recv(np.zeros(2 * count, np.int64)[::2], source, tag=index // 2)
            np.testing.assert_array_equal(received, np.arange(count) + source + index)

    ranks.run(check_rank)


def test_send_may_be_received_after_a_later_collective(ranks):
    def check_rank(ctx):
        if ctx.rank == 0:
            ctx.group.send(np.arange(5), 2)
        ctx.group.barrier()
        return ctx.rank == 2 and ctx.group.recv(np.zeros(5, np.int64), 0).tolist()

    assert ranks.run(check_rank)[2] == [0, 1, 2, 3, 4]


def test_two_sends_above_the_buffer_limit_complete():
    def check_rank(ctx):
        ctx.group.send(np.full(70 << 20, ctx.rank, np.uint8), 1 - ctx.rank)
        return bool((ctx.group.recv(np.empty(70 << 20, np.uint8), 1 - ctx.rank) != ctx.rank).all())

    with spawn_local_ranks(2) as ranks:
        ranks.start_group(timeout=30)
        assert ranks.run(check_rank) == [True, True]


def test_buffered_message_with_another_dtype_is_a_mismatch():
    def check_rank(ctx):
        ctx.group.send(np.ones(2, np.float32), 1 - ctx.rank)
        ctx.group.recv(np.ones(2, np.int32), 1 - ctx.rank)

    with spawn_local_ranks(2) as ranks:
        ranks.start_group(timeout=30)
        assert all(isinstance(error, MismatchError) for error in ranks.try_run(check_rank))
