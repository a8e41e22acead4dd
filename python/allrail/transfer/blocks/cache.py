"""A KV cache as an array of blocks, each of which is the same segments at a fixed stride."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from allrail import _core
from allrail.errors import AllrailError, ArgumentError
from allrail.transfer.client.target import Target
from allrail.transfer.manifest.compare import find_view_mismatch
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.manifest.schema import Manifest, View
from allrail.transfer.model.table import TensorAddress, TensorTable, compute_byte_layout

MAX_SEGMENT_COUNT = 1 << 16
_MAX_REQUEST_NAME_LENGTH = 1024


def compute_offer_id(request: object) -> int:
    if not isinstance(request, str) or not 0 < len(request) <= _MAX_REQUEST_NAME_LENGTH:
        raise ArgumentError(
            f"request must be a string of 1 to {_MAX_REQUEST_NAME_LENGTH} characters"
        )
    text = request.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


class SourceKey(NamedTuple):
    """Identifies a reader's connection."""

    addresses: str  # Of one node, separated by commas.
    shard: tuple[int, int] | None = None  # The source's rank and size, for a ShardedCache.


class BlockTarget(Target):
    """The memory that one connection fills."""

    compares_sources = False  # All addresses in a fetch belong to one node.
    content: _core.SegmentList

    def bind_source(self, manifest: Manifest) -> None:
        """Called once, with the manifest of the connected source, before `content` is used."""


def add_segments(
    content: _core.SegmentList,
    run: TensorAddress,
    dims: Sequence[tuple[int, int]],
    block_stride: int,
    segment_count: int,
) -> int:
    """Appends a copy of the contiguous `run` at each index of `dims`, the extents and strides.

    `segment_count` is the number of segments in `content`. Returns the new number.
    """
    segment_count += math.prod(extent for extent, _ in dims)
    if segment_count > MAX_SEGMENT_COUNT:
        raise ArgumentError(f"a block has more than the limit of {MAX_SEGMENT_COUNT} segments")
    for offsets in itertools.product(
        *(range(0, extent * stride, stride) for extent, stride in dims)
    ):
        content.add_memory(
            run.address + sum(offsets), run.element_size, (), run.on_gpu, block_stride
        )
    return segment_count


class BlockCache(BlockTarget):
    """A cache to publish or to fetch into. The two sides may differ only in `block_count`."""

    def __init__(self, identity: Identity, tensors: Any, dim: int, *, writable: bool) -> None:
        self.table = table = TensorTable(identity, tensors, None, writable=writable)
        table.release_model()
        self.identity = table.identity
        if identity.kind != "kv":
            raise ArgumentError(f"a cache's identity has kind='kv', not {identity.kind!r}")
        self.offers = _core.OfferTable()
        self.content = _core.SegmentList(table.device)
        self.views: list[View] = []
        self.block_count = 0
        self._describe_blocks(dim)

    def _describe_blocks(self, dim: int) -> None:
        """Fills `views`, `content` and `block_count`."""
        table, segment_count = self.table, 0
        storages: dict[object, int] = {}  # Layers may share one tensor.
        for view, location in zip(table.views, table.addresses, strict=True):
            block, block_stride = self._get_first_block(view, dim)
            key = (location.address, view.shape, view.strides)
            if key not in storages:
                storages[key] = len(storages)
                layout = compute_byte_layout(block, location)
                run = TensorAddress(layout.low, layout.run_size, layout.on_gpu)
                segment_count = add_segments(
                    self.content, run, layout.dims, block_stride, segment_count
                )
            # Strides depend on the number of blocks, and their order does not.
            sorted_strides = sorted(block.strides, key=abs)
            order = tuple(
                (sorted_strides.index(each) + 1) * int(np.sign(each)) for each in block.strides
            )
            self.views.append(replace(block, strides=order, storage=storages[key]))

    def _get_first_block(self, view: View, dim: int) -> tuple[View, int]:
        shape, strides = list(view.shape), list(view.strides)
        if not isinstance(dim, int) or not -len(shape) <= dim < len(shape) or 0 in shape:
            raise ArgumentError(f"{view.name!r}, of shape {view.shape}, has no blocks on dim={dim}")
        count, block_stride = shape.pop(dim), strides.pop(dim)
        if count > 1 and not block_stride:
            raise ArgumentError(f"the blocks of {view.name!r} share memory, as after expand()")
        if count >> 32 or count != (self.block_count or count):
            raise ArgumentError(
                f"{view.name!r} has {count} blocks on dim={dim}, and the others {self.block_count}"
            )
        self.block_count = count
        return replace(view, shape=tuple(shape), strides=tuple(strides)), block_stride

    def make_target(self, source: SourceKey) -> BlockTarget:
        return self

    def get_block_count(self, section_index: int) -> int:
        return self.block_count

    def pack_offer(self, blocks: Any) -> list[bytes]:
        """Returns the validated block indices of each section."""
        return [self.validate_indices(blocks).tobytes()]

    def validate_indices(
        self, blocks: Any, section_index: int = 0
    ) -> "np.ndarray[Any, np.dtype[np.uint32]]":
        block_count = self.get_block_count(section_index)
        try:
            indices = np.asarray(blocks.cpu() if hasattr(blocks, "cpu") else blocks)
        except (TypeError, ValueError):
            indices = np.empty(())
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise ArgumentError("blocks must be a list of integers")
        if indices.size and not 0 <= indices.min() <= indices.max() < block_count:
            invalid_index = indices.min() if indices.min() < 0 else indices.max()
            raise ArgumentError(
                f"there is no block {invalid_index} in a cache of {block_count} blocks"
            )
        return indices.astype(np.uint32)

    def find_move_error(self) -> str:
        """Returns an error message if a tensor no longer uses the memory that transfers access."""
        name = self.table.pins.find_moved()
        return (
            f"the cache tensor {name!r} was given new memory. Close this block source or reader,"
            " and create another"
            if name
            else ""
        )

    def check_not_moved(self) -> None:
        if error := self.find_move_error():
            raise AllrailError(error)

    def build_manifest(self) -> Manifest:
        return Manifest(self.identity, self.views, {}, 0, b"", [], self.block_count)

    def find_rejection_reason(self, manifest: Manifest) -> str:
        if reason := manifest.find_incompatibility(self.identity, is_live_cache=True):
            return reason
        mismatch = find_view_mismatch(manifest.views, self.views)
        return mismatch and f"mismatch in a block: {mismatch}. Use the same layout for both"
