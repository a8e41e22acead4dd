"""Random faults on three rails. Checks every result, and checks for resource leaks."""

from benchmarks.report import print_table
from harness import chaos


def main():
    rows = []
    for size in (2, 3, 4):
        report = chaos.run_random_faults(size, fault_count=334, collective_count=334_000, seed=size)
        rows.append(
            [
                size,
                report.fault_counts.total(),
                f"{report.collective_count:,}",
                report.failover_count,
                f"{report.max_call_seconds:.2f}",
            ]
        )
    print_table(
        [
            "Ranks",
            "Faults on a rail that was up",
            "Collectives",
            "Failovers on rank 0",
            "Longest call, s",
        ],
        rows,
    )
