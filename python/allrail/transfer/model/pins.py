"""Keeps the memory of tensors valid while native code has its addresses."""

import sys
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from allrail import _core
from allrail.errors import ArgumentError

type TensorDescription = tuple[int, str, int, tuple[int, ...], tuple[int, ...], int, int]


def disable_tensor_overrides() -> AbstractContextManager[object]:
    """Inside, a method of a torch tensor does not call its subclass's `__torch_function__`."""
    torch = sys.modules.get("torch")
    return torch._C.DisableTorchFunctionSubclass() if torch else nullcontext()  # noqa: SLF001


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and issubclass(type(value), torch.Tensor))


class MemoryPins:
    """Owns the memory that the tensors had when they were added, wherever they move later.

    torch tensors are referenced weakly, because their attributes can reference the whole model.
    """

    def __init__(self) -> None:
        self._owners: list[object] = []
        self._addresses: list[tuple[str, weakref.ref[Any], int]] = []

    def add(self, name: str, tensor: Any, *, writable: bool) -> TensorDescription:
        """Returns `_core.describe_tensor` of `tensor`. Requires `disable_tensor_overrides`."""
        if type(tensor) is np.ndarray:
            self._owners.append(tensor)
            return _core.describe_tensor(tensor, repr(name), writable)
        if is_torch_tensor(tensor):
            description = _core.describe_tensor(tensor, repr(name), writable)
            self._pin_storage(name, tensor)
            return description
        address, export = _core.hold_export(tensor, repr(name), writable)
        description = _core.describe_tensor(tensor, repr(name), writable)
        if description[0] != address and 0 not in description[3]:
            raise ArgumentError(
                f"{name!r} exports a new copy of its data on each DLPack call. Pass the array that"
                " owns the memory"
            )
        self._owners += [tensor, export]
        return description

    def _pin_storage(self, name: str, tensor: Any) -> None:
        base = sys.modules["torch"].Tensor
        storage = base.untyped_storage(tensor)
        # Shared memory cannot be reallocated, and torch recognizes it by its deleter.
        is_fixed = not storage.nbytes() or (not tensor.is_cuda and storage.is_shared())
        self._owners.append(
            storage if is_fixed else _core.StoragePin(storage, storage._cdata, storage.data_ptr())  # noqa: SLF001
        )
        self._addresses.append((name, weakref.ref(tensor), base.data_ptr(tensor)))

    def find_moved(self) -> str | None:
        """Returns the name of a tensor that no longer uses the pinned memory."""
        if not self._addresses:
            return None
        get_address = sys.modules["torch"].Tensor.data_ptr
        with disable_tensor_overrides():
            for name, reference, address in self._addresses:
                if (tensor := reference()) is not None and get_address(tensor) != address:
                    return name
        return None
