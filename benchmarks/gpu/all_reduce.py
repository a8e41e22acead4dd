"""Compares bf16 all-reduce with the lower bounds and NCCL. Every timed output is checked."""

import itertools
import statistics
import time
from functools import partial

import torch

from benchmarks.gpu import timing
from benchmarks.gpu.backends import (
    make_lower_bound,
    run_proxied_lower_bound,
    start_allrail,
    start_nccl,
)
from benchmarks.report import format_number, format_size, print_table

KIB, MIB = 1 << 10, 1 << 20
# Qwen3-14B at TP=2. A layer has two all-reduces, each after reading WEIGHT_BYTES of weights.
HIDDEN_SIZE, LAYER_COUNT = 5120, 40
WEIGHT_BYTES = (HIDDEN_SIZE * (2 * 5120 + 2 * 1024), 3 * HIDDEN_SIZE * 17408)
ROW_BYTES = 2 * HIDDEN_SIZE


def make_values(size):
    """Return `size` bytes of small integers, whose sums are exact in any order."""
    return torch.randint(-8, 8, (size // 2,), device="cuda", dtype=torch.bfloat16)


class AllReduce:
    def __init__(self, backend, size):
        self.inputs = [make_values(size) for _ in backend]
        self.outputs = [torch.full_like(x, torch.nan) for x in self.inputs]
        self.calls = [
            partial(rank.all_reduce, x, out=out)
            for rank, x, out in zip(backend, self.inputs, self.outputs, strict=True)
        ]

    def check_outputs(self):
        assert all(torch.equal(out, sum(self.inputs)) for out in self.outputs)


def make_rms_norm_calls(backend, size):
    def make_call(group):
        x, residual = (make_values(size).view(-1, HIDDEN_SIZE) for _ in range(2))
        return partial(group.all_reduce_rms_norm, x, residual, make_values(ROW_BYTES))

    return [make_call(group) for group in backend]


def time_all_reduces(backends, size, timer=timing.time_replayed, fused_backend=None):
    """Return each backend's time, then that of all_reduce_rms_norm if `size` is whole rows."""
    cases = [AllReduce(backend, size) for backend in backends]
    backend_calls = [case.calls for case in cases]
    if fused_backend and size % ROW_BYTES == 0:
        backend_calls.append(make_rms_norm_calls(fused_backend, size))
    times = timer(backend_calls, size)
    for case in cases:
        case.check_outputs()
    return times


def compare_with_lower_bounds(title, sizes, timer):
    rows, groups = [], start_allrail("shm")
    for size in sizes:
        backends = [groups, make_lower_bound("flag"), make_lower_bound("sentinel"), start_nccl()]
        allrail_us, flag, sentinel, nccl, *fused = time_all_reduces(backends, size, timer, groups)
        figures = map(
            format_number, (allrail_us, flag, sentinel, allrail_us / min(flag, sentinel), nccl)
        )
        rows.append([format_size(size), *figures, f"{fused[0] - allrail_us:+.2f}" if fused else ""])
    heading = ["allrail", "Flag bound", "Sentinel bound", "Ratio", "NCCL (sockets)", "With RMSNorm"]
    print_table([title, *heading], rows)


def compare_latency():
    sizes = [count * KIB for count in (1, 4, 10, 20, 37, 60, 130, 250, 256)]
    compare_with_lower_bounds("Back to back, us", sizes, timing.time_replayed)


def compare_decode_step():
    # Each rank cycles through four matrices, which together exceed any cache.
    weights = [[make_values(size) for size in 2 * WEIGHT_BYTES] for _ in range(2)]
    sink = make_values(16)
    block_count = torch.cuda.get_device_properties(0).multi_processor_count

    def add_matrix_reads(call, matrices):
        def run_half_layer():
            matrix = next(matrices)
            timing.launch_kernel("launch_weight_read", matrix, matrix.nbytes, sink, block_count)
            call()

        return run_half_layer

    def time_added_to_step(backend_calls, _size):
        call_count = 2 * LAYER_COUNT
        steps = [
            timing.capture_graphs(
                list(map(add_matrix_reads, calls, map(itertools.cycle, weights))), call_count
            )
            for calls in [[lambda: None] * 2, *backend_calls]
        ]
        without_calls, *times = timing.time_interleaved(steps, 1)
        baselines.append(without_calls)
        return [(time - without_calls) / call_count for time in times]

    baselines, sizes = [], [count * KIB for count in (1, 10, 60, 250)]
    compare_with_lower_bounds("Added to a decode step, us a call", sizes, time_added_to_step)
    print(f"The step takes {statistics.median(baselines):,.0f} us without its all-reduces.\n")


def measure_host_time(calls, call_count=100):
    """Return the microseconds that rank 0 takes to enqueue a call. Its peer enqueues afterwards."""

    def queue_calls(call):
        start_time = time.perf_counter()
        for _ in range(call_count):
            call()
        samples.append((time.perf_counter() - start_time) * 1e6 / call_count)

    samples = []
    for _ in range(timing.SAMPLE_COUNT):
        timing.run_on_ranks([partial(queue_calls, call) for call in calls])
        torch.cuda.synchronize()
    return statistics.median(samples[:: len(calls)])


def compare_launch_costs():
    def time_short_graphs(call_count, backend_calls, _size):
        replays = [timing.capture_graphs(calls, call_count) for calls in backend_calls]
        return [time / call_count for time in timing.time_interleaved(replays, 100)]

    timers = {
        "In a graph of 100 calls": timing.time_replayed,
        "In a graph of 2 calls": partial(time_short_graphs, 2),
        "In a graph of 1 call": partial(time_short_graphs, 1),
        "Eager": lambda backend_calls, _size: timing.time_interleaved(backend_calls, 100),
    }
    backends = [start_allrail("shm"), make_lower_bound("sentinel")]
    rows = [
        [name, *map(format_number, time_all_reduces(backends, ROW_BYTES, timer))]
        for name, timer in timers.items()
    ]
    host_time = measure_host_time(AllReduce(backends[0], ROW_BYTES).calls)
    rows.append(["Eager, host time", format_number(host_time), ""])
    print_table(["10 KiB, us a call", "allrail", "Sentinel bound"], rows)


def make_copy_engine_calls(size):
    """Two ranks on one GPU move twice `size` over its bus in each direction."""
    on_host = [torch.empty(size, dtype=torch.bfloat16, pin_memory=True) for _ in range(2)]
    on_gpu = [make_values(2 * size) for _ in range(2)]
    return [
        partial(timing.launch_kernel, "launch_copy", on_host[0], on_gpu[0], 2 * size),
        partial(timing.launch_kernel, "launch_copy", on_gpu[1], on_host[1], 2 * size),
    ]


def compare_bandwidth():
    def time_with_copies(backend_calls, size):
        return timing.time_replayed([*backend_calls, make_copy_engine_calls(size)], size)

    rows = []
    for size in (MIB, 4 * MIB, 16 * MIB, 50 * MIB, 64 * MIB):
        groups = start_allrail("shm")
        allrail_us, *fused, copies = time_all_reduces([groups], size, time_with_copies, groups)
        figures = map(format_number, (allrail_us, copies, 2 * size / allrail_us / 1e3))
        rows.append(
            [
                format_size(size),
                *figures,
                f"{copies / allrail_us:.0%}",
                *map(format_number, fused or []),
            ]
        )
        rows[-1] += [""] * (not fused)
    heading = ["allrail", "Copy engines", "allrail, GB/s each way", "Share", "With RMSNorm"]
    print_table(["Large messages, us", *heading], rows)


def compare_on_nic_model():
    rows, groups = [], start_allrail("nic")
    for size in (KIB, 10 * KIB, 60 * KIB, 250 * KIB):
        with run_proxied_lower_bound(size) as lower_bound:
            allrail_us, bound, *fused = time_all_reduces(
                [groups, lower_bound], size, fused_backend=groups
            )
        figures = map(format_number, (allrail_us, bound, allrail_us / bound))
        rows.append([format_size(size), *figures, f"{fused[0] - allrail_us:+.2f}" if fused else ""])
    print_table(
        ["Proxies and an ideal NIC, us", "allrail", "Flag bound", "Ratio", "With RMSNorm"], rows
    )


def compare_on_sockets():
    for rank_count in (2, 4):
        backends, rows = [start_allrail("tcp", rank_count), start_nccl(rank_count)], []
        for size in (KIB, 10 * KIB, 60 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB):
            allrail_us, nccl = time_all_reduces(backends, size)
            rows.append(
                [format_size(size), *map(format_number, (allrail_us, nccl, nccl / allrail_us))]
            )
        print_table([f"Loopback TCP, {rank_count} ranks, us", "allrail", "NCCL", "Speed-up"], rows)
