"""Times small all-reduces on shared memory, alone and while `allrail status` queries the ranks.

The diagnostics cannot be turned off. To measure their cost, compare the first column between two
builds.
"""

import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks.report import format_number, print_table
from harness.ranks import spawn_local_ranks

SIZES = (8, 10 << 10)
CALL_COUNT = 5000


def time_all_reduce(ctx, size):
    x, all_reduce, times = np.zeros(size // 4, np.float32), ctx.group.all_reduce, []
    for _ in range(201):
        ctx.group.barrier()
        start_time = time.perf_counter()
        for _ in range(CALL_COUNT):
            all_reduce(x)
        times.append((time.perf_counter() - start_time) * 1e9 / CALL_COUNT)
    return statistics.median(times)


def main():
    command = [sys.executable, "-m", "allrail", "status", "--watch", "--json", "--interval=0.1"]
    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport="shm")
        (group_id, _) = ranks.run(lambda ctx: ctx.group.startup_result.group_id[:16])
        rows = [[size, format_number(ranks.run(time_all_reduce, size)[0])] for size in SIZES]
        with subprocess.Popen([*command, group_id], stdout=subprocess.DEVNULL) as watcher:
            try:
                time.sleep(2)  # The command's imports would compete with the ranks for a core.
                for row in rows:
                    row.append(format_number(ranks.run(time_all_reduce, row[0])[0]))
            finally:
                watcher.terminate()
    print_table(["Bytes", "Default, ns", "With 10 queries a second, ns"], rows)
