"""Striping: all-reduce between two namespaces, over rate-limited rails."""

import statistics
import time

import numpy as np

from benchmarks.comparison import Case
from benchmarks.launch import run_comparison
from benchmarks.report import format_number, format_size, print_table
from harness.network import Network

SIZES = [1 << 20, 4 << 20, 16 << 20, 64 << 20]
GROUP_COUNT = 5  # Each group probes the rails again.


def start_group(ctx, ifname):
    return ctx.start_group(transport="tcp", ifname=ifname, compression="none")


def measure_group_mbps(ctx, size):
    times = []
    for trial in range(max(6, (64 << 20) // size)):
        x = np.full(size // 4, trial, np.float32)
        ctx.group.barrier()
        start_time = time.perf_counter()
        ctx.group.all_reduce(x)
        times.append(time.perf_counter() - start_time)
        assert (x == ctx.size * trial).all()
    assert not any(ctx.get_link_field("failovers").values())
    return size * 8 / 1e6 / statistics.median(times[1:])


def measure_mbps(ctx, size, ifname):
    with start_group(ctx, ifname):
        return measure_group_mbps(ctx, size)


def measure_row(ranks, limits, size):
    first, second = (min(ranks.run(measure_mbps, size, name)) for name in ("rail0", "rail1"))
    striped_rates = [min(ranks.run(measure_mbps, size, "rail")) for _ in range(GROUP_COUNT)]
    median, total = statistics.median(striped_rates), first + second
    rates = [f"{rate:,.0f}" for rate in (first, second, median)]
    efficiency = f"{median / total:.0%} ({min(striped_rates) / total:.0%})"
    return [
        f"{limits[0]} + {limits[1]}",
        format_size(size),
        *rates,
        f"{median / first:.2f}",
        efficiency,
    ]


def measure_slowed_rail():
    """Both rails are probed at the same rate, and the second one slows down afterwards."""
    rows, initial_limit = [], 2000
    with Network() as network:
        network.add_rails(2, mtu=9000).limit_rate("rail0", initial_limit)
        ranks = network.spawn_ranks()
        for limit in (1500, 1000, 750):
            rows.append([f"{initial_limit} + {limit}"])
            for size in SIZES:
                network.limit_rate("rail1", initial_limit)
                ranks.run(lambda ctx: start_group(ctx, "rail").size)
                network.limit_rate("rail1", limit)
                for _ in range(3):  # The estimates adapt during the first two.
                    rate = min(ranks.run(measure_group_mbps, size))
                ranks.run(lambda ctx: ctx.group.close())
                rows[-1].append(f"{rate / (initial_limit + limit):.0%}")
    print_table(["Limits after start-up, Mb/s; share of their sum", *map(format_size, SIZES)], rows)


def compare_with_open_mpi():
    sizes, rows = [10 << 10, 1 << 20, 16 << 20], []
    cases = [Case("all_reduce", size) for size in sizes]
    for limits in ((2000, 2000), (2000, 500)):
        results = run_comparison(
            "Open MPI", "", "tcp", ["allrail", "mpi"], cases, rail_limits=limits
        )
        pairs = [(result["allrail"]["median"], result["mpi"]["median"]) for result in results]
        rows.append(
            [
                f"{limits[0]} + {limits[1]}",
                *(" / ".join(map(format_number, pair)) for pair in pairs),
            ]
        )
    print_table(["Limits, Mb/s; us for allrail / Open MPI", *map(format_size, sizes)], rows)


def compare_more_hosts():
    """The rails are slow enough that two cores do not limit eight hosts."""
    limits, rows = (200, 200), []
    cases = [
        Case(name, size) for name in ("all_reduce", "broadcast") for size in (300_000, 4 << 20)
    ]
    for count in (3, 4, 8):
        results = run_comparison(
            "Open MPI", "", "tcp", ["allrail", "mpi"], cases, rank_count=count, rail_limits=limits
        )
        cells = (
            " / ".join(format_number(times["median"] / 1e3) for times in result.values())
            for result in results
        )
        rows.append([count, *cells])
    labels = (f"{case.collective}, {format_size(case.size)}" for case in cases)
    print_table([f"Hosts on 2 x {limits[0]} Mb/s; ms for allrail / Open MPI", *labels], rows)


def measure_ring():
    """The baseline is an all-reduce on a pair, which sends the full size each way over one link."""
    rows, size = [], 16 << 20
    for limit in (500, 2000):
        with Network() as network:
            network.add_ring(4, mtu=9000)
            for interface in ("next", "back"):
                network.limit_rate(interface, limit, host_count=4)
            pair, ring_ranks = network.spawn_ranks((0, 1)), network.spawn_ranks((0, 2, 3, 1))
            rates = [
                [min(ranks.run(measure_mbps, size, None)) for ranks in (pair, ring_ranks)]
                for _ in range(3)
            ]
        link_ms, ring_ms = size * 8e-3 / np.median(rates, 0)
        rows.append(
            [limit, format_number(link_ms), format_number(ring_ms), f"{ring_ms / link_ms:.2f}"]
        )
    print_table(["16 MiB on links of, Mb/s", "One link, ms", "A ring of four, ms", "Ratio"], rows)


def main():
    compare_with_open_mpi()
    measure_slowed_rail()
    rows = []
    for limits in ((2000, 2000), (2000, 500)):
        with Network() as network:
            network.add_rails(2, mtu=9000)
            for rail, limit in enumerate(limits):
                network.limit_rate(f"rail{rail}", limit)
            ranks = network.spawn_ranks()
            rows += [measure_row(ranks, limits, size) for size in SIZES]
    print_table(
        [
            "Limits, Mb/s",
            "Size",
            "First alone",
            "Second alone",
            "Both",
            "Times the first",
            "Of their sum (worst)",
        ],
        rows,
    )
