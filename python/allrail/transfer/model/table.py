"""A model's tensors with their addresses and byte layouts."""

import sys
from dataclasses import replace
from typing import Any

from msgspec import Struct

from allrail import _core
from allrail.errors import ArgumentError
from allrail.gpu import open_device
from allrail.transfer.manifest.compare import find_constant_mismatch, find_name_mismatch
from allrail.transfer.manifest.identity import Identity, get_rank_and_size
from allrail.transfer.manifest.schema import (
    MAX_TENSOR_COUNT,
    Manifest,
    Part,
    SliceRequest,
    View,
    locate_slice,
)
from allrail.transfer.model.collect import SkipPredicate, collect_state
from allrail.transfer.model.pins import MemoryPins, disable_tensor_overrides, is_torch_tensor


class TensorAddress(Struct, gc=False):
    address: int
    element_size: int  # In bytes.
    on_gpu: bool


class ByteLayout(Struct, gc=False):
    """A tensor's bytes: runs of `run_size` bytes, at `low` plus the strides of `dims`."""

    on_gpu: bool
    low: int
    high: int
    run_size: int
    dims: tuple[tuple[int, int], ...]  # Extent and stride, outermost first.
    address: int
    view: View


def compute_byte_layout(view: View, location: TensorAddress) -> ByteLayout:
    low, run_size, span = location.address, location.element_size, location.element_size
    strided_dims: list[tuple[int, int]] = []
    for step, extent, stride in sorted(
        zip(map(abs, view.strides), view.shape, view.strides, strict=True)
    ):
        dim_span = step * (extent - 1)
        low -= dim_span * (stride < 0)
        span += dim_span
        if step <= run_size and not strided_dims:
            run_size += dim_span
        else:
            strided_dims.append((extent, step))
    return ByteLayout(
        location.on_gpu,
        low,
        low + span,
        run_size,
        tuple(reversed(strided_dims)),
        location.address,
        view,
    )


class TensorTable:
    """`views` and `addresses` are sorted by tensor name. The table keeps the memory alive."""

    def __init__(
        self, identity: Identity, model: Any, skip: SkipPredicate | None, *, writable: bool
    ) -> None:
        if not isinstance(identity, Identity):
            raise ArgumentError(f"expected an allrail.Identity, not a {type(identity).__name__}")
        self.state = state = collect_state(model, skip)
        if not state.tensors:
            raise ArgumentError("the model has no tensors")
        value_count = max(map(len, (state.tensors, state.floats, state.constants)))
        if value_count > MAX_TENSOR_COUNT:
            raise ArgumentError(
                f"the model has {value_count} values, and the limit is {MAX_TENSOR_COUNT}"
            )
        self.views: list[View] = []
        self.addresses: list[TensorAddress] = []
        self.pins = MemoryPins()
        with disable_tensor_overrides():
            tensors_by_gpu = self._locate_tensors(writable=writable)
        if len(tensors_by_gpu) > 1:
            raise ArgumentError(
                f"the tensors are on GPUs {sorted(tensors_by_gpu)}. Use a separate identity for"
                " each GPU"
            )
        self._gpu_tensors = list(tensors_by_gpu.values())
        self.device = open_device(next(iter(tensors_by_gpu))) if tensors_by_gpu else None
        self.wait_for_stream()
        if identity.accelerator is None:
            identity = replace(identity, accelerator="cuda" if self.device else "cpu")
        self.identity = identity

    def _locate_tensors(self, *, writable: bool) -> dict[int, Any]:
        """Fills `views` and `addresses`. Returns one tensor for each GPU in use."""
        tensors_by_gpu = {}
        for name, tensor in sorted(self.state.tensors.items()):
            address, dtype, element_size, shape, strides, gpu, _ = self.pins.add(
                name, tensor, writable=writable
            )
            is_empty = 0 in shape
            if is_empty or 1 in shape:
                strides = tuple(
                    0 if is_empty or extent == 1 else stride
                    for extent, stride in zip(shape, strides, strict=True)
                )
            self.views.append(View(name, dtype, shape, strides, -1, 0))
            self.addresses.append(TensorAddress(address, element_size, gpu >= 0))
            if gpu >= 0 and gpu not in tensors_by_gpu:
                tensors_by_gpu[gpu] = tensor.detach() if is_torch_tensor(tensor) else tensor
        return tensors_by_gpu

    def list_byte_layouts(self) -> list[ByteLayout]:
        """Omits empty tensors."""
        return [
            compute_byte_layout(view, location)
            for view, location in zip(self.views, self.addresses, strict=True)
            if 0 not in view.shape
        ]

    def add_slice(
        self, content: _core.SegmentList, parts: list[Part], request: SliceRequest
    ) -> tuple[Part, int, list[tuple[int, int]]]:
        """Appends the requested memory to `content`, and returns the result of `locate_slice`."""
        part, byte_offset, dims = locate_slice(request, parts)
        location = self.addresses[part.view_index]
        content.add_memory(
            location.address + byte_offset, location.element_size, dims, location.on_gpu, 0
        )
        return part, byte_offset, dims

    def release_model(self) -> None:
        """Drops every reference to the model's objects. Its memory stays pinned."""
        state = self.state
        for references in (state.tensors, state.setters, state.dtensors, state.wrappers):
            references.clear()

    def increment_versions(self) -> None:
        """Tells autograd that the tensors are modified, as an in-place operation does."""
        state = self.state
        if torch := sys.modules.get("torch"):
            groups = (state.tensors, state.dtensors, state.wrappers)
            torch.autograd.graph.increment_version(
                [
                    each
                    for group in groups
                    for each in group.values()
                    if isinstance(each, torch.Tensor)
                ]
            )

    def wait_for_stream(self) -> None:
        """Waits for the work that the caller has queued on the current stream."""
        if self.device:
            self.device.synchronize_stream(
                _core.describe_tensor(self._gpu_tensors[0], "a tensor", False)[-1]
            )

    def find_value_mismatch(self, manifest: Manifest) -> str:
        """Describes a float or constant that a pull cannot make equal to the source's."""
        floats, remote = self.state.floats, manifest.identity
        if mismatch := find_name_mismatch(set(manifest.floats), set(floats), "float"):
            return mismatch
        for name in sorted(floats.keys() - self.state.setters.keys()):
            if repr(float(floats[name])) != repr(manifest.floats[name]):
                return (
                    f"{name!r} is {manifest.floats[name]} at the source and {floats[name]} here,"
                    " and a pull does not change it"
                )
        is_same_shard = get_rank_and_size(remote) == get_rank_and_size(self.identity)
        return find_constant_mismatch(
            manifest.constants, self.state.constants, is_same_shard=is_same_shard
        )

    def finish_pull(self, floats: dict[str, float] | None) -> list[str]:
        """Sets the derived floats, unless `floats` is None. Returns the names of changed ones."""
        if name := self.pins.find_moved():
            raise ArgumentError(f"the tensor {name!r} was given new memory during the pull")
        changed = []
        for name, set_value in self.state.setters.items() if floats else ():
            assert floats
            if repr(float(old := self.state.floats[name])) != repr(floats[name]):
                set_value(type(old)(floats[name]))
                changed.append(name)
        return sorted(changed)
