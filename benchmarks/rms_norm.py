"""Compares all_reduce_rms_norm on the CPU with all_reduce, alone and followed by torch's norm."""

import statistics
import time

from benchmarks.report import format_number, print_table
from harness.ranks import spawn_local_ranks

HIDDEN_SIZE = 5120


def time_variants(ctx, row_count):
    import torch

    torch.set_num_threads(1)
    source, x, residual = torch.randn(3, row_count, HIDDEN_SIZE).bfloat16()
    weight = torch.randn(HIDDEN_SIZE).bfloat16()
    variants = [
        lambda: ctx.group.all_reduce(x),
        lambda: ctx.group.all_reduce_rms_norm(x, residual, weight),
        lambda: torch.rms_norm(residual.add_(ctx.group.all_reduce(x)), weight.shape, weight, 1e-6),
    ]
    samples, call_count = [[] for _ in variants], max(200 // row_count, 2)
    for _ in range(31):
        for call, times in zip(variants, samples, strict=True):
            x.copy_(source)
            residual.copy_(source)
            ctx.group.barrier()
            start_time = time.perf_counter()
            for _ in range(call_count):
                call()
            times.append((time.perf_counter() - start_time) * 1e6 / call_count)
    return [statistics.median(times) for times in samples]


def main():
    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport="shm")
        rows = [
            [row_count, *map(format_number, ranks.run(time_variants, row_count)[0])]
            for row_count in (1, 6, 37, 2048)
        ]
    print_table(["Rows of 5,120 bf16, us", "all_reduce", "Fused", "all_reduce, then torch"], rows)
