"""all_reduce_rms_norm on the CPU and in kernels, against NumPy bit for bit and against torch."""

from functools import partial

import numpy as np
import pytest

import allrail
from allrail import ArgumentError, MismatchError
from harness import cuda, reference
from harness.cuda import Tensor
from harness.gpu_ranks import run_on_one_gpu
from harness.ranks import spawn_local_ranks
from harness.reference import assert_bitwise_equal, make_activations

DTYPES = ["bfloat16", "float16", "float32"]
# Covers one chunk, several chunks, two-shot, rows that are not a multiple of 16 bytes, and rows
# larger than a block or a chunk.
SHAPES = [(1, 8), (5120,), (6, 5120), (2, 3, 576), (3, 1001), (2, 20_000), (90, 4096), (1, 140_000)]


def check_rms_norm(call, rank, size, dtype, shape, seed=0, layout=0, make_array=make_activations):
    """The seed also chooses the weight's dtype and offset."""
    inputs = [make_array(dtype, shape, [seed, sender]) for sender in range(size)]
    residual = make_array(dtype, shape, [seed, size])
    weight = make_array("float32" if seed % 2 else dtype, shape[-1], seed)
    options = {"eps": 1e-5, "weight_offset": 1.0} if seed % 3 == 1 else {}
    expected = reference.compute_rms_norm(
        reference.reduce_arrays(inputs, "sum"), residual, weight, **options
    )
    arrays = (
        reference.copy_with_layout(array, layout) for array in (inputs[rank], residual, weight)
    )
    for actual, expected_array in zip(call(*arrays, **options), expected, strict=True):
        assert_bitwise_equal(actual, expected_array)


def run_on_gpu(group, *arrays, **options):
    return [x.get() for x in group.all_reduce_rms_norm(*map(Tensor, arrays), **options)]


def check_every_shape(call, rank, size, dtype):
    for seed, shape in enumerate(SHAPES):
        check_rms_norm(call, rank, size, dtype, shape, seed)
    for seed, layout in enumerate([4, "strided", "transposed", "reversed"]):
        check_rms_norm(call, rank, size, dtype, (3, 1000), seed, layout)
    for shape in [(0, 8), (3, 0), (300, 1), (200, 8)]:
        check_rms_norm(call, rank, size, dtype, shape, make_array=reference.make_array)


@pytest.mark.parametrize(("size", "transport"), [(1, "shm"), (2, "shm"), (2, "tcp"), (4, "shm")])
def test_cpu_matches_the_reference(size, transport):
    with spawn_local_ranks(size) as ranks:
        ranks.start_group(transport=transport)
        for dtype in DTYPES:
            ranks.run(
                lambda ctx, dtype: check_every_shape(
                    ctx.group.all_reduce_rms_norm, ctx.rank, size, dtype
                ),
                dtype,
            )


@pytest.mark.parametrize(
    ("size", "transport", "dtype"),
    [(2, "tcp", "bfloat16"), (2, "shm", "float16"), (3, "shm", "float32")],
)
def test_gpu_and_cpu_ranks_get_identical_bits(gpu, size, transport, dtype):
    with spawn_local_ranks(size) as ranks:
        ranks.start_group({1: {"gpu": gpu}}, transport=transport)
        ranks.run(
            lambda ctx: check_every_shape(ctx.group.all_reduce_rms_norm, ctx.rank, size, dtype)
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_polled_kernel_matches_the_reference(gpu, dtype):
    def check_rank(group):
        check_every_shape(partial(run_on_gpu, group), group.rank, 2, dtype)

    run_on_one_gpu(gpu, 2, check_rank)


@pytest.mark.parametrize("size", [2, 3])
def test_kernel_with_one_thread_per_pack_matches_the_reference(size):
    def check_rank(group):
        cuda.get_emulator_state().threads = 8
        group.barrier()
        for seed, shape in enumerate([(1, 8), (5, 32), (3, 64), (70, 24)]):
            for dtype in DTYPES:
                check_rms_norm(partial(run_on_gpu, group), group.rank, size, dtype, shape, seed)

    run_on_one_gpu("emulated", size, check_rank)


@pytest.mark.parametrize("threads", [1, 3, 96])
def test_result_does_not_depend_on_block_size(threads):
    def check_rank(ctx):
        cuda.get_emulator_state().threads = threads
        call = ctx.start_group("emulated").all_reduce_rms_norm
        for seed, shape in enumerate([(2, 8), (2, 640), (3, 1001), (2, 5120)]):
            kernel_count = cuda.get_emulator_state().kernels
            check_rms_norm(call, 0, 1, "bfloat16", shape, seed)
            assert cuda.get_emulator_state().kernels == kernel_count + 1

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_rank)


@pytest.mark.parametrize("dtype", DTYPES)
def test_result_matches_torch_and_does_not_depend_on_the_batch(dtype):
    import torch  # Not at module level, where every worker would spend seconds importing it.

    dtype = getattr(torch, dtype)
    torch.manual_seed(0)
    x, residual, weight = (
        torch.randn(7, 4096).to(dtype),
        torch.randn(7, 4096).to(dtype),
        torch.randn(4096).to(dtype),
    )
    expected_residual = x + residual
    expected = torch.rms_norm(expected_residual.double(), (4096,), weight.double(), 1e-6)
    with allrail.Group(0, 1, None) as group:
        row, _ = group.all_reduce_rms_norm(x[5].clone(), residual[5].clone(), weight)
        results = group.all_reduce_rms_norm(x, residual, torch.nn.Parameter(weight))
    assert list(map(id, results)) == [id(x), id(residual)]
    assert torch.equal(residual, expected_residual)
    assert torch.equal(x[5], row)
    torch.testing.assert_close(x, expected.to(dtype))


def make_ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"x": make_ones(2, 4, dtype="float64")}, "x has dtype float64; expected bfloat16"),
        ({"x": make_ones()}, "x has no dimensions"),
        ({"residual": make_ones(4)}, r"residual has shape \(4,\)"),
        ({"residual": make_ones(2, 4, dtype="float16")}, "residual has dtype float16"),
        ({"residual": np.broadcast_to(make_ones(4), (2, 4))}, "residual is read-only"),
        ({"weight": make_ones(2)}, r"weight has shape \(2,\); expected \(4,\)"),
        ({"weight": make_ones(4, dtype="float16")}, "weight has dtype float16"),
        (dict.fromkeys(["x", "residual"], make_ones(2, 4)), "overlap in memory"),
        ({"eps": -1}, "eps=-1 is negative"),
        ({"eps": "1e-6"}, "eps must be a number; got str"),
        ({"weight_offset": float("nan")}, "weight_offset=nan is not a finite"),
    ],
)
def test_invalid_arguments_are_rejected_and_leave_residual_unchanged(overrides, pattern):
    arguments = {
        "x": make_ones(2, 4),
        "residual": make_ones(2, 4),
        "weight": make_ones(4),
    } | overrides
    with allrail.Group(0, 1, None) as group:
        with pytest.raises(ArgumentError, match=pattern):
            group.all_reduce_rms_norm(**arguments)
        group.check()
    assert (arguments["residual"] == 1).all()


def test_different_eps_is_a_mismatch():
    with spawn_local_ranks(2) as ranks:
        ranks.start_group()
        errors = ranks.try_run(
            lambda ctx: ctx.group.all_reduce_rms_norm(
                make_ones(4), make_ones(4), make_ones(4), eps=ctx.rank / 2
            )
        )
    assert [type(error) for error in errors] == [MismatchError] * 2
    assert "eps=0.5, weight_offset=0" in str(errors[0])
