"""The c10d backend. It selects the group, and the thread or stream, that runs each torch call."""

from collections.abc import Callable
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allrail import _core
from allrail.errors import ArgumentError
from allrail.group import Group
from allrail.torch import operations
from allrail.torch.call_sequence import CallSequence, Tensors
from allrail.torch.collective_queue import CollectiveQueue
from allrail.torch.connections import Connections
from allrail.torch.gpu_transfers import BatchWork, GpuTransfer, GpuTransfers
from allrail.torch.streams import StreamWork, raise_if_failed
from allrail.torch.threads import CallbackPool
from allrail.torch.transfers import HostTransfers
from allrail.torch.work import CompletedWork

# Python can subclass c10d.Backend from torch 2.14.
HAS_PYTHON_BACKENDS = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)
COMPLETED_WORK = CompletedWork()
UNSET_TIMEOUT = dist.AllreduceOptions().timeout
_Base: Any = torch._C._distributed_c10d.Backend if HAS_PYTHON_BACKENDS else object  # noqa: SLF001


def clamp_timeout(timeout: timedelta) -> float:
    return min(max(timeout.total_seconds(), 0.05), 1e9)


def _record_submission(name: str) -> Any:
    """A profiler range for a call that runs elsewhere: torch records only the calling thread."""
    return torch._C._profiler._RecordFunctionFast(f"allrail::{name}")  # noqa: SLF001


def _flatten_tensors(arguments: Any) -> Tensors:
    tensors = []
    for argument in arguments:
        if isinstance(argument, (list, tuple)):
            tensors += _flatten_tensors(argument)
        elif issubclass(type(argument), Tensor):  # isinstance() is slow for non-tensors.
            tensors.append(argument)
    return tensors


class AllrailBackend(_Base):  # type: ignore[misc]
    """`group` handles CPU tensors, and `gpu_group` CUDA tensors once a call has connected it.

    The methods have the signatures of c10d.Backend. The process group resolves overloads.
    """

    supports_splitting = False

    def __init__(self, connections: Connections) -> None:
        super().__init__(*(connections.rank, connections.size) * HAS_PYTHON_BACKENDS)
        self.connections = connections
        self._callback_pool = CallbackPool()
        self.queue = CollectiveQueue(self._callback_pool)
        self._transfers = HostTransfers(connections.connect_cpu, self._callback_pool)
        self._collective_stream: Any = None
        self._batch: BatchWork | None = None

    @property
    def group(self) -> Group:
        return self.connections.connect_cpu()

    @property
    def gpu_group(self) -> Group | None:
        return self.connections.gpu_group

    @cached_property
    def _gpu_transfers(self) -> GpuTransfers:
        assert self.gpu_group
        return GpuTransfers(self.gpu_group)

    @property
    def supports_coalescing(self) -> bool:
        """False without a GPU, so that batch_isend_irecv returns one Work per call, as on gloo."""
        return self.gpu_group is not None

    def getBackendName(self) -> str:
        return "allrail"

    def set_timeout(self, timeout: timedelta) -> None:
        self.queue.drain()
        self.connections.timeout = clamp_timeout(timeout)
        for group in self.connections.get_groups():
            _core.set_timeout(group, self.connections.timeout)

    def shutdown(self) -> None:
        self.queue.drain()
        self.connections.wait_for_peers()
        self._close("the group is closed")

    def abort(self) -> None:
        reason = f"rank {self.connections.rank} aborted the process group"
        for group in self.connections.get_groups():
            _core.fail_group(group, reason)
        self._close(reason)

    def _close(self, reason: str) -> None:
        self.connections.close(reason)
        self.queue.drain()  # Queued calls fail immediately, because the group is closed.
        self.queue.thread.stop()
        self._transfers.thread.stop()
        self._callback_pool.stop()

    def start_coalescing(self) -> None:
        self._batch = BatchWork()

    def end_coalescing(self) -> Any:
        batch, self._batch = self._batch, None
        if batch is None:
            raise ArgumentError("end_coalescing was called without start_coalescing")
        if transfers := batch.gpu_transfers:
            with _record_submission("batch_isend_irecv"):
                batch.works += self._gpu_transfers.launch_batch(transfers)
            batch.gpu_transfers = []
        return batch

    def _add_to_batch(self, work: Any) -> Any:
        if self._batch is not None:
            self._batch.works.append(work)
        return work

    def _build_calls(
        self, group: Group, opts: Any, operation: Callable[..., Tensors], arguments: Any
    ) -> tuple[CallSequence, Tensors]:
        calls = CallSequence()
        if has_timeout := (timeout := opts.timeout) != UNSET_TIMEOUT:
            calls.add(_core.set_timeout, group, clamp_timeout(timeout))
        outputs = operation(calls, group, *arguments)
        if has_timeout:
            calls.on_failure = partial(_core.set_timeout, group, self.connections.timeout)
            calls.add(calls.on_failure)
        calls.finalize()
        return calls, outputs

    def _run_collective(
        self, tensors: Tensors, opts: Any, operation: Callable[..., Tensors], *arguments: Any
    ) -> Any:
        """Run `operation` on the device of `tensors[0]`."""
        if not tensors:
            raise ArgumentError(f"{operation.__name__}: the list of tensors is empty")
        if tensors[0].is_cuda:
            return self._run_on_gpu(tensors[0].device, opts, operation, arguments)
        calls, outputs = self._build_calls(self.group, opts, operation, arguments)
        if opts.asyncOp:
            with _record_submission(operation.__name__):
                return self._add_to_batch(self.queue.submit(calls, outputs))
        self.queue.run(calls)
        return COMPLETED_WORK

    def _run_on_gpu(
        self, device: torch.device, opts: Any, operation: Callable[..., Tensors], arguments: Any
    ) -> Any:
        group = self.gpu_group or self.connections.connect_gpu(device)

        def launch_kernels() -> Tensors:
            calls, outputs = self._build_calls(group, opts, operation, arguments)
            calls.run()
            if calls.on_failure:  # Restoring the timeout waited for the kernel to finish.
                raise_if_failed(group)
            return outputs

        if opts.asyncOp:
            if self._collective_stream is None:
                self._collective_stream = torch.cuda.Stream(device, priority=-1)
            operands = _flatten_tensors(arguments)
            return self._add_to_batch(
                StreamWork(group, self._collective_stream, launch_kernels, operands)
            )
        launch_kernels()
        return COMPLETED_WORK

    def allreduce(self, tensors: Tensors, opts: Any) -> Any:
        return self._run_collective(tensors, opts, operations.all_reduce, tensors, opts.reduceOp)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Any:
        return self._run_collective(
            tensors, opts, operations.all_reduce_coalesced, tensors, opts.reduceOp
        )

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        return self._run_collective(
            tensors, opts, operations.reduce, tensors, opts.reduceOp, opts.rootRank
        )

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        return self._run_collective(tensors, opts, operations.broadcast, tensors, opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._run_collective(inputs, opts, operations.all_gather, outputs, inputs)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        if any(len(parts) != len(inputs) for parts in outputs):
            raise ArgumentError(f"output_lists: expected lists of {len(inputs)} tensors")
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Any:
        return self._run_collective([x], opts, operations.all_gather_single, [out], [x])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        return self._run_collective(inputs, opts, operations.all_gather_single, outputs, inputs)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        return self._run_collective(
            outputs, opts, operations.reduce_scatter, outputs, inputs, opts.reduceOp
        )

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any) -> Any:
        return self._run_collective(
            [x], opts, operations.reduce_scatter_single, [out], [x], opts.reduceOp
        )

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        operation = operations.reduce_scatter_single
        return self._run_collective(inputs, opts, operation, outputs, inputs, opts.reduceOp)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        return self._run_collective(inputs, opts, operations.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any
    ) -> Any:
        return self._run_collective(
            [x], opts, operations.all_to_all_single, out, x, output_sizes, input_sizes
        )

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._run_collective(inputs, opts, operations.gather, outputs, inputs, opts.rootRank)

    def gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Any:
        return self._run_collective([x], opts, operations.gather_single, out, x, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        return self._run_collective(
            outputs, opts, operations.scatter, outputs, inputs, opts.rootRank
        )

    def barrier(self, opts: Any) -> Any:
        if self.gpu_group:
            torch.cuda.current_stream(self.gpu_group.device).synchronize()
            if self._collective_stream is not None:
                self._collective_stream.synchronize()
            raise_if_failed(self.gpu_group)
        elif torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        calls, _ = self._build_calls(self.group, opts, operations.barrier, ())
        if opts.asyncOp:
            with _record_submission("barrier"):
                return self.queue.submit(calls, [])
        self.queue.run(calls)
        return COMPLETED_WORK

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._post_transfer(tensors, peer, tag, is_send=True)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Any:
        if peer < 0:
            raise ArgumentError(
                f"peer={peer} is not a rank of this group of {self.connections.size}"
            )
        return self._post_transfer(tensors, peer, tag, is_send=False)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        if operations.get_single_item("tensors", tensors).is_cuda:
            raise ArgumentError("recv on a CUDA tensor requires src=, as with NCCL")
        return self._post_transfer(tensors, _core.ANY_PEER, tag, is_send=False)

    def _post_transfer(self, tensors: Tensors, peer: int, tag: int, *, is_send: bool) -> Any:
        tensor = operations.get_single_item("tensors", tensors)
        if not tensor.is_cuda:
            with _record_submission("send" if is_send else "recv"):
                return self._add_to_batch(self._transfers.post(tensor, peer, tag, is_send=is_send))
        if not self.gpu_group:
            self.connections.connect_gpu(tensor.device, requests_join=True)
        transfer = GpuTransfer("send" if is_send else "recv", tensor, peer, tag)
        if self._batch is None:
            return self._gpu_transfers.launch(transfer)
        self._batch.gpu_transfers.append(transfer)
        return self._batch
