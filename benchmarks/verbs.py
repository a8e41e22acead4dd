"""Counts the work that the verbs link does, and compares it with perftest on Soft-RoCE.

Real timings would need a NIC.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import cloudpickle
import numpy as np

from benchmarks.report import ROOT, print_table
from harness import load
from harness.lab import Lab, count_verbs_resources, replug_rxe0

BUILD_DIRECTORY = ROOT / "build/bench-native"
COUNTED_FUNCTIONS = {
    "allocations": r"malloc|operator new",
    "locks": r"pthread_mutex_\w*lock\b(?<!unlock)",
    "system calls": r"sched_yield|ppoll|send|recv|ioctl|eventfd_write|syscall",
}


def count_operations(implementation, size, directory):
    """Return the counts per call. Instruction counts exclude the NIC model, the fake provider."""
    log = Path(directory, "callgrind")
    command = ["valgrind", "-q", "--tool=callgrind", "--toggle-collect=*measured_*"]
    command += ["--compress-strings=no", "--compress-pos=no", f"--callgrind-out-file={log}"]
    output = subprocess.check_output(
        [*command, BUILD_DIRECTORY / "tests/native/verbs_cost", implementation, str(size)]
    )
    call_count, *counts = map(int, output.split())
    # Drop the records of operator new, whose calls to malloc are counted from program start.
    text = re.sub(r"(?ms)^fn=operator new.*?(?=^fn=|^totals:)", "", log.read_text())
    edges = re.findall(r"^cfn=(.*)\ncalls=(\d+).*\n\d+ (\d+)", text, re.MULTILINE)
    total = int(re.search(r"^totals: (\d+)", text, re.MULTILINE)[1])
    total -= sum(int(cost) for name, _, cost in edges if "nic_" in name)
    counts += [
        sum(int(count) for name, count, _ in edges if re.match(rf"({pattern})\b", name))
        for pattern in COUNTED_FUNCTIONS.values()
    ]
    return [
        f"{total / call_count:,.0f}",
        *(f"{total_count / call_count:.2f}" for total_count in counts),
    ]


def report_operation_counts():
    options = ["-DALLRAIL_PYTHON=OFF", "-DALLRAIL_TESTS=ON", "-DCMAKE_BUILD_TYPE=Release"]
    options += ["-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.check_output(["cmake", "-S", ROOT, "-B", BUILD_DIRECTORY, *options])
    subprocess.check_output(["cmake", "--build", BUILD_DIRECTORY, "--target", "verbs_cost"])
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            [f"{size} ranks: {implementation}", *count_operations(implementation, size, directory)]
            for size in (2, 4, 8)
            for implementation in ("ordered", "unordered", "bare")
        ]
    heading = [
        "instructions",
        "doorbells",
        "work requests",
        "receives",
        "completions",
        *COUNTED_FUNCTIONS,
    ]
    print_table(["A 256 B all-reduce", *(title.capitalize() for title in heading)], rows)


def run_perftest(ctx, program, flags):
    """Return the numbers in perftest's result line. Rank 1 is the server."""
    time.sleep(2 * (ctx.rank == 0))
    output = ctx.run_shell(f"{program} -d rxe0 -x 1 -F {flags} {'198.18.9.2' * (ctx.rank == 0)}")
    return [float(field) for field in output.splitlines()[-2].split()] if ctx.rank == 0 else None


def time_all_reduce(ctx, size, call_count, is_unordered):
    with ctx.start_group(transport="verbs", hca="rxe0", assume_write_order=is_unordered) as group:
        x, times = np.zeros(size // 4, np.float32), []
        for trial in range(call_count):
            x[:] = trial
            start_time = time.perf_counter()
            group.all_reduce(x)
            times.append(time.perf_counter() - start_time)
            assert (x == 2 * trial).all()
    return statistics.median(times)


def compare_on_soft_roce():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    samples = []
    with tempfile.TemporaryDirectory() as directory, closing(Lab(Path(directory))) as lab:
        ranks = lab.spawn_ranks()
        for _ in range(3):
            latency = ranks.run(run_perftest, "ib_write_lat", "-s 256 -n 500")[0][4]
            flags = "-b -s 262144 -n 64 -t 16"
            bidirectional_rate = ranks.run(run_perftest, "ib_write_bw", flags)[0][3]
            latencies, rates = [], []
            for is_unordered in (False, True):
                latencies.append(ranks.run(time_all_reduce, 256, 500, is_unordered)[0] * 1e6)
                rates.append(4 / ranks.run(time_all_reduce, 4 << 20, 5, is_unordered)[0])
            samples.append([[*latencies, latency], [*rates, bidirectional_rate / 2]])
    latencies, rates = np.median(samples, 0)
    print_table(
        ["Emulated, on one Soft-RoCE rail", "All-reduce, ordered", "Unordered", "perftest"],
        [
            ["256 B, us; ib_write_lat", *(f"{latency:.0f}" for latency in latencies)],
            ["4 MiB, MiB/s each way; ib_write_bw -b", *(f"{rate:.2f}" for rate in rates)],
        ],
    )


def read_resident_mebibytes(ctx):
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_replugging(cycle_count=100):
    """Delete and add one of two devices, on each host in turn, during checked collectives."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    seconds, resources, resident = [], [], []
    with tempfile.TemporaryDirectory() as directory, closing(Lab(Path(directory))) as lab:
        ranks = lab.spawn_ranks()
        ranks.start_group(transport="verbs")
        ranks.run(load.start_collectives, (1, 2048, 40_001))
        for cycle in range(cycle_count):
            seconds += ranks.run(replug_rxe0, on=[cycle % 2])
            ranks.run(load.wait_for_link_states, {"rxe0": "up", "rxe1": "up"})
            if cycle in (9, cycle_count - 1):
                resources.append(ranks.run(count_verbs_resources))
                resident.append(max(ranks.run(read_resident_mebibytes)))
        ranks.run(load.stop_collectives)
    assert resources[0] == resources[1], resources
    print_table(
        [f"A device deleted and added {cycle_count} times", "Emulated"],
        [
            ["Median time until it carries data, s", f"{statistics.median(seconds):.2f}"],
            ["Maximum, s", f"{max(seconds):.2f}"],
            ["Growth of anonymous memory after cycle 10, MiB", f"{resident[1] - resident[0]:.1f}"],
        ],
    )


def main():
    report_operation_counts()
    compare_on_soft_roce()
    measure_replugging()
