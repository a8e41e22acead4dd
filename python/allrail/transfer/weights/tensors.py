"""A model's tensors as storages and views, and as one sequence of bytes.

Tensors whose address ranges overlap form a storage, however they were allocated. The content has
only bytes that a tensor covers, so the gaps of a strided tensor are neither sent nor written.
"""

import operator
from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from operator import attrgetter
from typing import Any

from allrail import _core
from allrail.errors import ArgumentError
from allrail.transfer.client.target import Target
from allrail.transfer.manifest.boxes import BoxDeclaration, get_dtensor_boxes, normalize_boxes
from allrail.transfer.manifest.compare import find_view_mismatch
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.manifest.schema import (
    Manifest,
    Part,
    SliceRequest,
    get_byte_range,
    list_parts,
)
from allrail.transfer.model.collect import SkipPredicate
from allrail.transfer.model.table import ByteLayout, TensorTable
from allrail.transfer.weights.slices import SlicedTarget
from allrail.transfer.weights.state_dict import name_checkpoint_parts

BoxDeclarations = Mapping[str, BoxDeclaration]


def _group_by_storage(layouts: list[ByteLayout]) -> list[list[ByteLayout]]:
    """Sorts the storages by their first tensor name, which does not depend on addresses."""
    storages: list[list[ByteLayout]] = []
    end = (False, 0)
    for layout in sorted(layouts, key=attrgetter("on_gpu", "low")):
        if (layout.on_gpu, layout.low) >= end:
            storages.append([])
        storages[-1].append(layout)
        end = max(end, (layout.on_gpu, layout.high))
    return sorted(storages, key=lambda storage: min(layout.view.name for layout in storage))


def _list_segments(storage: list[ByteLayout]) -> list[tuple[int, int, tuple[tuple[int, int], ...]]]:
    """Returns the storage's contiguous ranges, then the strided tensors that extend past them."""
    if len(storage) == 1:
        return [(storage[0].low, storage[0].run_size, storage[0].dims)]
    starts: list[int] = []
    ends: list[int] = []
    for layout in (layout for layout in storage if not layout.dims):
        if not ends or layout.low > ends[-1]:
            starts.append(layout.low)
            ends.append(layout.high)
        ends[-1] = max(ends[-1], layout.high)
    strided = {
        (layout.low, layout.run_size, layout.dims)
        for layout in storage
        if layout.dims
        and not ((index := bisect_right(starts, layout.low)) and layout.high <= ends[index - 1])
    }
    return [(low, high - low, ()) for low, high in zip(starts, ends, strict=True)] + sorted(strided)


def _list_declared_parts(table: TensorTable, boxes: BoxDeclarations) -> list[Part] | None:
    """Returns None if the position of a DTensor's local tensor is undefined."""
    if not isinstance(boxes, Mapping):
        raise ArgumentError("boxes must map names of tensors to a Shard, a Box or a list of boxes")
    if unknown := boxes.keys() - table.state.tensors.keys():
        raise ArgumentError(
            f"boxes has the key {next(iter(unknown))!r}, which is not a tensor of the model"
        )
    parts = []
    for index, view in enumerate(table.views if boxes or table.state.dtensors else ()):
        declaration = boxes.get(view.name)
        if declaration is None and view.name in table.state.dtensors:
            declaration = get_dtensor_boxes(table.state.dtensors[view.name])
            if declaration is None:
                return None
        for box in (
            () if declaration is None else normalize_boxes(declaration, view.name, view.shape)
        ):
            byte_offset = sum(map(operator.mul, box.start or (), view.strides))
            shape, offset, extent = map(tuple, (box.shape, box.offset, box.extent or ()))
            name = box.name or view.name
            parts.append(
                Part(name, view.dtype, shape, offset, extent, index, byte_offset, view.strides)
            )
    return parts


class ModelTensors(Target):
    """A snapshot of a model's tensor addresses, to publish or pull into. It pins their memory."""

    offers = None

    def __init__(
        self,
        identity: Identity,
        model: Any,
        skip: SkipPredicate | None,
        boxes: BoxDeclarations | None = None,
        *,
        writable: bool,
    ) -> None:
        self._table = table = TensorTable(identity, model, skip, writable=writable)
        is_checkpoint = writable and identity.kind == "checkpoint"
        self._module = model if is_checkpoint and not isinstance(model, Mapping) else None
        self._skip = skip
        self.identity, self.views = table.identity, table.views
        self.addresses = [location.address for location in table.addresses]
        self._parts = _list_declared_parts(table, boxes or {})
        self.has_boxes = bool(self._parts)
        self.is_sliceable = self._parts is not None and (self.has_boxes or identity.size == 1)
        layouts = table.list_byte_layouts()
        self.content = _core.SegmentList(table.device)
        # For each storage, its offset in the content and whether its bytes have no gaps.
        self._storages: list[tuple[int, bool]] = []
        for index, storage in enumerate(_group_by_storage(layouts)):
            for layout in storage:
                layout.view.storage, layout.view.offset = index, layout.address - storage[0].low
            segments = _list_segments(storage)
            if not writable:
                self._storages.append(
                    (self.content.size, len(segments) == 1 and not segments[0][2])
                )
            for low, run_size, dims in segments:
                self.content.add_memory(low, run_size, dims, storage[0].on_gpu, 0)
        if not writable:
            self._storages.append((self.content.size, False))
            table.release_model()

    def build_manifest(self) -> Manifest:
        """Reads every byte."""
        floats = {name: float(value) for name, value in sorted(self._table.state.floats.items())}
        size, digests = self.content.size, self.content.compute_digests()
        parts, constants = self._parts or [], self._table.state.constants
        return Manifest(self.identity, self.views, floats, size, digests, parts, 0, constants)

    @cached_property
    def parts(self) -> list[Part]:
        return list_parts(self.identity, self.views, self._parts or [])

    def add_slice(self, content: _core.SegmentList, request: SliceRequest) -> tuple[int, int]:
        part, byte_offset, dims = self._table.add_slice(content, self.parts, request)
        view, location = self.views[part.view_index], self._table.addresses[part.view_index]
        if 0 in request.extent:
            return 0, 0
        (start, is_dense), (end, _) = self._storages[view.storage : view.storage + 2]
        if is_dense:
            return get_byte_range(start + view.offset + byte_offset, location.element_size, dims)
        return start, end - start

    def make_content(self) -> _core.SegmentList:
        return _core.SegmentList(self._table.device)

    # The remaining methods implement `Target`.
    def find_rejection_reason(self, manifest: Manifest) -> str:
        if reason := manifest.find_incompatibility(self.identity):
            return reason
        mismatch = find_view_mismatch(manifest.views, self.views)
        mismatch = mismatch or self._table.find_value_mismatch(manifest)
        if not mismatch and manifest.size != self.content.size:
            mismatch = f"the source has {manifest.size} bytes for tensors of {self.content.size}"
        if not mismatch and manifest.parts and self._parts and manifest.parts != self._parts:
            mismatch = "the source's tensors have different boxes"
        return mismatch and (
            f"mismatch: {mismatch}. Build both models the same way, or exclude the value with skip="
        )

    def to_sliced_target(self) -> SlicedTarget:
        if self._module is None:
            return SlicedTarget(self._table, self.parts)
        parts = name_checkpoint_parts(self._module, self._table, self.parts, self._skip)
        return SlicedTarget(self._table, parts)

    def open_content(self, manifest: Manifest) -> _core.SegmentList:
        return self.content

    def mark_modified(self) -> None:
        self._table.increment_versions()

    def commit(self, manifest: Manifest) -> list[str]:
        return self._table.finish_pull(manifest.floats)
