"""The checks that every source passes before the reader writes any of its bytes.

In order: authentication, a lease, a comparison of the leased manifest with the target, and a
self-test of every rail. A rejection closes the socket, which releases the lease.
"""

import threading
import time

from msgspec.structs import replace

from allrail.config import Config
from allrail.errors import AllrailError
from allrail.transfer.client.candidates import CandidateTable
from allrail.transfer.client.source import Source, release_sources
from allrail.transfer.client.target import Target
from allrail.transfer.lifecycle import make_lock
from allrail.transfer.manifest.identity import Identity, get_rank_and_size
from allrail.transfer.manifest.schema import MAX_MANIFEST_BYTES, Manifest
from allrail.transfer.net.addresses import Candidate
from allrail.transfer.net.auth import authenticate_source
from allrail.transfer.net.connection import ManifestRequest, ShardList
from allrail.transfer.net.framing import FramedSocket, RejectedError
from allrail.transfer.net.tunnel import connect_to_source

# Seconds after which unresponsive candidates are skipped, provided that another is usable.
_GRACE_PERIOD = 0.25
_MAX_SHARD_LIST_BYTES = 4 << 20


class _IncompatibleError(RejectedError):
    """The source works, but its content does not suit the target."""


class HandshakeRound:
    """Reads the manifests of all candidates concurrently, and connects to the first few."""

    def __init__(
        self, target: Target, table: CandidateTable, request: ManifestRequest, config: Config
    ) -> None:
        self._target = target
        self._table = table
        self._request = request
        self._config = config
        self._lock = make_lock()
        self._changed = threading.Condition(self._lock)
        self._channels: dict[Candidate, FramedSocket] = {}  # Of unfinished handshakes.
        self._unresponsive: set[Candidate] = set()
        # The node ID and shard of each candidate that is being checked or has been accepted.
        self._claims: dict[Candidate, object] = {}
        self._connecting: set[Candidate] = set()  # Includes the accepted candidates.
        self._accepted: dict[Candidate, Source] = {}
        self._is_stopped = False

    def run(self, candidates: list[Candidate]) -> list[Source]:
        self._channels = {each: FramedSocket(self._config.peer_timeout) for each in candidates}
        self._unresponsive = set(candidates)
        threads = [
            threading.Thread(
                target=self._try_candidate, args=item, name="allrail-select", daemon=True
            )
            for item in self._channels.items()
        ]
        try:
            for thread in threads:
                thread.start()
            self._wait_for_results()
            self.stop()
            for thread in threads:
                thread.join()
            return [self._accepted[each] for each in candidates if each in self._accepted]
        except BaseException:
            # A thread may be probing a rail. It is not joined, so that Ctrl-C is not delayed.
            self.stop()
            release_sources(self._accepted.values())
            raise

    def stop(self) -> None:
        """Aborts the unfinished handshakes. Thread-safe."""
        with self._lock:
            self._is_stopped = True
            for channel in self._channels.values():
                channel.abort()
            self._changed.notify_all()

    def _wait_for_results(self) -> None:
        table, target, deadline = self._table, self._target, time.monotonic() + _GRACE_PERIOD
        # Without a revision or an earlier hash, a conflict shows only if all sources are compared.
        waits_for_all = target.compares_sources and not (
            target.identity.revision or table.expected_hashes
        )
        with self._lock:
            while self._channels and not self._is_stopped:
                can_proceed = (
                    (self._accepted or table.other_shards)
                    and self._channels.keys() <= self._unresponsive
                    and not waits_for_all
                )
                if can_proceed and time.monotonic() >= deadline:
                    for candidate in self._channels:
                        table.rejected[candidate.name] = (
                            "unreachable: no response by the time another source was accepted"
                        )
                    self.stop()
                    return
                self._changed.wait(deadline - time.monotonic() if can_proceed else None)

    def _try_candidate(self, candidate: Candidate, channel: FramedSocket) -> None:
        table, source, reason, is_spare = self._table, None, "", False
        try:
            channel.connect(candidate.family, candidate.address)
            node_id, session_key = authenticate_source(channel, self._config.token)
            if self._claim_publication(candidate, (node_id, candidate.shard)):
                source = self._check_and_connect(candidate, channel, session_key)
                is_spare = source is None
        except (AllrailError, OSError) as error:
            reason = str(error)
            if isinstance(error, _IncompatibleError):
                table.incompatible.add(candidate.name)
            channel.send_rejection(reason)
        finally:
            channel.close()
            with self._lock:
                if source and not self._is_stopped:
                    self._accepted[candidate], source = source, None
                    table.rejected.pop(candidate.name, None)
                else:
                    self._claims.pop(candidate, None)
                    self._connecting.discard(candidate)
                if not (self._is_stopped or is_spare):
                    table.untried = [each for each in table.untried if each != candidate]
                    if reason:
                        table.reject(candidate, reason)
                del self._channels[candidate]
                self._changed.notify_all()
            if source:
                source.release()

    def _claim_publication(self, candidate: Candidate, key: object) -> bool:
        """Serializes the addresses of one node.

        Returns false if the round stops first, or if `key` is accepted under another address.
        """

        def is_redundant() -> bool:
            return self._is_stopped or any(self._claims.get(each) == key for each in self._accepted)

        with self._lock:
            self._unresponsive.discard(candidate)
            self._changed.wait_for(lambda: is_redundant() or key not in self._claims.values())
            if is_redundant():
                return False
            self._claims[candidate] = key
            return True

    def _check_and_connect(
        self, candidate: Candidate, channel: FramedSocket, session_key: bytes
    ) -> Source | None:
        """Returns None for a compatible source that is not needed yet."""
        table, target = self._table, self._target
        request = ManifestRequest(candidate.shard) if candidate.shard else self._request
        channel.send(replace(request, requests_digests=target.requests_digests))
        shards: list[Identity] = channel.receive(ShardList, _MAX_SHARD_LIST_BYTES)
        if target.is_sliceable and not candidate.shard:
            table.other_shards.extend([candidate._replace(shard=each) for each in shards])
        manifest = channel.receive(Manifest, MAX_MANIFEST_BYTES)
        if reason := target.find_rejection_reason(manifest):
            raise _IncompatibleError(reason)
        content_hash, shard = manifest.compute_content_hash(), get_rank_and_size(manifest.identity)
        if (expected_hash := table.expected_hashes.get(shard, content_hash)) != content_hash:
            raise RejectedError(
                f"the source has a different content hash, {content_hash}, from the one that this"
                f" pull started with, {expected_hash}"
            )
        with self._lock:
            table.contents[candidate] = shard, content_hash
            if len(self._connecting) >= target.max_active_sources:
                return None
            self._connecting.add(candidate)
        if target.requests_digests:
            channel.send(indices := target.list_parts_to_digest(manifest))
            manifest.part_digests = channel.receive(dict[int, bytes], MAX_MANIFEST_BYTES)
            if manifest.part_digests.keys() != set(indices):
                raise RejectedError("the source did not send the requested digests")
        channel.send(target.list_slice_requests(manifest))
        try:
            connection = connect_to_source(channel, session_key, request.identity, self._config)
        except AllrailError as error:
            raise RejectedError(f"the source failed the probe, as rank 1: {error}") from None
        return Source(candidate, manifest, content_hash, connection)
