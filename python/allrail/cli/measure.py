"""Times one collective at one size and counts its wrong values."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from allrail.cli.cases import CheckedCall, CollectiveCase
from allrail.cli.device_backends import Call

SECONDS_PER_SIZE = 0.1
# The error that a lossy sum may have, as a fraction of the largest expected value.
_LOSSY_TOLERANCES = {"int8": 0.02, "int6": 0.06}


@dataclass(frozen=True)
class BenchmarkCase(CollectiveCase):
    target_seconds: float = SECONDS_PER_SIZE  # Sets the number of calls if `iterations` is None.

    def measure_row(
        self, iterations: int | None, warmup_iterations: int, baseline: Any = None
    ) -> dict[str, Any]:
        """`baseline` has a Group's methods, and is timed in place."""
        measure = partial(self.measure_call, iterations, warmup_iterations)
        return {
            "size": self.byte_count,
            "count": self.count,
            "type": self.dtype,
            "redop": self.op if self.is_reduction else "none",
            "root": self.root if self.collective == "broadcast" else -1,
            "out_of_place": measure(self.group, in_place=False),
            "in_place": None
            if self.collective == "sendrecv"
            else measure(self.group, in_place=True),
            "nccl": baseline and measure(baseline, in_place=True),
        }

    def _time_call(self, call: Call, iterations: int) -> float:
        """Return the seconds per call, averaged over the ranks."""
        run, call_count = self.backend.make_runner(call, iterations)
        self.group.barrier()
        start_time = time.perf_counter()
        run()
        elapsed = np.array(time.perf_counter() - start_time)
        return float(self.group.all_reduce(elapsed, "avg")) / call_count

    def measure_call(
        self, iterations: int | None, warmup_iterations: int, communicator: Any, *, in_place: bool
    ) -> dict[str, float]:
        checked_call = CheckedCall(self, communicator, in_place=in_place)
        call = checked_call.run
        run_once, _ = self.backend.make_runner(call, 1)

        def count_mismatches(seed: int) -> int:
            checked_call.write_inputs(seed)
            self.group.barrier()
            run_once()
            actual, expected = checked_call.read_results(seed)
            tolerance = _LOSSY_TOLERANCES.get(self.group.config.compression)
            if tolerance and self.is_reduction and "float" in self.dtype:
                errors = abs(actual.astype(np.float64) - expected.astype(np.float64))
                max_error = tolerance * abs(expected.astype(np.float64)).max(initial=0)
                return int(np.count_nonzero(~(errors <= max_error) & (actual != expected)))
            return int(np.count_nonzero(actual != expected))

        mismatch_count = count_mismatches(0)
        estimate = self._time_call(call, warmup_iterations)
        seconds = self._time_call(
            call, iterations or min(max(int(self.target_seconds / estimate), 5), 20000)
        )
        mismatch_count += count_mismatches(1)
        self.backend.release_runners()

        rank_count = self.group.size
        algbw = self.byte_count / seconds / 1e9
        # nccl-tests' factor from the algorithm's bandwidth to that of each rank's link.
        factor = {
            "all_reduce": 2 * (rank_count - 1) / rank_count,
            "broadcast": 1,
            "sendrecv": 1,
        }.get(self.collective, (rank_count - 1) / rank_count)
        return {
            "time_us": seconds * 1e6,
            "algbw": algbw,
            "busbw": algbw * factor,
            "wrong": int(self.group.all_reduce(np.array(mismatch_count))),
        }
