"""The chunk digests of a file, cached on disk."""

import fcntl
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from allrail import _core
from allrail.errors import ArgumentError
from allrail.transfer.manifest.listing import ChunkDigests
from allrail.transfer.weights.checkpoint import read_header
from allrail.transfer.weights.directory.files import FileSet, OpenFile

# Called every few milliseconds. It may raise to cancel the computation.
type CancelCheck = Callable[[], None]

_CACHE_VERSION = 1
_CHECKSUM_SIZE = 32
_MIN_CACHEABLE_SIZE = 1 << 20
# A file that changed more recently could change again without getting a new timestamp.
_MIN_CACHEABLE_AGE_NS = 2_000_000_000
_WINDOW_SIZE = 128 * _core.BULK_CHUNK_SIZE
_LOCK_POLL_INTERVAL = 0.05


def get_cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111


def digest_extents(
    files: FileSet, extent_sizes: Iterable[int], check_cancelled: CancelCheck = lambda: None
) -> bytes:
    """Returns the digest of each chunk of each of the consecutive extents of `files`."""
    digests = []
    for start, end in itertools.pairwise(itertools.accumulate(extent_sizes, initial=0)):
        for offset in range(start, end, _WINDOW_SIZE):
            check_cancelled()
            content = files.make_content([(offset, min(_WINDOW_SIZE, end - offset))])
            digests.append(content.compute_digests())
    return b"".join(digests)


def list_chunk_offsets(extent_sizes: list[int]) -> NDArray[np.int64]:
    """Returns the start of each chunk, followed by the end of the last."""
    bounds = list(itertools.accumulate(extent_sizes, initial=0))
    starts = (range(*pair, _core.BULK_CHUNK_SIZE) for pair in itertools.pairwise(bounds))
    return np.fromiter(itertools.chain(*starts, bounds[-1:]), np.int64)


def _list_extent_sizes(file: OpenFile) -> list[int]:
    """The header and each tensor of a safetensors file. Any other file is one extent."""
    bounds = {0, file.size}
    if file.path.name.endswith(".safetensors"):
        with suppress(ArgumentError):
            header_size, entries = read_header(file.descriptor)
            bounds.update(header_size + each.data_offsets[0] for each in entries.values())
    valid_bounds = sorted(each for each in bounds if 0 <= each <= file.size)
    return [end - start for start, end in itertools.pairwise(valid_bounds)]


def _open_cache_entry(status: os.stat_result, check_cancelled: CancelCheck) -> BinaryIO:
    """The entry is locked, so that concurrent workers read the file only once."""
    (directory := get_cache_home() / "allrail/digests").mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        entry = cleanup.enter_context(
            (directory / f"{status.st_dev}-{status.st_ino}").open("a+b", buffering=0)
        )
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
                entry.seek(0)
                cleanup.pop_all()
                return entry
            check_cancelled()
            time.sleep(_LOCK_POLL_INTERVAL)


def get_file_digests(file: OpenFile, check_cancelled: CancelCheck = lambda: None) -> ChunkDigests:
    status = os.fstat(file.descriptor)
    key = f"{_CACHE_VERSION} {file.path.suffix} {status.st_size} {status.st_mtime_ns}"
    key += f" {status.st_ctime_ns}"
    is_cacheable = time.time_ns() - status.st_ctime_ns > _MIN_CACHEABLE_AGE_NS

    def compute_checksum(encoded: bytes) -> bytes:
        return hashlib.sha256(os.fsencode(key) + encoded).digest()

    with ExitStack() as cleanup:
        entry = None
        if file.size >= _MIN_CACHEABLE_SIZE:
            with suppress(OSError):  # The cache is optional, and may be read-only.
                entry = cleanup.enter_context(_open_cache_entry(status, check_cancelled))
                checksum, encoded = entry.read(_CHECKSUM_SIZE), entry.read()
                if checksum == compute_checksum(encoded):
                    return msgspec.msgpack.decode(encoded, type=ChunkDigests)
        sizes = _list_extent_sizes(file)
        digests = digest_extents(FileSet([file], [file.size]), sizes, check_cancelled)
        result = ChunkDigests(sizes, digests)
        if entry and is_cacheable and not file.is_modified():
            with suppress(OSError):
                entry.truncate(0)
                entry.write(compute_checksum(encoded := msgspec.msgpack.encode(result)) + encoded)
        return result
