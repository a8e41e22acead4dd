"""A publication of files, and the source's side of the protocol in `manifest.listing`."""

import os
import select
import socket
from collections.abc import Callable
from contextlib import closing
from typing import Any

import msgspec

from allrail.errors import AllrailError
from allrail.transfer.manifest.identity import Identity, make_directory_identity
from allrail.transfer.manifest.listing import (
    CheckRequest,
    ConnectRequest,
    DigestRequest,
    FileRequest,
    Listing,
    PeerRequest,
    StridedRange,
    WaitRequest,
)
from allrail.transfer.manifest.schema import MAX_MANIFEST_BYTES, SliceRequest
from allrail.transfer.net.connection import ManifestRequest
from allrail.transfer.net.framing import FramedSocket, RejectedError, poll_sockets
from allrail.transfer.server.publication import Publication
from allrail.transfer.server.service import FileReader
from allrail.transfer.weights.directory.files import evict_continuously
from allrail.transfer.weights.directory.hub import find_snapshot, resolve_model_path
from allrail.transfer.weights.directory.session import reword_mesh_message
from allrail.transfer.weights.directory.source import DirectorySource, FileSlice, FileSource

_TCP_KEEPALIVE_SECONDS = 10


class FilePublication(Publication):
    """Ready at once. The digests behind `root` and sliced pulls are computed on first use."""

    source: FileSource

    def __init__(
        self,
        identity: Identity,
        open_source: Callable[[Identity], FileSource],
        max_rate: float | None,
    ) -> None:
        def replace_source(identity: Identity) -> FileSource:
            source = open_source(identity)
            close_source()
            self.source = source
            return source

        def close_source() -> None:
            if hasattr(self, "source"):
                self.source.close()

        try:
            super().__init__(identity, replace_source, max_rate)
        except BaseException:
            close_source()
            raise
        self._completed_source: FileSource | None = None
        self.after_close.append(close_source)

    def complete_manifest(self) -> None:
        if (source := self.source) is not self._completed_source:
            source.compute_content_digests()
            manifest = source.build_manifest()
            with self._lock:
                if source is self.source:
                    manifest.update_count = self._update_count
                    self._root, self._digests = manifest.compute_content_hash(), manifest.digests
                    self._manifest = msgspec.Raw(msgspec.msgpack.encode(manifest))
                    self._completed_source = source

    def stats(self) -> dict[str, Any]:
        is_complete = self.source is self._completed_source
        return super().stats() | ({} if is_complete else {"root": None})

    def serve_reader(self, *arguments: Any, **keywords: Any) -> None:
        with evict_continuously(self.source.files.files):
            super().serve_reader(*arguments, **keywords)

    def matches_request(self, request: ManifestRequest) -> bool:
        listing, expected = self.source.listing, request.identity
        return request.any_model or (
            expected.model == listing.model
            and expected.revision
            in (listing.revision, *filter(None, [listing.commit]), *listing.refs)
        )


def publish_directory(
    name: str | os.PathLike[str],
    model: str | None,
    revision: str,
    variant: str | None,
    max_rate: float | None,
) -> FilePublication:
    """`name` is a directory, or a model in the hub's cache. `update` lists the files again."""
    path = resolve_model_path(name, revision)
    snapshot = find_snapshot(path)
    return FilePublication(
        make_directory_identity(
            model or (snapshot.model if snapshot else path.resolve().name), revision
        ),
        lambda identity: DirectorySource(identity, path, variant),
        max_rate,
    )


def serve_file_reader(publications: list[Publication], reader: FileReader) -> None:
    """Responds to `reader` until it disconnects."""
    directories = [each for each in publications if isinstance(each, FilePublication)]
    publication = _select_directory(directories, reader.request)
    source, channel = publication.source, reader.channel
    channel.send(msgspec.structs.replace(source.listing, addresses=reader.node_addresses))
    _enable_tcp_keepalive(channel.raw_socket)
    try:
        while request := _receive_request(channel):
            if isinstance(request, ConnectRequest):
                return _serve_content(publication, source, reader, request.extra_ranges)
            channel.send(_respond(source, channel, request))
    finally:
        if source.tracker:
            source.tracker.remove_reader(channel)
    return None


def _select_directory(
    directories: list[FilePublication], request: ManifestRequest
) -> FilePublication:
    def describe_model(model: str, revision: str) -> str:
        return repr(model) + (f" at revision {revision!r}" if revision else "")

    def describe_listing(listing: Listing) -> str:
        return describe_model(listing.model, listing.revision)

    matching = [each for each in directories if each.matches_request(request)]
    if len(matching) == 1:
        return matching[0]
    choices = ", ".join(describe_listing(each.source.listing) for each in matching or directories)
    if not directories:
        raise RejectedError("the source serves no directory")
    if matching:
        raise RejectedError(f"the source serves several models: {choices}. Choose one with --model")
    expected = describe_model(request.identity.model, request.identity.revision)
    raise RejectedError(f"the source serves {choices}, not {expected}")


def _enable_tcp_keepalive(connected_socket: socket.socket) -> None:
    """An idle reader has no timeout, so the kernel must detect that its host is gone."""
    if connected_socket.family != socket.AF_UNIX:
        connected_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connected_socket.setsockopt(socket.IPPROTO_TCP, option, _TCP_KEEPALIVE_SECONDS)


def _receive_request(channel: FramedSocket) -> FileRequest | None:
    """Returns None when the reader has disconnected."""
    while not poll_sockets([channel.raw_socket], select.POLLIN, float("inf")):
        pass
    try:
        if not channel.raw_socket.recv(1, socket.MSG_PEEK):
            return None
    except OSError:
        return None
    return channel.receive(FileRequest, MAX_MANIFEST_BYTES)  # type: ignore[arg-type]


def _respond(
    source: FileSource,
    channel: FramedSocket,
    request: DigestRequest | CheckRequest | WaitRequest | PeerRequest,
) -> object:
    match request:
        case DigestRequest():
            with channel.sending_keepalives():
                return source.get_file_digests(request.file_index)
        case CheckRequest():
            return source.find_modified_file(request.file_indices)
        case WaitRequest():
            return source.wait_for_offset(request.offset)
        case PeerRequest():
            return source.tracker.assign_peer(channel, request) if source.tracker else ""


def _serve_content(
    publication: FilePublication,
    source: FileSource,
    reader: FileReader,
    extra_ranges: list[StridedRange],
) -> None:
    files = [StridedRange(index, 0, each.size) for index, each in enumerate(source.listing.files)]
    slices: list[SliceRequest] = [FileSlice(0, (), (), each) for each in files + extra_ranges]
    with publication.acquire_lease() as lease:
        if publication.source is not source:
            raise RejectedError("the source has been updated")
        reader.channel.send(True)
        try:
            connection = reader.connect()
        except AllrailError as error:
            raise RejectedError(reword_mesh_message(str(error))) from None
        with closing(connection):
            reader.log.info(f"serving {source.listing.model} to a reader at {reader.host}")
            publication.serve_reader(lease, connection, slices)
            byte_count = sum(link["bytes_sent"] for link in connection.stats()["links"])
    reader.log.info(f"the reader at {reader.host} disconnected after {byte_count:,} bytes")
