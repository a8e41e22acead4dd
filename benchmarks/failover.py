"""Drops all packets on each of two rails alternately, under load, and measures the stall.

The stall is the longest call on any rank from just before the fault until its removal. gloo and
Open MPI get the same two rails and the same fault on each rail.
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.launch import build_mpirun_command, prepare_multi_host_launch
from benchmarks.report import print_table
from harness import chaos, load
from harness.network import Network

OUTAGE_SECONDS = 0.5
FAULT_COUNT = 20
LOADS = {"8 KiB": (2048,), "8 KiB and 4 MiB": (2048, 2048, 1 << 20)}


def measure_recovery(ctx, rail, start_time):
    ctx.wait_until(lambda: ctx.get_link_field("state")[rail] == "up")
    sent = ctx.get_link_field("bytes_sent")[rail]
    # Small messages use only the first rail that is up.
    if len(ctx.load.sizes) > 1 or rail == next(iter(ctx.get_link_field("state"))):
        ctx.wait_until(lambda: ctx.get_link_field("bytes_sent")[rail] > sent)
    return time.monotonic() - start_time


def measure_allrail(name, sizes):
    stalls, recovery_times = [], []
    with Network() as network:
        ranks = network.add_rails(2, mtu=9000).spawn_ranks()
        ranks.start_group(transport="tcp")
        ranks.run(load.start_collectives, sizes)
        for trial in range(FAULT_COUNT):
            time.sleep(1.2)
            rail = trial % 2
            ranks.run(lambda ctx: setattr(ctx.load, "max_call_seconds", 0))
            before = ranks.run(lambda ctx: ctx.get_link_field("bytes_sent"))[0]
            remove_fault = chaos.inject_fault(network, "silent loss", 0, rail)
            time.sleep(OUTAGE_SECONDS)
            max_call_seconds = max(ranks.run(lambda ctx: ctx.load.max_call_seconds))
            after = ranks.run(lambda ctx: ctx.get_link_field("bytes_sent"))[0]
            remove_fault()
            # A fault on an idle rail causes no stall.
            if after[f"rail{rail}"] > before[f"rail{rail}"]:
                stalls.append(max_call_seconds * 1e3)
            recovery_times.append(max(ranks.run(measure_recovery, f"rail{rail}", time.monotonic())))
        ranks.run(load.stop_collectives)
    return [
        f"allrail, {name}",
        len(stalls),
        f"{statistics.median(stalls):.1f}",
        f"{max(stalls):.1f}",
        f"{max(recovery_times):.2f}",
    ]


def run_baseline_load(all_reduce, rank, directory):
    """Run the larger load until the `stop` file exists, then write the longest call's time."""
    arrays = [np.zeros(count, np.float32) for count in LOADS["8 KiB and 4 MiB"]]
    max_call_seconds, stop = 0, np.zeros(1, np.float32)
    for iteration in range(10**9):
        stop[0] = (directory / "stop").exists()
        for x in (*arrays, stop):
            start_time = time.perf_counter()
            all_reduce(x)
            max_call_seconds = (
                max(max_call_seconds, time.perf_counter() - start_time) if iteration > 10 else 0
            )
        if iteration == 10:
            (directory / "ready").touch()
        if stop[0]:
            break
    (directory / f"max_call_seconds{rank}").write_text(str(max_call_seconds))


def run_gloo_rank(ctx, directory):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "rail0,rail1"
    dist.init_process_group(
        "gloo", init_method=f"file://{directory}/store", rank=ctx.rank, world_size=2
    )
    run_baseline_load(lambda x: dist.all_reduce(torch.from_numpy(x)), ctx.rank, directory)


def run_gloo(network, directory):
    network.spawn_ranks().run(run_gloo_rank, directory)


def run_mpi(network, directory):
    mpirun = build_mpirun_command("Open MPI", prepare_multi_host_launch(network, directory))
    network.run_shell(0, f"{mpirun} -m benchmarks.failover {directory}")


def measure_baseline(name, run_job):
    stalls = []
    for rail in (0, 1, 0, 1):
        with Network() as network, tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            network.add_rails(2, mtu=9000)
            job = threading.Thread(target=run_job, args=(network, directory))
            job.start()
            while job.is_alive() and not (directory / "ready").exists():
                time.sleep(0.1)
            time.sleep(0.5)
            remove_fault = chaos.inject_fault(network, "silent loss", 0, rail)
            time.sleep(OUTAGE_SECONDS)
            dropped_count = remove_fault()
            (directory / "stop").touch()
            job.join()
            if dropped_count:
                paths = [directory / f"max_call_seconds{rank}" for rank in (0, 1)]
                stalls.append(max(float(path.read_text()) for path in paths) * 1e3)
    return [
        f"{name}, 8 KiB and 4 MiB",
        len(stalls),
        f"{statistics.median(stalls):.0f}",
        f"{max(stalls):.0f}",
        "",
    ]


def main():
    rows = [measure_allrail(name, sizes) for name, sizes in LOADS.items()]
    rows += [measure_baseline("gloo", run_gloo), measure_baseline("Open MPI", run_mpi)]
    print_table(
        [
            f"Outages of {OUTAGE_SECONDS} s",
            "On a rail in use",
            "Median stall, ms",
            "Worst",
            "In use again, worst, s",
        ],
        rows,
    )


if __name__ == "__main__":
    from mpi4py import MPI

    run_baseline_load(
        lambda x: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x), MPI.COMM_WORLD.rank, Path(sys.argv[1])
    )
