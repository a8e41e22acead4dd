"""Runs an engine's loaders on RemoteTensors, and turns their copies into one pull.

A loader that only slices a checkpoint tensor and copies it into the model transfers nothing: the
copy is recorded, and a later pull writes those boxes straight into the parameters. Any other use
of a checkpoint tensor fetches its values. An operator that accesses the memory of a recorded copy
first completes all recorded copies, so loaders observe the same values as with real tensors.
"""

import bisect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from allrail.engines.updates.reader import BoxTarget, TensorReader
from allrail.engines.updates.remote_tensor import RemoteStorage, RemoteTensor
from allrail.transfer.manifest.boxes import Box

_ATEN = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd  # noqa: SLF001
# These expose a tensor's memory without running an operator. Triton calls `data_ptr`.
_MEMORY_ACCESSORS = (
    torch.Tensor.data_ptr,
    torch.Tensor.numpy,
    torch.Tensor.tolist,
    torch.Tensor.__array__,
    torch.Tensor.__dlpack__,
    torch.Tensor.data.__set__,
)


def get_storage_address(tensor: torch.Tensor) -> int:
    """Returns 0 for a tensor that has no memory of its own, such as a meta tensor or a wrapper."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or tensor.layout != torch.strided:
        return 0
    return int(tensor.untyped_storage().data_ptr())


def _get_address_range(tensor: torch.Tensor) -> tuple[int, int]:
    if not tensor.numel() or not (address := get_storage_address(tensor)):
        return 0, 0
    low = address + tensor.storage_offset() * tensor.element_size()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return low, low + (last + 1) * tensor.element_size()


def _list_written_tensors(function: Any, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    for index, argument in enumerate(function._schema.arguments):  # noqa: SLF001
        if argument.alias_info and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))


class DeferredLoad:
    """One update of one worker. Only copies into `model_storages`, by address, are deferred."""

    def __init__(self, reader: TensorReader, device: torch.device) -> None:
        self.device = device
        self.model_storages: set[int] = set()
        self.written_storages: set[int] = set()  # Includes those of deferred copies.
        self.has_untracked_thread = False  # If so, `written_storages` is incomplete.
        self._reader = reader
        self._has_side_effects = False
        self._targets: list[BoxTarget] = []
        self._pending_ranges: list[tuple[int, int]] = []  # Of `_targets`. Sorted and disjoint.
        self._lock = threading.RLock()
        self._thread_id = threading.get_ident()

    @property
    def is_model_modified(self) -> bool:
        """A loader that has seen the trainer's values may have stored them anywhere."""
        return self._has_side_effects or self._reader.has_written

    def list_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for info in self._reader.tensors.values():
            layout = torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="meta")
            if layout.numel():
                yield (
                    info.name,
                    RemoteTensor(self, RemoteStorage(info.name, info.shape, None), layout),
                )
            else:
                yield info.name, torch.empty_like(layout, device=self.device)

    @contextmanager
    def track_operators(self) -> Iterator[None]:
        with torch.no_grad(), _AccessorMode(self._run_accessor), _OperatorMode(self._run_operator):
            yield

    def take_copies(self) -> list[BoxTarget]:
        """The caller must pull the recorded copies before anything accesses the model."""
        targets, self._targets, self._pending_ranges = self._targets, [], []
        return targets

    def complete_copies(self) -> None:
        if targets := self.take_copies():
            self._reader.pull_boxes(targets)

    def fetch_tensor(self, name: str) -> torch.Tensor:
        tensor = self._reader.fetch_tensor(name, self.device)
        self._has_side_effects = True
        return tensor

    def run_untracked_operator(self, function: Any, args: Any, kwargs: Any) -> Any:
        """For a RemoteTensor that is used outside `track_operators`, as by a thread pool."""
        if function.has_kernel_for_dispatch_key(_COMPOSITE):
            return function.decompose(*args, **kwargs)
        if threading.get_ident() != self._thread_id:
            with self._lock:
                self.has_untracked_thread = True
                self.complete_copies()
        return self._run_operator(function, args, kwargs)

    def _run_operator(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self._lock:
            if (result := self._run_lazily(function, args, kwargs)) is not None:
                return result
            args, kwargs = self._resolve_arguments(args, kwargs, is_view=function.is_view)
            for tensor in _list_written_tensors(function, args, kwargs):
                self._record_write(function, tensor, args)
        return function(*args, **kwargs)

    def _run_accessor(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self._lock, torch.utils._python_dispatch._disable_current_modes():  # noqa: SLF001
            if function == torch.Tensor.data.__set__:
                self.written_storages.add(get_storage_address(args[0]))
            args, kwargs = self._resolve_arguments(args, kwargs, is_view=False)
            if function == torch.Tensor.data.__set__:
                self.written_storages.add(get_storage_address(args[1]))
        return function(*args, **kwargs)

    def _run_lazily(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Returns None if the operator needs the values of its arguments."""
        if function is _ATEN.copy_.default and isinstance(args[1], RemoteTensor):
            return args[0] if args[0].is_meta or self._defer_copy(*args[:2]) else None
        if not args or not isinstance(tensor := args[0], RemoteTensor):
            return None
        if torch.Tag.inplace_view in function.tags:
            return return_and_correct_aliasing(function, args, kwargs, tensor)
        if function.is_view or function is _ATEN._unsafe_view.default:  # noqa: SLF001
            return tensor.apply_view(function, args[1:], kwargs)
        if function is _ATEN.clone.default and tensor.remote_storage.values is None:
            memory_format = kwargs.get("memory_format")
            if memory_format == torch.contiguous_format or (
                memory_format is None and tensor.is_contiguous()
            ):
                return tensor.make_contiguous_clone()
        return None

    def _defer_copy(self, target: torch.Tensor, source: RemoteTensor) -> bool:
        if not target.numel() and not source.numel():
            return True
        storage, address = source.remote_storage, get_storage_address(target)
        if (
            address not in self.model_storages
            or storage.values is not None
            or self.has_untracked_thread
            or (boxes := source.list_box_copies(target)) is None
        ):
            return False
        self._complete_overlapping_copies(target)
        bisect.insort(self._pending_ranges, _get_address_range(target))
        self.written_storages.add(address)
        shape = self._reader.tensors[storage.name].shape
        for box in boxes:
            view = target.data.as_strided(box.extent, box.target_strides, box.target_offset)
            self._targets.append((view, Box(shape, box.start, storage.name)))
        return True

    def _resolve_arguments(self, args: Any, kwargs: Any, *, is_view: bool) -> Any:
        def resolve_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, RemoteTensor):
                return tensor.fetch_values()
            if not is_view:
                self._complete_overlapping_copies(tensor)
            return tensor

        return tree_map_only(torch.Tensor, resolve_tensor, (args, kwargs))

    def _complete_overlapping_copies(self, tensor: torch.Tensor) -> None:
        if self._pending_ranges:
            low, high = _get_address_range(tensor)
            index = bisect.bisect_left(self._pending_ranges, (high, 0))
            if index and self._pending_ranges[index - 1][1] > low:
                self.complete_copies()

    def _record_write(self, function: Any, tensor: torch.Tensor, args: Any) -> None:
        address = get_storage_address(tensor)
        if function is _ATEN.fill_.Scalar or function is _ATEN.zero_.default:
            # Loaders reset padding, which already has that value. That loads no parameter.
            value = args[1] if len(args) > 1 else 0
            if address in self.model_storages and not self._has_side_effects:
                self._has_side_effects = not bool((tensor == value).all())
        elif tensor.numel():
            self.written_storages.add(address)
            self._has_side_effects |= address in self.model_storages


class _OperatorMode(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, run_operator: Callable[..., Any]) -> None:
        super().__init__()
        self._run_operator = run_operator

    def __torch_dispatch__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Inference mode does not decompose these, and some, like `reshape`, may or may not copy.
        if function.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return function.decompose(*args, **kwargs or {})
        return self._run_operator(function, args, kwargs or {})


class _AccessorMode(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, run_accessor: Callable[..., Any]) -> None:
        super().__init__()
        self._run_accessor = run_accessor

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _MEMORY_ACCESSORS:
            return self._run_accessor(function, args, kwargs or {})
        return function(*args, **kwargs or {})
