"""Measures the time to detect errors, the start-up time, and the cost of an idle group."""

import os
import resource
import signal
import statistics
import time

import numpy as np

import allrail
from benchmarks.report import print_table
from harness.network import Network
from harness.ranks import spawn_local_ranks

RUN_COUNT = 5


def measure_error_latency(transport, fault):
    """Return the seconds from `fault` on the last of three ranks until every rank has raised."""

    def time_error(ctx):
        ctx.group.barrier()
        fault_time = ctx.group.broadcast(np.array(time.monotonic() + 0.1), 2)
        if ctx.rank == 2:
            time.sleep(fault_time - time.monotonic())
            fault(ctx)
        try:
            ctx.group.all_reduce(np.ones(1024 + ctx.rank // 2))
        except allrail.AllrailError:
            return time.monotonic() - fault_time
        raise AssertionError("all_reduce did not raise after the fault")

    with spawn_local_ranks(3) as ranks:
        ranks.start_group(transport=transport)
        results = [result for result in ranks.try_run(time_error) if isinstance(result, float)]
        assert len(results) + len(ranks.exited) == 3
        return max(results)


def time_startup(ctx, settings):
    ctx.barrier()
    start_time = time.perf_counter()
    ctx.start_group(**settings)
    return time.perf_counter() - start_time


def measure_startup(transport):
    with spawn_local_ranks(2) as ranks:
        return max(ranks.run(time_startup, {"transport": transport}))


def measure_dead_rail_delay(match):
    with Network() as network:
        ranks = network.add_rails(2).spawn_ranks()
        healthy_seconds = max(ranks.run(time_startup, {"transport": "tcp"}))
        network.drop_packets(1, "rail1", match)
        faulty_seconds = max(ranks.run(time_startup, {"transport": "tcp"}))
        assert all(
            [link["state"] for link in stats["links"]].count("up") == 1
            for stats in ranks.get_stats()
        )
        return faulty_seconds - healthy_seconds


def measure_cpu_percent(ctx):
    ctx.group.barrier()
    start_time = time.process_time()
    time.sleep(3)
    return (time.process_time() - start_time) / 3 * 100


def measure_idle_cpu(transport):
    """For TCP, each rank is on its own host with two rails."""
    with Network() as network:
        ranks = network.add_rails(2, host_count=4).spawn_ranks(
            range(4) if transport == "tcp" else [0] * 4
        )
        ranks.start_group(transport=transport)
        return max(ranks.run(measure_cpu_percent))


def measure_memory(transport):
    """Return the arena size, and the growth of peak RSS during 256 MiB calls, in MiB."""

    def measure_growth(ctx):
        x = np.ones(256 << 20, np.uint8)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        ctx.start_group(transport=transport).all_reduce(x)
        ctx.group.broadcast(x)
        growth_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        return ctx.group.stats()["arena_bytes"] / 2**20, growth_kib / 1024

    with Network() as network:
        ranks = network.add_rails(2, host_count=4).spawn_ranks(
            range(4) if transport == "tcp" else [0] * 4
        )
        return max(ranks.run(measure_growth))


def main():
    def format_median_and_max(measure, *arguments):
        samples = [measure(*arguments) for _ in range(RUN_COUNT)]
        return f"{statistics.median(samples):.3f} ({max(samples):.3f})"

    def measure_row(name, measure, *arguments):
        return [
            name,
            *(
                format_median_and_max(measure, transport, *arguments)
                for transport in ("shm", "tcp")
            ),
        ]

    rows = [
        measure_row("Mismatch to error on all 3 ranks, s", measure_error_latency, lambda ctx: None),
        measure_row(
            "Peer killed to error, s",
            measure_error_latency,
            lambda ctx: os.kill(os.getpid(), signal.SIGKILL),
        ),
        measure_row(
            "Peer's close to error, s", measure_error_latency, lambda ctx: ctx.group.close()
        ),
        measure_row("Start-up of 2 local ranks, s", measure_startup),
        ["Added by a black-holed rail, s", "", format_median_and_max(measure_dead_rail_delay, "")],
        [
            "Added by an MTU fault, s",
            "",
            format_median_and_max(measure_dead_rail_delay, "meta length gt 1000"),
        ],
        measure_row("Idle rank of 4, % of a core", measure_idle_cpu),
        [
            "Arena of 4 ranks (growth of peak memory in 256 MiB calls), MiB",
            *("{:.0f} ({:.0f})".format(*measure_memory(transport)) for transport in ("shm", "tcp")),
        ],
    ]
    print_table([f"Median (worst) of {RUN_COUNT}", "shm", "TCP"], rows)
