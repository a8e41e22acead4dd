"""Every collective, compared bitwise with NumPy, on every transport and device."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import reference
from harness.lab import read_packets_sent
from harness.ranks import spawn_local_ranks
from harness.reference import assert_bitwise_equal, copy_with_layout, make_array

TOPOLOGIES = [
    *(f"shm-{size}" for size in range(1, 9)),
    *(f"tcp-{size}" for size in (2, 3, 5)),
    "three-rails",
    "two-hosts-of-two",
    "triangle",
    "ring",
    "chain",
    "verbs",
    *(
        f"{name} emulated"
        for name in ("shm-1", "shm-3", "tcp-2", "ring", "two-hosts-of-two", "verbs")
    ),
    # Processes that share a real GPU are time-sliced, so only one rank uses it.
    *(
        pytest.param(f"{name} real", marks=pytest.mark.gpu)
        for name in ("shm-1", "shm-2", "shm-3", "tcp-2", "tcp-3")
    ),
]
# Each rank's host, and the number of rails between hosts.
MULTI_RAIL = {"three-rails": ((0, 1), 3), "two-hosts-of-two": ((0, 1, 0, 1), 2)}
# Each rank's host, deliberately not in link order, and whether the ring is closed.
SWITCHLESS = {
    "triangle": ((0, 1, 2), True),
    "ring": ((0, 2, 3, 1), True),
    "chain": ((1, 3, 0, 2, 0), False),
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(each, marks=pytest.mark.lab) if "verbs" in str(each) else each
        for each in TOPOLOGIES
    ],
)
def ranks(request):
    name, _, gpu = request.param.partition(" ")
    # Groups of more than two mix CPU and GPU ranks.
    gpu_ranks = {"": (), "real": (0,), "emulated": (0, 1)}[gpu]
    overrides = {rank: {"gpu": gpu} for rank in gpu_ranks}
    if name in MULTI_RAIL:
        hosts, rail_count = MULTI_RAIL[name]
        with request.getfixturevalue("namespaces")() as network:
            ranks = network.add_rails(rail_count).spawn_ranks(hosts)
            ranks.start_group(overrides, transport="shm,tcp", min_rails=rail_count)
            yield ranks
    elif name in SWITCHLESS:
        hosts, closed = SWITCHLESS[name]
        with request.getfixturevalue("namespaces")() as network:
            ranks = network.add_ring(max(hosts) + 1, closed=closed).spawn_ranks(hosts)
            ranks.start_group(overrides, transport="shm,tcp")
            yield ranks
    elif name == "verbs":
        with request.getfixturevalue("lab").spawn_ranks() as ranks:
            ranks.start_group(overrides, transport="verbs", min_rails=2)
            yield ranks
    else:
        transport, size = name.split("-")
        with spawn_local_ranks(int(size)) as ranks:
            ranks.start_group(overrides, transport=transport)
            yield ranks


example_limit = settings(max_examples=25)
seeds = st.integers(0, 2**32)
reducible_dtypes = st.sampled_from(reference.DTYPES)
copyable_dtypes = st.sampled_from(
    ["bool", "int8", "bfloat16", "float32", "complex128", "float8_e4m3fn", "S3"]
)
ops = st.sampled_from(reference.OPS)
layouts = st.sampled_from([0, 1, 3, 8, "transposed", "strided", "reversed"])
# Small shapes with up to 4 dimensions, and large ones that span several chunks.
shapes = st.lists(st.integers(0, 7), max_size=4) | st.tuples(
    st.integers(1, 3), st.integers(1, 40_000)
).map(list)


def pick_dim(shape, seed):
    """Map `seed` to a valid dimension of `shape`, which may be negative."""
    ndim = max(len(shape), 1)
    return seed % (2 * ndim) - ndim


@settings(max_examples=60)
@given(reducible_dtypes, ops, shapes, seeds, layouts, st.none() | layouts)
def test_all_reduce(ranks, dtype, op, shape, seed, layout, out_layout):
    def check_rank(ctx):
        inputs = [make_array(dtype, shape, [seed, rank]) for rank in range(ctx.size)]
        x = copy_with_layout(inputs[ctx.rank], layout)
        out = None if out_layout is None else copy_with_layout(np.zeros_like(x), out_layout)
        result = ctx.group.all_reduce(x, op=op, out=out)
        assert result is (x if out is None else out)
        assert_bitwise_equal(result, reference.reduce_arrays(inputs, op))
        if out is not None:
            assert_bitwise_equal(x, inputs[ctx.rank])

    ranks.run(check_rank)


@example_limit
@given(copyable_dtypes, shapes, seeds, layouts, st.none() | layouts)
def test_all_gather(ranks, dtype, shape, seed, layout, out_layout):
    dim = pick_dim(shape, seed)

    def check_rank(ctx):
        inputs = [make_array(dtype, shape, [seed, rank]) for rank in range(ctx.size)]
        expected = np.concatenate([np.atleast_1d(array) for array in inputs], dim)
        out = None if out_layout is None else copy_with_layout(np.zeros_like(expected), out_layout)
        assert_bitwise_equal(
            ctx.group.all_gather(copy_with_layout(inputs[ctx.rank], layout), dim=dim, out=out),
            expected,
        )

    ranks.run(check_rank)


@example_limit
@given(reducible_dtypes, ops, shapes.filter(len), seeds, layouts, st.none() | layouts)
def test_reduce_scatter(ranks, dtype, op, shape, seed, layout, out_layout):
    dim = pick_dim(shape, seed)
    input_shape = list(shape)
    input_shape[dim] *= ranks.size

    def check_rank(ctx):
        inputs = [make_array(dtype, input_shape, [seed, rank]) for rank in range(ctx.size)]
        expected = reference.reduce_arrays(
            [np.split(array, ctx.size, dim)[ctx.rank] for array in inputs], op
        )
        out = None if out_layout is None else copy_with_layout(np.zeros_like(expected), out_layout)
        assert_bitwise_equal(
            ctx.group.reduce_scatter(
                copy_with_layout(inputs[ctx.rank], layout), dim=dim, op=op, out=out
            ),
            expected,
        )

    ranks.run(check_rank)


@example_limit
@given(
    copyable_dtypes,
    shapes,
    seeds,
    layouts,
    st.sampled_from(["equal", "both", "send only"]),
    st.booleans(),
)
def test_all_to_all(ranks, dtype, row_shape, seed, layout, counts, pass_out):
    count_matrix = np.random.default_rng(seed).integers(0, 3, (ranks.size, ranks.size))
    if counts == "equal":
        count_matrix[:] = count_matrix[0, 0]

    def check_rank(ctx):
        def make_block(sender, receiver):
            return make_array(
                dtype, [count_matrix[sender, receiver], *row_shape], [seed, sender, receiver]
            )

        x = copy_with_layout(
            np.concatenate([make_block(ctx.rank, peer) for peer in range(ctx.size)]), layout
        )
        expected = np.concatenate([make_block(peer, ctx.rank) for peer in range(ctx.size)])
        needs_recv_counts = counts == "send only" and not pass_out and ctx.group.device != "cpu"
        result = ctx.group.all_to_all(
            x,
            send_counts=None if counts == "equal" else count_matrix[ctx.rank],
            recv_counts=count_matrix[:, ctx.rank].tolist()
            if counts == "both" or needs_recv_counts
            else None,
            out=copy_with_layout(np.zeros_like(expected), layout) if pass_out else None,
        )
        assert_bitwise_equal(result, expected)

    ranks.run(check_rank)


@example_limit
@given(copyable_dtypes, shapes, seeds, layouts, st.none() | layouts)
def test_broadcast(ranks, dtype, shape, seed, layout, out_layout):
    root = seed % ranks.size

    def check_rank(ctx):
        x = copy_with_layout(make_array(dtype, shape, [seed, ctx.rank]), layout)
        out = None if out_layout is None else copy_with_layout(np.zeros_like(x), out_layout)
        assert_bitwise_equal(
            ctx.group.broadcast(x, root=root, out=out), make_array(dtype, shape, [seed, root])
        )

    ranks.run(check_rank)


def test_root_sends_a_large_broadcast_once(ranks):
    root, size = ranks.size // 2, 3_000_001

    def count_bytes_sent(ctx):
        def get_total():
            ctx.group.barrier()
            links = ctx.group.stats()["links"]
            return sum(link["bytes_sent"] for link in links), any("via" in link for link in links)

        x = make_array("uint8", size, ctx.rank)
        before, is_relayed = get_total()
        assert_bitwise_equal(ctx.group.broadcast(x, root), make_array("uint8", size, root))
        return 0 if is_relayed else get_total()[0] - before

    assert max(ranks.run(count_bytes_sent)) < 1.1 * size


@example_limit
@given(copyable_dtypes, shapes, seeds, layouts, layouts)
def test_send_and_recv(ranks, dtype, shape, seed, layout, out_layout):
    def check_rank(ctx):
        """Forward the values along the chain of ranks. Each rank checks its copy."""
        values = make_array(dtype, shape, seed)
        x = copy_with_layout(values, layout)
        if ctx.rank > 0:
            x = ctx.group.recv(
                copy_with_layout(np.zeros_like(values), out_layout), ctx.rank - 1, tag=seed
            )
        if ctx.rank < ctx.size - 1:
            ctx.group.send(x, ctx.rank + 1, tag=seed)
        assert_bitwise_equal(x, values)

    ranks.run(check_rank)


def test_messages_larger_than_the_arena_wrap_around_its_slots(ranks):
    def check_rank(ctx):
        base = np.arange(2_500_003, dtype=np.uint32)
        total = ctx.group.all_reduce(base * np.uint32(ctx.rank + 1))
        assert_bitwise_equal(total, base * np.uint32(math.comb(ctx.size + 1, 2)))
        if ctx.size > 1 and ctx.rank == 0:
            ctx.group.send(total, 1)
        elif ctx.rank == 1:
            assert_bitwise_equal(ctx.group.recv(base, 0), total)

    ranks.run(check_rank)


def test_sum_of_a_row_does_not_depend_on_its_batch(ranks):
    def check_rank(ctx):
        batch = make_array("bfloat16", (96, 2048), ctx.rank)
        row_sum = ctx.group.all_reduce(batch[37].copy())
        assert_bitwise_equal(ctx.group.all_reduce(batch)[37], row_sum)

    ranks.run(check_rank)


def test_consecutive_calls_never_read_stale_data(ranks):
    def check_rank(ctx):
        for index in range(200):
            x = np.full(index % 67, index + ctx.rank, np.int64)
            assert (ctx.group.all_reduce(x) == index * ctx.size + math.comb(ctx.size, 2)).all()
        ctx.group.barrier()

    ranks.run(check_rank)


def test_outputs_may_overlap_inputs(ranks):
    def check_rank(ctx):
        count, size = 70_001, ctx.size
        inputs = [make_array("int32", count * size, rank) for rank in range(size)]
        own_slice = slice(ctx.rank * count, (ctx.rank + 1) * count)
        total = reference.reduce_arrays(inputs, "sum")

        shifted = np.concatenate([inputs[ctx.rank], inputs[0][:5]])
        assert_bitwise_equal(ctx.group.all_reduce(shifted[:-5], out=shifted[5:]), total)
        for part in (own_slice, slice(0, count)):
            x = inputs[ctx.rank].copy()
            assert_bitwise_equal(ctx.group.reduce_scatter(x, out=x[part]), total[own_slice])
            x = inputs[ctx.rank].copy()
            assert_bitwise_equal(
                ctx.group.all_gather(x[part], out=x)[own_slice], inputs[ctx.rank][part]
            )
        for counts in (None, [count] * size):
            x = inputs[ctx.rank].copy()
            assert_bitwise_equal(
                ctx.group.all_to_all(x, counts, out=x),
                np.concatenate([array[own_slice] for array in inputs]),
            )

    ranks.run(check_rank)


def test_large_all_reduce_sends_on_every_rail(ranks):
    uses_verbs = any(link["transport"] == "verbs" for link in ranks.get_stats()[0]["links"])
    before = ranks.get_stats(), uses_verbs and ranks.run(read_packets_sent)
    ranks.run(lambda ctx: [ctx.group.all_reduce(np.ones(2 << 20, np.int32)).size for _ in range(3)])
    for old, new in zip(before[0], ranks.get_stats(), strict=True):
        assert new["collectives"] == old["collectives"] + 3
        for old_link, link in zip(old["links"], new["links"], strict=True):
            assert link["state"] == "up"
            assert link["bytes_sent"] - old_link["bytes_sent"] >= 256 << 10
    for old, new in zip(before[1], ranks.run(read_packets_sent), strict=True) if uses_verbs else ():
        assert new["rxe0"] - old["rxe0"] > 500
        assert new["rxe1"] - old["rxe1"] > 500
