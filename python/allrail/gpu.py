"""Opens a GPU through the CUDA library, which is loaded on first use."""

import re
import threading
import weakref
from pathlib import Path

from allrail import _core
from allrail.config import normalize_value
from allrail.errors import AllrailError, ConfigError, Diagnosis

LIBRARY = Path(_core.__file__).with_name("liballrail_cuda.so")
CURRENT_DEVICE = -1  # The index that selects the calling thread's current CUDA device.
_open_devices: weakref.WeakSet[_core.Gpu] = weakref.WeakSet()
_open_devices_lock = threading.Lock()


def find_open_device() -> _core.Gpu | None:
    """Return any GPU that this process has open, or None."""
    with _open_devices_lock:
        return next(iter(_open_devices), None)


def open_device(device: object) -> _core.Gpu | None:
    """Return None for the CPU. Accepts torch's forms: "cuda", "cuda:1", 1 or a torch.device."""
    name = f"cuda:{device}" if isinstance(device, int) else normalize_value(device).lower()
    if not (match := re.fullmatch(r"|cpu(?::0)?|(cuda)(?::([0-9]{1,4}))?", name)):
        raise ConfigError(f"device={name!r}: expected 'cpu', 'cuda' or one such as 'cuda:0'")
    if not match[1]:
        return None
    try:
        return open_gpu(int(match[2] or CURRENT_DEVICE))
    except AllrailError as error:
        raise ConfigError(f"device={name!r}: {error}") from None


def open_gpu(index: int) -> _core.Gpu:
    if not LIBRARY.exists():
        fix = "Put nvcc 13 or later on PATH, and reinstall allrail"
        raise AllrailError(Diagnosis("allrail was built without CUDA", fix))
    gpu = _core.Gpu(str(LIBRARY), index)
    with _open_devices_lock:
        _open_devices.add(gpu)
    return gpu
