"""all_to_all with counts in GPU memory."""

import numpy as np
import pytest

from allrail import MismatchError
from harness import cuda
from harness.gpu_ranks import run_on_one_gpu

ROW_COUNT = 40


def make_rows(rank):
    return np.arange(ROW_COUNT * 3000, dtype=np.int32).reshape(ROW_COUNT, -1) * 3 + rank


def test_replays_follow_new_counts(gpu):
    def replay_counts(group):
        x, out = cuda.Tensor(make_rows(group.rank)), cuda.Tensor(make_rows(0))
        send_counts = cuda.Tensor(np.zeros(3, np.int32))
        recv_counts = cuda.Tensor(np.zeros((3, 2), np.int64)[:, 1])
        replay = cuda.capture_graph(
            lambda: group.all_to_all(x, send_counts, recv_counts, out=out), thread_local=True
        )
        for seed in range(3):
            counts = np.random.default_rng(seed).choice([0, 1, 13], (3, 3))
            send_counts.set(counts[group.rank])
            recv_counts.set(counts[:, group.rank])
            out.set(-1)
            replay()
            expected = np.concatenate(
                [np.split(make_rows(rank), counts[rank].cumsum())[group.rank] for rank in range(3)]
            )
            np.testing.assert_array_equal(out.get()[: len(expected)], expected)
            assert (out.array[len(expected) :] == -1).all()
        group.check()

    run_on_one_gpu(gpu, 3, replay_counts)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([2, -1], "rank 1's send_counts contain -1"),
        ([30, 11], "rank 1's send_counts contain 11 where its x has 10 rows left"),
        ([2**63 - 1, 2**63 - 1], "where its x has 40 rows left"),
        ([40, 0], "rank 0 receives 41 rows but its out has 40"),
    ],
)
def test_invalid_counts_are_an_error_on_all_ranks(gpu, counts, message):
    def exchange_rows(group):
        x, out = cuda.Tensor(make_rows(0)), cuda.Tensor(make_rows(0))
        group.all_to_all(x, cuda.Tensor(np.array(counts if group.rank else [1, 1])), out=out)
        assert (out.get() == -1).all()
        with pytest.raises(MismatchError, match=message):
            group.check()

    run_on_one_gpu(gpu, 2, exchange_rows)
