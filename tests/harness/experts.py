"""Seeded routings, and a dense NumPy reference for dispatch_tokens and combine_tokens."""

import contextlib
from dataclasses import dataclass

import numpy as np

from harness import cuda, reference


@dataclass(frozen=True)
class Routing:
    """One call on all ranks. `skew` of 0 is uniform; a larger one prefers the first experts."""

    token_counts: tuple[int, ...]
    local_expert_count: int = 4
    topk: int = 3
    hidden: int = 40
    max_token_count: int = 70
    dtype: str = "bfloat16"
    id_dtype: str = "int32"
    weight_dtype: str = "float32"
    skew: int = 0
    seed: int = 0

    @property
    def expert_count(self):
        return self.local_expert_count * len(self.token_counts)

    def make_inputs(self, rank):
        """Return x, topk_ids and topk_weights. Some ids are -1, and some repeat within a token."""
        random = np.random.default_rng([self.seed, rank])
        shape = (self.token_counts[rank], self.topk)
        ids = (random.random(shape) ** (1 + self.skew) * self.expert_count).astype(self.id_dtype)
        ids[random.random(shape) < 0.15] = -1
        x = reference.make_array(self.dtype, (shape[0], self.hidden), [self.seed, rank])
        return x, ids, random.random(shape).astype(self.weight_dtype)

    def get_expert_rows(self, expert, get_rows=lambda x: x):
        inputs = map(self.make_inputs, range(len(self.token_counts)))
        return np.concatenate([get_rows(x)[(ids == expert).any(axis=1)] for x, ids, _ in inputs])

    def compute_combined(self, rank):
        x, ids, weights = self.make_inputs(rank)
        partial_sums = []
        for owner in range(len(self.token_counts)):
            is_owned = ids // self.local_expert_count == owner
            terms = [
                apply_expert(x, ids[:, [slot]]).astype(np.float32)
                * weights[:, [slot]].astype(np.float32)
                for slot in range(self.topk)
            ]
            partial_sums.append((_add_selected(terms, is_owned.T, x.dtype), is_owned.any(axis=1)))
        return _add_selected(*zip(*partial_sums, strict=True), x.dtype)


def _add_selected(terms, masks, dtype):
    """Add each term's selected rows in fp32, in order, and round once."""
    total = np.full(terms[0].shape, -0.0, np.float32)
    for term, mask in zip(terms, masks, strict=True):
        total[mask] += term[mask].astype(np.float32)
    total[~np.any(masks, axis=0)] = 0
    return np.where(np.isnan(total), np.float32("nan"), total).astype(dtype)


def apply_expert(rows, expert):
    return (rows.astype(np.float32) * np.float32(0.25) + np.float32(expert)).astype(rows.dtype)


def to_device(group, array):
    return cuda.Tensor(array) if group.device not in (None, "cpu") else array


def to_numpy(array):
    return array.get() if isinstance(array, cuda.Tensor) else array


def check_dispatched(routing, rank, dispatched):
    """Compare with the reference, and return the experts' outputs, with NaN in unused rows."""
    tokens, counts = to_numpy(dispatched.tokens), to_numpy(dispatched.token_counts)
    rows_per_expert = len(routing.token_counts) * routing.max_token_count
    assert tokens.shape == (routing.local_expert_count, rows_per_expert, routing.hidden)
    outputs = np.full_like(tokens, np.nan)
    for index, count in enumerate(counts):
        expert = rank * routing.local_expert_count + index
        expected = routing.get_expert_rows(expert)
        assert (count, tokens[index, :count].tobytes()) == (len(expected), expected.tobytes())
        outputs[index, :count] = apply_expert(expected, expert)
    return outputs


@contextlib.contextmanager
def use_native_group(group):
    """Yield the group without the wrapper that converts NumPy arrays, on its stream."""
    if isinstance(group, cuda.NumpyGpuGroup):
        with cuda.use_stream(group._stream):
            yield group.native
    else:
        yield group


@np.errstate(all="ignore")
def check_round_trip(group, routing):
    with use_native_group(group) as native:
        x, ids, weights = (to_device(native, array) for array in routing.make_inputs(native.rank))
        dispatched = native.dispatch_tokens(x, ids, routing.expert_count, routing.max_token_count)
        to_numpy(dispatched.token_counts)
        native.check()
        outputs = to_device(native, check_dispatched(routing, native.rank, dispatched))
        combined = to_numpy(native.combine_tokens(outputs, dispatched, weights))
        native.check()
    expected = routing.compute_combined(group.rank)
    assert (combined.shape, combined.tobytes()) == (expected.shape, expected.tobytes())
