"""One published model, and its readers' leases."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import msgspec

from allrail import _core
from allrail.errors import AllrailError, ArgumentError, check_positive_number
from allrail.transfer.lifecycle import DEFAULT_DRAIN_TIMEOUT, Drainable, closing_method, make_lock
from allrail.transfer.manifest.identity import Identity, is_shard_of
from allrail.transfer.manifest.schema import (
    MAX_MANIFEST_BYTES,
    Manifest,
    Part,
    SliceRequest,
    digest_content,
    request_whole_part,
)
from allrail.transfer.net.connection import Connection, ManifestRequest
from allrail.transfer.net.framing import RejectedError


class Publishable(Protocol):
    """Content that a node can serve: tensors, files or a live cache."""

    content: _core.SegmentList

    @property
    def offers(self) -> _core.OfferTable | None: ...
    @property
    def has_boxes(self) -> bool: ...
    @property
    def is_sliceable(self) -> bool: ...
    def build_manifest(self) -> Manifest: ...


@runtime_checkable
class Sliceable(Protocol):
    @property
    def parts(self) -> list[Part]: ...
    def make_content(self) -> _core.SegmentList: ...
    def add_slice(self, content: _core.SegmentList, request: SliceRequest) -> tuple[int, int]:
        """Returns the offset and size of a range of the published content that contains it."""


def _require_sliceable(publishable: object) -> Sliceable:
    if not isinstance(publishable, Sliceable):
        raise ArgumentError("a live cache is read by blocks, not by slices")
    return publishable


class Lease:
    """Lasts as long as its connection, whose heartbeats renew it."""

    def __init__(self, manifest: msgspec.Raw) -> None:
        self.manifest = manifest
        self.connection: Connection | None = None  # Set while it is being served.
        self.is_digesting = False
        self.request_count = _core.Counter()
        self.revocation_reason = ""


class Publication(Drainable):
    """Created by `Node.publish`. `root` is the content hash and `bytes` is the content's size."""

    def __init__(
        self,
        identity: Identity,
        load_content: Callable[[Identity], Publishable],
        max_rate: float | None,
    ) -> None:
        super().__init__()
        self._max_rate = 0.0 if max_rate is None else check_positive_number("max_rate", max_rate)
        self._load_content: Callable[[Identity], Publishable] | None = load_content
        self._lock = make_lock()
        self._changed = threading.Condition(self._lock)
        self._update_count = 0
        self._leases: set[Lease] = set()
        self._unavailable_reason = ""
        self._previous_bytes_sent = self._previous_zero_copy_bytes = 0
        self._server: _core.Server | None = None
        # Callbacks of `close`, which run before and after it drains the readers.
        self.before_close: list[Callable[[], None]] = []
        self.after_close: list[Callable[[], None]] = []
        self._publish_content(identity, load_content)

    def _publish_content(
        self,
        identity: Identity,
        load_content: Callable[[Identity], Publishable],
        previous: _core.Snapshot | None = None,
    ) -> None:
        publishable = load_content(identity)
        manifest = publishable.build_manifest()
        manifest.update_count = self._update_count
        encoded = msgspec.msgpack.encode(manifest)
        if len(encoded) > MAX_MANIFEST_BYTES:
            raise ArgumentError(
                f"the manifest takes {len(encoded)} bytes, and the limit is {MAX_MANIFEST_BYTES}"
            )
        changes = previous.find_changes(publishable.content) if previous else None
        server = _core.Server(publishable.content, self._max_rate, publishable.offers, changes)
        with self._lock:
            if not self._load_content:
                return
            self._requested_identity = identity
            self.identity, self.bytes = manifest.identity, manifest.size
            self._root = manifest.compute_content_hash()
            self._publishable: Publishable | None = publishable
            self._manifest = msgspec.Raw(encoded)
            self._digests = manifest.digests
            self._part_digests: dict[int, bytes] = {}
            self._server = server
            self._unavailable_reason = ""

    @contextmanager
    def update(
        self,
        revision: str | None = None,
        *,
        drain: float = DEFAULT_DRAIN_TIMEOUT,
        track_changes: bool = False,
    ) -> Iterator[None]:
        """Inside the block no reader accesses the tensors, so they may be modified or replaced.

        Active pulls get `drain` seconds to finish. If the block raises, the publication closes.
        With `track_changes`, readers that hold the current bytes later get only the changed ones.
        That takes a copy of the content in host memory until the block ends.
        """
        self.check_process()
        identity = (
            self._requested_identity
            if revision is None
            else replace(self._requested_identity, revision=revision)
        )
        with self._lock:
            if self._unavailable_reason:
                raise AllrailError(f"cannot update {identity.model}: {self._unavailable_reason}")
            load_content = self._load_content
            tracked = self._publishable if track_changes else None
            self._unavailable_reason = "the publication is being updated"
        try:
            self._drain_readers(drain)
            previous = _core.Snapshot(tracked.content) if tracked else None
            del tracked  # The block may free the tensors' memory.
            yield
            assert load_content
            self._update_count = (
                self._update_count + 1 if identity == self._requested_identity else 0
            )
            self._publish_content(identity, load_content, previous)
        except BaseException:
            self.close(drain=0)
            raise

    @closing_method
    def close(self, *, drain: float = DEFAULT_DRAIN_TIMEOUT) -> None:
        """Active pulls get `drain` seconds to finish. On return no reader accesses the tensors."""
        with self._lock:
            self._load_content, self._unavailable_reason = None, "the publication has been closed"
            callbacks, self.before_close = self.before_close, []
        try:
            for callback in callbacks:
                callback()
        finally:
            self._drain_readers(drain)
            with self._lock:
                callbacks, self.after_close = self.after_close, []
            for callback in callbacks:
                callback()

    @property
    def root(self) -> str:
        self.complete_manifest()
        return self._root

    def stats(self) -> dict[str, Any]:
        with self._lock:
            return {
                "identity": msgspec.to_builtins(self.identity),
                "root": self._root,
                "bytes": self.bytes,
                "readers": len(self._leases),
                "bytes_sent": self._previous_bytes_sent
                + (self._server.bytes_sent if self._server else 0),
                "zero_copy_bytes": self._previous_zero_copy_bytes
                + (self._server.zero_copy_bytes if self._server else 0),
            }

    def _drain_readers(self, timeout: float) -> None:
        """Revokes idle leases immediately, and the others after at most `timeout` seconds."""
        deadline = time.monotonic() + timeout
        with self._lock:
            try:
                self._revoke_leases(idle_only=True)
                self._changed.wait_for(self._has_no_readers, deadline - time.monotonic())
            finally:
                self._revoke_leases(idle_only=False)
                self._changed.wait_for(self._has_no_readers)
                if self._server:
                    self._previous_bytes_sent += self._server.bytes_sent
                    self._previous_zero_copy_bytes += self._server.zero_copy_bytes
                self._server = self._publishable = None

    def _has_no_readers(self) -> bool:
        return not any(lease.connection or lease.is_digesting for lease in self._leases)

    def _revoke_leases(self, *, idle_only: bool) -> None:
        is_live_cache = self._publishable and self._publishable.offers  # Its readers never finish.
        for lease in self._leases:
            if is_live_cache or not (idle_only and lease.request_count.get()):
                lease.revocation_reason = f"the lease was revoked: {self._unavailable_reason}"
                if lease.connection:
                    lease.connection.terminate(lease.revocation_reason)

    # The remaining methods are for `PublicationService`, not for users.
    def complete_manifest(self) -> None:
        """A subclass that defers its digests computes them here."""

    def can_slice_for(self, request: ManifestRequest) -> bool:
        publishable = self._publishable
        return bool(
            publishable
            and publishable.is_sliceable
            and (publishable.has_boxes or request.has_boxes)
            and is_shard_of(self.identity, request.identity)
        )

    @contextmanager
    def acquire_lease(self) -> Iterator[Lease]:
        with self._lock:
            if self._unavailable_reason:
                raise RejectedError(self._unavailable_reason)
            self._leases.add(lease := Lease(self._manifest))
        try:
            yield lease
        finally:
            with self._lock:
                self._leases.remove(lease)

    def digest_parts(self, lease: Lease, indices: list[int]) -> dict[int, bytes]:
        with self._lock:
            if lease.revocation_reason:
                raise RejectedError(lease.revocation_reason)
            publishable, digests = _require_sliceable(self._publishable), self._part_digests
            lease.is_digesting = True
        try:
            for index in set(indices) - digests.keys():
                if lease.revocation_reason or not 0 <= index < len(publishable.parts):
                    raise RejectedError(
                        lease.revocation_reason or f"the manifest has no part {index}"
                    )
                content = publishable.make_content()
                publishable.add_slice(content, request_whole_part(index, publishable.parts[index]))
                digests[index] = digest_content(content)
            return {index: digests[index] for index in indices}
        finally:
            with self._lock:
                lease.is_digesting = False
                self._changed.notify_all()

    def _build_selection(
        self, publishable: Sliceable, slices: list[SliceRequest]
    ) -> _core.Selection:
        selection = _core.Selection(content := publishable.make_content(), self._digests)
        for request in slices:
            selection.add_origin(*publishable.add_slice(content, request))
        return selection

    def serve_reader(
        self, lease: Lease, connection: Connection, slices: list[SliceRequest] | None
    ) -> None:
        with self._lock:
            if lease.revocation_reason:
                return connection.terminate(lease.revocation_reason)
            server, publishable, lease.connection = self._server, self._publishable, connection
        try:
            assert server and publishable
            selection = (
                None
                if slices is None
                else self._build_selection(_require_sliceable(publishable), slices)
            )
            return server.serve(connection, lease.request_count, selection)
        except ArgumentError as error:
            return connection.terminate(str(error))
        finally:
            with self._lock:
                lease.connection = None
                self._changed.notify_all()
