"""Runs every kernel once, for compute-sanitizer. The argument is "real" or "emulated"."""

import sys

import numpy as np

from allrail import _core
from harness import cuda, reference
from harness.cuda import Tensor
from harness.gpu_ranks import compute_sum, make_input, start_gpu_cpu_pair
from harness.ranks import spawn_local_ranks
from harness.reference import assert_bitwise_equal


def check_sums(ctx):
    for count in (8, 5120, 30_720, 1001, 2_500_000):
        assert_bitwise_equal(
            ctx.group.all_reduce(make_input(ctx.rank, 0, count)), compute_sum(0, count)
        )
    for shape in ((6, 5120), (2, 20_000), (3, 1001)):
        x, residual = (reference.make_activations("bfloat16", shape, seed) for seed in (0, 1))
        weight = reference.make_activations("float32", shape[-1], 2)
        expected, _ = reference.compute_rms_norm(
            reference.reduce_arrays([x, x], "sum"), residual, weight
        )
        assert_bitwise_equal(ctx.group.all_reduce_rms_norm(x, residual, weight)[0], expected)


def check_other_calls(ctx):
    x = reference.copy_with_layout(np.arange(70_000, dtype=np.int32), "strided")
    assert_bitwise_equal(ctx.group.all_gather(x), np.tile(x, 2))
    ctx.group.all_to_all(x, [35_000] * 2, [35_000] * 2, out=x)
    assert x[0] == 35_000 * ctx.rank
    sent = make_input(0, 0, 400_001)
    if ctx.rank == 1:
        return ctx.group.send(ctx.group.recv(np.zeros_like(sent), 0), 0)
    ctx.group.send(sent, 1)
    _core.batch_send_recv(ctx.group.native, [("recv", echo := Tensor(np.zeros_like(sent)), 1, 0)])
    cuda.synchronize_stream()
    return assert_bitwise_equal(echo.get(), sent)


if __name__ == "__main__":
    with start_gpu_cpu_pair(sys.argv[1], "tcp") as ranks:
        ranks.run(check_sums)
        ranks.run(check_other_calls)
    with spawn_local_ranks(
        2
    ) as ranks:  # Two processes time-share the GPU and use the polled kernels.
        ranks.start_group(gpu=sys.argv[1], transport="shm")
        ranks.run(check_sums)
    print("all results are correct")
