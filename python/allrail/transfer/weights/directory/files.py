"""Open files, addressed as one range of bytes, and their eviction from the page cache."""

import bisect
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from allrail import _core
from allrail.transfer.lifecycle import running_thread

type Range = tuple[int, int]  # Offset and size, in bytes.

_EVICTION_INTERVAL = 0.1  # Seconds.


class OpenFile:
    """Keeps its content if `path` is replaced. `status` is from the time of opening."""

    def __init__(self, path: Path, mode: str = "rb") -> None:
        self.path = path
        self._file = path.open(mode, buffering=0)
        self._lock = threading.Lock()  # Orders `evict_pages` and `close`.
        self.status = os.fstat(self.descriptor)
        self.size = self.status.st_size

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def is_modified(self) -> bool:
        """Ignores ctime, which also changes when the file is renamed or unlinked."""
        status = os.fstat(self.descriptor)
        return (status.st_size, status.st_mtime_ns) != (self.size, self.status.st_mtime_ns)

    def evict_pages(self) -> None:
        """Drops clean pages, and starts the writeback of dirty ones."""
        with self._lock, suppress(OSError):
            if not self._file.closed:
                os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        with self._lock:
            self._file.close()


class FileSet:
    """The concatenation of `files`, of which file `i` takes `sizes[i]` bytes."""

    def __init__(self, files: Sequence[OpenFile], sizes: Iterable[int]) -> None:
        self.files = files
        self.offsets = [0, *itertools.accumulate(sizes)]

    def make_content(self, ranges: Iterable[Range]) -> _core.SegmentList:
        content = _core.SegmentList(None)
        for index, offset, size in split_ranges(self.offsets, ranges):
            content.add_file(self.files[index].descriptor, offset, size, ())
        return content


def split_ranges(offsets: Sequence[int], ranges: Iterable[Range]) -> Iterator[tuple[int, int, int]]:
    """Yields (file index, offset in the file, size). `offsets` is as in `FileSet`."""
    for start, size in ranges:
        position = start
        while position < start + size:
            index = bisect.bisect_right(offsets, position) - 1
            end = min(start + size, offsets[index + 1])
            yield index, position - offsets[index], end - position
            position = end


def evict_continuously(files: Sequence[OpenFile]) -> AbstractContextManager[None]:
    """Keeps `files` out of the page cache, which on unified memory competes with the GPU."""

    def evict_until_stopped(stop_event: threading.Event) -> None:
        is_last = False
        while not is_last:
            is_last = stop_event.wait(_EVICTION_INTERVAL)
            for file in files:
                file.evict_pages()

    return running_thread("allrail-evict", evict_until_stopped)
