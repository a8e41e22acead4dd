"""Finds the bytes that a pull need not transfer: unchanged files, old chunks and staged chunks."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from allrail.errors import PullError
from allrail.transfer.manifest.listing import ChunkDigests
from allrail.transfer.weights.checkpoint import get_loader_family
from allrail.transfer.weights.directory.destination import Destination
from allrail.transfer.weights.directory.digests import (
    digest_extents,
    get_file_digests,
    list_chunk_offsets,
)
from allrail.transfer.weights.directory.files import FileSet, OpenFile, Range, evict_continuously
from allrail.transfer.weights.directory.session import SourceSession
from allrail.transfer.weights.directory.staging import Staging


@dataclass
class Delta:
    """Both dictionaries are keyed by the index in the source's listing."""

    unchanged: dict[int, OpenFile] = field(default_factory=dict)  # Equal to the source's file.
    staged: dict[int, OpenFile] = field(default_factory=dict)
    missing_ranges: list[Range] = field(default_factory=list)  # Content offsets, ascending.


class _ChunkIndex:
    """The chunks of the local files that the pull supersedes, by digest."""

    def __init__(self, files: dict[OpenFile, ChunkDigests]) -> None:
        self._files = list(files)
        tables = [np.empty((0, 4), np.int64)]  # Columns: digest, file index, offset, size.
        for index, each in enumerate(files.values()):
            offsets = list_chunk_offsets(each.extent_sizes)
            digests = np.frombuffer(each.digests, np.int64)
            columns = digests, np.full_like(digests, index), offsets[:-1], np.diff(offsets)
            tables.append(np.column_stack(columns))
        table = np.concatenate(tables)
        self._table = table[table[:, 0].argsort()]
        self._digests = self._table[:, 0].copy()

    def copy_chunks(
        self, expected: ChunkDigests, is_missing: NDArray[np.bool_], target: OpenFile
    ) -> None:
        """Writes the missing chunks that are available to `target`, and updates `is_missing`."""
        if not len(self._table):
            return
        offsets, digests = list_chunk_offsets(expected.extent_sizes), _get_digest_array(expected)
        rows = self._table[self._digests.searchsorted(digests).clip(max=len(self._table) - 1)]
        is_found = is_missing & (rows[:, 0] == digests) & (rows[:, 3] == np.diff(offsets))
        for index in np.flatnonzero(is_found):
            _, file_index, offset, size = rows[index].tolist()
            data = os.pread(self._files[file_index].descriptor, size, offset)
            is_missing[index] = os.pwrite(target.descriptor, data, int(offsets[index])) != size


def _get_digest_array(file_digests: ChunkDigests) -> NDArray[np.int64]:
    return np.frombuffer(file_digests.digests, np.int64)


class DeltaPlanner:
    """The source and this host compute their digests concurrently. `cleanup` closes the files."""

    def __init__(
        self, session: SourceSession, destination: Destination, staging: Staging, cleanup: ExitStack
    ) -> None:
        self._session, self._destination, self._staging = session, destination, staging
        self._entries = session.listing.files
        self._cleanup = cleanup
        self._executor = ThreadPoolExecutor(1, "allrail-digests")
        cleanup.callback(self._executor.shutdown, wait=False, cancel_futures=True)
        self._remote_digests: dict[int, Future[ChunkDigests]] = {}
        self._delta = Delta()

    def plan_delta(self, file_indices: list[int]) -> Delta:
        """Raises PullError before it writes anything if the destination may not be changed."""
        destination, entries, delta = self._destination, self._entries, self._delta
        names = [entries[index].name for index in file_indices]
        destination.check_stale_weights(names)
        previous = self._open_previous_files(file_indices)
        stale = [
            self._open_file(path)
            for path in destination.list_stale_weights(names)
            if path.is_file()
        ]
        for index in file_indices:
            name = entries[index].name
            if (
                index in previous
                or self._staging.get_staged_bytes(name)
                or (stale and get_loader_family(name))
            ):
                self._remote_digests[index] = self._executor.submit(
                    self._session.get_digests, index
                )
        local_files = [*previous.values(), *stale]
        with evict_continuously(local_files):
            local_digests = {file: get_file_digests(file) for file in local_files}
        for index, file in previous.items():
            if local_digests[file] == self._remote_digests[index].result():
                delta.unchanged[index] = file
                del local_digests[file]
            else:
                destination.check_writable(entries[index].name)
        if changed := [index for index in file_indices if index not in delta.unchanged]:
            self._stage_files(changed, _ChunkIndex(local_digests), local_files)
        if modified := next(filter(OpenFile.is_modified, local_files), None):
            raise PullError(f"{modified.path} was modified during the pull")
        return delta

    def _open_file(self, path: Path) -> OpenFile:
        file = OpenFile(path)
        self._cleanup.callback(file.close)
        return file

    def _open_previous_files(self, file_indices: list[int]) -> dict[int, OpenFile]:
        previous = {}
        for index in file_indices:
            entry = self._entries[index]
            if path := self._destination.find_previous_file(entry.name):
                previous[index] = self._open_file(path)
            if not path or previous[index].size != entry.size:  # Fails before any digest is read.
                self._destination.check_writable(entry.name)
        return previous

    def _stage_files(
        self, file_indices: list[int], chunks: _ChunkIndex, local_files: list[OpenFile]
    ) -> None:
        delta, entries = self._delta, self._entries
        self._staging.prepare_files([entries[index] for index in file_indices])
        for index in file_indices:
            delta.staged[index] = self._staging.open_file(entries[index])
            self._cleanup.callback(delta.staged[index].close)
        with evict_continuously([*local_files, *delta.staged.values()]):
            for index in file_indices:
                start = self._session.offsets[index]
                delta.missing_ranges += [
                    (start + offset, size)
                    for offset, size in self._fill_file(index, chunks)
                    if size
                ]

    def _fill_file(self, index: int, chunks: _ChunkIndex) -> list[Range]:
        """Returns the ranges of the staged file that must be transferred."""
        file = self._delta.staged[index]
        if index not in self._remote_digests:
            return [(0, file.size)]
        expected = self._remote_digests[index].result()
        is_missing = np.ones_like(_get_digest_array(expected), np.bool_)
        if self._staging.get_staged_bytes(self._entries[index].name):
            actual = digest_extents(FileSet([file], [file.size]), expected.extent_sizes)
            is_missing = np.frombuffer(actual, np.int64) != _get_digest_array(expected)
        chunks.copy_chunks(expected, is_missing, file)
        edges = np.flatnonzero(np.diff(is_missing, prepend=False, append=False))
        bounds = list_chunk_offsets(expected.extent_sizes)[edges].reshape(-1, 2).tolist()
        return [(start, end - start) for start, end in bounds]
