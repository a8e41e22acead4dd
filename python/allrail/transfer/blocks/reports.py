"""Exactly-once delivery of the reports that `poll` returns."""

import threading
from collections.abc import Callable


class ReportQueue[Key, Report]:
    """Loses no report when a signal handler raises. `lock` guards `pending`."""

    def __init__(self, lock: "threading.RLock") -> None:
        self.pending: dict[Key, Report] = {}
        self._lock = lock

    def drain(
        self, collect: Callable[[], bool], wait: Callable[[], None] = lambda: None
    ) -> list[Report]:
        """Calls `wait` without the lock and `collect` with it, until `collect` returns true.

        The caller must return the result directly: a later statement could be interrupted.
        """
        reports: dict[Key, Report] = {}
        try:
            while True:
                wait()
                with self._lock:
                    if collect():
                        reports, self.pending = self.pending, {}
                        break
            return list(reports.values())
        except BaseException:  # The next call returns them.
            self.pending |= reports
            raise
