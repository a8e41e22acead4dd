"""Calls of collectives whose inputs and expected results are generated from a seed."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from allrail.cli.device_backends import Array, Call, CpuBackend
from allrail.group import Group

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "sendrecv")
DTYPES = ("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int32", "int64")
_REDUCE_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
}
OPS = tuple(_REDUCE_UFUNCS)
_PATTERN_PERIOD = 8191  # A prime, so that a chunk at the wrong offset is detected.


@dataclass(frozen=True)
class CollectiveCase:
    """As in nccl-tests, `size` is the larger buffer's bytes and `count` one shard's elements."""

    group: Group
    backend: CpuBackend
    collective: str
    dtype: str
    op: str
    root: int
    size: int

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        if self.dtype == "bfloat16":
            import ml_dtypes  # noqa: F401 - registers the dtype with NumPy; slow to import.
        return np.dtype(self.dtype)

    @property
    def shard_count(self) -> int:
        return (
            self.group.size
            if self.collective in ("all_gather", "reduce_scatter", "all_to_all")
            else 1
        )

    @property
    def count(self) -> int:
        return self.size // self.numpy_dtype.itemsize // self.shard_count

    @property
    def byte_count(self) -> int:
        """`size`, rounded down to whole elements in each shard."""
        return self.count * self.shard_count * self.numpy_dtype.itemsize

    @property
    def is_reduction(self) -> bool:
        return self.collective in ("all_reduce", "reduce_scatter")

    def make_pattern(self, rank: int, seed: int) -> Array:
        generator = np.random.default_rng([rank, seed])
        values = (
            generator.integers(0, 100, _PATTERN_PERIOD)
            if self.numpy_dtype.kind in "iu"
            else generator.uniform(0.5, 1.5, _PATTERN_PERIOD)
        )
        return values.astype(self.numpy_dtype)

    def _reduce_patterns(self, seed: int) -> Array:
        is_integer = self.numpy_dtype.kind in "iu"
        accumulator_dtype = (
            np.int64 if is_integer else np.promote_types(self.numpy_dtype, np.float32)
        )
        total = self.make_pattern(0, seed).astype(accumulator_dtype)
        for rank in range(1, self.group.size):
            total = _REDUCE_UFUNCS[self.op](
                total, self.make_pattern(rank, seed).astype(accumulator_dtype)
            )
        if self.op == "avg":
            total = total // self.group.size if is_integer else total / self.group.size
        with np.errstate(over="ignore"):
            return total.astype(self.numpy_dtype)

    def compute_expected(self, seed: int) -> Array:
        rank, size, count = self.group.rank, self.group.size, self.count
        offset = rank * count if self.collective in ("reduce_scatter", "all_to_all") else 0
        if self.is_reduction:
            patterns = [self._reduce_patterns(seed)]
        else:
            senders = {"broadcast": [self.root], "sendrecv": [(rank - 1) % size]}
            patterns = [
                self.make_pattern(sender, seed)
                for sender in senders.get(self.collective, range(size))
            ]
        return np.concatenate([np.resize(np.roll(pattern, -offset), count) for pattern in patterns])

    def allocate_buffers(self, *, in_place: bool) -> tuple[Any, Any]:
        full_buffer = self.backend.allocate_array(self.count * self.shard_count, self.numpy_dtype)
        shard_buffer = full_buffer
        if self.collective in ("all_gather", "reduce_scatter"):
            shard_buffer = full_buffer[self.group.rank * self.count :][: self.count]
        if not in_place:
            shard_buffer = self.backend.allocate_array(len(shard_buffer), self.numpy_dtype)
        return (
            (shard_buffer, full_buffer)
            if self.collective == "all_gather"
            else (full_buffer, shard_buffer)
        )

    def make_call(self, communicator: Any, x: Any, out: Any) -> Call:
        if self.collective == "sendrecv":
            return partial(_shift_ring, communicator, x, out)
        options = (
            {"op": self.op}
            if self.is_reduction
            else {"root": self.root}
            if self.collective == "broadcast"
            else {}
        )
        return partial(getattr(communicator, self.collective), x, out=out, **options)


class CheckedCall:
    """A case with its buffers. `communicator` has a Group's methods."""

    def __init__(self, case: CollectiveCase, communicator: Any, *, in_place: bool) -> None:
        self.case = case
        self.name = case.collective
        self.in_place = in_place
        self._x, self._out = case.allocate_buffers(in_place=in_place)
        self.run = case.make_call(communicator, self._x, self._out)

    def write_inputs(self, seed: int) -> None:
        pattern = self.case.make_pattern(self.case.group.rank, seed)
        self.case.backend.write_array(self._x, np.resize(pattern, len(self._x)))

    def read_results(self, seed: int) -> tuple[Array, Array]:
        """Return the actual and the expected output for the inputs of `seed`."""
        actual = self.case.backend.read_array(self._out, self.case.numpy_dtype)
        return actual, self.case.compute_expected(seed)


class CheckedRmsNormCall(CheckedCall):
    """`all_reduce_rms_norm`. `case` is a summing all-reduce of whole rows of `row_length`."""

    _EPSILON = 1e-6
    # The residual is compared exactly. The norm depends on the order in which squares are summed.
    _RELATIVE_TOLERANCE = 2**-6

    def __init__(self, case: CollectiveCase, row_length: int) -> None:
        super().__init__(case, case.group, in_place=True)
        self.name = "all_reduce_rms_norm"
        self._residual = case.backend.allocate_array(case.count, case.numpy_dtype)
        self._weight = case.backend.allocate_array(row_length, case.numpy_dtype)
        x, residual = (array.reshape(-1, row_length) for array in (self._x, self._residual))
        self.run = partial(case.group.all_reduce_rms_norm, x, residual, self._weight, self._EPSILON)

    def _make_residual_and_weight(self, seed: int) -> tuple[Array, Array]:
        pattern = self.case.make_pattern(self.case.group.size, seed)  # The same on every rank.
        return np.resize(pattern, self.case.count), np.resize(pattern[::-1], len(self._weight))

    def write_inputs(self, seed: int) -> None:
        super().write_inputs(seed)
        residual, weight = self._make_residual_and_weight(seed)
        self.case.backend.write_array(self._residual, residual)
        self.case.backend.write_array(self._weight, weight)

    def read_results(self, seed: int) -> tuple[Array, Array]:
        """Each returned array is the residual followed by the normalized rows."""
        dtype = self.case.numpy_dtype
        normalized, total = super().read_results(seed)
        residual, weight = self._make_residual_and_weight(seed)
        residual = (total.astype(np.float32) + residual.astype(np.float32)).astype(dtype)
        rows = residual.astype(np.float32).reshape(-1, len(weight))
        scale = (np.mean(rows**2, axis=1, keepdims=True) + self._EPSILON) ** -0.5
        reference = (rows * scale * weight.astype(np.float32)).ravel()
        is_close = abs(normalized.astype(np.float32) - reference) <= (
            reference * self._RELATIVE_TOLERANCE
        )
        return (
            np.concatenate([self.case.backend.read_array(self._residual, dtype), normalized]),
            np.concatenate([residual, np.where(is_close, normalized, reference.astype(dtype))]),
        )


def _shift_ring(group: Group, x: Any, out: Any) -> None:
    next_rank, previous_rank = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    if group.rank % 2 == 0:
        group.send(x, next_rank)
    group.recv(out, previous_rank)
    if group.rank % 2 == 1:
        group.send(x, next_rank)
