"""Expresses a copy from a strided view of a contiguous tensor as copies of that tensor's boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_BOX_COUNT = 1024  # For one copy.


class Dim(NamedTuple):
    """One dimension of a copy. Strides and offsets in this module count elements."""

    extent: int
    source_stride: int
    target_stride: int


class BoxCopy(NamedTuple):
    start: tuple[int, ...]  # In the source. The other tuples have the same length.
    extent: tuple[int, ...]
    target_offset: int
    target_strides: tuple[int, ...]


class TooManyBoxesError(Exception):
    """The copy needs more than MAX_BOX_COUNT boxes."""


def get_contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def split_into_boxes(
    shape: Sequence[int], source_offset: int, target_offset: int, dims: Sequence[Dim]
) -> list[BoxCopy]:
    """`shape` is that of the contiguous source. The copy must have at least one element."""
    boxes: list[BoxCopy] = []
    strides, merged_dims = get_contiguous_strides(shape), _merge_dims(dims)

    def add_boxes(source_offset: int, target_offset: int, dims: list[Dim]) -> None:
        start = [
            source_offset // stride % size for stride, size in zip(strides, shape, strict=True)
        ]
        extent, target_strides = [1] * len(shape), [0] * len(shape)
        for index, dim in enumerate(dims):
            if not _fit_dim(dim, shape, strides, start, extent, target_strides):
                if len(boxes) + dim.extent > MAX_BOX_COUNT:
                    raise TooManyBoxesError
                for step in range(dim.extent):
                    add_boxes(
                        source_offset + step * dim.source_stride,
                        target_offset + step * dim.target_stride,
                        dims[:index] + dims[index + 1 :],
                    )
                return
        boxes.append(BoxCopy(tuple(start), tuple(extent), target_offset, tuple(target_strides)))

    add_boxes(source_offset, target_offset, merged_dims)
    return boxes


def _merge_dims(dims: Sequence[Dim]) -> list[Dim]:
    """Sorts by source stride, and merges neighbours that are contiguous on both sides."""
    merged: list[Dim] = []
    for dim in sorted((each for each in dims if each.extent > 1), key=lambda each: each[1]):
        if merged and dim[1:] == tuple(merged[-1].extent * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * dim.extent)
        else:
            merged.append(dim)
    return merged


def _fit_dim(
    dim: Dim,
    shape: Sequence[int],
    strides: list[int],
    start: list[int],
    extent: list[int],
    target_strides: list[int],
) -> bool:
    """Stores `dim` in unused axes of `extent` and `target_strides`, if it spans a box there."""
    remaining, source_stride, target_stride = dim
    for axis in reversed(range(len(shape))):
        if strides[axis] != source_stride or shape[axis] == 1:
            continue
        fits = start[axis] + remaining <= shape[axis]
        if extent[axis] > 1 or not (fits or (start[axis] == 0 and remaining % shape[axis] == 0)):
            return False
        extent[axis], target_strides[axis] = min(remaining, shape[axis]), target_stride
        if fits:
            return True
        remaining //= shape[axis]
        source_stride *= shape[axis]
        target_stride *= shape[axis]
    return False
