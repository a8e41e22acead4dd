"""Groups whose ranks share a host and all use a GPU: polled all-reduces and grid residency."""

import re
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from allrail import MismatchError, PeerError, _core
from harness import cuda, reference
from harness.cuda import Tensor
from harness.gpu_ranks import compute_sum, is_poisoned, make_input, run_on_one_gpu
from harness.ranks import spawn_local_ranks
from harness.reference import assert_bitwise_equal

capture_graph = partial(cuda.capture_graph, thread_local=True)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_sums_of_varying_sizes_and_dtypes_are_exact(gpu, size):
    def check_rank(group):
        rng = np.random.default_rng(size)
        cases = [
            (seed, 8 * int(2 ** rng.uniform(0, 13)), reference.FLOAT_DTYPES[seed % 3])
            for seed in range(30)
        ]
        tensors = [Tensor(make_input(group.rank, *case)) for case in cases]
        for x in tensors:
            group.all_reduce(x)
        for x, case in zip(tensors, cases, strict=True):
            assert_bitwise_equal(x.get(), compute_sum(*case, size))
        return group.stats()["collectives"]

    assert run_on_one_gpu(gpu, size, check_rank) == [30] * size


def test_small_sum_is_polled_and_counted_in_stats():
    def check_rank(group):
        group.barrier()
        fence_count = cuda.get_emulator_state().fences
        assert_bitwise_equal(
            group.all_reduce(Tensor(make_input(group.rank, 0))).get(), compute_sum(0)
        )
        return cuda.get_emulator_state().fences - fence_count, group.stats()["links"][0][
            "bytes_sent"
        ]

    assert run_on_one_gpu("emulated", 2, check_rank) == [(0, 10_240 + 2 * 56)] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_input_may_contain_the_sentinel(gpu, dtype):
    def check_rank(group):
        inputs = [make_input(rank, 0, 2048, dtype) for rank in range(2)]
        inputs[0].view(np.uint8)[:2000] = inputs[1].view(np.uint8)[1000:3000] = 0xFF
        expected = reference.reduce_arrays(inputs, "sum")
        assert_bitwise_equal(group.all_reduce(Tensor(inputs[group.rank])).get(), expected)

    run_on_one_gpu(gpu, 2, check_rank)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_fall_back_to_steps_for_a_peer_that_cannot_poll(gpu, size):
    def check_rank(group):
        rng, tensors = np.random.default_rng(0), []
        for seed in range(24):
            count, other_rank = rng.choice([8, 5120, 40_000]), rng.integers(2 * size)
            x = make_input(group.rank, seed, count)
            if group.rank != other_rank:
                x = Tensor(x)
            elif seed % 2:
                x = Tensor(reference.copy_with_layout(x, "strided"))
            tensors.append(group.all_reduce(x))
        for seed, x in enumerate(tensors):
            result = x.get() if isinstance(x, Tensor) else x
            assert_bitwise_equal(result, compute_sum(seed, len(result), size=size))

    run_on_one_gpu(gpu, size, check_rank)


def test_replays_wait_for_a_delayed_peer_between_other_collectives(gpu):
    def check_rank(group):
        x, gathered = Tensor(make_input(0, 0)), Tensor(make_input(0, 0, 10_240))
        group.barrier()
        replay = capture_graph(lambda: group.all_gather(group.all_reduce(x), out=gathered))
        for seed in range(10):
            x.set(make_input(group.rank, seed))
            time.sleep(0.02 * (seed % 3 == group.rank))
            replay()
            assert_bitwise_equal(gathered.get(), np.tile(compute_sum(seed), 2))

    run_on_one_gpu(gpu, 2, check_rank)


def run_rms_norm(group, x, eps=1e-6):
    residual, weight = (Tensor(np.ones_like(x.array)) for _ in range(2))
    return group.all_reduce_rms_norm(x, residual, weight, eps)[1]


MISMATCHES = {
    "1024 x float32.*20000 x float32": (lambda group, x: group.all_reduce(x), 20_000),
    "1024 x float32.*400000 x float32": (lambda group, x: group.all_reduce(x), 400_000),
    "op=sum.*op=max": (lambda group, x: group.all_reduce(x, "max"), 1024),
    r"all_reduce\(.*all_reduce_rms_norm\(1024 x float32 in rows of 1024, eps=1e-06": (
        run_rms_norm,
        1024,
    ),
}


@pytest.mark.parametrize("pattern", MISMATCHES)
def test_mismatch_poisons_both_outputs(gpu, pattern):
    def check_rank(group):
        call, count = MISMATCHES[pattern] if group.rank else (type(group).all_reduce, 1024)
        assert is_poisoned(call(group, Tensor(np.ones(count, np.float32))))
        with pytest.raises(MismatchError) as raised:
            group.check()
        return str(raised.value)

    assert re.search(pattern, " ".join(run_on_one_gpu(gpu, 2, check_rank)))


def test_timeout_names_the_late_peer_and_poisons_later_replays(gpu):
    def check_rank(group):
        if group.rank == 2:
            return
        small, large = Tensor(make_input(0, 0)), Tensor(make_input(0, 0, 300_001))
        replay = capture_graph(lambda: [group.all_reduce(small), group.all_reduce(large)])
        for _ in range(2):
            replay()
            assert is_poisoned(small)
            assert is_poisoned(large)
            small.set(1), large.set(1)
        with pytest.raises(PeerError, match=r"sequence 1.*ALLRAIL_TIMEOUT\). Late: rank 2,"):
            group.check()

    run_on_one_gpu(gpu, 3, check_rank, timeout=3)


def test_dead_process_aborts_a_polled_kernel(gpu):
    def check_rank(ctx):
        assert is_poisoned(ctx.group.native.all_reduce(Tensor(make_input(0, 0))))
        with pytest.raises(PeerError, match="rank 1 died"):
            ctx.group.check()

    with spawn_local_ranks(2) as ranks:
        ranks.start_group(gpu=gpu, transport="shm")
        for seed in range(4):
            ranks.run(reference.check_all_reduce, 4096, seed)
        ranks.processes[1].kill()
        ranks.run(check_rank, on=[0])


@pytest.mark.parametrize("count", [60_000, 2_000_000])
def test_grids_of_eight_ranks_are_resident_on_one_gpu(gpu, count):
    def check_rank(group):
        x = Tensor(np.full(count, group.rank, np.float32))
        time.sleep(0.05 * group.rank)  # Oversized grids of early ranks would fill the GPU.
        return set(group.all_reduce(x).get())

    assert run_on_one_gpu(gpu, 8, check_rank, multiprocessors=8) == [{28}] * 8


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_batch_of_sends_and_receives_is_one_kernel(gpu, transport):
    """Every rank lists its sends first, so two kernels on its one stream would deadlock."""
    counts = (700_001, 3, 0)

    def check_rank(group):
        peers = [peer for peer in range(3) if peer != group.rank]
        received = {
            (peer, count): Tensor(make_input(0, 9, count)) for peer in peers for count in counts
        }
        transfers = [
            ("send", Tensor(make_input(group.rank, peer, count)), peer, 0)
            for peer, count in received
        ]
        transfers += [("recv", x, peer, 0) for (peer, _), x in received.items()]
        group.barrier()
        replay = capture_graph(lambda: _core.batch_send_recv(group, transfers))
        for run_batch in (lambda: _core.batch_send_recv(group, transfers), replay):
            run_batch()
            for (peer, count), x in received.items():
                assert_bitwise_equal(x.get(), make_input(peer, group.rank, count))
                x.set(0)

    run_on_one_gpu(gpu, 3, check_rank, transport=transport)


@pytest.mark.parametrize("defect", [None, "NO_RESTORE", "NO_SEQUENCE_CHECK", "ONE_BUFFER"])
def test_spin_model_passes_and_fails_without_each_safeguard(tmp_path, defect):
    model = Path(__file__).parents[2] / "spec/polled_sum.pml"
    command = ["spin", *[f"-D{defect}"] * bool(defect), "-run", "-O1", model]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert f"errors: {int(bool(defect))}" in output.stdout, output
