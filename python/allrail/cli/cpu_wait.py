"""Detects that a benchmark's thread competes with other work for a CPU."""

import time

from msgspec import Struct

from allrail.doctor.inventory import read_file

_MAX_WAIT_FRACTION = 0.1
_MIN_WAIT_SECONDS = 0.02  # A few time slices, which a short run can lose on an idle host.


class CpuWait(Struct):
    wait_seconds: float
    elapsed_seconds: float

    @property
    def fraction(self) -> float:
        return self.wait_seconds / self.elapsed_seconds

    @property
    def is_excessive(self) -> bool:
        return self.wait_seconds > max(_MIN_WAIT_SECONDS, _MAX_WAIT_FRACTION * self.elapsed_seconds)


def read_run_queue_seconds() -> float:
    """Return how long this thread has been runnable but not running, or 0 if that is unknown."""
    fields = read_file("/proc/thread-self/schedstat").split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0


class CpuWaitTimer:
    """Measures from its construction. Use it on one thread."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()
        self._start_wait_seconds = read_run_queue_seconds()

    def read_wait(self) -> CpuWait:
        wait_seconds = read_run_queue_seconds() - self._start_wait_seconds
        return CpuWait(wait_seconds, time.perf_counter() - self._start_time)
