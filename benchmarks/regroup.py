"""A rank repeatedly joins and leaves. Every second time, it is killed with SIGKILL."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.report import print_table
from harness import churn
from harness.lab import Lab
from harness.network import Network
from harness.ranks import spawn_local_ranks


def measure_row(name, ranks, cycle_count, **settings):
    churn.run_cycles(ranks, 4, **settings)  # Warms up the allocators' caches.
    ((counts, memory),) = ranks.run(churn.measure_usage, on=[0])
    times = churn.run_cycles(ranks, cycle_count, **settings)
    ((final_counts, final_memory),) = ranks.run(churn.measure_usage, on=[0])
    return [
        f"{cycle_count} on {name}",
        *(f"{np.median(samples):.3f} ({samples.max():.3f})" for samples in times),
        *(f"{change:+}" for change in np.subtract(final_counts, counts)[[0, 1, 3]]),
        f"{final_memory - memory:+.1f}",
    ]


def read_rdma_resources(ranks):
    return ranks.run(lambda ctx: ctx.run_shell("rdma resource show").strip(), on=[0])[0]


def main():
    with spawn_local_ranks(3) as ranks:
        rows = [measure_row("shared memory, 3 ranks", ranks, 500)]
    with Network() as network:
        rows.append(
            measure_row(
                "two TCP rails, 3 ranks",
                network.add_rails(2, 3).spawn_ranks(range(3)),
                500,
                transport="tcp",
            )
        )
    with tempfile.TemporaryDirectory() as directory, closing(Lab(Path(directory))) as lab:
        before = read_rdma_resources(ranks := lab.spawn_ranks())
        rows.append(measure_row("Soft-RoCE, 2 ranks", ranks, 50, transport="verbs"))
        assert read_rdma_resources(ranks) == before
    heading = ["Joining, s (worst)", "Leaving, s (worst)", "Descriptors", "Threads", "Mappings"]
    print_table(["Cycles", *heading, "Resident MiB"], rows)
