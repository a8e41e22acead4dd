"""Pulls a served directory to disk, across restarts of its sources."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from allrail.config import Config, make_log
from allrail.errors import PullError
from allrail.transfer.lifecycle import run_in_threads
from allrail.transfer.manifest.listing import FileEntry, Listing
from allrail.transfer.net.framing import RejectedError
from allrail.transfer.weights.directory.delta import Delta, DeltaPlanner
from allrail.transfer.weights.directory.destination import Destination, link_or_copy
from allrail.transfer.weights.directory.fetcher import Fetcher, FetchStats
from allrail.transfer.weights.directory.files import FileSet, OpenFile, evict_continuously
from allrail.transfer.weights.directory.peer import PeerServer
from allrail.transfer.weights.directory.range_queue import RangeQueue
from allrail.transfer.weights.directory.session import (
    ModifiedError,
    SourceSession,
    UnreachableError,
    WriteError,
    make_file_request,
    open_sessions,
)
from allrail.transfer.weights.directory.staging import Staging
from allrail.transfer.weights.report import Report, make_pull_error

DEFAULT_RESTART_TIMEOUT = 60.0
_RETRY_INTERVAL = 0.25
_PEER_DRAIN_TIMEOUT = 2.0  # Lets the next reader of the chain fetch its last batches.


def matches_patterns(name: str, patterns: Sequence[str]) -> bool:
    """A pattern matches a file's path, its base name, or a directory that contains it."""
    path = PurePosixPath(name)
    texts = [name, path.name, *map(str, path.parents[:-1])]
    return any(fnmatchcase(text, str(PurePosixPath(each))) for each in patterns for text in texts)


class DirectoryPull:
    """`run` sets `listing`, `directory`, and the `file_count` and `byte_count` of the selection."""

    listing: Listing
    directory: Path
    file_count: int
    byte_count: int

    def __init__(
        self,
        sources: list[str],
        make_destination: Callable[[Listing], Destination],
        config: Config,
        *,
        model: str | None = None,
        revision: str = "",
        is_selected: Callable[[FileEntry], bool] = lambda entry: True,
        report_progress: Callable[[int, int], object] = lambda completed, total: None,
    ) -> None:
        self._sources, self._make_destination, self._config = sources, make_destination, config
        self._request = make_file_request(model, revision)
        self._is_selected, self._report_progress = is_selected, report_progress
        self._log = make_log(config)
        self._stats = FetchStats()
        self._staging_by_root: dict[Path, Staging] = {}

    def run(self, start_timeout: float, restart_timeout: float) -> Report:
        """The timeouts are the seconds to wait for the first source, and for a lost one."""
        start_time, stats = time.monotonic(), self._stats
        deadline, transferred_bytes = start_time + start_timeout, -1
        with ExitStack() as locks:
            while not self._run_attempt(locks):
                if stats.has_connected and transferred_bytes < sum(stats.bytes_by_source.values()):
                    transferred_bytes = sum(stats.bytes_by_source.values())
                    deadline = time.monotonic() + restart_timeout
                    if self._can_retry() and restart_timeout:
                        self._log.warning(
                            f"waiting up to {restart_timeout:g} s for a source to restart."
                            f" {'. '.join(f'{key}: {each}' for key, each in stats.errors.items())}"
                        )
                if not self._can_retry() or time.monotonic() >= deadline:
                    cause = "no source is left" if stats.has_connected else "no source is usable"
                    raise make_pull_error(cause, self._list_rejections())
                time.sleep(_RETRY_INTERVAL)
        counts, seconds = stats.bytes_by_source, time.monotonic() - start_time
        return Report(
            sum(counts.values()),
            list(counts),
            self._list_rejections(),
            seconds,
            bytes_by_source=counts,
            links=stats.links,
        )

    def _list_rejections(self) -> dict[str, str]:
        return {name: str(error) for name, error in self._stats.errors.items()}

    def _can_retry(self) -> bool:
        errors = self._stats.errors.values()
        if self._stats.has_connected:
            return not all(isinstance(error, ModifiedError) for error in errors)
        return any(isinstance(error, UnreachableError) for error in errors)

    def _run_attempt(self, locks: ExitStack) -> bool:
        """Returns false if every source has failed."""
        sessions, self._stats.errors = open_sessions(self._sources, self._request, self._config)
        with ExitStack() as cleanup:
            for session in sessions:
                cleanup.callback(session.close)
            if not sessions:
                return False
            for name, error in self._stats.errors.items():
                self._log.warning(f"skipped the source {name}: {error}")
            self.listing = listing = sessions[0].listing
            if self._request.any_model and len(self._sources) == 1:  # Pins it across restarts.
                self._request = make_file_request(listing.model, listing.revision)
            indices = [index for index, each in enumerate(listing.files) if self._is_selected(each)]
            if not indices:
                raise PullError(f"none of the source's {len(listing.files)} files is selected")
            destination = self._make_destination(listing)
            self.directory, self.file_count = destination.directory, len(indices)
            self.byte_count = sum(listing.files[index].size for index in indices)
            staging = self._lock_destination(destination, locks)
            if not (sessions := self._compare_sources(sessions, indices)):
                return False
            try:
                delta = DeltaPlanner(sessions[0], destination, staging, cleanup).plan_delta(indices)
            except RejectedError as error:
                self._stats.errors[sessions[0].name] = error
                return False
            if delta.missing_ranges and not self._fetch_delta(sessions, delta, indices, cleanup):
                return False
            self._commit_delta(delta, destination, staging)
            return True

    def _lock_destination(self, destination: Destination, locks: ExitStack) -> Staging:
        if destination.root not in self._staging_by_root:
            locks.callback(os.close, destination.lock())
            self._staging_by_root[destination.root] = staging = Staging(destination.root, self._log)
            locks.callback(staging.remove_if_empty)
        return self._staging_by_root[destination.root]

    def _compare_sources(
        self, sessions: list[SourceSession], indices: list[int]
    ) -> list[SourceSession]:
        """Returns the sessions that still work. Raises PullError if their contents differ."""
        first = sessions[0]
        for other in sessions[1:]:
            if differing := {*first.listing.files} ^ {*other.listing.files}:
                raise _make_conflict_error(first, other, min(entry.name for entry in differing))
        if len({session.listing.version for session in sessions}) == 1:
            return sessions

        def read_digests(session: SourceSession) -> None:
            try:
                for index in indices:
                    session.get_digests(index)
            except RejectedError as error:
                self._stats.errors[session.name] = error

        run_in_threads("allrail-digests", (partial(read_digests, each) for each in sessions))
        sessions = [each for each in sessions if each.name not in self._stats.errors]
        for other, index in itertools.product(sessions[1:], indices):
            if other.get_digests(index) != sessions[0].get_digests(index):
                raise _make_conflict_error(sessions[0], other, other.listing.files[index].name)
        return sessions

    def _fetch_delta(
        self, sessions: list[SourceSession], delta: Delta, indices: list[int], cleanup: ExitStack
    ) -> bool:
        """Serves other readers until `cleanup` closes, so that they overlap with the commit."""
        listing, opened = sessions[0].listing, delta.unchanged | delta.staged
        absent = cleanup.enter_context(closing(OpenFile(Path(os.devnull))))
        files = FileSet(
            [opened.get(index, absent) for index in range(len(listing.files))],
            (entry.size for entry in listing.files),
        )
        queue = RangeQueue(delta.missing_ranges, files.offsets[-1])
        cleanup.enter_context(evict_continuously(list(opened.values())))
        server = PeerServer(
            sessions[0].get_local_host(), listing, files.files, queue.wait_for_offset, self._config
        )
        cleanup.callback(lambda: server.close(_PEER_DRAIN_TIMEOUT if queue.is_complete() else 0))
        try:
            Fetcher(queue, files, self._stats, self._config).fetch_ranges(
                sessions,
                server.address,
                indices,
                lambda: self._report_progress(queue.completed_bytes, queue.total_bytes),
            )
        except WriteError as error:
            raise PullError(f"cannot write to {self.directory}: {error}") from None
        return queue.is_complete()

    def _commit_delta(self, delta: Delta, destination: Destination, staging: Staging) -> None:
        entries = self.listing.files
        for file in delta.staged.values():
            os.fsync(file.descriptor)
            file.evict_pages()
        new_paths = {entries[index].name: file.path for index, file in delta.staged.items()}
        for index, file in delta.unchanged.items():
            if file.path != destination.directory / (name := entries[index].name):
                (path := staging.get_path(name)).parent.mkdir(exist_ok=True)
                path.unlink(missing_ok=True)
                link_or_copy(file.path, path)
                new_paths[name] = path
        names = [entries[index].name for index in delta.unchanged | delta.staged]
        destination.commit(new_paths, names)
        staging.remove()


def _make_conflict_error(first: SourceSession, second: SourceSession, name: str) -> PullError:
    return PullError(f"the sources {first.name} and {second.name} have different content: {name!r}")
