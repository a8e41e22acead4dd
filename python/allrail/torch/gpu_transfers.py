"""isend and irecv on CUDA tensors, one at a time or as a batch in one kernel."""

from collections.abc import Hashable, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from allrail import _core
from allrail.errors import ArgumentError
from allrail.group import Group
from allrail.torch.call_sequence import Tensors
from allrail.torch.streams import StreamWork

_MAX_BATCH_SIZE = 128  # TransferBatchCall::kMaxTransfers.


class GpuTransfer(NamedTuple):
    direction: Literal["send", "recv"]
    tensor: Tensor
    peer: int
    tag: int


class GpuTransfers:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._streams: dict[Hashable, Any] = {}

    def _get_stream(self, key: Hashable) -> Any:
        if key not in self._streams:
            self._streams[key] = torch.cuda.Stream(self._group.device, priority=-1)
        return self._streams[key]

    def launch(self, transfer: GpuTransfer) -> StreamWork:
        direction, tensor, peer, tag = transfer

        def launch_kernel() -> Tensors:
            getattr(self._group, direction)(tensor, peer, tag)
            return [tensor]

        # The GPU path has one FIFO per peer and direction, which all tags share.
        return StreamWork(self._group, self._get_stream((direction, peer)), launch_kernel, [tensor])

    def launch_batch(self, transfers: Sequence[GpuTransfer]) -> list[StreamWork]:
        if len(transfers) > _MAX_BATCH_SIZE:
            # Several batch kernels on one stream could deadlock, so use the per-peer streams.
            return [self.launch(transfer) for transfer in transfers]
        tensors = [transfer.tensor for transfer in transfers]

        def launch_kernel() -> Tensors:
            with torch.inference_mode():
                staged = [each._replace(tensor=each.tensor.contiguous()) for each in transfers]
                _core.batch_send_recv(self._group, staged)
                for tensor, transfer in zip(tensors, staged, strict=True):
                    if transfer.direction == "recv" and transfer.tensor is not tensor:
                        tensor.copy_(transfer.tensor)
            return tensors

        return [StreamWork(self._group, self._get_stream("batch"), launch_kernel, tensors)]


class BatchWork(dist.Work):  # type: ignore[misc]
    """The calls between `start_coalescing` and `end_coalescing`."""

    def __init__(self) -> None:
        super().__init__()
        self.gpu_transfers: list[GpuTransfer] = []  # Launched by `end_coalescing`.
        self.works: list[Any] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.gpu_transfers:
            raise ArgumentError("wait() was called before the batch of transfers ended")
        return all(work.wait(timeout) for work in self.works)

    def is_completed(self) -> bool:
        return not self.gpu_transfers and all(work.is_completed() for work in self.works)

    def get_future(self) -> Any:
        if len(self.works) == 1:
            return self.works[0].get_future()
        self.wait()
        future = torch.futures.Future(devices=[torch.cuda.current_device()])
        future.set_result([tensor for work in self.works for tensor in work.result()])
        return future
