"""The process group on torch 2.11 to 2.13, where a Python object cannot be a c10d.Backend.

With no backend registered, torch's dispatcher cannot be used. `LegacyProcessGroup` implements the
methods that torch's ProcessGroup would otherwise delegate to the backend.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allrail.torch.backend import AllrailBackend
from allrail.torch.process_group import SIGNATURES, ProcessGroupAllrail

# torch's overloads of these methods build the options and call the Python override again.
_REENTRANT_METHODS = {
    "allreduce": "allreduce",
    "allgather": "allgather",
    "all_to_all_single": "alltoall_base",
    "barrier": "barrier",
    "broadcast": "broadcast",
    "reduce_scatter": "reduce_scatter",
    "send": "send",
    "recv": "recv",
}


def _make_options(name: str, root: int, timeout: timedelta | None) -> Any:
    options = SIGNATURES[name].last_type()
    options.rootRank = root
    if timeout is not None:
        options.timeout = timeout
    return options


def _get_enclosing_gpu_batch_size() -> int:
    """Return `len(p2p_op_list)` if batch_isend_irecv made this call for a GPU, or else 0."""
    # Frames 0 to 3 are this function, `_post_transfer`, `send` or `recv`, and isend or irecv.
    with suppress(ValueError):
        frame = sys._getframe(4)  # noqa: SLF001
        if frame.f_code is dist.batch_isend_irecv.__code__:
            operations = frame.f_locals["p2p_op_list"]
            return len(operations) if operations[0].tensor.is_cuda else 0
    return 0


class LegacyProcessGroup(ProcessGroupAllrail):
    _name = ""
    _remaining_batch_count = 0

    def _initialize_base(
        self, store: Any, backend: AllrailBackend, device_types: Sequence[str]
    ) -> None:
        dist.ProcessGroup.__init__(self, backend.connections.rank, backend.connections.size)
        self._devices = [torch.device(device_type) for device_type in device_types]

    @property
    def _device_types(self) -> list[torch.device]:
        return self._devices

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def shutdown(self) -> None:
        self._backend.shutdown()

    def abort(self) -> None:
        self._backend.abort()

    def _start_coalescing(self, device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._backend.end_coalescing()

    def send(self, *arguments: Any, **keywords: Any) -> Any:
        return self._post_transfer(super().send, arguments, keywords)

    def recv(self, *arguments: Any, **keywords: Any) -> Any:
        return self._post_transfer(super().recv, arguments, keywords)

    def _post_transfer(self, post: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Coalesce a batch here, because batch_isend_irecv does so only for torch's own class."""
        if not (batch_size := _get_enclosing_gpu_batch_size()):
            return post(*arguments, **keywords)
        remaining_count, self._remaining_batch_count = self._remaining_batch_count, 0
        if remaining_count == 0:
            self._backend.start_coalescing()
        try:
            work = post(*arguments, **keywords)
        except BaseException:
            self._backend.end_coalescing()
            raise
        self._remaining_batch_count = (remaining_count or batch_size) - 1
        return work if self._remaining_batch_count else self._backend.end_coalescing()

    def _needs_dispatcher(self, tensors: Any) -> bool:
        return False

    def _call_overload(self, name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        if name in _REENTRANT_METHODS:
            return getattr(dist.ProcessGroup, _REENTRANT_METHODS[name])(
                self, *arguments, **keywords
            )
        has_bare_tensor = any(isinstance(each, Tensor) for each in (*arguments, *keywords.values()))
        if name in ("reduce", "gather", "scatter") and has_bare_tensor:
            return getattr(self, f"_{name}_tensor")(*arguments, **keywords)
        return getattr(self._backend, name)(*arguments, SIGNATURES[name].last_type(), **keywords)

    def _reduce_tensor(
        self,
        tensor: Tensor,
        root: int,
        op: Any = dist.ReduceOp.SUM,
        timeout: timedelta | None = None,
    ) -> Any:
        options = _make_options("reduce", root, timeout)
        options.reduceOp = op
        return self._backend.reduce([tensor], options)

    def _gather_tensor(
        self,
        output_tensors: list[Tensor],
        input_tensor: Tensor,
        root: int,
        timeout: timedelta | None = None,
    ) -> Any:
        options = _make_options("gather", root, timeout)
        return self._backend.gather([output_tensors], [input_tensor], options)

    def _scatter_tensor(
        self,
        output_tensor: Tensor,
        input_tensors: list[Tensor],
        root: int,
        timeout: timedelta | None = None,
    ) -> Any:
        options = _make_options("scatter", root, timeout)
        return self._backend.scatter([output_tensor], [input_tensors], options)

    # torch 2.13 renamed these methods. The name that torch calls depends on version and call site.
    _allgather_base = ProcessGroupAllrail.all_gather_single
    allgather_into_tensor_coalesced = ProcessGroupAllrail.all_gather_single_coalesced
    _reduce_scatter_base = ProcessGroupAllrail.reduce_scatter_single
    reduce_scatter_tensor_coalesced = ProcessGroupAllrail.reduce_scatter_single_coalesced
    alltoall_base = ProcessGroupAllrail.all_to_all_single
