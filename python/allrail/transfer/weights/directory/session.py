"""A reader's connection to one served directory."""

import itertools
import re
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from allrail import _core
from allrail.config import Config
from allrail.errors import AllrailError
from allrail.transfer.lifecycle import run_in_threads
from allrail.transfer.manifest.identity import make_directory_identity
from allrail.transfer.manifest.listing import (
    CheckRequest,
    ChunkDigests,
    ConnectRequest,
    DigestRequest,
    FileRequest,
    Listing,
    StridedRange,
)
from allrail.transfer.manifest.schema import MAX_MANIFEST_BYTES
from allrail.transfer.net.addresses import Candidate, resolve_sources
from allrail.transfer.net.auth import authenticate_source
from allrail.transfer.net.connection import Connection, ManifestRequest
from allrail.transfer.net.framing import FramedSocket, RejectedError
from allrail.transfer.net.tunnel import connect_to_source
from allrail.transfer.weights.checkpoint import find_name_error
from allrail.transfer.weights.directory.files import Range
from allrail.transfer.weights.directory.source import describe_modification

SHORT_CONNECT_TIMEOUT = 2.0  # Seconds, for an address that has an alternative.
_DATA_TIMEOUT = 30.0
_DIGEST_SIZE = 8
_MESH_TERMS = {
    r"\w+ \(sequence \d+\) on rank \d: ": "",
    r"closed its group or exited after collective \d+\. Every rank must make the same calls;"
    r" see its log for why it stopped": "closed the connection or exited",
    r"\b[Rr]ank 0\b": "the reader",
    r"\b[Rr]ank 1\b": "the source",
    r"\b[Rr]anks 0 and 1\b": "the reader and the source",
    r"\brank(?=s?\b)": "host",
    r"\bgroup\b": "connection",
}


class UnreachableError(RejectedError):
    """Nothing accepted the connection."""


class ModifiedError(RejectedError):
    """A file was modified in place at the source, so a retry cannot succeed."""


class WriteError(AllrailError):
    """The local destination failed, so another source would not help."""


def reword_mesh_message(text: str) -> str:
    """A connection is a two-rank mesh, whose messages call its ends rank 0 and rank 1."""
    for pattern, replacement in _MESH_TERMS.items():
        text = re.sub(pattern, replacement, text)
    return text


def make_file_request(model: str | None, revision: str = "") -> ManifestRequest:
    identity = make_directory_identity(model or "a model directory", revision)
    return ManifestRequest(identity, any_model=not model, requests_files=True)


def find_listing_error(listing: Listing) -> str:
    names = {entry.name for entry in listing.files}
    if len(names) != len(listing.files):
        return "the source lists a file twice"
    for entry in listing.files:
        if error := find_name_error(entry.name):
            return f"the source's file name {entry.name!r} {error}"
        if any(str(parent) in names for parent in PurePosixPath(entry.name).parents):
            return f"the source's file name {entry.name!r} has another file as its parent"
        if entry.header_size > entry.size:
            return f"the source's file {entry.name!r} is shorter than its header"
    return ""


class SourceSession:
    """A socket for requests, and a connection over all rails that is opened on first use.

    One thread at a time may use it, except for `abort`. A failure of the source raises
    RejectedError.
    """

    def __init__(
        self,
        candidate: Candidate,
        request: ManifestRequest,
        config: Config,
        connect_timeout: float | None = None,
    ) -> None:
        self.name = candidate.name
        self.extra_ranges: list[StridedRange] = []  # Set it before the first `read_ranges`.
        self.connection: Connection | None = None
        self._candidate, self._request, self._config = candidate, request, config
        self._lock = threading.Lock()
        self._channels: list[FramedSocket] = []
        self._is_aborted = False
        self._digests: dict[int, ChunkDigests] = {}
        self._channel, self.node_id, _, self.listing = self._open_channel(
            candidate, connect_timeout
        )
        self.offsets = [0, *itertools.accumulate(entry.size for entry in self.listing.files)]

    def get_local_host(self) -> str:
        """The address of this host on the route to the source."""
        raw_socket = self._channel.raw_socket
        return "127.0.0.1" if raw_socket.family == socket.AF_UNIX else raw_socket.getsockname()[0]

    def send_request[T](self, request: FileRequest, response_type: type[T]) -> T:
        try:
            self._channel.send(request)
            return self._channel.receive(response_type, MAX_MANIFEST_BYTES)
        except RejectedError:
            # The socket has no failover, so try each of the source's addresses once.
            self._channel.close()
            self._channel = self._reopen_channel()[0]
        self._channel.send(request)
        return self._channel.receive(response_type, MAX_MANIFEST_BYTES)

    def get_digests(self, file_index: int) -> ChunkDigests:
        if file_index not in self._digests:
            result = self.send_request(DigestRequest(file_index), ChunkDigests)
            chunk_count = sum(-(-size // _core.BULK_CHUNK_SIZE) for size in result.extent_sizes)
            expected = self.listing.files[file_index].size, chunk_count * _DIGEST_SIZE
            if (sum(result.extent_sizes), len(result.digests)) != expected:
                raise RejectedError("the source's digests do not cover its file")
            self._digests[file_index] = result
        return self._digests[file_index]

    def check_unmodified(self, file_indices: Iterable[int]) -> None:
        """Call it after `read_ranges`, so that the bytes are known to be of the listed version."""
        if name := self.send_request(CheckRequest(sorted({*file_indices})), str):
            raise ModifiedError(describe_modification(name))

    def read_ranges(self, ranges: list[Range], target: _core.SegmentList) -> None:
        """Fills `target` with `ranges` of the content, and verifies each chunk."""
        pull = _core.Pull.create_gather(target, ranges, _DATA_TIMEOUT)
        try:
            pull.fetch_chunks(self.connection or self._connect(), _core.Counter())
        except (AllrailError, OSError) as error:
            if pull.write_failed:
                raise WriteError(str(error)) from None
            raise RejectedError(reword_mesh_message(str(error))) from None

    def abort(self) -> None:
        """Fails current and future calls. Thread-safe."""
        with self._lock:
            self._is_aborted = True
            for channel in self._channels:
                channel.abort()
            if self.connection:
                self.connection.terminate("the reader is done")

    def close(self) -> None:
        self.abort()
        for channel in self._channels:
            channel.close()
        if self.connection:
            self.connection.close()

    def _open_channel(
        self, candidate: Candidate, connect_timeout: float | None
    ) -> tuple[FramedSocket, bytes, bytes, Listing]:
        """Returns the channel, the node ID, the session key and the listing."""
        channel = FramedSocket(connect_timeout or self._config.peer_timeout)
        with self._lock:
            self._channels.append(channel)
            if self._is_aborted:
                channel.abort()
        try:
            try:
                channel.connect(candidate.family, candidate.address)
            except RejectedError as error:
                raise UnreachableError(str(error)) from None
            channel.timeout = self._config.peer_timeout
            node_id, session_key = authenticate_source(channel, self._config.token)
            channel.send(self._request)
            listing = channel.receive(Listing, MAX_MANIFEST_BYTES)
            if reason := find_listing_error(listing):
                raise RejectedError(reason)
            return channel, node_id, session_key, listing
        except (RejectedError, OSError) as error:
            channel.send_rejection(str(error))
            channel.close()
            raise error if isinstance(error, RejectedError) else RejectedError(str(error)) from None

    def _reopen_channel(self) -> tuple[FramedSocket, bytes]:
        """Returns a new channel to the same version of the directory, and its session key."""
        errors = []
        others = resolve_sources([] if self._is_aborted else self.listing.addresses, {})
        if any(each.address[0] in ("127.0.0.1", "::1") for each in others):
            others = []  # A loopback address of the source may be another program on this host.
        for candidate in {each.address: each for each in (self._candidate, *others)}.values():
            try:
                channel, _, session_key, listing = self._open_channel(
                    candidate, SHORT_CONNECT_TIMEOUT if others else None
                )
            except RejectedError as error:
                errors.append(error)
                continue
            if (listing.version, listing.files) != (self.listing.version, self.listing.files):
                raise RejectedError("the source now serves other files")
            self._candidate = candidate
            return channel, session_key
        raise errors[0]

    def _connect(self) -> Connection:
        channel, session_key = self._reopen_channel()
        try:
            channel.send(ConnectRequest(self.extra_ranges))
            channel.receive(bool)
            connection = connect_to_source(
                channel, session_key, self._request.identity, self._config
            )
        finally:
            channel.close()
        with self._lock:
            self.connection = connection
            if self._is_aborted:
                raise RejectedError("the connection was aborted")
        _core.confirm_lease(connection, _DATA_TIMEOUT)
        return connection


def open_sessions(
    names: list[str], request: ManifestRequest, config: Config
) -> tuple[list[SourceSession], dict[str, RejectedError]]:
    """Returns one session for each node that accepts `request`, and the errors of the others."""

    def open_session(candidate: Candidate) -> None:
        try:
            opened[candidate] = SourceSession(candidate, request, config)
        except RejectedError as error:
            errors[candidate.name] = error

    unresolved: dict[str, str] = {}
    candidates = resolve_sources(names, unresolved)
    errors: dict[str, RejectedError] = {
        name: UnreachableError(reason) for name, reason in unresolved.items()
    }
    opened: dict[Candidate, SourceSession] = {}
    run_in_threads("allrail-select", (partial(open_session, each) for each in candidates))
    sessions: dict[bytes, SourceSession] = {}
    for candidate in dict.fromkeys(candidates):
        with suppress(KeyError):
            session = opened[candidate]
            if sessions.setdefault(session.node_id, session) is not session:
                session.close()
    return list(sessions.values()), errors
