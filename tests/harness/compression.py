"""Compressible inputs, and a NumPy reference for the lossy sums."""

import ml_dtypes
import numpy as np

from harness import reference

BLOCK_LENGTH = 32


def make_compressible(dtype_name, shape, seed):
    """Return normal values. One in 500 comes from `reference.make_array`, which has NaNs too."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape, np.float32).astype(reference.get_dtype(dtype_name))
    indices = rng.integers(0, values.size, values.size // 500)
    values.reshape(-1)[indices] = reference.make_array(dtype_name, len(indices), seed)
    return values


def count_bytes_sent(group):
    """Return the bytes that this rank's calls have sent, including those of GPU kernels."""
    group.barrier()
    return sum(link["bytes_sent"] for link in group.stats()["links"])


def _round_step(step, *, upward):
    bits = step.view(np.uint32) + np.uint32(0xFFFF if upward else 0) & np.uint32(0xFFFF0000)
    return np.maximum(bits.view(np.float32), np.float32(2.0**-126))


@np.errstate(all="ignore")
def quantize(array, compression):
    """Return the float32 values that a peer decodes."""
    max_code = np.float32({"int8": 127, "int6": 31}[compression])
    blocks = np.pad(array.astype(np.float32).ravel(), (0, -array.size % BLOCK_LENGTH))
    blocks = blocks.reshape(-1, BLOCK_LENGTH)
    is_finite = np.isfinite(blocks)
    maximum = np.where(is_finite, abs(blocks), 0).max(axis=1, keepdims=True)
    limit = np.float32(64000 if array.dtype == np.float16 else 3.3e38)
    is_extreme = ~is_finite.all(axis=1, keepdims=True) | (maximum >= limit)
    step = np.where(
        is_extreme,
        _round_step(maximum / (max_code - 1), upward=False),
        _round_step(maximum * (1 / max_code), upward=True),
    )
    code_limit = np.where(is_extreme, max_code - 1, max_code)
    values = np.clip(np.rint(blocks * (1 / step)), -code_limit, code_limit) * step
    return np.where(is_finite, values, blocks).ravel()[: array.size].reshape(array.shape)


def _sum_terms(terms, dtype, op="sum"):
    total = reference.reduce_arrays([np.zeros_like(terms[0]), *terms], "sum")
    with np.errstate(all="ignore"):
        total = total / np.float32(len(terms) if op == "avg" else 1)
        return reference.reduce_arrays([total.astype(dtype)], "sum")


def reduce_on_owner(arrays, owner, compression, op="sum"):
    """The result of reduce_scatter. Only the values that cross a link are quantized."""
    terms = [
        array.astype(np.float32) if rank == owner else quantize(array, compression)
        for rank, array in enumerate(arrays)
    ]
    return _sum_terms(terms, arrays[0].dtype, op)


def all_reduce_one_shot(arrays, compression, op="sum"):
    return reduce_on_owner(arrays, None, compression, op)


def all_reduce_two_shot(arrays, compression, op="sum"):
    first = arrays[0]
    shard_length = -(-first.nbytes // (128 * len(arrays))) * 128 // first.itemsize
    shards = []
    for owner in range(len(arrays)):
        parts = [array.ravel()[owner * shard_length :][:shard_length] for array in arrays]
        total = reduce_on_owner(parts, owner, compression, op)
        shards.append(_sum_terms([quantize(total, compression)], first.dtype))
    return np.concatenate(shards).reshape(first.shape)


def get_max_value(dtype_name):
    return ml_dtypes.finfo(reference.get_dtype(dtype_name)).max
