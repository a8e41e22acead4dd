"""The backend's threads. Each starts on demand and exits when it has been idle for a second."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

_IDLE_EXIT_SECONDS = 1.0
# Functional collectives, send and recv are asynchronous calls that are waited for immediately.
# Waking a thread for each would cost more than the call, so the thread polls at this interval.
_POLL_INTERVAL = 0.005


class PollingThread:
    """Calls `make_progress` periodically and when woken. That returns whether work remains."""

    def __init__(self, name: str, make_progress: Callable[[], bool]) -> None:
        self._name = name
        self._make_progress = make_progress
        self._lock = threading.RLock()  # A signal handler may re-enter.
        self._thread: threading.Thread | None = None
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._has_new_work = False
        self._is_stopping = False

    def notify(self, *, wake: bool) -> None:
        """Call after adding work. If `wake` is false, the work starts within `_POLL_INTERVAL`."""
        with self._lock:
            self._has_new_work = True
            if not self._thread:
                thread = threading.Thread(target=self._run_thread, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
        if wake:
            self._wakeups.put(None)

    def stop(self) -> None:
        """Join the thread. Remaining work must be able to finish."""
        self._is_stopping = True
        self._wakeups.put(None)
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _run_thread(self) -> None:
        last_work_time = time.monotonic()
        while True:
            with suppress(Empty):
                self._wakeups.get(timeout=_POLL_INTERVAL)
                while True:
                    self._wakeups.get_nowait()
            has_new_work, self._has_new_work = self._has_new_work, False
            has_work = self._make_progress()
            if has_work or has_new_work:
                last_work_time = time.monotonic()
            is_idle = self._is_stopping or time.monotonic() - last_work_time > _IDLE_EXIT_SECONDS
            with self._lock:
                if is_idle and not has_work and not self._has_new_work:
                    self._thread = None
                    return


class CallbackPool:
    """Starts tasks in submission order, and adds a thread whenever all threads are busy.

    A future's callback may wait for another future, so a fixed number of threads could deadlock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle_count = 0
        self._is_stopping = False

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        self._ensure_idle_thread()

    def stop(self) -> None:
        """Idle threads exit now, and the others when their tasks have returned."""
        with self._lock:
            self._is_stopping = True
            for _ in range(self._idle_count):
                self._tasks.put(None)

    def _ensure_idle_thread(self) -> None:
        with self._lock:
            if self._idle_count == 0 and not self._tasks.empty():
                threading.Thread(
                    target=self._run_thread, name="allrail-callback", daemon=True
                ).start()
                self._idle_count += 1

    def _run_thread(self) -> None:
        while True:
            task = None
            with suppress(Empty):
                task = self._tasks.get(timeout=0 if self._is_stopping else _IDLE_EXIT_SECONDS)
            with self._lock:
                self._idle_count -= 1
                self._ensure_idle_thread()
            if task is None:
                return
            task()
            with self._lock:
                self._idle_count += 1
