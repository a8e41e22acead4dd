"""Large copies on one host, which read the peers' memory where the kernel permits it."""

import os

import numpy as np
import pytest

from harness.capabilities import require_capability
from harness.ranks import spawn_local_ranks

PART_SIZE = (16 << 20) + 3
ROUND_BYTES = 56 + 32  # A header and a record.


def count_rounds(ctx, name, strided_rank=None):
    """Check one call, and return how many rounds of direct reads it sent besides its data."""

    def make_input(rank):
        return np.repeat(np.arange(251, dtype=np.uint8) + rank, part_count * PART_SIZE // 251 + 1)[
            : part_count * PART_SIZE
        ]

    def get_bytes_sent():
        return ctx.group.stats()["links"][0]["bytes_sent"]

    part_count = ctx.size if name == "all_to_all" else 1
    parts = [np.split(make_input(rank), part_count)[ctx.rank % part_count] for rank in range(3)]
    x, before = make_input(ctx.rank), get_bytes_sent()
    result = getattr(ctx.group, name)(np.repeat(x, 2)[::2] if ctx.rank == strided_rank else x)
    assert np.array_equal(result, np.concatenate(parts))
    return (get_bytes_sent() - before - PART_SIZE) // ROUND_BYTES


@pytest.fixture
def ranks():
    require_capability(os.geteuid() == 0, "root, to read other processes' memory")
    with spawn_local_ranks(3) as ranks:
        ranks.start_group(transport="shm")
        yield ranks


@pytest.mark.parametrize("name", ["all_gather", "all_to_all"])
def test_a_strided_input_makes_only_that_call_use_the_slots(ranks, name):
    assert ranks.run(count_rounds, name, 1) == [1] * 3
    assert ranks.run(count_rounds, name) == [3] * 3


def test_denied_access_makes_all_later_calls_use_the_slots(ranks):
    ranks.run(lambda ctx: os.setuid(65534), on=[2])
    assert ranks.run(count_rounds, "all_gather") == [2] * 3
    assert ranks.run(count_rounds, "all_gather") == [0] * 3
