"""torch's ProcessGroup with the backend registered, and a path that skips torch's dispatcher.

The dispatcher adds about 20 us to a call. A call therefore goes directly to the backend if it has
the backend's signature and plain tensors, and no profiler, dispatch mode or hook is active.
torch handles all other calls, including every overload.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler
from torch.utils import _python_dispatch

from allrail.errors import AllrailError, ArgumentError
from allrail.group import Group
from allrail.torch.backend import COMPLETED_WORK, HAS_PYTHON_BACKENDS, UNSET_TIMEOUT, AllrailBackend
from allrail.torch.operations import NATIVE_OPS

_PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_AllreduceOptions = c10d.AllreduceOptions
# Calling the property getters directly is faster than attribute access.
_is_async = _AllreduceOptions.asyncOp.fget
_get_op = _AllreduceOptions.reduceOp.fget
_get_timeout = _AllreduceOptions.timeout.fget
_hash_op = dist.ReduceOp.__hash__


class Signature(NamedTuple):
    argument_count: int
    last_type: type  # The options class, or int for a tag.
    tensor_index: int | None  # The argument that is a tensor or a non-empty list of tensors.


SIGNATURES = {
    "allreduce": Signature(2, c10d.AllreduceOptions, 0),
    "allreduce_coalesced": Signature(2, c10d.AllreduceCoalescedOptions, 0),
    "reduce": Signature(2, c10d.ReduceOptions, 0),
    "broadcast": Signature(2, c10d.BroadcastOptions, 0),
    "allgather": Signature(3, c10d.AllgatherOptions, 1),
    "allgather_coalesced": Signature(3, c10d.AllgatherOptions, 1),
    "all_gather_single": Signature(3, c10d.AllgatherOptions, 1),
    "all_gather_single_coalesced": Signature(3, c10d.AllgatherOptions, 1),
    "reduce_scatter": Signature(3, c10d.ReduceScatterOptions, 0),
    "reduce_scatter_single": Signature(3, c10d.ReduceScatterOptions, 1),
    "reduce_scatter_single_coalesced": Signature(3, c10d.ReduceScatterOptions, 1),
    "alltoall": Signature(3, c10d.AllToAllOptions, 1),
    "all_to_all_single": Signature(5, c10d.AllToAllOptions, 1),
    "gather": Signature(3, c10d.GatherOptions, 1),
    "gather_single": Signature(3, c10d.GatherOptions, 1),
    "scatter": Signature(3, c10d.ScatterOptions, 0),
    "barrier": Signature(1, c10d.BarrierOptions, None),
    "send": Signature(3, int, 0),
    "recv": Signature(3, int, 0),
    "recv_anysource": Signature(2, int, 0),
}


def _make_method(name: str) -> Callable[..., Any]:
    argument_count, last_type, tensor_index = SIGNATURES[name]
    backend_method = getattr(AllrailBackend, name)

    def call_method(self: "ProcessGroupAllrail", *arguments: Any, **keywords: Any) -> Any:
        if keywords and keywords.keys() == {"opts"}:
            arguments += (keywords.pop("opts"),)
        try:
            if (
                len(arguments) == argument_count
                and type(arguments[-1]) is last_type
                and not keywords
                and not self._needs_dispatcher(
                    None if tensor_index is None else arguments[tensor_index]
                )
            ):
                return backend_method(self._backend, *arguments)
            if HAS_PYTHON_BACKENDS:
                return getattr(dist.ProcessGroup, name)(self, *arguments, **keywords)
            return self._call_overload(name, arguments, keywords)
        except AllrailError as error:
            del arguments, keywords
            error.__traceback__ = None  # Its frames would keep tensors alive.
            raise

    # pybind11 calls the C++ base method only from a frame that has the override's name.
    call_method.__code__ = call_method.__code__.replace(co_name=name)
    return call_method


class ProcessGroupAllrail(dist.ProcessGroup):  # type: ignore[misc]
    """`group` handles CPU tensors, and `gpu_group` CUDA tensors once a call has connected it."""

    def __init__(self, store: Any, backend: AllrailBackend, device_types: Sequence[str]) -> None:
        self._initialize_base(store, backend, device_types)
        self._backend = backend
        self._has_collective_hooks = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"

    def _initialize_base(
        self, store: Any, backend: AllrailBackend, device_types: Sequence[str]
    ) -> None:
        super().__init__(store, backend.connections.rank, backend.connections.size)
        backend_type = dist.ProcessGroup.BackendType.CUSTOM
        self._set_default_backend(backend_type)
        for device_type in device_types:
            self._register_backend(torch.device(device_type), backend_type, backend)

    @property
    def group(self) -> Group:
        return self._backend.group

    @property
    def gpu_group(self) -> Group | None:
        return self._backend.gpu_group

    def getBackendName(self) -> str:
        return "allrail"

    def register_pre_hook(self, *arguments: Any, **keywords: Any) -> None:
        self._has_collective_hooks = True
        super().register_pre_hook(*arguments, **keywords)

    def register_post_hook(self, *arguments: Any, **keywords: Any) -> None:
        self._has_collective_hooks = True
        super().register_post_hook(*arguments, **keywords)

    def _needs_dispatcher(self, tensors: Any) -> bool:
        if type(tensors) is list and tensors:
            tensors = tensors[0]
        return bool(
            (tensors is not None and type(tensors) not in _PLAIN_TENSOR_TYPES)
            or self._has_collective_hooks
            or profiler._is_profiler_enabled  # noqa: SLF001
            or _python_dispatch._is_in_torch_dispatch_mode  # noqa: SLF001
            or c10d._allow_inflight_collective_as_graph_input()  # noqa: SLF001
        )

    def allreduce(
        self, tensors: Any = None, opts: Any = None, /, *arguments: Any, **keywords: Any
    ) -> Any:
        """Fast path: the synchronous all-reduce of a decode step creates no temporary objects."""
        try:
            if (
                type(opts) is _AllreduceOptions
                and not _is_async(opts)
                and type(tensors) is list
                and len(tensors) == 1
                and type(tensor := tensors[0]) is Tensor
                and not (queue := (backend := self._backend).queue).works
                and not self._has_collective_hooks
                and not profiler._is_profiler_enabled  # noqa: SLF001
                and not _python_dispatch._is_in_torch_dispatch_mode  # noqa: SLF001
                and _get_timeout(opts) == UNSET_TIMEOUT
                and (op_name := NATIVE_OPS.get(_hash_op(_get_op(opts))))
                and (
                    group := groups.gpu_group
                    if (groups := backend.connections).gpu_group and tensor.is_cuda
                    else groups.cpu_group
                )
            ):
                try:
                    with queue.lock:
                        group.all_reduce(tensor, op_name)
                    return COMPLETED_WORK
                except ArgumentError:
                    pass  # Nothing was sent. The general path converts the tensor, or raises.
            if tensors is not None:
                arguments = (tensors,) if opts is None else (tensors, opts, *arguments)
            return _allreduce(self, *arguments, **keywords)
        except AllrailError as error:
            del tensors, arguments, keywords
            tensor = error.__traceback__ = None  # Its frames would keep tensors alive.
            raise


_allreduce = _make_method("allreduce")
for _name in SIGNATURES.keys() - {"allreduce"}:
    setattr(ProcessGroupAllrail, _name, _make_method(_name))
