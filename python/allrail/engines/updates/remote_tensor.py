"""Tensors that stand for a trainer's weights while an engine's own loaders shard them."""

import math
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import torch

from allrail.engines.updates.geometry import (
    MAX_BOX_COUNT,
    BoxCopy,
    Dim,
    TooManyBoxesError,
    split_into_boxes,
)

if TYPE_CHECKING:
    from allrail.engines.updates.deferred import DeferredLoad


class RemoteStorage:
    """The contiguous checkpoint tensor `name`, or a contiguous clone of `parent`, a view of it."""

    def __init__(self, name: str, shape: tuple[int, ...], parent: "RemoteTensor | None") -> None:
        self.name = name
        self.shape = shape
        self.parent = parent
        self.values: torch.Tensor | None = None  # Set once a loader has needed them.
        self.clones: weakref.WeakSet[RemoteStorage] = weakref.WeakSet()

    def list_box_copies(
        self, source_offset: int, target_offset: int, dims: list[Dim]
    ) -> Iterator[BoxCopy]:
        """The boxes are those of the checkpoint tensor."""
        for box in split_into_boxes(self.shape, source_offset, target_offset, dims):
            if (parent := self.parent) is None:
                yield box
                continue
            offset = parent.storage_offset() + int(math.sumprod(box.start, parent.stride()))
            parent_dims = list(map(Dim, box.extent, parent.stride(), box.target_strides))
            yield from parent.remote_storage.list_box_copies(offset, box.target_offset, parent_dims)


class RemoteTensor(torch.Tensor):  # type: ignore[misc]
    """A view of a RemoteStorage. It has a shape, strides and a device, but no memory."""

    remote_storage: RemoteStorage
    load: "DeferredLoad"
    __torch_function__ = torch._C._disabled_torch_function_impl  # noqa: SLF001

    def __new__(cls, load: "DeferredLoad", storage: RemoteStorage, layout: torch.Tensor) -> Self:
        """`layout` is a meta tensor with the dtype, shape, strides and offset."""
        tensor: Self = torch.Tensor._make_wrapper_subclass(  # noqa: SLF001
            cls,
            layout.shape,
            layout.stride(),
            layout.storage_offset(),
            dtype=layout.dtype,
            device=load.device,
            storage_size=math.prod(storage.shape) * layout.element_size(),
        )
        tensor.load, tensor.remote_storage = load, storage
        return tensor

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))  # noqa: SLF001
        load = next(each.load for each in leaves if isinstance(each, cls))
        return load.run_untracked_operator(function, args, kwargs or {})

    def __repr__(self, **_: object) -> str:
        return f"RemoteTensor({self.remote_storage.name!r}, shape={tuple(self.shape)})"

    def apply_view(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Returns None if the result has another dtype. `args` excludes this tensor."""
        memory = torch.empty(math.prod(self.remote_storage.shape), dtype=self.dtype, device="meta")
        result = function(self._apply_layout(memory), *args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return [RemoteTensor(self.load, self.remote_storage, each) for each in result]
        is_same_dtype = result.dtype == self.dtype
        return RemoteTensor(self.load, self.remote_storage, result) if is_same_dtype else None

    def make_contiguous_clone(self) -> "RemoteTensor":
        parent = self.apply_view(torch.ops.aten.alias.default, (), {})  # Unaffected by `t_()`.
        storage = RemoteStorage(self.remote_storage.name, tuple(self.shape), parent)
        self.remote_storage.clones.add(storage)
        layout = torch.empty(self.shape, dtype=self.dtype, device="meta")
        return RemoteTensor(self.load, storage, layout)

    def list_box_copies(self, target: torch.Tensor) -> list[BoxCopy] | None:
        """Returns None unless `target.copy_(self)` only moves a few boxes of the checkpoint."""
        if target.dtype != self.dtype or target.numel() != self.numel():
            return None
        if target.shape[target.ndim - self.ndim :] != self.shape:
            return None
        dims = list(map(Dim, self.shape, self.stride(), target.stride()[target.ndim - self.ndim :]))
        offsets = self.storage_offset(), target.storage_offset()
        try:
            boxes = list(self.remote_storage.list_box_copies(*offsets, dims))
        except TooManyBoxesError:
            return None
        return boxes if len(boxes) <= MAX_BOX_COUNT else None

    def fetch_values(self) -> torch.Tensor:
        """Returns a real tensor, which shares its memory with the other views of the storage."""
        storage = self.remote_storage
        if storage.values is None:
            _materialize_storage(storage, self.load)
        return self._apply_layout(storage.values)

    def _apply_layout(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.as_strided(self.shape, self.stride(), self.storage_offset())


def _materialize_storage(storage: RemoteStorage, load: "DeferredLoad") -> None:
    """Also materializes its clones, because the loader may now modify `storage.values`."""
    if storage.parent is None:
        storage.values = load.fetch_tensor(storage.name)
    else:
        parent_values = storage.parent.fetch_values()
        if storage.values is not None:  # Materializing the parent did it.
            return
        storage.values = parent_values.clone(memory_format=torch.contiguous_format)
    for clone in list(storage.clones):
        _materialize_storage(clone, load)
