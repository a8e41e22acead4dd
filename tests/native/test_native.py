"""Runs the C++ tests that `make native` builds, and checks each instruction set against NumPy."""

import platform
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import reference

BUILD_DIRECTORY = Path(__file__).parents[2] / "build"
ON_ARM = platform.machine() == "aarch64"
QEMU_COMMAND = [] if ON_ARM else ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def build_command(build, name):
    path = BUILD_DIRECTORY / build / "tests/native" / name
    assert path.exists(), "run `make native` first"
    # ThreadSanitizer cannot start under the wide address randomisation of recent kernels.
    return [*{"arm": QEMU_COMMAND, "tsan": ["setarch", "-R"]}.get(build, []), str(path)]


@pytest.mark.parametrize("build", ["asan", "tsan", "arm"])
def test_cpp_tests_pass(build):
    process = subprocess.run(
        build_command(build, "native_tests"), capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-6000:]
    assert "[       OK ] Rails/Collectives.AreCorrectAtEverySize/2" in process.stdout


def test_link_contract_tests_pass_on_soft_roce(lab):
    replug = (
        "rdma link delete rxe0; rdma link add rxe0 type rxe netdev eth0;"
        " until grep -qs :ffff:c612 /sys/class/infiniband/rxe0/ports/1/gids/?; do sleep 0.1; done"
    )
    command = (
        f"TEST_VERBS_DEVICES=rxe0 TEST_VERBS_REPLUG_COMMAND='{replug}'"
        f" {build_command('asan', 'native_tests')[0]} --gtest_filter='*/rxe0*'"
    )
    with lab.spawn_ranks() as ranks:
        (output,) = ranks.run(lambda ctx: ctx.run_shell(command), on=[0])
    assert "[  PASSED  ] 26 tests" in output  # 13 in each ordering mode.


@pytest.fixture(scope="module", params=["neon"] if ON_ARM else ["avx512", "avx2", "sse2", "neon"])
def native_reduce(request):
    command = build_command("arm" if request.param == "neon" else "asan", "reduce_server")
    if request.param not in subprocess.check_output(command, text=True).split():
        pytest.skip(f"needs a processor with {request.param}")
    with subprocess.Popen(
        [*command, request.param], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:

        def request_reduction(arrays, op):
            first = arrays[0]
            header = (
                reference.DTYPES.index(first.dtype.name),
                [*reference.OPS, "rms_norm"].index(op),
                len(arrays),
                first.nbytes,
            )
            server.stdin.write(
                struct.pack("4Q", *header) + b"".join(array.tobytes() for array in arrays)
            )
            server.stdin.flush()
            reply = server.stdout.read(first.nbytes * (2 if op == "rms_norm" else 1))
            return np.frombuffer(reply, first.dtype)

        yield request_reduction
    assert server.returncode == 0


@pytest.mark.parametrize("dtype", reference.DTYPES)
@settings(max_examples=40)
@given(
    st.sampled_from(reference.OPS),
    st.integers(1, 8),
    st.integers(0, 700) | st.integers(4096, 4200),
    st.integers(0, 2**32),
)
def test_reductions_are_bit_exact(native_reduce, dtype, op, rank_count, count, seed):
    arrays = [reference.make_array(dtype, count, [seed, rank]) for rank in range(rank_count)]
    reference.assert_bitwise_equal(native_reduce(arrays, op), reference.reduce_arrays(arrays, op))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("op", reference.OPS)
def test_reductions_are_bit_exact_for_every_half_precision_value(native_reduce, dtype, op):
    all_values = np.arange(1 << 16, dtype=np.uint16).view(reference.get_dtype(dtype))
    for shift in (0, 1, 129, 1 << 10, 1 << 15):
        arrays = [all_values, np.roll(all_values, shift)]
        reference.assert_bitwise_equal(
            native_reduce(arrays, op), reference.reduce_arrays(arrays, op)
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@settings(max_examples=30)
@given(st.integers(1, 200) | st.integers(1, 20_000), st.booleans(), st.integers(0, 2**32))
def test_rms_norm_is_bit_exact(native_reduce, dtype, length, finite, seed):
    make_array = reference.make_activations if finite else reference.make_array
    arrays = [make_array(dtype, length, [seed, index]) for index in range(3)]
    expected = np.concatenate(reference.compute_rms_norm(*arrays))
    reference.assert_bitwise_equal(native_reduce(arrays, "rms_norm"), expected)


def test_floats_are_summed_in_rank_order_and_rounded_once(native_reduce):
    def compute_sum(dtype, *values):
        return float(
            native_reduce(
                [np.array([value], reference.get_dtype(dtype)) for value in values], "sum"
            )[0]
        )

    assert compute_sum("bfloat16", 256, 1, 1) == 258
    assert compute_sum("float16", 2048, 1) == 2048
    assert compute_sum("float16", 2050, 1) == 2052
    assert compute_sum("float32", 2**24, 1, -(2**24)) == 0
    assert compute_sum("float32", 2**24, -(2**24), 1) == 1
