"""all_gather and reduce_scatter with `sizes`, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allrail import MismatchError
from harness import reference
from harness.ranks import spawn_local_ranks

RANK_COUNT = 3
SETTINGS = {
    "shm": {"transport": "shm"},
    "tcp": {"transport": "tcp"},
    "emulated": {"gpu": "emulated"},
    "real": {"gpu": "real"},
}


@pytest.fixture(
    scope="module", params=["shm", "tcp", "emulated", pytest.param("real", marks=pytest.mark.gpu)]
)
def ranks(request):
    with spawn_local_ranks(RANK_COUNT) as ranks:
        ranks.start_group(**SETTINGS[request.param])
        yield ranks


@settings(max_examples=20)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 7, 301]), min_size=RANK_COUNT, max_size=RANK_COUNT),
    other_extents=st.sampled_from([(), (0,), (3,), (2, 5), (1100,)]),
    dim_index=st.integers(0, 2),
    dtype=st.sampled_from(["bfloat16", "float32", "int8"]),
    op=st.sampled_from(["sum", "max", "avg"]),
)
def test_uneven_sizes_along_any_dimension(ranks, sizes, other_extents, dim_index, dtype, op):
    dim = dim_index % (len(other_extents) + 1)
    shape = (*other_extents[:dim], sum(sizes), *other_extents[dim:])

    def check_rank(ctx):
        def split_array(full_array):
            return np.split(full_array, np.cumsum(sizes)[:-1], dim)

        inputs = [reference.make_array(dtype, shape, rank) for rank in range(RANK_COUNT)]
        expected = reference.reduce_arrays(inputs, op)
        part = ctx.group.reduce_scatter(inputs[ctx.rank], dim - len(shape), op, sizes=sizes)
        full_array = ctx.group.all_gather(part, dim, sizes=sizes)
        for actual, expected_array in (
            (part, split_array(expected)[ctx.rank]),
            (full_array, expected),
        ):
            assert (actual.shape, actual.tobytes()) == (
                expected_array.shape,
                expected_array.tobytes(),
            )

    ranks.run(check_rank)


@pytest.mark.parametrize("shift", [0, 1], ids=["own_part", "overlapping"])
def test_part_may_overlap_the_full_array(ranks, shift):
    sizes = [100_000, 3, 50_001]

    def check_rank(ctx):
        full_array = np.arange(sum(sizes) + 1)
        start = sum(sizes[: ctx.rank]) + shift
        part = full_array[start : start + sizes[ctx.rank]]
        part[:] = ctx.group.reduce_scatter(full_array[:-1], sizes=sizes, out=part)
        result = ctx.group.all_gather(part, sizes=sizes, out=full_array[:-1])
        np.testing.assert_array_equal(result, 3 * np.arange(sum(sizes)))

    ranks.run(check_rank)


def test_equal_sizes_match_a_rank_that_omits_sizes(ranks):
    def gather_ranks(ctx):
        return ctx.group.all_gather(
            np.array([ctx.rank]), sizes=[1] * 3 if ctx.rank else None
        ).tolist()

    assert ranks.run(gather_ranks) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("name", ["shm", "emulated"])
def test_different_sizes_are_a_mismatch(name):
    with spawn_local_ranks(2) as ranks:
        ranks.start_group(**SETTINGS[name])
        for error in ranks.try_run(
            lambda ctx: ctx.group.reduce_scatter(np.ones(4), sizes=[[1, 3], [3, 1]][ctx.rank])
        ):
            assert isinstance(error, MismatchError)
            assert "sizes with fingerprint" in str(error)
