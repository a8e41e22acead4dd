"""A Group that is connected on first use, by this rank or at the request of another member."""

import copy
import threading
from collections.abc import Callable
from typing import Any

from allrail.errors import AllrailError
from allrail.group import Group


class LazyGroup:
    """Start-up runs on a thread of its own, so it is independent of signals, and of a CUDA graph
    capture in the calling thread.

    `create_group(device, requests_join)` runs start-up. `on_connect(group)` is called before any
    caller gets the group, unless `close` came first.
    """

    def __init__(
        self, create_group: Callable[[Any, bool], Group], on_connect: Callable[[Group], None]
    ) -> None:
        self.has_started = False
        self._create_group = create_group
        self._on_connect = on_connect
        self._lock = threading.RLock()
        self._done_event = threading.Event()
        self._group: Group | None = None
        self._error: BaseException | None = None

    @property
    def is_closed(self) -> bool:
        return self._error is not None

    def start(self, device: Any, *, requests_join: bool) -> None:
        """Does not block. Only the first call has an effect."""
        with self._lock:
            if not self.has_started:
                self.has_started = True
                threading.Thread(
                    target=self._run_thread,
                    args=(device, requests_join),
                    name="allrail-connect",
                    daemon=True,
                ).start()

    def connect(self, device: Any, *, requests_join: bool) -> Group:
        if not self._done_event.is_set():
            self.start(device, requests_join=requests_join)
            self._done_event.wait()
        if self._group:
            return self._group
        assert self._error
        raise copy.copy(self._error)

    def close(self, reason: str) -> None:
        """Fail `connect`, unless it has succeeded. A group that connects later is closed."""
        self._set_error(AllrailError(reason))

    def _set_error(self, error: BaseException) -> None:
        with self._lock:
            self._error = self._error or error
            self._done_event.set()

    def _run_thread(self, device: Any, requests_join: bool) -> None:
        try:
            group = self._create_group(device, requests_join)
            with self._lock:
                if not self._error:
                    self._on_connect(group)
                    self._group = group
                    self._done_event.set()
                    return
            group.close()
        except Exception as error:
            self._set_error(error)
