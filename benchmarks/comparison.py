"""One rank of a comparison, run under an MPI launcher. Backends alternate on the same arrays.

Within a trial, each call has its own freshly written array, and every result is checked afterwards.
The duration of a trial is that of its slowest rank.
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from benchmarks.backends import BACKENDS, record_timestamps

MAX_TRIALS, MIN_TRIALS = 101, 5
DECODE_CALLS = 100


class Case(NamedTuple):
    collective: str  # Or "decode": all-reduces with a layer's computation between them.
    size: int  # Bytes of each rank's input.


class CaseArrays:
    def __init__(self, case, dtype, rank, rank_count):
        self.case, self.rank, self.rank_count = case, rank, rank_count
        dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
        count = case.size // dtype.itemsize
        if case.collective in ("reduce_scatter", "all_to_all"):
            count = max(count // rank_count, 1) * rank_count
        call_count = DECODE_CALLS if case.collective == "decode" else (256 << 10) // case.size
        output_counts = {
            "all_gather": count * rank_count,
            "reduce_scatter": count // rank_count,
            "all_to_all": count,
        }
        self.base = np.resize(np.arange(13).astype(dtype), count)  # Sums stay exact in bf16.
        self.scratch = np.empty_like(self.base)
        self.array_pairs = [
            (np.empty_like(self.base), np.ones(length, dtype) if length else None)
            for length in [output_counts.get(case.collective)] * min(max(call_count, 1), 100)
        ]

    def fill_inputs(self, trial):
        for index, (x, _) in enumerate(self.array_pairs):
            np.add(self.base, x.dtype.type((trial + index) % 7 + self.rank), out=x)

    def check_results(self, trial):
        collective, rank_count = self.case.collective, self.rank_count
        uses_full_input = collective not in ("reduce_scatter", "all_to_all")
        base = self.base if uses_full_input else np.split(self.base, rank_count)[self.rank]
        expected, scalar_type = self.scratch[: len(base)], base.dtype.type
        for index, (x, out) in enumerate(self.array_pairs):
            offset = (trial + index) % 7
            results = np.split(
                x if out is None else out, len(x if out is None else out) // len(base)
            )
            for sender, result in enumerate(results):
                if collective in ("all_reduce", "reduce_scatter", "decode"):
                    np.multiply(base, scalar_type(rank_count), out=expected)
                    expected += scalar_type(
                        rank_count * offset + rank_count * (rank_count - 1) // 2
                    )
                else:
                    np.add(base, scalar_type(offset + sender), out=expected)
                assert np.array_equal(result, expected), self.case


def time_decode_step(backend, array_pairs):
    """Time a whole decode step, with a 1 MiB matrix-vector product before each all-reduce."""
    weights = np.ones((512, 512), np.float32)
    multiply_weights = weights.dot
    calls = [backend.bind_call("all_reduce", x, None) for x, _ in array_pairs]
    backend.barrier()
    return record_timestamps([lambda: [(multiply_weights(weights[0]), call()) for call in calls]])


def measure_case(world, backends, case, seconds):
    """Return each backend's median trial and 99th percentile call, in microseconds per call."""
    samples = {name: [] for name, backend in backends.items() if backend.supports_case(case)}
    dtypes = {backends[name].dtype for name in samples}
    arrays_by_dtype = {dtype: CaseArrays(case, dtype, world.rank, world.size) for dtype in dtypes}
    start_time = time.monotonic()
    for trial in range(MAX_TRIALS + 1):
        names = list(samples)
        for name in names[trial % len(names) :] + names[: trial % len(names)]:
            arrays = arrays_by_dtype[backends[name].dtype]
            arrays.fill_inputs(trial)
            if case.collective == "decode":
                timestamps = time_decode_step(backends[name], arrays.array_pairs)
            else:
                timestamps = backends[name].time_calls(case.collective, arrays.array_pairs)
            samples[name].append(np.diff(timestamps) / 1e3)
            backends["allrail"].barrier()  # No rank checks while another is still being timed.
            arrays.check_results(trial)
        out_of_time = np.array(
            trial >= MIN_TRIALS and time.monotonic() - start_time > seconds, np.int8
        )
        if backends["allrail"].group.all_reduce(out_of_time, "max"):
            break
    results = {}
    for name, local_samples in samples.items():
        times = np.array(world.allgather(local_samples))[:, 1:]  # Indexed by rank, trial and call.
        results[name] = {
            "median": float(np.median(times.mean(2).max(0))),
            "p99": float(np.percentile(times.max(0), 99)),
            "calls": times[0].size,
        }
    return results


def main(directory):
    from mpi4py import MPI

    world, task = MPI.COMM_WORLD, json.loads((directory / "task.json").read_text())
    backends = {name: BACKENDS[name](world, task["transport"]) for name in task["backends"]}
    results = [
        measure_case(world, backends, Case(*case), task["seconds"]) for case in task["cases"]
    ]
    if world.rank == 0:
        (directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
