"""Host arrays whose memory is reused once nothing references it."""

import math
import mmap
import sys
from typing import Any

import numpy as np

_MAX_UNUSED_MAPPINGS = 4
_MAP_NORESERVE = 0x4000  # The mmap module has it only from Python 3.13.


class ArrayPool:
    """A page takes memory only once it is written, and it causes a page fault only then."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []  # The least recently used is first.

    def allocate(self, prototype: Any, shape: tuple[int, ...]) -> Any:
        """Return an uninitialized NumPy array or torch tensor with the dtype of `prototype`."""
        if isinstance(prototype, np.ndarray):
            return np.ndarray(shape, prototype.dtype, self._acquire_mapping(prototype, shape))
        if (torch := sys.modules.get("torch")) and isinstance(prototype, torch.Tensor):
            mapping = self._acquire_mapping(prototype, shape)
            return torch.frombuffer(mapping, dtype=prototype.dtype).view(shape)
        return prototype.new_empty(shape)

    def clear(self) -> None:
        self._mappings = []

    def _acquire_mapping(self, prototype: Any, shape: tuple[int, ...]) -> mmap.mmap:
        size = math.prod(shape) * prototype.itemsize
        mappings = self._mappings
        # An array references its mapping. The list and the call hold the other two references.
        unused = [index for index in range(len(mappings)) if sys.getrefcount(mappings[index]) == 2]
        for index in reversed(unused):
            if len(mappings[index]) == size:
                mappings.append(mapping := mappings.pop(index))
                return mapping
        for index in reversed(unused[:-_MAX_UNUSED_MAPPINGS]):
            del mappings[index]
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        mappings.append(mapping)
        return mapping
