"""NumPy reference implementations of the reductions, and test inputs with edge cases."""

import importlib

import numpy as np

FLOAT_DTYPES = ["bfloat16", "float16", "float32", "float64"]
# In the order of the C++ enums.
DTYPES = [*FLOAT_DTYPES, "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
OPS = ["sum", "avg", "max", "min", "prod"]
NAN_BITS = {"bfloat16": 0x7FC0, "float16": 0x7E00, "float32": 0x7FC00000, "float64": 0x7FF8 << 48}


def _import_dtype_module(dtype_name):
    """Return the module that defines a dtype. ml_dtypes is imported lazily: it is slow in QEMU."""
    return (
        importlib.import_module("ml_dtypes") if dtype_name.startswith(("bfloat", "float8")) else np
    )


def get_dtype(dtype_name):
    module = _import_dtype_module(dtype_name)
    return np.dtype(dtype_name if module is np else getattr(module, dtype_name))


def view_bits(array):
    return np.ascontiguousarray(array).view(f"u{array.itemsize}")


def make_array(dtype_name, shape, seed):
    """Return random bits. Floats also get values in [-0.5, 0.5) and special values such as NaN."""
    dtype = get_dtype(dtype_name)
    rng = np.random.default_rng(seed)
    count = int(np.prod(shape))
    values = np.frombuffer(bytearray(rng.bytes(count * dtype.itemsize)), dtype)
    if dtype_name in FLOAT_DTYPES:
        info = _import_dtype_module(dtype_name).finfo(dtype)
        special_values = np.array(
            [
                0.0,
                -0.0,
                np.inf,
                -np.inf,
                np.nan,
                info.max,
                info.smallest_subnormal,
                -info.smallest_normal,
            ],
            dtype,
        )
        category = rng.integers(0, 8, count, np.uint8)
        values = np.where(category > 2, (rng.random(count) - 0.5).astype(dtype), values)
        values = np.where(
            category == 0,
            special_values[rng.integers(0, len(special_values), count, np.uint8)],
            values,
        )
    return values.reshape(shape)


def reduce_arrays(arrays, op):
    dtype = arrays[0].dtype
    if dtype.name not in FLOAT_DTYPES:
        return _reduce_integers(arrays, op)
    with np.errstate(all="ignore"):
        total, *rest = (array.astype(np.promote_types(dtype, np.float32)) for array in arrays)
        for array in rest:
            total = _apply_op(total, array, op)
        if op == "avg":
            total = total / total.dtype.type(len(arrays))
    return _round_to_dtype(total, dtype)


def _apply_op(a, b, op):
    if op in ("max", "min"):
        # NumPy leaves the order of -0 and +0 to the platform.
        tie = np.where(np.signbit(a) == (op == "min"), a, b)
        return np.where(a == b, tie, np.maximum(a, b) if op == "max" else np.minimum(a, b))
    return a * b if op == "prod" else a + b


def _reduce_integers(arrays, op):
    stacked = np.stack(arrays).reshape(len(arrays), -1)
    if op == "avg":
        total = stacked.astype(object).sum(axis=0)
        result = (np.sign(total) * (abs(total) // len(arrays))).astype(stacked.dtype)
    else:
        ufunc = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}[op]
        result = ufunc.reduce(stacked, dtype=stacked.dtype)
    return result.reshape(arrays[0].shape)


def _round_to_dtype(values, dtype):
    with np.errstate(all="ignore"):
        result = np.array(values).astype(dtype)
    result.view(f"u{dtype.itemsize}")[np.isnan(values)] = NAN_BITS[dtype.name]
    return result


def compute_rms_norm(total, residual, weight, eps=1e-6, weight_offset=0.0):
    """Return the (x, residual) that all_reduce_rms_norm produces if x sums to `total`."""
    residual = reduce_arrays([total, residual], "sum")
    length = residual.shape[-1]
    with np.errstate(all="ignore"):
        residual_fp32 = residual.astype(np.float32)
        sums = np.zeros(
            (*residual_fp32.shape[:-1], 1 << max(length - 1, 0).bit_length()), np.float32
        )
        sums[..., :length] = residual_fp32 * residual_fp32
        while sums.shape[-1] > 1:
            sums = sums[..., ::2] + sums[..., 1::2]
        scale = 1 / np.sqrt(sums / np.float32(length) + np.float32(eps))
        scaled = residual_fp32 * scale * (np.float32(weight_offset) + weight.astype(np.float32))
    return _round_to_dtype(scaled, total.dtype), residual


def make_activations(dtype_name, shape, seed):
    """Return finite values whose sum of squares depends on the order of summation."""
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) * rng.lognormal(0, 1, shape)).astype(get_dtype(dtype_name))


def copy_with_layout(values, layout):
    """Return a copy of `values` with the given memory layout.

    `layout` is a byte offset from alignment, "transposed", "strided" or "reversed".
    """
    shape, dtype = values.shape, values.dtype
    if isinstance(layout, int):
        target = np.zeros(values.nbytes + layout, np.uint8)[layout:].view(dtype).reshape(shape)
    elif layout == "transposed":
        target = np.zeros(shape[::-1], dtype).T
    else:
        step = {"strided": 2, "reversed": -1}[layout]
        target = np.zeros([abs(step) * extent for extent in shape], dtype)[
            (*[slice(None, None, step)] * len(shape), ...)
        ]
    target[...] = values
    return target


def assert_bitwise_equal(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        actual.dtype,
        actual.shape,
        expected.shape,
    )
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(view_bits(actual), view_bits(expected))


def check_all_reduce(ctx, count=100_003, seed=0):
    """Run one all-reduce on the rank's group, and compare it bitwise with the reference."""
    inputs = [make_array("float32", count, [seed, rank]) for rank in range(ctx.size)]
    assert_bitwise_equal(
        ctx.group.all_reduce(inputs[ctx.rank].copy()), reduce_arrays(inputs, "sum")
    )
