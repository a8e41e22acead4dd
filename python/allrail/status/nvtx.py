"""Enables NVTX ranges if the process runs under a tool that collects them, as Nsight Systems."""

import ctypes
import functools
import os
import sys
from contextlib import suppress
from pathlib import Path

from allrail import _core
from allrail.log import Log

# CUDA 13's library and CUDA 12's, each with its directory in NVIDIA's wheels.
_LIBRARIES = {"libnvtx3interop.so.1": "nvidia/cu13/lib", "libnvToolsExt.so.1": "nvidia/nvtx/lib"}


@functools.cache
def enable_nvtx_if_attached() -> None:
    if not os.environ.get("NVTX_INJECTION64_PATH"):
        return
    for name, wheel_directory in _LIBRARIES.items():
        wheel_paths = [str(Path(root, wheel_directory, name)) for root in sys.path if root]
        for path in (name, *wheel_paths, f"/usr/local/cuda/lib64/{name}"):
            with suppress(OSError):
                library = ctypes.CDLL(path)
                push_address, pop_address = (
                    ctypes.cast(function, ctypes.c_void_p).value or 0
                    for function in (library.nvtxRangePushA, library.nvtxRangePop)
                )
                _core.enable_nvtx(push_address, pop_address)
                return
    Log(None).warning(
        f"NVTX_INJECTION64_PATH is set, but neither {' nor '.join(_LIBRARIES)} was found, so calls"
        " have no NVTX ranges. Run `pip install nvidia-nvtx`"
    )
