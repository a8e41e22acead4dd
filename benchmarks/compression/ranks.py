"""One rank of the comparison on rate-limited rails, run under Open MPI's launcher.

A trial is several calls back to back, so that the rate limiter's burst allowance is negligible.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from mpi4py import MPI

import allrail

TRIAL_COUNT = 7
TRIAL_BYTES = 32 << 20
MAX_RELATIVE_ERRORS = {"int8": 0.015, "int6": 0.05}


def select_messages(values, size):
    """Return messages of `size` bytes from all over `values`, that add up to about a trial."""
    length = size // values.itemsize
    starts = np.linspace(0, len(values) - length, max(TRIAL_BYTES // size, 1)).astype(int)
    return [values[start // 64 * 64 :][:length] for start in starts]


def check_sum(backend, result, parts):
    expected = parts[0].astype(np.float32) + parts[1].astype(np.float32)
    if backend in MAX_RELATIVE_ERRORS:
        error = np.linalg.norm(result.astype(np.float32) - expected)
        assert error < MAX_RELATIVE_ERRORS[backend] * np.linalg.norm(expected)
    elif backend == "Open MPI":
        assert np.array_equal(
            result.view(np.uint16), np.bitwise_xor(*(x.view(np.uint16) for x in parts))
        )
    else:
        assert result.tobytes() == expected.astype(result.dtype).tobytes()


def measure_case(world, group, values_by_rank, size, backends):
    """Return each backend's median seconds for one call on the slower rank."""
    messages = list(zip(*(select_messages(values, size) for values in values_by_rank), strict=True))

    def all_reduce_with_mpi(x):  # MPI has no bf16, so it combines the same bytes with XOR.
        world.Allreduce(MPI.IN_PLACE, [x.view(np.uint16), MPI.UINT16_T], MPI.BXOR)

    calls = {name: partial(group.all_reduce, compression=name) for name in backends}
    calls["Open MPI"] = all_reduce_with_mpi
    samples = {name: [] for name in calls}
    for trial in range(TRIAL_COUNT):
        for name, call in calls.items():
            arrays = [parts[world.rank].copy() for parts in messages]
            warm_up_array = arrays[0][: 1 << 19].copy()
            world.Barrier()
            call(warm_up_array)
            start_time = time.perf_counter()
            for x in arrays:
                call(x)
            seconds = (time.perf_counter() - start_time) / len(arrays)
            samples[name].append(max(world.allgather(seconds)))
            for x, parts in zip(arrays, messages, strict=True) if trial == 0 else ():
                check_sum(name, x, parts)
    return {name: float(np.median(times)) for name, times in samples.items()}


def main(directory):
    world, results = MPI.COMM_WORLD, []
    # The ranks stand for two hosts, so the scheduler must not put them on one core.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[world.rank :: world.size])
    with allrail.Group(world.rank, world.size, world.allgather) as group, np.errstate(all="ignore"):
        for name, size, backends in json.loads((directory / "cases.json").read_text()):
            values = np.load(directory / f"{name}.npy", mmap_mode="r").view(ml_dtypes.bfloat16)
            results.append(measure_case(world, group, values, size, backends))
    if world.rank == 0:
        (directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
