"""int8 and int6 sums, bit for bit against NumPy, so also identical on all ranks and devices."""

import json
import subprocess
import sys

import numpy as np
import pytest

from allrail import ArgumentError, MismatchError
from harness import compression, reference
from harness.compression import count_bytes_sent, make_compressible
from harness.ranks import spawn_local_ranks
from harness.reference import assert_bitwise_equal, copy_with_layout

DTYPES = ["bfloat16", "float16", "float32"]


def compute_all_reduce(inputs, mode, op="sum"):
    """The sizes in this file are far from the crossover of three ranks, which is 196 KiB."""
    is_two_shot = len(inputs) > 2 and inputs[0].nbytes > 200 << 10
    reduce = compression.all_reduce_two_shot if is_two_shot else compression.all_reduce_one_shot
    return reduce(inputs, mode, op)


def check_all_reduce(ctx, mode, dtype, count, layout=0, op="sum"):
    inputs = [make_compressible(dtype, count, rank) for rank in range(ctx.size)]
    x = copy_with_layout(inputs[ctx.rank], layout)
    result = ctx.group.all_reduce(x, op, compression=mode)
    assert_bitwise_equal(result, compute_all_reduce(inputs, mode, op))


@pytest.mark.parametrize("mode", ["int8", "int6"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_all_reduce_matches_the_reference(ranks, mode, dtype):
    for count, layout, op in [
        (1, 0, "sum"),
        (5120, 0, "sum"),
        (1001, "strided", "avg"),
        (150_008, 0, "sum"),
        (150_003, "reversed", "sum"),
    ]:
        ranks.run(check_all_reduce, mode, dtype, count, layout, op)
    ranks.run(lambda ctx: ctx.group.all_reduce(np.ones(0, np.float32), compression=mode))


@pytest.mark.parametrize(
    ("mode", "min_ratio", "max_error"), [("int8", 1.87, 0.009), ("int6", 2.44, 0.033)]
)
def test_bytes_and_error_of_a_long_sum(ranks, mode, min_ratio, max_error):
    def check_rank(ctx):
        inputs = np.random.default_rng(0).standard_normal((ctx.size, 2_400_000), np.float32)
        x = inputs[ctx.rank].astype(reference.get_dtype("bfloat16"))
        before = count_bytes_sent(ctx.group)
        result = ctx.group.all_reduce(x, compression=mode).astype(np.float32)
        raw_bytes = 2 * x.nbytes * (ctx.size - 1) / ctx.size
        assert raw_bytes / (count_bytes_sent(ctx.group) - before) > min_ratio
        assert (result - inputs.sum(0)).std() < max_error * result.std()

    ranks.run(check_rank)


@pytest.mark.parametrize("dtype", DTYPES)
def test_infinities_and_nans_stay_and_their_neighbours_stay_finite(ranks, dtype):
    def check_rank(ctx):
        x = np.ones(200_000, reference.get_dtype(dtype))
        largest = compression.get_max_value(dtype)
        if ctx.rank == 1:
            x[[3, 4, 5, 70, 199_999]] = np.inf, -np.inf, np.nan, largest, -largest
        for mode in ("int8", "int6"):
            result = ctx.group.all_reduce(x.copy(), compression=mode).astype(np.float32)
            np.testing.assert_array_equal(result[3:6], [np.inf, -np.inf, np.nan])
            assert np.isfinite(np.delete(result, [3, 4, 5])).all()
            np.testing.assert_allclose(result[6:64], ctx.size, rtol=0.02)
            np.testing.assert_allclose(result[[70, -1]] / np.float32(largest), [1, -1], rtol=0.02)

    ranks.run(check_rank)


def test_reduce_scatter_and_rms_norm_match_the_reference(ranks):
    def check_rank(ctx):
        *inputs, residual = (
            reference.make_activations("bfloat16", (240, 576), seed) for seed in range(ctx.size + 1)
        )
        x = inputs[ctx.rank]
        for sizes in ([240 // ctx.size] * ctx.size, [0, 7, 233] if ctx.size == 3 else [7, 233]):
            parts = [np.split(array, np.cumsum(sizes))[ctx.rank] for array in inputs]
            assert_bitwise_equal(
                ctx.group.reduce_scatter(x, sizes=sizes, compression="int6"),
                compression.reduce_on_owner(parts, ctx.rank, "int6"),
            )
        weight = residual[0].copy()
        expected = reference.compute_rms_norm(compute_all_reduce(inputs, "int8"), residual, weight)
        results = ctx.group.all_reduce_rms_norm(x, residual, weight, compression="int8")
        for result, expected_result in zip(results, expected, strict=True):
            assert_bitwise_equal(result, expected_result)

    ranks.run(check_rank)


def test_invalid_arguments_leave_the_group_usable(ranks):
    def check_rank(ctx):
        x = np.ones(4, np.float32)
        for array, op, mode, pattern in [
            (x, "sum", "int4", "compression must be 'auto', .* got 'int4'"),
            (x, "sum", 8, "compression must be .* got int"),
            (x, "max", "int8", "compression='int8' needs op 'sum' or 'avg' .* got 'max'"),
            (x.astype(np.int32), "sum", "int6", "got 'sum' and int32"),
            (x.astype(np.float64), "sum", "int8", "got 'sum' and float64"),
        ]:
            with pytest.raises(ArgumentError, match=pattern):
                ctx.group.all_reduce(array, op, compression=mode)
        assert (ctx.group.all_reduce(x) == ctx.size).all()

    ranks.run(check_rank)


@pytest.mark.parametrize("gpus", [(None, None), ("emulated", "emulated")], ids=["cpu", "gpu"])
def test_setting_quantizes_only_large_float_sums_on_shared_memory(gpus):
    def check_rank(ctx):
        inputs = [make_compressible("bfloat16", 100_000, rank) for rank in range(2)]
        x, group = inputs[ctx.rank], ctx.group
        exact = reference.reduce_arrays(inputs, "sum")
        assert_bitwise_equal(group.all_reduce(x.copy()), compute_all_reduce(inputs, "int6"))
        assert_bitwise_equal(group.all_reduce(x.copy(), compression="auto"), exact)
        assert_bitwise_equal(group.all_reduce(x[:5120].copy()), exact[:5120])
        assert_bitwise_equal(
            group.all_reduce(x.copy(), "max"), reference.reduce_arrays(inputs, "max")
        )
        assert_bitwise_equal(group.all_gather(x), np.concatenate(inputs))
        assert (group.all_reduce(np.arange(100_000)) == 2 * np.arange(100_000)).all()
        with pytest.raises(MismatchError, match=r"with compression='(int8|none)' but rank \d with"):
            group.all_reduce(x[:5120], compression=["int8", None][ctx.rank])

    with spawn_local_ranks(2) as ranks:
        overrides = {rank: {"gpu": gpu} for rank, gpu in enumerate(gpus)}
        ranks.start_group(overrides, transport="shm", compression=" 'INT6' ")
        ranks.run(check_rank)


def test_ranks_must_agree_on_a_lossy_setting():
    with spawn_local_ranks(2) as ranks:
        errors = ranks.expect_startup_errors({1: {"compression": "int8"}})
    assert "rank 1 has compression=int8, but rank 0 has auto" in str(errors[1])


def test_bench_accepts_the_error_of_a_lossy_sum():
    arguments = [
        "-n",
        "2",
        "-b",
        "128K",
        "-e",
        "128K",
        "-i",
        "2",
        "--compression",
        "int6",
        "--json",
    ]
    output = subprocess.check_output([sys.executable, "-m", "allrail", "bench", *arguments])
    assert json.loads(output)["stats"]["links"][0]["bytes_sent"] > 0
