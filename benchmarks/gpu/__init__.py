"""The CUDA path. The idle proxy is timed anywhere; the kernels need a GPU and torch for CUDA."""

import subprocess
import sys
import time

from benchmarks.report import print_table
from harness import cuda
from harness.ranks import spawn_local_ranks


def measure_idle_percent(ctx):
    time.sleep(1)
    start_time = time.process_time()
    time.sleep(5)
    return (time.process_time() - start_time) / 5 * 100


def main():
    rows = []
    for transport in ("shm", "tcp"):
        with spawn_local_ranks(4) as ranks:
            ranks.start_group(gpu="emulated", transport=transport)
            rows.append([transport, f"{max(ranks.run(measure_idle_percent)):.2f}"])
    print_table(["An idle CUDA group of 4", "% of a core, worst rank"], rows)
    if cuda.has_gpu():
        subprocess.run([sys.executable, "-m", __name__], check=True)
    else:
        print("There is no GPU, so the kernels were not timed.")
