"""dispatch_tokens and combine_tokens, against a dense reference."""

import dataclasses
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allrail import ArgumentError, MismatchError
from harness import cuda, reference
from harness.experts import (
    Routing,
    check_dispatched,
    check_round_trip,
    to_device,
    to_numpy,
    use_native_group,
)
from harness.ranks import spawn_local_ranks

MIXED = {"overrides": {1: {"gpu": "emulated"}}, "transport": "tcp"}
GROUPS = {
    **{f"shm-{size}": (size, {"transport": "shm"}) for size in range(1, 9)},
    "tcp-2": (2, {"transport": "tcp"}),
    "emulated-1": (1, {"gpu": "emulated"}),
    "emulated-2": (2, {"gpu": "emulated"}),
    "emulated-8": (8, {"gpu": "emulated"}),
    "mixed-3": (3, MIXED),
    "real-2": (2, {"gpu": "real"}),
}


def start_ranks(name):
    size, group_settings = GROUPS[name]
    with spawn_local_ranks(size) as ranks:
        ranks.start_group(**group_settings)
        yield ranks


def mark_names(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("real")) for name in names]


@pytest.fixture(scope="module", params=mark_names(GROUPS))
def ranks(request):
    yield from start_ranks(request.param)


@pytest.fixture(params=mark_names(["shm-2", "emulated-2", "mixed-3", "real-2"]))
def fresh_ranks(request):
    yield from start_ranks(request.param)


@pytest.fixture(scope="module")
def pair():
    yield from start_ranks("shm-2")


@settings(max_examples=8)
@given(data=st.data())
def test_round_trip_equals_the_dense_reference(ranks, data):
    token_counts = st.sampled_from([33, 0, 1, 5, 32, 70])
    routing = st.builds(
        Routing,
        token_counts=st.tuples(*[token_counts] * ranks.size),
        local_expert_count=st.sampled_from([4, 1, 7]),
        topk=st.sampled_from([3, 1, 8]),
        hidden=st.sampled_from([40, 1, 13, 1024]),
        dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
        id_dtype=st.sampled_from(["int32", "int64"]),
        weight_dtype=st.sampled_from(["float32", "float16", "float64", "bfloat16"]),
        skew=st.sampled_from([0, 3, 200]),
        seed=st.integers(0, 1000),
    )
    reference.get_dtype("bfloat16")
    ranks.run(lambda ctx, routing: check_round_trip(ctx.group, routing), data.draw(routing))


def test_rows_longer_than_a_chunk(fresh_ranks):
    routing = Routing((3, 2, 0)[: fresh_ranks.size], 2, 2, hidden=270_001, max_token_count=3)
    fresh_ranks.run(lambda ctx: check_round_trip(ctx.group, routing))


def test_strided_fp8_rows_travel_with_their_scales(fresh_ranks):
    routing = Routing((70, 9, 40)[: fresh_ranks.size], hidden=4200, dtype="float32")

    def quantize(x):
        return x.view(reference.get_dtype("float8_e4m3fn"))[:, 1::4]

    def check_rank(ctx):
        x, ids, _ = routing.make_inputs(ctx.rank)
        with use_native_group(ctx.group) as group:
            arrays = quantize(x), np.asfortranarray(ids), x[:, :33]
            x, ids, scales = (to_device(group, array) for array in arrays)
            dispatched = group.dispatch_tokens(x, ids, routing.expert_count, 70, scales=scales)
            tokens, scales = to_numpy(dispatched.tokens), to_numpy(dispatched.scales)
            counts = to_numpy(dispatched.token_counts)
        for index, count in enumerate(counts):
            expected = routing.get_expert_rows(4 * ctx.rank + index)
            assert tokens[index, :count].tobytes() == quantize(expected).tobytes()
            assert scales[index, :count].tobytes() == expected[:, :33].tobytes()

    fresh_ranks.run(check_rank)


@pytest.mark.parametrize(
    ("token_count", "expert", "message"),
    [
        (5, 0, "rank 1 dispatched 5 tokens, but max_tokens_per_rank=4"),
        (2, 6, "rank 1's topk_ids contain 6, but num_experts=6"),
        (2, -2, "rank 1's topk_ids contain -2,"),
        (2, 2**32, f"rank 1's topk_ids contain {2**32},"),
    ],
)
def test_invalid_routing_is_an_error_on_all_ranks(fresh_ranks, token_count, expert, message):
    def dispatch(ctx):
        ids = np.zeros((token_count if ctx.rank == 1 else 1, 2), np.int64)
        ids[-1, 1] = expert if ctx.rank == 1 else 0
        with use_native_group(ctx.group) as group:
            x = to_device(group, np.ones((len(ids), 8), np.float32))
            dispatched = group.dispatch_tokens(x, to_device(group, ids), 6, 4)
            assert not to_numpy(dispatched.token_counts).any()
            group.check()

    for error in fresh_ranks.try_run(dispatch):
        assert isinstance(error, MismatchError), error
        assert message in str(error)


def test_combining_different_dispatches_is_an_error(fresh_ranks):
    def combine(ctx):
        with use_native_group(ctx.group) as group:
            x, ids = (to_device(group, np.ones((2, 4), dtype)) for dtype in ("float32", "int32"))
            dispatched = [group.dispatch_tokens(x, ids, 6, 4) for _ in range(2)][ctx.rank == 1]
            assert np.isnan(to_numpy(group.combine_tokens(dispatched.tokens, dispatched, x))).all()
            group.check()

    for error in fresh_ranks.try_run(combine):
        assert isinstance(error, MismatchError), error
        assert "the same dispatch_tokens" in str(error)


def test_different_limits_are_a_mismatch():
    with spawn_local_ranks(2) as ranks:
        ranks.start_group()
        x, ids = np.ones((1, 4), np.float32), np.ones((1, 2), np.int32)
        for error in ranks.try_run(lambda ctx: ctx.group.dispatch_tokens(x, ids, 4, 8 + ctx.rank)):
            assert isinstance(error, MismatchError)
            assert "max_tokens_per_rank=8" in str(error)
            assert "max_tokens_per_rank=9" in str(error)


def test_invalid_arguments_leave_the_group_usable(pair):
    def check_rank(ctx):
        group, x, ids = ctx.group, np.ones((3, 4), np.float32), np.zeros((3, 2), np.int32)
        result = group.dispatch_tokens(x, ids, 4, 3)
        dispatch, combine, tokens = group.dispatch_tokens, group.combine_tokens, result.tokens
        for message, call in {
            "expected (tokens, hidden)": lambda: dispatch(x[0], ids, 4, 3),
            "a row for each token": lambda: dispatch(x, ids[:2], 4, 3),
            "expected int32 or int64": lambda: dispatch(x, x, 4, 3),
            "has 0 columns": lambda: dispatch(x, ids[:, :0], 4, 3),
            "multiple of the 2 ranks": lambda: dispatch(x, ids, 3, 3),
            "max_tokens_per_rank=-1": lambda: dispatch(x, ids, 4, -1),
            f"max_tokens_per_rank={2**40}": lambda: dispatch(x, ids, 4, 2**40),
            "scales has shape": lambda: dispatch(x, ids, 4, 3, scales=x[0]),
            "differed in num_experts": lambda: dispatch(x, ids, 4, 5, out=result),
            "out overlaps": lambda: dispatch(tokens[0, :3], ids, 4, 3, out=result),
            "result of dispatch_tokens": lambda: combine(tokens, tokens, x[:, :2]),
            "like dispatched.tokens": lambda: combine(tokens[:1], result, x[:, :2]),
            "but topk_ids had 2": lambda: combine(tokens, result, x),
            "topk_weights has dtype": lambda: combine(tokens, result, ids),
            "expert_outputs has dtype": lambda: combine(tokens.view("i4"), result, x[:, :2]),
        }.items():
            with pytest.raises(ArgumentError) as caught:
                call()
            assert message in str(caught.value)
        check_round_trip(group, Routing((3, 4)))

    pair.run(check_rank)


def test_a_token_crosses_a_link_once(pair):
    def count_bytes(ctx):
        x = np.ones((16, 1024), np.float32)
        ids = np.tile(np.arange(8), (16, 1))
        ids[8:] = -1
        before = ctx.group.stats()["links"][0]["bytes_sent"]
        dispatched = ctx.group.dispatch_tokens(x, ids, 8, 16)
        ctx.group.combine_tokens(dispatched.tokens, dispatched, x[:, :8])
        return ctx.group.stats()["links"][0]["bytes_sent"] - before

    for byte_count in pair.run(count_bytes):
        assert 0 < byte_count - 2 * 8 * 4096 < 2048


def test_results_that_are_referenced_keep_their_memory(pair):
    def check_rank(ctx):
        import torch

        def dispatch(value):
            x = torch.full((8, 2048), value, dtype=torch.bfloat16)
            return ctx.group.dispatch_tokens(x, torch.tensor([[0, 2]] * 8), 4, 8)

        rows = [dispatch(value).tokens[0] for value in range(10)]
        assert [row.unique().tolist() for row in rows] == [[value] for value in range(10)]
        addresses = {row.data_ptr() for row in rows}
        del rows
        dispatched = dispatch(3)
        assert dispatched.tokens.data_ptr() in addresses
        y = ctx.group.combine_tokens(dispatched.tokens, dispatched, torch.full((8, 2), 2.0))
        assert y.unique().tolist() == [12]

    pair.run(check_rank)


def test_replays_follow_new_routing(gpu):
    def replay_routings(ctx):
        routing = Routing((70, 20, 1), hidden=1024)
        with use_native_group(ctx.group) as group, np.errstate(all="ignore"):
            inputs = x, ids, weights = list(map(cuda.Tensor, routing.make_inputs(ctx.rank)))
            dispatched = group.dispatch_tokens(x, ids, 12, 70)
            outputs = dispatched.tokens.new_empty(dispatched.tokens.array.shape)
            y = group.combine_tokens(outputs, dispatched, weights)
            dispatch = cuda.capture_graph(
                lambda: group.dispatch_tokens(x, ids, 12, 70, out=dispatched)
            )
            combine = cuda.capture_graph(
                lambda: group.combine_tokens(outputs, dispatched, weights, out=y)
            )
            for seed, skew in enumerate([200, 0, 3]):
                routing = dataclasses.replace(routing, seed=seed + 1, skew=skew)
                for tensor, values in zip(inputs, routing.make_inputs(ctx.rank), strict=True):
                    tensor.set(values)
                dispatch()
                outputs.set(check_dispatched(routing, ctx.rank, dispatched))
                combine()
                assert y.get().tobytes() == routing.compute_combined(ctx.rank).tobytes()

    with spawn_local_ranks(3) as ranks:
        ranks.start_group(gpu=gpu, transport="tcp")
        ranks.run(replay_routings)


def test_regrouping_frees_the_rows_and_spares_another_group():
    def count_mapped_bytes():
        with open("/proc/self/statm") as statm:  # noqa: PTH123
            return int(statm.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")

    def start_groups(ctx):
        import allrail

        ctx.other_group = allrail.Group(ctx.rank, ctx.size, ctx.exchange)
        ctx.start_group()
        check_round_trip(ctx.group, Routing((5, 6, 7)))
        x, ids = np.ones((1, 2**18), np.float32), np.zeros((1, 1), np.int32)
        ctx.group.dispatch_tokens(x, ids, 3, 1024)

    def regroup(ctx):
        x, ids = np.ones((1, 4), np.float32), np.zeros((1, 1), np.int32)
        stale = ctx.group.dispatch_tokens(x, ids, 3, 1)
        before = count_mapped_bytes()
        if ctx.rank == 2:
            ctx.group.close()
        else:
            ctx.wait_until(lambda: ctx.group.stats()["lost"])
            ctx.group = ctx.group.regroup()
            check_round_trip(ctx.group, Routing((8, 9)))
            with pytest.raises(ArgumentError, match="another group"):
                ctx.group.combine_tokens(stale.tokens, stale, x[:, :1])
        assert before - count_mapped_bytes() > 2**31
        check_round_trip(ctx.other_group, Routing((5, 6, 7)))

    with spawn_local_ranks(3) as ranks:
        ranks.run(start_groups)
        ranks.run(regroup)
