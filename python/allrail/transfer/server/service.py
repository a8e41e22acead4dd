"""A node's set of publications, and the source's side of the handshake."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from allrail.config import Config, make_log
from allrail.errors import AllrailError, ArgumentError
from allrail.log import Log
from allrail.transfer.lifecycle import make_lock
from allrail.transfer.manifest.identity import (
    FieldMismatch,
    format_mismatches,
    is_directory,
    list_mismatches,
)
from allrail.transfer.manifest.schema import MAX_MANIFEST_BYTES, SliceRequest, SliceRequests
from allrail.transfer.net.connection import MAX_SHARD_COUNT, Connection, ManifestRequest
from allrail.transfer.net.framing import FramedSocket, RejectedError
from allrail.transfer.net.registry import SourceRegistry
from allrail.transfer.net.tunnel import TunnelAcceptor
from allrail.transfer.server.publication import Publication

_MAX_READER_COUNT = 64


class FileReader(NamedTuple):
    """An authenticated client whose request has `requests_files`."""

    request: ManifestRequest
    channel: FramedSocket
    host: str
    connect: Callable[[], Connection]  # Starts the rails to the reader, and closes `channel`.
    node_addresses: list[str]
    log: Log


class PublicationService:
    """Thread-safe. A publication is removed when it closes."""

    def __init__(
        self, config: Config, serve_file_reader: Callable[[list[Publication], FileReader], None]
    ) -> None:
        self.node_addresses: list[str] = []
        self._serve_file_reader = serve_file_reader
        self._log = make_log(config)
        self._tunnels = TunnelAcceptor(config)
        self._reader_slots = threading.Semaphore(_MAX_READER_COUNT)
        self._lock = make_lock()
        self._publications: list[Publication] = []

    def add_publication(self, publication: Publication) -> None:
        with self._lock:
            if any(each.identity == publication.identity for each in self._publications):
                raise ArgumentError(
                    f"{publication.identity} is published already. Use its update()"
                )
            self._publications.append(publication)
        publication.before_close.append(lambda: self._remove_publication(publication))

    def list_publications(self) -> list[Publication]:
        with self._lock:
            return list(self._publications)

    def handle_client(self, channel: FramedSocket, session_key: bytes, host: str) -> None:
        """Serves an authenticated client until it disconnects."""
        request = channel.receive(ManifestRequest)
        if request.join_key:
            self._tunnels.join(channel, request.join_key)
            return
        if not self._reader_slots.acquire(blocking=False):
            raise RejectedError(f"the source is at its limit of {_MAX_READER_COUNT} readers")
        try:
            self._serve_reader(channel, request, session_key, host)
        finally:
            self._reader_slots.release()

    def _remove_publication(self, publication: Publication) -> None:
        with self._lock:
            self._publications.remove(publication)

    def _serve_reader(
        self, channel: FramedSocket, request: ManifestRequest, session_key: bytes, host: str
    ) -> None:
        def connect_to_reader() -> Connection:
            connection = self._tunnels.connect_to_reader(channel, session_key)
            channel.close()
            return connection

        publications = self.list_publications()
        if request.requests_files:
            reader = FileReader(
                request, channel, host, connect_to_reader, self.node_addresses, self._log
            )
            self._serve_file_reader(publications, reader)
            return
        shards = [each.identity for each in publications if each.can_slice_for(request)]
        channel.send(shards[:MAX_SHARD_COUNT])
        publication = _select_publication(request, publications)
        if is_directory(publication.identity):
            with channel.sending_keepalives():
                publication.complete_manifest()
        with publication.acquire_lease() as lease:
            channel.send(lease.manifest)
            if request.requests_digests:
                indices = channel.receive(list[int], MAX_MANIFEST_BYTES)
                channel.send(publication.digest_parts(lease, indices))
            # The reader sends this only if it accepts the manifest.
            slices: list[SliceRequest] | None
            slices = channel.receive(SliceRequests | None, MAX_MANIFEST_BYTES)  # type: ignore[arg-type]
            with closing(connect_to_reader()) as connection:
                self._log.info(f"serving {publication.identity.model} to a reader at {host}")
                publication.serve_reader(lease, connection, slices)


def register_publication(publication: Publication, store: Any, addresses: list[str]) -> None:
    """Lists `addresses` in the torch store until `publication` closes. A failure closes it."""
    registry = SourceRegistry(store, publication.identity)

    def unregister() -> None:
        with suppress(RuntimeError):  # The store has shut down.
            registry.remove_addresses(addresses)

    try:
        registry.add_addresses(addresses)
    except RuntimeError as error:
        publication.close()
        raise AllrailError(f"cannot write to the store given as directory=: {error}") from None
    publication.before_close.append(unregister)


def _select_publication(request: ManifestRequest, publications: list[Publication]) -> Publication:
    """Among the publications that match `request`, prefers one with the reader's accelerator."""

    def compare_identity(publication: Publication) -> tuple[list[FieldMismatch], bool]:
        published, expected = publication.identity, request.identity
        if request.any_model:
            expected = replace(expected, model=published.model, revision=published.revision)
        return list_mismatches(published, expected), published.accelerator != expected.accelerator

    if not (compared := [(*compare_identity(each), each) for each in publications]):
        raise RejectedError("the source publishes nothing")
    mismatches, _, closest = min(compared, key=lambda each: (len(each[0]), each[1]))
    if mismatches:
        raise RejectedError(f"the closest publication has {format_mismatches(mismatches)}")
    matching = [each.identity for differences, _, each in compared if not differences]
    if request.any_model and len(matching) > 1:
        choices = sorted((each.model, each.revision) for each in matching)
        raise RejectedError(f"the source serves several models, {choices}. Choose one with --model")
    return closest
