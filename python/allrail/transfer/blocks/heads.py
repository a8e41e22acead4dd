"""Maps the heads of one tensor-parallel size to those of another.

The ranks of a size hold a tensor's heads in order. If there are more ranks than heads, consecutive
ranks hold copies of one head. A tensor that every rank holds whole is the case of a single head.
"""

import math
from typing import NamedTuple


class HeadShard(NamedTuple):
    rank: int
    size: int
    head_count: int  # Of each rank.


class HeadRange(NamedTuple):
    local_start: int
    remote_start: int
    head_count: int


def list_overlapping_ranks(rank: int, size: int, remote_size: int) -> range:
    """Returns the remote ranks that may have heads of `rank`. The relation is symmetric."""
    return range(rank * remote_size // size, -(-(rank + 1) * remote_size // size))


def map_heads(local: HeadShard, remote: HeadShard) -> HeadRange | None:
    """Returns the heads that `local` takes from `remote`, which may be none.

    Over all remote ranks, each local head is taken once. Returns None if the head counts cannot
    come from one tensor.
    """
    # Copies are made of units, which are single heads or, in recurrent state, groups of channels.
    unit = math.gcd(local.head_count, remote.head_count)
    local_units, remote_units = local.head_count // unit, remote.head_count // unit
    local_total, remote_total = local_units * local.size, remote_units * remote.size
    if local_total != remote_total:
        (smaller_total, smaller_units), (larger_total, larger_units) = sorted(
            [(local_total, local_units), (remote_total, remote_units)]
        )
        if larger_units != 1 or (smaller_units != 1 and larger_total % smaller_total):
            return None
    pairs = []
    for index in range(local_units):
        position = (local.rank * local_units + index) * remote_total // local_total
        if position // remote_units == remote.rank:
            pairs.append((index, position % remote_units))
    local_start, remote_start = pairs[0] if pairs else (0, 0)
    return HeadRange(local_start * unit, remote_start * unit, len(pairs) * unit)
