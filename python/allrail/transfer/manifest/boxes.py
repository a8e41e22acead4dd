"""The position of a rank's tensor in a global tensor, and arithmetic on such boxes."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from allrail.errors import ArgumentError

type Dims = tuple[int, ...]
type Bounds = tuple[Dims, Dims]  # The inclusive lower and exclusive upper indices.


@dataclass(frozen=True)
class Box:
    """Declares that a tensor is the region at `offset` of a global tensor of `shape`.

    `name` is the global tensor's name, if it differs. A fused tensor has several boxes, each of
    which covers `extent` from its `start`.
    """

    shape: Sequence[int]
    offset: Sequence[int]
    name: str | None = None
    start: Sequence[int] | None = None
    extent: Sequence[int] | None = None


@dataclass(frozen=True)
class Shard:
    """Declares that a tensor is shard `rank` of `size` equal shards along `dim`.

    A fused tensor holds one shard of each of its parts. `parts` has their global lengths: a list if
    the global tensor is fused too, or a mapping by name if each part is a separate global tensor.
    """

    dim: int
    rank: int
    size: int
    parts: Sequence[int] | Mapping[str, int] | None = None


type BoxDeclaration = Box | Shard | Sequence[Box]


def normalize_boxes(declaration: BoxDeclaration, name: str, local_shape: Dims) -> list[Box]:
    """Returns boxes that have every field set and that cover the tensor exactly."""
    try:
        if isinstance(declaration, Shard):
            declaration = list(_convert_shard(declaration, local_shape))
        declared_boxes = [declaration] if isinstance(declaration, Box) else list(declaration)
        boxes = [_normalize_box(box, name, local_shape) for box in declared_boxes]
        remaining: list[Bounds] = (
            [((0,) * len(local_shape), local_shape)] if 0 not in local_shape else []
        )
        for box in boxes:
            remaining = subtract_bounds(remaining, make_bounds(box.start or (), box.extent or ()))
        if remaining or sum(math.prod(box.extent or ()) for box in boxes) != math.prod(local_shape):
            raise ValueError("they overlap, or do not cover the tensor")
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ArgumentError(f"the boxes of {name!r}, of shape {local_shape}: {error}") from None
    return boxes


def _normalize_box(box: Box, name: str, local_shape: Dims) -> Box:
    if not isinstance(box, Box) or not isinstance(box.name, str | None):
        raise TypeError("expected a Shard, a Box or a list of boxes")
    start = (0,) * len(local_shape) if box.start is None else box.start
    extent = local_shape if box.extent is None else box.extent
    shape, offset, start, extent = (
        tuple(map(operator.index, each)) for each in (box.shape, box.offset, start, extent)
    )
    if not (is_inside(offset, extent, shape) and is_inside(start, extent, local_shape)):
        raise ValueError(
            f"extent={extent} from start={start} does not fit at offset={offset} of shape={shape}"
        )
    return Box(shape, offset, box.name or name, start, extent)


def _convert_shard(shard: Shard, local_shape: Dims) -> Iterator[Box]:
    if not -len(local_shape) <= shard.dim < len(local_shape) or not 0 <= shard.rank < shard.size:
        raise ValueError(f"there is no shard {shard.rank} of {shard.size} along dim {shard.dim}")
    dim, parts = shard.dim % len(local_shape), shard.parts or [local_shape[shard.dim] * shard.size]
    lengths = list(parts.values() if isinstance(parts, Mapping) else parts)
    if any(length % shard.size for length in lengths):
        raise ValueError(f"parts of {lengths} do not divide among {shard.size} ranks")

    origin = (0,) * len(local_shape)

    def replace_dim(value: int, dims: Dims = origin) -> Dims:
        return (*dims[:dim], value, *dims[dim + 1 :])

    part_offset = 0
    for key, length in zip(parts, lengths, strict=True):
        name = key if isinstance(key, str) else None
        shard_length = length // shard.size
        yield Box(
            replace_dim(length if name else sum(lengths), local_shape),
            replace_dim(shard.rank * shard_length + (0 if name else part_offset)),
            name,
            replace_dim(part_offset // shard.size),
            replace_dim(shard_length, local_shape),
        )
        part_offset += length


def get_dtensor_boxes(tensor: Any) -> list[Box] | None:
    """Returns None if the local tensor is not a region of the global one, as with a partial sum."""
    mesh = tensor.device_mesh
    indices = [np.arange(extent) for extent in tensor.shape]
    if (coordinates := mesh.get_coordinate()) is None:
        return None
    for placement, rank_count, rank in zip(tensor.placements, mesh.shape, coordinates, strict=True):
        if placement.is_partial():
            return None
        if not placement.is_replicate():
            groups = _split_indices(indices[placement.dim], getattr(placement, "split_factor", 1))
            indices[placement.dim] = np.concatenate(
                [_split_indices(each, rank_count)[rank] for each in groups]
            )
    if tuple(map(len, indices)) != tuple(tensor.to_local().shape):
        return None
    boxes = []
    for runs in itertools.product(*map(_find_runs, indices)):
        offset, start, extent = ([run[field] for run in runs] for field in range(3))
        boxes.append(Box(tuple(tensor.shape), offset, None, start, extent))
    return boxes


def _split_indices(indices: Any, count: int) -> list[Any]:
    """Splits as torch.chunk does, so the last chunks may be short or empty."""
    length = -(-len(indices) // count)
    return [indices[each * length :][:length] for each in range(count)]


def _find_runs(indices: Any) -> list[tuple[int, int, int]]:
    """Returns the first value, the position and the length of each run of consecutive values."""
    starts = [*np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist(), len(indices)]
    return [(int(indices[start]), start, end - start) for start, end in itertools.pairwise(starts)]


def is_inside(offset: Dims, extent: Dims, shape: Dims) -> bool:
    return len(offset) == len(extent) == len(shape) and all(
        min(start, length) >= 0 and start + length <= dim_size
        for start, length, dim_size in zip(offset, extent, shape, strict=True)
    )


def make_bounds(offset: Sequence[int], extent: Sequence[int]) -> Bounds:
    return tuple(offset), tuple(map(operator.add, offset, extent))


def subtract_indices(a: Dims, b: Dims) -> Dims:
    return tuple(map(operator.sub, a, b))


def intersect_bounds(a: Bounds, b: Bounds) -> Bounds | None:
    low, high = tuple(map(max, a[0], b[0])), tuple(map(min, a[1], b[1]))
    return (low, high) if all(map(operator.lt, low, high)) else None


def subtract_bounds(boxes: list[Bounds], removed: Bounds) -> list[Bounds]:
    remaining = []
    for box in boxes:
        if not (intersection := intersect_bounds(box, removed)):
            remaining.append(box)
            continue
        low, high = map(list, box)
        for dim, (first, last) in enumerate(zip(*intersection, strict=True)):
            if low[dim] < first:
                remaining.append((tuple(low), (*high[:dim], first, *high[dim + 1 :])))
            if last < high[dim]:
                remaining.append(((*low[:dim], last, *low[dim + 1 :]), tuple(high)))
            low[dim], high[dim] = first, last
    return remaining
