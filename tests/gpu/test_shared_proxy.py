"""All groups of a process share one proxy thread."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from allrail import MismatchError
from harness import cuda
from harness.ranks import spawn_local_ranks


def count_proxy_threads():
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread has exited.
            count += (task / "comm").read_text() == "allrail-proxy\n"
    return count


def check_sum(ctx, group, value):
    x = np.full(20_000, value + ctx.rank, np.float32)
    assert (group.all_reduce(x) == 2 * value + 1).all()


def test_ten_groups_have_one_thread_which_ends_with_the_last(gpu):
    def check_rank(ctx):
        groups = [ctx.start_group(gpu, transport="tcp") for _ in range(10)]
        for value, group in enumerate(groups * 2):
            check_sum(ctx, group, value)
        assert count_proxy_threads() == 1
        for group in groups[:-1]:
            group.close()
        check_sum(ctx, groups[-1], 100)
        groups[-1].close()
        ctx.wait_until(lambda: count_proxy_threads() == 0)

    with spawn_local_ranks(2) as ranks:
        ranks.run(check_rank)


def test_a_group_that_waits_or_fails_does_not_stop_another(gpu):
    def check_rank(ctx):
        stalled, healthy = (ctx.start_group(gpu, transport="tcp") for _ in range(2))
        x = cuda.Tensor(np.ones(100 + ctx.rank, np.float32))
        stream = cuda.create_stream()
        if ctx.rank == 0:
            with cuda.use_stream(stream):
                stalled.native.all_reduce(x)
        check_sum(ctx, healthy, 1)
        if ctx.rank == 1:
            with cuda.use_stream(stream):
                stalled.native.all_reduce(x)
        cuda.synchronize_stream(stream)
        with pytest.raises(MismatchError):
            stalled.native.check()
        check_sum(ctx, healthy, 2)

    with spawn_local_ranks(2) as ranks:
        ranks.run(check_rank)
