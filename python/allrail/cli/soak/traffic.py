"""Generates the calls of a soak test from a seed, runs them and checks their results."""

import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from allrail.cli.cases import (
    COLLECTIVES,
    DTYPES,
    OPS,
    CheckedCall,
    CheckedRmsNormCall,
    CollectiveCase,
)
from allrail.cli.device_backends import Array, CpuBackend
from allrail.doctor.soak_report import RankStatus, SoakOptions, WrongCall
from allrail.group import Group

_RMS_NORM = "all_reduce_rms_norm"
_BATCH_COLLECTIVES = (*COLLECTIVES, _RMS_NORM) * 2
_RUNS_PER_BATCH = 3  # Runs reuse the buffers and the graph, with new inputs.
_ROW_LENGTHS = (96, 2560, 4096, 7168)
_SAMPLE_LENGTH = 8


class Traffic:
    """A batch's calls run back to back and are checked afterwards, so they overlap on the rails."""

    def __init__(
        self,
        group: Group,
        backend: CpuBackend,
        options: SoakOptions,
        status: RankStatus,
        get_elapsed_seconds: Callable[[], float],
    ) -> None:
        self._group = group
        self._backend = backend
        self._options = options
        self._status = status
        self._get_elapsed_seconds = get_elapsed_seconds
        self._random = random.Random(options.seed)  # Every rank draws the same sequence.
        self._call_count = 0

    def run_batch(self) -> None:
        """A collective call. On a GPU, every second batch is a replayed graph."""
        self._backend.uses_graphs = self._group.device != "cpu" and not self._backend.uses_graphs
        names = self._random.sample(_BATCH_COLLECTIVES, len(_BATCH_COLLECTIVES))
        calls = [self._make_call(name) for name in names]
        run, _ = self._backend.make_runner(lambda: [call.run() for call in calls], 1)
        for _ in range(_RUNS_PER_BATCH):
            indexed_calls = list(enumerate(calls, self._call_count))
            self._call_count += len(calls)
            for index, call in indexed_calls:
                call.write_inputs(self._get_data_seed(index))
            run()
            self._group.check()  # A failed kernel overwrites its output, which is no wrong value.
            for index, call in indexed_calls:
                self._check_call(index, call)
        self._backend.release_runners()

    def _get_data_seed(self, call_index: int) -> int:
        return call_index << 32 | self._options.seed

    def _draw_size(self) -> int:
        """Every power of two is equally likely as the magnitude. A quarter of sizes are exact."""
        power = 1 << self._random.randrange(self._options.max_size.bit_length())
        size = power if self._random.randrange(4) == 0 else self._random.randrange(power, 2 * power)
        return min(size, self._options.max_size)

    def _make_call(self, name: str) -> CheckedCall:
        choose, size = self._random.choice, self._draw_size()
        if name == _RMS_NORM:
            dtype = choose(("bfloat16", "float16", "float32"))
            case = CollectiveCase(self._group, self._backend, "all_reduce", dtype, "sum", 0, size)
            row_length = max(min(case.count, choose(_ROW_LENGTHS)), 1)
            count = max(case.count // row_length, 1) * row_length
            case = replace(case, size=count * case.numpy_dtype.itemsize)
            return CheckedRmsNormCall(case, row_length)
        # A sum depends on every rank's input, whereas a maximum can hide a wrong one.
        op = choose(("sum", choose(OPS)))
        root = self._random.randrange(self._group.size)
        case = CollectiveCase(self._group, self._backend, name, choose(DTYPES), op, root, size)
        case = replace(case, size=max(size, case.shard_count * case.numpy_dtype.itemsize))
        return CheckedCall(case, self._group, in_place=choose((False, name != "sendrecv")))

    def _check_call(self, index: int, call: CheckedCall) -> None:
        status, case = self._status, call.case
        actual, expected = (
            array.view(f"u{array.itemsize}")
            for array in call.read_results(self._get_data_seed(index))
        )
        status.call_counts[call.name] = status.call_counts.get(call.name, 0) + 1
        status.graph_call_count += self._backend.uses_graphs
        status.checked_bytes += actual.nbytes
        if status.wrong_call or not (wrong_indices := np.flatnonzero(actual != expected)).size:
            return
        first_index = int(wrong_indices[0])
        status.wrong_call = WrongCall(
            call_index=index,
            seconds=self._get_elapsed_seconds(),
            collective=call.name,
            size=case.byte_count,
            dtype=case.dtype,
            op=case.op if case.is_reduction else None,
            root=case.root if call.name == "broadcast" else None,
            in_place=call.in_place,
            graph=self._backend.uses_graphs,
            element_count=actual.size,
            wrong_count=wrong_indices.size,
            first_index=first_index,
            last_index=int(wrong_indices[-1]),
            expected=_format_sample(expected[first_index:]),
            actual=_format_sample(actual[first_index:]),
        )


def _format_sample(bits: Array) -> list[str]:
    return [f"{value:0{2 * bits.itemsize}x}" for value in bits[:_SAMPLE_LENGTH].tolist()]
