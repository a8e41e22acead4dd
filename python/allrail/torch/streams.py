"""Asynchronous calls on CUDA tensors, which run on dedicated streams."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allrail import _core
from allrail.errors import AllrailError
from allrail.group import Group
from allrail.torch.call_sequence import Tensors
from allrail.torch.work import make_timeout_error

_POLL_INTERVAL = 0.0002


def raise_if_failed(group: Group) -> None:
    """Like `group.check()`, but ignore a peer that exited after its last call."""
    if _core.has_failed(group):
        group.check()


class StreamWork(dist.Work):  # type: ignore[misc]
    """As with NCCL, `wait()` blocks the current stream, and `wait(timeout)` also blocks the host.

    Each method reports a failure that the group has detected before the method is called.
    """

    def __init__(
        self, group: Group, stream: Any, launch: Callable[[], Tensors], operands: Tensors
    ) -> None:
        super().__init__()
        self._group = group
        self._device = stream.device
        self._future = torch.futures.Future(devices=[stream.device])
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            self._future.set_result(launch())
        self._event = stream.record_event()
        for tensor in operands:
            tensor.record_stream(stream)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() >= deadline:
                    raise make_timeout_error(timeout)
                time.sleep(_POLL_INTERVAL)
        raise_if_failed(self._group)
        return True

    def synchronize(self) -> None:
        self._event.wait(torch.cuda.current_stream(self._device))

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def is_success(self) -> bool:
        return not _core.has_failed(self._group)

    def exception(self) -> BaseException | None:
        try:
            raise_if_failed(self._group)
        except AllrailError as error:
            return error.with_traceback(None)
        return None

    def get_future(self) -> Any:
        raise_if_failed(self._group)
        return self._future

    def result(self) -> Any:
        return self.get_future().value()
