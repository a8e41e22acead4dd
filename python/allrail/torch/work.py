"""The Work objects that calls on CPU tensors return."""

import copy
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allrail.errors import PeerError
from allrail.torch.call_sequence import Tensors
from allrail.torch.threads import CallbackPool


def make_timeout_error(timeout: timedelta | None) -> PeerError:
    return PeerError(f"the call did not complete within wait(timeout={timeout})")


class CompletedWork(dist.Work):  # type: ignore[misc]
    """The result of a synchronous call."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result([])
        return future

    def result(self) -> Tensors:
        return []


class HostWork(dist.Work):  # type: ignore[misc]
    """An asynchronous call. Its future is created on demand, and completed by `callback_pool`."""

    _error: BaseException | None = None
    _is_done = False
    _future: Any = None

    def __init__(self, outputs: Tensors, callback_pool: CallbackPool) -> None:
        super().__init__()
        self._outputs = outputs
        self._callback_pool = callback_pool

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._is_done:
            deadline = time.monotonic() + timeout.total_seconds() if timeout else None
            try:
                self._wait_until(deadline)
            except BaseException:
                # A signal handler raised. As on gloo, finish the call before re-raising.
                self._wait_until(deadline)
                raise
            if not self._is_done:
                raise make_timeout_error(timeout)
        if self._error:
            # Raise a copy: a traceback on the stored error would keep tensors alive.
            raise copy.copy(self._error)
        if self._future is not None:
            self._future.wait()  # Does not wait for the future's callbacks.
        return True

    def is_completed(self) -> bool:
        return self._is_done and (self._future is None or self._future.done())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> Tensors:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        if self._future is None:
            # C++ consumers, such as DDP's reducer, see a future's error only if a callback raised
            # it. `set_exception` would store the error as the future's value.
            source = torch.futures.Future()
            self._unresolved_sources = [source]
            self._future = source.then(_unwrap_result)
            if self._is_done:
                self._resolve_future()
            else:
                self._start_in_background()
        return self._future

    def _wait_until(self, deadline: float | None) -> None:
        """Return when the call is done, or at `deadline` on the monotonic clock."""
        raise NotImplementedError

    def _start_in_background(self) -> None:
        raise NotImplementedError

    def _set_error(self, error: Exception) -> None:
        self._error = self._error or copy.copy(error)
        self._outputs = []

    def _set_done(self) -> None:
        """Idempotent, so it can be repeated after a signal handler has interrupted it."""
        self._is_done = True
        if self._future is not None:
            self._callback_pool.submit(self._resolve_future)

    def _resolve_future(self) -> None:
        try:
            source = self._unresolved_sources.pop()  # Atomic, so only one thread sets the result.
        except IndexError:
            return
        source.set_result(self._error or self._outputs)


def _unwrap_result(source: Any) -> Any:
    if isinstance(result := source.value(), BaseException):
        raise copy.copy(result)
    return result
