"""One rank's shard of a KV cache, for readers whose ranks hold other heads and other layers.

Every tensor is [blocks, heads, ...]. The tensors are divided into sections, each with its own block
indices. When a reader connects, it requests the heads that it needs of each tensor that both have.
The bytes of a slice are sent in the source's memory order, whatever the reader's order is.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from allrail import _core
from allrail.errors import ArgumentError
from allrail.transfer.blocks.cache import BlockCache, BlockTarget, SourceKey, add_segments
from allrail.transfer.blocks.heads import HeadRange, HeadShard, map_heads
from allrail.transfer.lifecycle import make_lock
from allrail.transfer.manifest.identity import Identity, get_rank_and_size
from allrail.transfer.manifest.schema import Manifest, Part, SliceRequest, View
from allrail.transfer.model.table import TensorAddress

_MAX_RECORDED_SOURCE_COUNT = 4096


class ShardedCache(BlockCache):
    """`identity` has the tensor-parallel rank and size. A view's `storage` is its section."""

    parts: list[Part]

    def __init__(
        self, identity: Identity, sections: Sequence[Mapping[str, Any]], *, writable: bool
    ) -> None:
        self.parts = []  # A live cache has no digests.
        self._section_indices = {
            name: index for index, tensors in enumerate(sections) for name in tensors
        }
        self._block_counts = [1 << 32] * len(sections)
        self._lock = make_lock()
        # The number of heads of each tensor that a source provided when it last connected.
        self._provided_heads: dict[SourceKey, Counter[str]] = {}
        self._complete_source_lists: set[tuple[SourceKey, ...]] = set()
        tensors = {name: tensor for section in sections for name, tensor in section.items()}
        super().__init__(identity, tensors, 0, writable=writable)

    def _describe_blocks(self, dim: int) -> None:
        for view in self.table.views:
            if len(view.shape) < 2 or 0 in view.shape:
                raise ArgumentError(
                    f"{view.name!r} has shape {view.shape}: expected [blocks, heads, ...]"
                )
            self.block_count = max(self.block_count, view.shape[0])
            section_index = self._section_indices[view.name]
            self._block_counts[section_index] = min(
                self._block_counts[section_index], view.shape[0]
            )
            self.views.append(
                replace(view, shape=view.shape[1:], strides=view.strides[1:], storage=section_index)
            )
        self._block_bytes = sum(
            math.prod(view.shape) * location.element_size
            for view, location in zip(self.views, self.table.addresses, strict=True)
        )

    def get_block_count(self, section_index: int) -> int:
        return self._block_counts[section_index]

    def pack_offer(self, blocks: Any) -> list[bytes]:
        """`blocks` has a list of indices for each section."""
        return [self.validate_indices(each, index).tobytes() for index, each in enumerate(blocks)]

    def add_heads(
        self,
        content: _core.SegmentList,
        view_index: int,
        heads: range,
        source_view: View,
        segment_count: int,
    ) -> int:
        """Appends `heads` in the memory order of `source_view`. Returns as `add_segments` does."""
        view, location = self.views[view_index], self.table.addresses[view_index]
        extents = (len(heads), *view.shape[1:])
        order = sorted(range(len(extents)), key=lambda dim: -source_view.strides[dim])
        dims = [(extents[dim], view.strides[dim]) for dim in order if extents[dim] > 1]
        run_size = location.element_size
        while dims and dims[-1][1] == run_size:
            run_size *= dims.pop()[0]
        address = location.address + heads.start * view.strides[0]
        content.start_section(view.storage)
        block_stride = self.table.views[view_index].strides[0]
        run = TensorAddress(address, run_size, location.on_gpu)
        return add_segments(content, run, dims, block_stride, segment_count)

    # The source's side, which `Publication` calls.
    def make_content(self) -> _core.SegmentList:
        return _core.SegmentList(self.table.device)

    def add_slice(self, content: _core.SegmentList, request: SliceRequest) -> tuple[int, int]:
        view = self.views[request.part_index] if 0 <= request.part_index < len(self.views) else None
        heads = (
            range(request.start[0], request.start[0] + request.extent[0])
            if request.start and request.extent
            else range(0)
        )
        if (
            not (view and 0 <= heads.start < heads.stop <= view.shape[0])
            or request != _request_heads(request.part_index, view, heads)
            or content.size >= self._block_bytes
        ):
            raise ArgumentError(f"{request} is not a range of the heads of a cache tensor")
        self.add_heads(content, request.part_index, heads, view, 0)
        return 0, 0  # There is no published digest to compare with.

    # The reader's side.
    def make_target(self, source: SourceKey) -> BlockTarget:
        return _ShardTarget(self, source)

    def record_provided_heads(self, source: SourceKey, head_counts: Counter[str]) -> None:
        with self._lock:
            self._complete_source_lists.clear()
            self._provided_heads.pop(source, None)
            self._provided_heads[source] = head_counts
            if len(self._provided_heads) > _MAX_RECORDED_SOURCE_COUNT:
                del self._provided_heads[next(iter(self._provided_heads))]

    def find_coverage_error(self, sources: Iterable[SourceKey]) -> str:
        """After a fetch from `sources`, describes a tensor that they did not fill exactly once."""
        sources = tuple(sources)
        with self._lock:
            if sources in self._complete_source_lists:
                return ""
            provided: Counter[str] = Counter()
            for source in sources:
                provided.update(self._provided_heads.get(source))
            for view in self.views:
                if provided[view.name] != view.shape[0]:
                    return (
                        f"the sources provide {provided[view.name]} of the {view.shape[0]} heads of"
                        f" {view.name!r}"
                    )
            self._complete_source_lists.add(sources)
            return ""


def _request_heads(view_index: int, view: View, heads: range) -> SliceRequest:
    start = (heads.start, *(0 for _ in view.shape[1:]))
    return SliceRequest(view_index, start, (len(heads), *view.shape[1:]))


class _ShardTarget(BlockTarget):
    """The heads of a cache that one source provides."""

    def __init__(self, cache: ShardedCache, source: SourceKey) -> None:
        assert source.shard
        self._cache, self._source = cache, source
        self.identity = dataclasses.replace(
            cache.identity, rank=source.shard[0], size=source.shard[1]
        )
        self.content = cache.make_content()

    def find_rejection_reason(self, manifest: Manifest) -> str:
        if reason := manifest.find_incompatibility(self.identity, is_live_cache=True):
            return reason
        try:
            self._match_views(manifest)
        except ArgumentError as error:
            return str(error)
        return ""

    def list_slice_requests(self, manifest: Manifest) -> list[SliceRequest]:
        return [
            _request_heads(
                index,
                manifest.views[index],
                range(heads.remote_start, heads.remote_start + heads.head_count),
            )
            for _, index, heads in self._match_views(manifest)
        ]

    def bind_source(self, manifest: Manifest) -> None:
        head_counts: Counter[str] = Counter()
        segment_count = 0
        for index, remote_index, heads in self._match_views(manifest):
            view = manifest.views[remote_index]
            local_heads = range(heads.local_start, heads.local_start + heads.head_count)
            segment_count = self._cache.add_heads(
                self.content, index, local_heads, view, segment_count
            )
            head_counts[view.name] = heads.head_count
        self._cache.record_provided_heads(self._source, head_counts)

    def _match_views(self, manifest: Manifest) -> list[tuple[int, int, HeadRange]]:
        """Returns the local index, remote index and heads of each slice, in order of section."""
        remote_indices = {view.name: index for index, view in enumerate(manifest.views)}
        matches = []
        for index, view in sorted(enumerate(self._cache.views), key=lambda each: each[1].storage):
            if (remote_index := remote_indices.get(view.name)) is None:
                continue
            heads = self._match_view(view, manifest.views[remote_index])
            if heads.head_count:
                matches.append((index, remote_index, heads))
        return matches

    def _match_view(self, local: View, remote: View) -> HeadRange:
        for field, label in (("dtype", "dtype"), ("storage", "cache group")):
            if getattr(remote, field) != getattr(local, field):
                raise ArgumentError(
                    f"{local.name!r} has {label} {getattr(remote, field)} at the source and"
                    f" {getattr(local, field)} here"
                )
        is_comparable = (
            len(remote.shape) == len(remote.strides) == len(local.shape)
            and remote.shape[1:] == local.shape[1:]
            and remote.shape[0] > 0
        )
        heads = is_comparable and map_heads(
            HeadShard(*get_rank_and_size(self._cache.identity), local.shape[0]),
            HeadShard(*get_rank_and_size(self.identity), remote.shape[0]),
        )
        if not heads:
            raise ArgumentError(
                f"a block of {local.name!r} has shape {remote.shape} at the source, with"
                f" TP={self.identity.size}, and {local.shape} here, with"
                f" TP={self._cache.identity.size}. Use the same block size and TP size for both"
            )
        return heads
