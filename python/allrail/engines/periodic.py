"""A background task of an engine's worker."""

import atexit
import threading
from collections.abc import Callable


class PeriodicTask:
    """Calls a function on a thread, every `interval` seconds, until it is stopped."""

    def __init__(self, name: str, interval: float) -> None:
        self._name, self._interval = name, interval
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, run_once: Callable[[], None]) -> None:
        """Replaces the function of an earlier call."""
        self.stop()
        stop_event = self._stop_event = threading.Event()

        def run_until_stopped() -> None:
            while not stop_event.is_set():
                run_once()
                stop_event.wait(self._interval)

        self._thread = threading.Thread(target=run_until_stopped, name=self._name, daemon=True)
        self._thread.start()
        # Registered after the groups' own exit handlers, so that it runs before they close.
        atexit.register(self.stop)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stop_event.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(self._interval)

    def sleep(self, seconds: float) -> bool:
        """Return False as soon as the task is stopped, or True after `seconds`."""
        return not self._stop_event.wait(seconds)
