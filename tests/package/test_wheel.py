"""Installs the packages into a clean virtual environment, outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(1200)


def install_into_venv(directory, requirement):
    subprocess.run([sys.executable, "-m", "venv", directory / "clean"], check=True)
    subprocess.run(
        [directory / "clean/bin/pip", "install", "-q", requirement], check=True, cwd=directory
    )
    return directory / "clean/bin"


def test_wheel_built_from_the_sdist_runs_without_torch_or_libibverbs(tmp_path, namespaces):
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"liballrail_cuda.so", "_core.pyi", "py.typed", "LICENSE", "NOTICE"} <= names
    bin_directory = install_into_venv(tmp_path, wheel)
    script = f"""
    for library in $(ldconfig -p | awk '/libibverbs/ {{print $NF}}'); do
      mount --bind {os.devnull} $library
    done
    python -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")' && exit 3
    python -c 'import torch' && exit 4
    allrail bench -n 2 -e 1M --json
    allrail doctor --json
    """
    output = subprocess.check_output(
        ["unshare", "--mount", "bash", "-ec", script],
        cwd=tmp_path,
        env={"PATH": f"{bin_directory}:/usr/sbin:/usr/bin"},
    )
    bench, doctor = map(json.loads, output.splitlines())
    assert bench["wrong"] == 0
    assert doctor["hosts"][0]["built"].items() >= {"verbs": True, "cuda": True}.items()


def test_package_installs_from_a_git_url(tmp_path):
    bin_directory = install_into_venv(tmp_path, f"git+file://{ROOT}")
    output = subprocess.check_output(
        [bin_directory / "allrail", "bench", "-n", "2", "-e", "1K", "--json"]
    )
    assert json.loads(output)["wrong"] == 0
