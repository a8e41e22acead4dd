"""Waits for a trainer's version, and leases it so that the trainer cannot replace it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from allrail.config import Config
from allrail.engines.updates.index import INDEX_IDENTITY, LIVENESS_IDENTITY, VersionIndex
from allrail.engines.updates.request import UpdateRequest
from allrail.errors import AllrailError
from allrail.transfer.client.selector import InsufficientSourcesError, SourceSelector
from allrail.transfer.client.source import Source, release_sources
from allrail.transfer.client.target import Target
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.manifest.schema import Manifest
from allrail.transfer.net.addresses import parse_sources
from allrail.transfer.net.framing import decode_message
from allrail.transfer.node import DEFAULT_TIMEOUT

_MIN_POLL_INTERVAL = 0.02
_MAX_POLL_INTERVAL = 0.25


class _MetadataTarget(Target):
    """A rejection by `check_metadata` ends the handshake before any rail is connected."""

    max_active_sources = 1
    compares_sources = False

    def __init__(self, identity: Identity, check_metadata: Callable[[bytes], str]) -> None:
        self.identity = identity
        self.metadata: bytes | None = None  # Set once a source has responded.
        self._check_metadata = check_metadata

    def find_rejection_reason(self, manifest: Manifest) -> str:
        if reason := super().find_rejection_reason(manifest):
            return reason
        self.metadata = manifest.metadata
        return self._check_metadata(manifest.metadata)


class VersionWatcher:
    """Finds the version of `request`. `loaded_revision` is that of the engine's last update."""

    def __init__(self, request: UpdateRequest, loaded_revision: str | None) -> None:
        self._request = request
        self._loaded_revision = loaded_revision
        self._config = Config(log="error")  # Each unsuccessful poll logs a warning.
        self._addresses = parse_sources(request.source, INDEX_IDENTITY)
        self._rejection = ""

    def wait_for_version(self) -> None:
        release_sources(self._poll_index(needs_lease=False))

    @contextmanager
    def lease_version(self) -> Iterator[VersionIndex]:
        """Inside the block, `WeightPublisher.publish` waits."""
        version, sources = self._request.version, self._poll_index(needs_lease=True)
        try:
            index = decode_message(sources[0].manifest.metadata, VersionIndex)
            if isinstance(version, int) and index.version != version:
                raise AllrailError(
                    f"version={version} is not available: the trainer is at {index.version}"
                )
            yield index
        finally:
            release_sources(sources)

    def _poll_index(self, *, needs_lease: bool) -> list[Source]:
        version, timeout = self._request.version, self._request.timeout
        start_time = time.monotonic()

        def check_metadata(metadata: bytes) -> str:
            return self._check_index(metadata) or ("" if needs_lease else self._skip_connection())

        while True:
            target = _MetadataTarget(INDEX_IDENTITY, check_metadata)
            if sources := self._acquire_lease(target):
                return sources
            if target.metadata and not self._check_index(target.metadata) and not needs_lease:
                return []
            reason = self._rejection if target.metadata else "the trainer has no complete version"
            if not target.metadata or len(self._addresses) > 1:
                self._check_liveness()
            if (elapsed := time.monotonic() - start_time) > timeout:
                raise AllrailError(
                    f"version={version!r} was not published within timeout={timeout:g} s: {reason}"
                )
            time.sleep(min(_MIN_POLL_INTERVAL + elapsed / 20, _MAX_POLL_INTERVAL))

    def _skip_connection(self) -> str:
        """Returns a rejection, unless a connection must select one of several addresses."""
        return "" if len(self._addresses) > 1 else "the reader needs no connection"

    def _check_index(self, metadata: bytes) -> str:
        """Returns an empty string unless the request must wait for a later version."""
        index, version = decode_message(metadata, VersionIndex), self._request.version
        if isinstance(version, int):
            is_too_old = index.version < version
        else:
            is_too_old = version == "next" and index.revision == self._loaded_revision
        return f"the trainer is at version {index.version}" if is_too_old else ""

    def _check_liveness(self) -> None:
        target = _MetadataTarget(LIVENESS_IDENTITY, lambda _: self._skip_connection())
        release_sources(self._acquire_lease(target))
        if target.metadata is None:
            raise AllrailError(f"cannot connect to a trainer: {self._rejection}")

    def _acquire_lease(self, target: _MetadataTarget) -> list[Source]:
        """Returns an empty list on failure. On success, keeps only the address that responded."""
        selector = SourceSelector(target, self._addresses, self._config)
        sources: list[Source] = []
        try:
            selector.acquire_confirmed_sources(sources, DEFAULT_TIMEOUT)
        except InsufficientSourcesError:
            release_sources(sources)
            reasons = (f"{name}: {reason}" for name, reason in selector.rejected.items())
            self._rejection = "; ".join(reasons) or "source has no address"
            return []
        self._addresses = [sources[0].candidate.name]
        return sources
