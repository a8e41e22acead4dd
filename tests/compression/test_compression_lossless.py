"""Lossless compression changes the bytes on the link, and no bit of any result."""

import dataclasses

import numpy as np
import pytest

from harness import experts, reference
from harness.compression import count_bytes_sent, make_compressible
from harness.reference import assert_bitwise_equal, copy_with_layout, reduce_arrays


def make_inputs(ctx, shape, dtype="bfloat16"):
    return [make_compressible(dtype, shape, rank) for rank in range(ctx.size)]


def measure_ratio(ctx, call):
    """Return the raw bytes that `call()` reports, divided by the bytes that it sent."""
    before = count_bytes_sent(ctx.group)
    raw_bytes = call()
    return raw_bytes / (count_bytes_sent(ctx.group) - before)


def check_all_reduce(ctx, inputs, op="sum", layout=0, **keywords):
    x = copy_with_layout(inputs[ctx.rank], layout)
    assert_bitwise_equal(ctx.group.all_reduce(x, op, **keywords), reduce_arrays(inputs, op))
    return 2 * x.nbytes * (ctx.size - 1) / ctx.size


@pytest.mark.parametrize(
    ("dtype", "min_ratio"), [("bfloat16", 1.38), ("float16", 1.09), ("float32", 1.15)]
)
def test_all_reduce_is_exact_and_sends_less(ranks, dtype, min_ratio):
    def check_rank(ctx):
        inputs = make_inputs(ctx, 700_008, dtype)
        assert measure_ratio(ctx, lambda: check_all_reduce(ctx, inputs)) > min_ratio
        raw_ratio = measure_ratio(ctx, lambda: check_all_reduce(ctx, inputs, compression="none"))
        assert raw_ratio == pytest.approx(1, abs=0.001)

    ranks.run(check_rank)


def test_odd_sizes_layouts_and_operations(ranks):
    def check_rank(ctx):
        for count, op, layout in [
            (8191, "sum", 0),
            (8194, "max", 2),
            (40_002, "avg", "strided"),
            (300_001, "sum", "reversed"),
            (300_002, "min", 6),
        ]:
            check_all_reduce(ctx, make_inputs(ctx, count), op, layout)

    ranks.run(check_rank)


def test_raw_and_encoded_chunks_alternate_across_the_slots(ranks):
    """The call reuses every slot, so raw chunks arrive where encoded ones have left marks."""

    def check_rank(ctx):
        inputs = make_inputs(ctx, 5_000_000)
        for rank, x in enumerate(inputs):
            noise = x.view(np.uint16)[1_000_000 * (rank + 1) :][:1_700_000]
            noise[:] = np.random.default_rng(rank).integers(0, 1 << 16, noise.size)
        gathered = ctx.group.all_gather(inputs[ctx.rank])
        assert_bitwise_equal(gathered, np.concatenate(inputs))

    ranks.run(check_rank)


def test_incompressible_data_is_sent_raw(ranks):
    def gather_noise(ctx):
        noise = [np.random.default_rng(rank).bytes(1 << 20) for rank in range(ctx.size)]
        x = np.frombuffer(bytearray(noise[ctx.rank]), reference.get_dtype("bfloat16"))
        assert ctx.group.all_gather(x).tobytes() == b"".join(noise)
        return x.nbytes * (ctx.size - 1)

    for ratio in ranks.run(lambda ctx: measure_ratio(ctx, lambda: gather_noise(ctx))):
        assert ratio == pytest.approx(1, abs=0.001)


def test_every_other_collective_is_exact_and_sends_less(ranks):
    def check_rank(ctx):
        group, rank, size = ctx.group, ctx.rank, ctx.size
        inputs = make_inputs(ctx, (120 * size, 1536))
        x, parts = inputs[rank], [np.split(array, size)[rank] for array in inputs]
        counts = [120] * size
        sizes = [119, 121, 120][:size]
        sized_parts = [np.split(array, np.cumsum(sizes))[rank] for array in inputs]
        for call, expected, raw_count in [
            (lambda: group.all_gather(x, 1), np.concatenate(inputs, 1), size),
            (lambda: group.reduce_scatter(x), reduce_arrays(parts, "sum"), 1),
            (lambda: group.reduce_scatter(x, sizes=sizes), reduce_arrays(sized_parts, "sum"), 1),
            (lambda: group.all_to_all(x), np.concatenate(parts), 1),
            (lambda: group.all_to_all(x, counts, counts), np.concatenate(parts), 1),
        ]:
            before = count_bytes_sent(group)
            assert_bitwise_equal(call(), expected)
            sent = count_bytes_sent(group) - before
            assert sent < raw_count * (size - 1) * parts[0].nbytes / 1.35
        before = count_bytes_sent(group)
        assert_bitwise_equal(group.broadcast(x.copy(), 1), inputs[1])
        assert count_bytes_sent(group) - before < x.nbytes / 1.35

    ranks.run(check_rank)


@pytest.mark.parametrize("shape", [(300, 576), (37, 1001)])
def test_all_reduce_rms_norm_is_exact(ranks, shape):
    def check_rank(ctx):
        *inputs, residual = (
            reference.make_activations("bfloat16", shape, seed) for seed in range(ctx.size + 1)
        )
        weight = residual[0].copy()
        expected = reference.compute_rms_norm(reduce_arrays(inputs, "sum"), residual, weight)
        results = ctx.group.all_reduce_rms_norm(inputs[ctx.rank], residual, weight)
        for result, expected_result in zip(results, expected, strict=True):
            assert_bitwise_equal(result, expected_result)

    ranks.run(check_rank)


class CompressibleRouting(experts.Routing):
    def make_inputs(self, rank):
        x, ids, weights = super().make_inputs(rank)
        return make_compressible(self.dtype, x.shape, rank), ids, weights


def test_dispatch_and_combine_are_exact_and_send_less(ranks):
    def check_rank(ctx):
        routing = experts.Routing((70, 65, 60)[: ctx.size], local_expert_count=1, hidden=1500)
        counts = [count_bytes_sent(ctx.group)]
        for inputs in (routing, CompressibleRouting(**dataclasses.asdict(routing))):
            experts.check_round_trip(ctx.group, inputs)
            counts.append(count_bytes_sent(ctx.group))
        random_bytes, compressible_bytes = np.diff(counts)
        assert compressible_bytes < random_bytes * 0.9

    ranks.run(check_rank)
