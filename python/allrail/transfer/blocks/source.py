"""The source side of KV block transfers."""

from dataclasses import dataclass
from typing import Any

from allrail.errors import AllrailError, ArgumentError, clear_error_frames
from allrail.transfer.blocks.cache import BlockCache, compute_offer_id
from allrail.transfer.blocks.reports import ReportQueue
from allrail.transfer.lifecycle import Closeable, append_result, make_lock, validate_duration
from allrail.transfer.server.publication import Publication

DEFAULT_LEASE_DURATION = 30.0


@dataclass(frozen=True)
class Released:
    """Reports that an offer has ended, so its blocks can be reused."""

    request: str
    expired: bool  # The lease expired or the source closed before all readers finished.


class BlockSource(Closeable):
    """Offers blocks of a live cache. Created by `Node.publish_blocks`. Thread-safe."""

    def __init__(self, cache: BlockCache, publication: Publication) -> None:
        super().__init__()
        self.identity = cache.identity
        self._cache: BlockCache | None = cache
        self._offers = cache.offers
        self._publication = publication
        self._lock = make_lock()
        self._requests: dict[int, str] = {}  # By offer ID, until reported.
        self._ended_batches: list[list[tuple[int, bool]]] = []
        self._reports = ReportQueue[int, Released](self._lock)
        publication.after_close.append(self._release_cache)

    @clear_error_frames
    def offer(
        self,
        request: str,
        blocks: Any,
        *,
        lease: float = DEFAULT_LEASE_DURATION,
        readers: int = 1,
        settled: bool = False,
    ) -> None:
        """Allows `readers` readers to fetch `blocks` within `lease` seconds.

        The blocks must not change until `poll` reports the request or `withdraw` returns. On a GPU
        this waits for the current stream, unless `settled` states that no queued kernel writes the
        blocks.
        """
        offer_id, lease = compute_offer_id(request), validate_duration("lease", lease)
        if not isinstance(readers, int) or not 0 < readers < 1 << 32:
            raise ArgumentError(f"readers={readers!r}: expected an integer in [1, 2**32)")
        if not (cache := self._cache):
            raise AllrailError("the cache is no longer published")
        self.check_process()
        cache.check_not_moved()
        section_blocks = cache.pack_offer(blocks)
        if not settled:
            cache.table.wait_for_stream()
        with self._lock:
            if offer_id in self._requests:
                raise ArgumentError(
                    f"request {request!r} is already offered, or has not been polled"
                )
            try:
                self._requests[offer_id] = request
                self._offers.add_offer(offer_id, section_blocks, lease, readers)
            except BaseException:
                self.withdraw(request)
                raise

    def poll(self) -> list[Released]:
        """Returns each offer that has ended since the last call, once. Never blocks."""
        self.check_process()
        return self._reports.drain(self._remove_reported_requests)

    def _remove_reported_requests(self) -> bool:
        self._collect_reports()
        for offer_id in self._reports.pending:
            self._requests.pop(offer_id, None)
        return True

    def _collect_reports(self) -> None:
        """Requires `_lock`. After an exception from a signal handler, the next call resumes."""
        append_result(self._ended_batches, type(self._offers).take_ended_offers, self._offers)
        ended = {} if self._cache else dict.fromkeys(self._requests, False)
        for batch in self._ended_batches:
            ended.update(batch)
        for offer_id, was_read in ended.items():
            if offer_id in self._requests:
                self._reports.pending.setdefault(
                    offer_id, Released(self._requests[offer_id], not was_read)
                )
        self._ended_batches.clear()

    def withdraw(self, request: str) -> None:
        """On return no reader accesses the request's blocks, and `poll` will not report it."""
        self.check_process()
        offer_id = compute_offer_id(request)
        with self._lock:
            self._offers.withdraw_offer(offer_id)
            self._collect_reports()
            self._requests.pop(offer_id, None)
            self._reports.pending.pop(offer_id, None)

    def close(self) -> None:
        """On return no reader accesses the cache."""
        self._publication.close()

    def _release_cache(self) -> None:
        self._cache = None
