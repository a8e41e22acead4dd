"""Membership churn: the last rank repeatedly joins and leaves while the others keep running."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from allrail import PeerError
from harness import load
from harness.reference import check_all_reduce


def measure_usage(ctx):
    """Return the counts of (descriptors, threads, arenas, mappings), and the RSS in MiB."""
    mapping_count = Path("/proc/self/maps").read_text().count("\n")
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    resident_mib = resident_pages * os.sysconf("SC_PAGESIZE") / 2**20
    return (*load.count_resources(), mapping_count), resident_mib


def join_and_leave(ctx, settings, killed):
    """Run one cycle. All ranks but the last return the seconds that joining and leaving took."""
    start_time = time.perf_counter()
    if ctx.group:
        ctx.group.close()
    ctx.start_group(**settings)
    join_seconds = time.perf_counter() - start_time
    check_all_reduce(ctx, 10_001)
    ctx.barrier()
    if ctx.rank == ctx.size - 1:
        return os.kill(os.getpid(), signal.SIGKILL) if killed else ctx.group.close()
    start_time = time.perf_counter()
    try:
        ctx.group.all_reduce(np.ones(4))
    except PeerError:
        ctx.group = ctx.group.regroup()
    leave_seconds = time.perf_counter() - start_time
    assert ctx.group.former_ranks == list(range(ctx.size - 1))
    assert ctx.group.all_reduce(np.ones(4)).tolist() == [ctx.size - 1] * 4
    return join_seconds, leave_seconds


def run_cycles(ranks, cycle_count, **settings):
    """Return the join times and the leave times in seconds. Even cycles leave by SIGKILL."""
    times, last_rank = [], ranks.size - 1
    for cycle in range(cycle_count):
        killed = cycle % 2 == 0
        *survivors, _ = ranks.try_run(join_and_leave, settings, killed)
        assert all(isinstance(result, tuple) for result in survivors), survivors
        assert (last_rank in ranks.exited) == killed
        times += survivors
        if killed:
            ranks.respawn_worker(last_rank)
    return np.array(times).T
