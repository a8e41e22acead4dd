"""Transfers the missing ranges of a pull from its sources, or from another reader."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from allrail import _core
from allrail.config import Config, make_log
from allrail.transfer.manifest.listing import PeerRequest, WaitRequest
from allrail.transfer.net.addresses import resolve_sources
from allrail.transfer.net.framing import RejectedError
from allrail.transfer.weights.directory.files import FileSet, OpenFile, Range, split_ranges
from allrail.transfer.weights.directory.range_queue import RangeQueue
from allrail.transfer.weights.directory.session import (
    SHORT_CONNECT_TIMEOUT,
    SourceSession,
    make_file_request,
    reword_mesh_message,
)
from allrail.transfer.weights.directory.tracker import list_subnets

# A batch is the unit of forwarding, so each reader in a chain adds about this delay.
_BATCH_SECONDS = 0.04
_MIN_BATCH_SIZE = 16 * _core.BULK_CHUNK_SIZE
_MAX_BATCH_SIZE = 256 << 20
_MAX_UNSYNCED_BYTES = 256 << 20  # Bounds the dirty pages if the disk is slower than the rails.
_PEER_REQUEST_INTERVAL = 1.0
_MAX_FAILED_PEER_COUNT = 8
_MAX_ACTIVE_SOURCE_COUNT = 4  # Each connection allocates an arena.
_PROGRESS_INTERVAL = 0.1


@dataclass
class FetchStats:
    """Accumulates over all attempts of a pull."""

    bytes_by_source: dict[str, int] = field(default_factory=dict)
    links: list[dict[str, Any]] = field(default_factory=list)
    errors: dict[str, RejectedError] = field(default_factory=dict)
    has_connected: bool = False  # Whether the rails to any source have worked.


class Fetcher:
    """Runs one thread for each source. The first pulls from a peer if its source assigns one."""

    def __init__(
        self, queue: RangeQueue, files: FileSet, stats: FetchStats, config: Config
    ) -> None:
        self._queue, self._files, self._stats, self._config = queue, files, stats, config
        self._lock = threading.Lock()
        self._peer: SourceSession | None = None
        self._is_stopped = False
        self._error: BaseException | None = None
        self._syncer = ThreadPoolExecutor(1, "allrail-sync")
        self._sync: Future[None] | None = None
        self._unsynced_files: set[OpenFile] = set()
        self._unsynced_bytes = 0

    def fetch_ranges(
        self,
        sessions: list[SourceSession],
        peer_address: str,
        file_indices: list[int],
        report_progress: Callable[[], object],
    ) -> None:
        """Returns when the queue is complete or every source has failed."""
        request = PeerRequest(peer_address, list_subnets(), file_indices, [])
        spares = sessions[_MAX_ACTIVE_SOURCE_COUNT:]
        threads = [
            threading.Thread(
                target=self._run_thread,
                args=(session, spares, None if index else request),
                name="allrail-fetch",
                daemon=True,
            )
            for index, session in enumerate(sessions[:_MAX_ACTIVE_SOURCE_COUNT])
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive() and not (self._queue.is_complete() or self._error):
                    thread.join(_PROGRESS_INTERVAL)
                    report_progress()
        finally:
            self._is_stopped = True
            self._queue.stop()
            for session in [*sessions, self._peer]:
                if session:
                    self._record_links(session)
                    session.abort()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
            self._close_peer()
            self._syncer.shutdown()
        if self._error:
            raise self._error
        if self._sync:
            self._sync.result()

    def _run_thread(
        self, session: SourceSession, spares: list[SourceSession], request: PeerRequest | None
    ) -> None:
        while True:
            try:
                return self._fetch_from(session, request)
            except RejectedError as error:
                with self._lock:
                    if not self._is_stopped:
                        self._stats.errors[session.name] = error
                    if self._is_stopped or not spares:
                        return None
                    session = spares.pop(0)
            except BaseException as error:
                self._error = error
                return None

    def _fetch_from(self, source: SourceSession, request: PeerRequest | None) -> None:
        batch_size, next_request_time = _MIN_BATCH_SIZE, 0.0
        while (offset := self._queue.wait_for_pending_offset()) is not None:
            if request and not self._peer and time.monotonic() >= next_request_time:
                self._connect_to_peer(source, request)
                next_request_time = time.monotonic() + _PEER_REQUEST_INTERVAL
            if not (request and (peer := self._peer)):
                batch_size = self._fetch_batch(source, batch_size, self._files.offsets[-1])
                continue
            try:
                batch_size = self._fetch_batch(peer, batch_size, self._wait_for_peer(peer, offset))
            except RejectedError as error:
                self._reject_peer(peer.name, error, request)
                next_request_time = 0.0

    def _fetch_batch(self, session: SourceSession, batch_size: int, end_offset: int) -> int:
        """Returns the size for the next batch."""
        if not (batch := self._queue.take_batch(batch_size, end_offset)):
            return batch_size
        start_time, is_complete = time.monotonic(), False
        file_indices = {index for index, _, _ in split_ranges(self._files.offsets, batch)}
        byte_count = sum(size for _, size in batch)
        try:
            self._read_batch(session, batch, file_indices)
            with self._lock:
                counts = self._stats.bytes_by_source
                counts[session.name] = counts.get(session.name, 0) + byte_count
            is_complete = True
        finally:
            self._queue.end_batch(batch, is_complete=is_complete)
        rate = byte_count / max(time.monotonic() - start_time, 1e-6)
        self._limit_dirty_pages(file_indices, byte_count)
        return int(min(max(rate * _BATCH_SECONDS, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE))

    def _read_batch(
        self, session: SourceSession, batch: list[Range], file_indices: set[int]
    ) -> None:
        try:
            session.read_ranges(batch, self._files.make_content(batch))
        except RejectedError:
            if session.connection and session is not self._peer and not self._is_stopped:
                session.check_unmodified(file_indices)  # A truncated file fails the read itself.
            raise
        finally:
            self._stats.has_connected |= bool(session.connection)
        if session is not self._peer:  # A peer serves only what it has checked.
            session.check_unmodified(file_indices)

    def _limit_dirty_pages(self, file_indices: set[int], byte_count: int) -> None:
        def sync_files(files: set[OpenFile]) -> None:
            for file in files:
                os.fdatasync(file.descriptor)

        with self._lock:
            self._unsynced_files.update(self._files.files[index] for index in file_indices)
            self._unsynced_bytes += byte_count
            if self._unsynced_bytes >= _MAX_UNSYNCED_BYTES:
                if self._sync:
                    self._sync.result()
                self._sync = self._syncer.submit(sync_files, self._unsynced_files)
                self._unsynced_files, self._unsynced_bytes = set(), 0

    def _connect_to_peer(self, source: SourceSession, request: PeerRequest) -> None:
        while len(request.failed_addresses) < _MAX_FAILED_PEER_COUNT and not self._is_stopped:
            if not (address := source.send_request(request, str)):
                return
            try:
                if not (candidates := resolve_sources([address], {})):
                    raise RejectedError("its address is invalid")
                self._peer = peer = SourceSession(
                    candidates[0], make_file_request(None), self._config, SHORT_CONNECT_TIMEOUT
                )
                if (peer.listing.version, peer.offsets) == (source.listing.version, source.offsets):
                    return
                raise RejectedError("it pulls other files")
            except RejectedError as error:
                self._reject_peer(address, error, request)

    def _wait_for_peer(self, peer: SourceSession, offset: int) -> int:
        deadline = time.monotonic() + self._config.peer_timeout
        while (end_offset := peer.send_request(WaitRequest(offset), int)) <= offset:
            if time.monotonic() > deadline:
                raise RejectedError(f"it made no progress for {self._config.peer_timeout:g} s")
        return end_offset

    def _reject_peer(self, address: str, error: RejectedError, request: PeerRequest) -> None:
        if not self._is_stopped:
            reason = reword_mesh_message(str(error))
            make_log(self._config).info(f"not pulling from the reader at {address}: {reason}")
            request.failed_addresses.append(address)
            if self._peer:
                self._record_links(self._peer)
            self._close_peer()

    def _record_links(self, session: SourceSession) -> None:
        if session.connection:
            links = session.connection.stats()["links"]
            self._stats.links += [link | {"source": session.name} for link in links]

    def _close_peer(self) -> None:
        peer, self._peer = self._peer, None
        if peer:
            peer.close()
