"""Runs asynchronous collectives on CPU tensors in the order of their submission."""

import operator
import threading
import time
from collections import deque

from allrail.torch.call_sequence import CallSequence, Tensors
from allrail.torch.threads import CallbackPool, PollingThread
from allrail.torch.work import HostWork


class CollectiveQueue:
    """The thread that holds `lock` runs the collectives: `thread`, or a caller of `wait()`."""

    def __init__(self, callback_pool: CallbackPool) -> None:
        self.lock = threading.RLock()  # A signal handler may re-enter between two collectives.
        self.works: deque[QueuedWork] = deque()  # `works[0]` may be running.
        self.callback_pool = callback_pool
        self.thread = PollingThread("allrail-async", self._run_in_background)
        self.was_waited_immediately = False

    def submit(self, calls: CallSequence, outputs: Tensors) -> "QueuedWork":
        self.works.append(work := QueuedWork(self, calls, outputs))
        self.thread.notify(wake=not self.was_waited_immediately)
        return work

    def run(self, calls: CallSequence) -> None:
        """Run `calls` after the queued collectives, and wait for them."""
        if not self.works:
            with self.lock:
                calls.run()
        else:
            self.submit(calls, []).wait()

    def drain(self) -> None:
        with self.lock:
            while self.works:
                self.works[0].run()

    def _run_in_background(self) -> bool:
        if self.works and self.lock.acquire(blocking=False):
            try:
                self.was_waited_immediately = False
                self.drain()
            finally:
                self.lock.release()
        return bool(self.works)


class QueuedWork(HostWork):
    def __init__(self, queue: CollectiveQueue, calls: CallSequence, outputs: Tensors) -> None:
        super().__init__(outputs, queue.callback_pool)
        self._queue = queue
        self._steps: CallSequence | None = calls
        self._pending_lock = threading.Lock()  # Held until the call is done.
        self._pending_lock.acquire()
        self._finalizers = map(operator.call, (queue.works.popleft, self._pending_lock.release))

    def run(self) -> None:
        """Requires the queue's lock. Idempotent, so a signal handler may interrupt or re-enter."""
        if calls := self._steps:
            try:
                calls.run()
            except Exception as error:
                if not calls.has_failed():
                    raise
                self._set_error(error)
            self._steps = None
        self._set_done()
        tuple(self._finalizers)

    def _wait_until(self, deadline: float | None) -> None:
        queue = self._queue
        # Running the collective on this thread saves two context switches. One C call acquires the
        # lock and fills `acquired`, so an exception from a signal handler cannot leak the lock.
        acquired: list[bool] = []
        try:
            if deadline is None:
                acquired.extend(map(queue.lock.acquire, (False,)))
            if acquired == [True]:
                queue.was_waited_immediately = True
                while not self._is_done:
                    queue.works[0].run()
        finally:
            if acquired == [True]:
                queue.lock.release()
        if self._is_done:
            return
        self._start_in_background()
        while not self._is_done:
            remaining_seconds = 1.0 if deadline is None else min(deadline - time.monotonic(), 1.0)
            if remaining_seconds <= 0:
                return
            if self._pending_lock.acquire(timeout=remaining_seconds):
                self._pending_lock.release()

    def _start_in_background(self) -> None:
        self._queue.thread.notify(wake=True)
