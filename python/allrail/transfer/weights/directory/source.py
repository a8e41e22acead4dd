"""The files of a directory as the content of a publication."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from allrail import _core
from allrail.errors import ArgumentError
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.manifest.listing import ChunkDigests, FileEntry, Listing, StridedRange
from allrail.transfer.manifest.schema import (
    Manifest,
    Part,
    SliceRequest,
    View,
    get_byte_range,
    locate_slice,
)
from allrail.transfer.net.framing import RejectedError
from allrail.transfer.weights.checkpoint import list_tensors, read_checkpoint, read_header_size
from allrail.transfer.weights.directory.digests import digest_extents, get_file_digests
from allrail.transfer.weights.directory.files import FileSet, OpenFile, evict_continuously
from allrail.transfer.weights.directory.hub import find_snapshot
from allrail.transfer.weights.directory.tracker import PeerTracker

_DIGEST_SIZE = 8
_TIMESTAMP_TICK = 0.02  # Seconds. Linux updates file times at least this often.


class FileSlice(SliceRequest):
    """A file range. Its reader checks for modifications, so it needs no published digests."""

    file_range: StridedRange


def describe_modification(name: str) -> str:
    return f"the source's file was modified while it was served: {name!r}. Restart the source"


class FileSource:
    """Serves byte ranges of open files. It does not own them."""

    offers = None
    has_boxes = is_sliceable = False
    tracker: PeerTracker | None = None

    def __init__(self, identity: Identity, listing: Listing, files: Sequence[OpenFile]) -> None:
        self.identity, self.listing = identity, listing
        self.files = FileSet(files, (entry.size for entry in listing.files))
        self.content = self.files.make_content([(0, self.files.offsets[-1])])
        self.parts: list[Part] = []
        self.digests: bytes | None = None  # Of `content`, once computed.

    def build_manifest(self) -> Manifest:
        """Has placeholder digests until `compute_content_digests` has run."""
        views = [
            View(entry.name, "uint8", (entry.size,), (1,), index, 0)
            for index, entry in enumerate(self.listing.files)
        ]
        size = self.content.size
        digests = self.digests or bytes(-(-size // _core.BULK_CHUNK_SIZE) * _DIGEST_SIZE)
        return Manifest(self.identity, views, {}, size, digests, self.parts)

    def make_content(self) -> _core.SegmentList:
        return _core.SegmentList(None)

    def add_slice(self, content: _core.SegmentList, request: SliceRequest) -> tuple[int, int]:
        assert isinstance(request, FileSlice)
        each = request.file_range
        entry = self.listing.files[self.check_file_index(each.file_index)]
        end = each.offset + (each.run_count - 1) * each.stride + each.run_size
        if end > entry.size or each.run_count * each.run_size > entry.size:
            raise ArgumentError(f"the requested range is outside {entry.name!r}")
        descriptor = self.files.files[each.file_index].descriptor
        content.add_file(descriptor, each.offset, each.run_size, [(each.run_count, each.stride)])
        return 0, 0

    def check_file_index(self, index: int) -> int:
        if not 0 <= index < len(self.listing.files):
            raise ArgumentError(f"file_index={index} is not in the listing")
        return index

    def compute_content_digests(self) -> None:
        raise RejectedError("this node is still pulling the directory")

    def get_file_digests(self, index: int) -> ChunkDigests:
        raise RejectedError("this node is still pulling the directory")

    def find_modified_file(self, indices: Sequence[int]) -> str:
        return ""

    def wait_for_offset(self, offset: int) -> int:
        """Returns the content offset below which all bytes can be read."""
        return self.content.size

    def close(self) -> None:
        pass


class PeerSource(FileSource):
    """The files of a running pull, which another reader pulls as they arrive."""

    def __init__(
        self,
        identity: Identity,
        listing: Listing,
        files: Sequence[OpenFile],
        wait_for_offset: Callable[[int], int],
    ) -> None:
        super().__init__(identity, listing, files)
        self._wait_for_offset = wait_for_offset

    def wait_for_offset(self, offset: int) -> int:
        return self._wait_for_offset(offset)


class DirectorySource(FileSource):
    """Reads only the safetensors headers until a reader requests data or digests."""

    has_boxes = is_sliceable = True

    def __init__(self, identity: Identity, directory: Path, variant: str | None) -> None:
        checkpoint = read_checkpoint(directory, variant)
        with ExitStack() as cleanup:
            files = []
            for name in checkpoint.file_names:
                files.append(file := OpenFile(directory / name))
                cleanup.callback(file.close)
            _wait_for_next_timestamp(files)
            listing = _make_listing(identity, directory, checkpoint.file_names, files)
            super().__init__(identity, listing, files)
            tensors = list_tensors(checkpoint, [file.descriptor for file in files])
            self._cleanup = cleanup.pop_all()
        self.parts = [part for part, _ in tensors]
        self._element_sizes = [element_size for _, element_size in tensors]
        self.tracker = PeerTracker()
        self._file_digests: dict[int, ChunkDigests] = {}
        self._digest_lock = threading.Lock()
        self._status_lock = threading.Lock()
        self._is_closed = False

    def add_slice(self, content: _core.SegmentList, request: SliceRequest) -> tuple[int, int]:
        if isinstance(request, FileSlice):
            return super().add_slice(content, request)
        part, byte_offset, dims = locate_slice(request, self.parts)
        element_size = self._element_sizes[request.part_index]
        descriptor = self.files.files[part.view_index].descriptor
        content.add_file(descriptor, byte_offset, element_size, dims)
        if 0 in request.extent:
            return 0, 0
        return get_byte_range(self.files.offsets[part.view_index] + byte_offset, element_size, dims)

    def compute_content_digests(self) -> None:
        with self._reading(range(len(self.listing.files))):
            if self.digests is None:
                self.digests = digest_extents(self.files, [self.content.size], self._check_open)

    def get_file_digests(self, index: int) -> ChunkDigests:
        with self._reading([self.check_file_index(index)]):
            if index not in self._file_digests:
                file = self.files.files[index]
                self._file_digests[index] = get_file_digests(file, self._check_open)
            return self._file_digests[index]

    def find_modified_file(self, indices: Sequence[int]) -> str:
        with self._status_lock:
            self._check_open()
            for index in indices:
                if self.files.files[self.check_file_index(index)].is_modified():
                    return self.listing.files[index].name
        return ""

    def close(self) -> None:
        self._is_closed = True  # Cancels the computation that holds the lock.
        with self._digest_lock, self._status_lock:
            for file in self.files.files:  # The last reader's eviction may not have run yet.
                file.evict_pages()
            self._cleanup.close()

    @contextmanager
    def _reading(self, indices: Sequence[int]) -> Iterator[None]:
        """Keeps the files open and out of the page cache, and raises if one was modified."""
        with self._digest_lock:
            self._check_open()
            with evict_continuously([self.files.files[index] for index in indices]):
                yield
            if name := self.find_modified_file(indices):
                raise RejectedError(describe_modification(name))

    def _check_open(self) -> None:
        if self._is_closed:
            raise RejectedError("the source has stopped serving the directory")


def _wait_for_next_timestamp(files: list[OpenFile]) -> None:
    """A write in the same clock tick as the previous one would leave mtime unchanged."""
    newest_ns = max(file.status.st_mtime_ns for file in files)
    if 0 <= (age := (time.time_ns() - newest_ns) / 1e9) < _TIMESTAMP_TICK:
        time.sleep(_TIMESTAMP_TICK - age)


def _make_listing(
    identity: Identity, directory: Path, names: list[str], files: list[OpenFile]
) -> Listing:
    entries, version = [], hashlib.sha256()
    for name, file in zip(names, files, strict=True):
        header_size = read_header_size(file.descriptor) if name.endswith(".safetensors") else 0
        entries.append(FileEntry(name, file.size, header_size))
        status = file.status
        # ctime covers a write after which the old mtime was restored.
        times = status.st_mtime_ns, status.st_ctime_ns
        version.update(ascii((name, file.size, status.st_ino, times)).encode())
    listing = Listing(identity.model, identity.revision, version.hexdigest()[:40], entries)
    if snapshot := find_snapshot(directory):
        listing.commit, listing.refs = snapshot.commit, snapshot.refs
    return listing
