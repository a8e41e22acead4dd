"""A checkpoint tensor that transfers only the bytes that the engine's loader uses.

Loaders skip the tensors of other pipeline stages and experts, and narrow the others to their TP
shard before they copy them. Views of a `LazyTensor` therefore transfer nothing, and a copy
transfers only its view. Any other operation transfers the whole tensor, and keeps it.
"""

import weakref
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

_ATEN = torch.ops.aten
# The index of the only argument that each operation reads.
_COPY_OPERATIONS = {_ATEN.copy_.default: 1, _ATEN.clone.default: 0, _ATEN._to_copy.default: 0}  # noqa: SLF001
_INTERCEPTING_OWNERS: set[int] = set()


class TensorData(Protocol):
    def read_view(self, view: Any) -> Any:
        """Returns the values of `view`, a meta tensor. The caller does not modify them."""

    def read_all(self) -> Any:
        """Returns all bytes, as the same uint8 tensor on each call."""


def view_bytes(data: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    """`data` is a uint8 tensor that starts its storage. `strides` and `offset` count elements."""
    tensor = torch.empty(0, dtype=dtype, device=data.device)
    return tensor.set_(data.untyped_storage(), offset, shape, strides)


class LazyTensor(torch.Tensor):  # type: ignore[misc]
    __torch_function__ = torch._C._disabled_torch_function_impl  # noqa: SLF001
    lazy_source: TensorData
    lazy_view: Any

    @staticmethod
    def __new__(cls: Any, source: TensorData, view: Any) -> Any:
        """`view` is a meta tensor that has the dtype, shape, strides and storage offset."""
        tensor = torch.Tensor._make_wrapper_subclass(  # noqa: SLF001
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device="cpu"
        )
        tensor.lazy_source, tensor.lazy_view = source, view
        return tensor

    def __repr__(self, **_: Any) -> str:
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def materialize(self) -> Any:
        """Returns a plain tensor that shares memory with every view of the same source."""
        view, data = self.lazy_view, self.lazy_source.read_all()
        return view_bytes(data, view.dtype, view.shape, view.stride(), view.storage_offset())

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, first = keywords or {}, arguments[0] if arguments else None
        if isinstance(first, cls) and operation.is_view:
            # In inference mode, operations that may copy, such as reshape, arrive undecomposed.
            if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
            views = operation(first.lazy_view, *arguments[1:], **keywords)
            with torch.inference_mode(first.is_inference()):  # A view has the mode of its base.
                return tree_map_only(torch.Tensor, partial(cls, first.lazy_source), views)
        if isinstance(first, cls) and torch.Tag.inplace_view in operation.tags:
            first.lazy_view = operation(first.lazy_view.detach(), *arguments[1:], **keywords)
            with torch._C._DisableTorchDispatch():  # noqa: SLF001
                view = first.lazy_view
                return first.as_strided_(view.shape, view.stride(), view.storage_offset())
        index = _COPY_OPERATIONS.get(operation)
        if index is not None and isinstance(each := arguments[index], cls):
            values = each.lazy_source.read_view(each.lazy_view)
            arguments = (*arguments[:index], values, *arguments[index + 1 :])
        arguments, keywords = tree_map_only(cls, cls.materialize, (arguments, keywords))
        result = operation(*arguments, **keywords)
        is_in_place = isinstance(first, cls) and result is arguments[0]
        return first if is_in_place else result


def intercept_data_assignment(owner: object) -> None:
    """Until `owner` is freed, `parameter.data = lazy_tensor` assigns the tensor's values.

    That assignment bypasses the dispatcher, so it would leave the parameter without memory.
    """

    def set_data(tensor: Any, value: Any) -> None:
        original.__set__(tensor, value.materialize() if isinstance(value, LazyTensor) else value)

    def remove_owner(key: int) -> None:
        _INTERCEPTING_OWNERS.remove(key)
        if not _INTERCEPTING_OWNERS:
            del torch.Tensor.data

    original = torch._C.TensorBase.data  # noqa: SLF001
    _INTERCEPTING_OWNERS.add(id(owner))
    torch.Tensor.data = property(original.__get__, set_data)
    weakref.finalize(owner, remove_owner, id(owner)).atexit = False


def _forward_to_plain_tensor(name: str) -> None:
    def call_method(tensor: LazyTensor, *arguments: Any, **keywords: Any) -> Any:
        return getattr(tensor.materialize(), name)(*arguments, **keywords)

    setattr(LazyTensor, name, call_method)


# These methods access the memory without the dispatcher.
for _name in (
    "data_ptr",
    "numpy",
    "storage",
    "tolist",
    "untyped_storage",
    "__deepcopy__",
    "__dlpack__",
    "__reduce_ex__",
):
    _forward_to_plain_tensor(_name)
