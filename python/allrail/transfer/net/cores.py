"""How many cores a transfer may use for helper threads."""

import os
from contextlib import suppress
from pathlib import Path

_RESERVED_CORE_COUNT = 2  # For the transfer's own thread, and the application or a local peer.


def count_free_cores() -> int:
    """The cores that this process may use and that no thread of the host is running on now."""
    allowed_count = len(os.sched_getaffinity(0))
    if allowed_count <= _RESERVED_CORE_COUNT:
        return 0
    with suppress(OSError, ValueError):  # Without a quota, the first field is "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        allowed_count = min(allowed_count, quota // period)
    try:
        running_count = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    except (OSError, ValueError, IndexError):
        return 0
    idle_count = (os.cpu_count() or 1) - running_count + 1  # This thread is one of those running.
    return max(min(allowed_count, idle_count) - _RESERVED_CORE_COUNT, 0)
