"""Builds the aarch64 wheel, and runs one rank from it under qemu-user beside one on this host.

ARM_WHEEL names a wheel for Python 3.12 to test instead of building one.
"""

import multiprocessing
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import arm_rank
import ml_dtypes
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PYTHON_VERSION = "3.12"
pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arm")
    if not (wheel := os.environ.get("ARM_WHEEL")):
        command = ["make", "-s", "arm-wheel", f"GPU_PYTHON={PYTHON_VERSION}"]
        wheel = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]
    platforms = ("linux", "manylinux2014", "manylinux_2_28")
    subprocess.run(
        [
            *(sys.executable, "-m", "pip", "install", "-q", "--no-compile", ROOT / wheel),
            *("--target", directory, "--python-version", PYTHON_VERSION, "--only-binary=:all:"),
            *(f"--platform={name}_aarch64" for name in platforms),
        ],
        check=True,
    )
    return directory


def get_python_command():
    build_directory = ROOT / f"build/arm-wheel-{PYTHON_VERSION}"
    if platform.machine() == "aarch64":
        return [build_directory / "venv/bin/python"]
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", build_directory / "python/bin/python"]


def test_libraries_need_only_the_c_and_cpp_runtimes_of_ubuntu_22_04(site_packages):
    libraries = sorted(site_packages.glob("allrail/*.so"))
    assert [path.name for path in libraries] == [
        "_core.cpython-312-aarch64-linux-gnu.so",
        "liballrail_cuda.so",
    ]
    for library in libraries:
        text = subprocess.check_output(["readelf", "-hdV", library], text=True)
        assert re.search(r"Machine: +AArch64", text)
        needed = set(re.findall(r"Shared library: \[(.+?)\.so", text))
        assert needed <= {"libc", "libm", "libgcc_s", "libstdc++", "ld-linux-aarch64"}
        if platform.machine() != "aarch64":  # A native build needs its own host's versions.
            assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", text))) <= 35


def test_an_arm_rank_and_a_host_rank_compute_identical_bits(site_packages):
    transports = ["shm", "tcp"]
    connection, child_end = multiprocessing.Pipe()
    process = subprocess.Popen(
        [*get_python_command(), "-S", arm_rank.__file__, str(child_end.fileno()), *transports],
        env={"PYTHONPATH": str(site_packages), "OPENBLAS_NUM_THREADS": "1"},
        pass_fds=[child_end.fileno()],
    )
    child_end.close()
    try:
        build = connection.recv()
        assert Path(build.pop("extension")).parent == site_packages / "allrail"
        # Only the CUDA runtime in the wheel can tell that there is no driver.
        assert re.match("no NVIDIA driver is loaded|opened ", build.pop("cuda_status"))
        assert build == {"machine": "aarch64", "has_verbs": True, "has_torch": False}
        for transport in transports:
            host_results = arm_rank.run_rank(0, connection, transport)
            arm_results = connection.recv()
            assert arm_results.pop("transports") == host_results.pop("transports") == {transport}
            for name, host_result in host_results.items():
                assert arm_results[name].tobytes() == host_result.tobytes(), name
            for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
                first, second = (arm_rank.make_input(rank, dtype) for rank in range(2))
                expected = (first.astype(np.float32) + second.astype(np.float32)).astype(dtype)
                assert arm_results[np.dtype(dtype).name].tobytes() == expected.tobytes()
            assert arm_results["gathered"].tolist() == [0, 1]
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
