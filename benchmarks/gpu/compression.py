"""The codec in kernels. Two ranks share the GPU, and the proxies copy as an ideal NIC would."""

from functools import partial

import torch

from allrail import _core
from benchmarks.gpu import timing
from benchmarks.gpu.all_reduce import KIB, MIB
from benchmarks.gpu.backends import start_allrail
from benchmarks.report import format_number, format_size, print_table

MAX_RELATIVE_ERRORS = {"none": 0, "lossless": 0, "int8": 0.01, "int6": 0.03}


def time_all_reduces(groups, size):
    """Return the microseconds of a call with each compression."""
    inputs = [torch.randn(size // 2, device="cuda", dtype=torch.bfloat16) for _ in groups]
    outputs = {mode: list(map(torch.zeros_like, inputs)) for mode in MAX_RELATIVE_ERRORS}
    backend_calls = [
        [
            partial(group.all_reduce, x, out=out, compression=mode)
            for group, x, out in zip(groups, inputs, outputs[mode], strict=True)
        ]
        for mode in outputs
    ]
    times = timing.time_replayed(backend_calls, size)
    expected = sum(inputs).float()
    for mode, (first, second) in outputs.items():
        assert torch.equal(first, second), mode
        assert (first.float() - expected).norm() <= MAX_RELATIVE_ERRORS[mode] * expected.norm(), (
            mode
        )
    return times


def compare_compressions():
    groups = start_allrail("nic")
    bytes_per_second, latency_seconds, *_ = _core.measure_codec(groups[0])
    print_table(
        ["Lossless, in GPU memory", "GB/s", "One chunk, us"],
        [
            [
                "Encode, then decode",
                *map(format_number, (bytes_per_second / 1e9, latency_seconds * 1e6)),
            ]
        ],
    )
    rows = [
        [
            format_size(size),
            *(
                f"{format_number(time)} ({format_number(size / time / 1e3)})"
                for time in time_all_reduces(groups, size)
            ),
        ]
        for size in (256 * KIB, MIB, 16 * MIB, 64 * MIB)
    ]
    print_table(["bf16 all-reduce, us (GB/s of input)", *MAX_RELATIVE_ERRORS], rows)
