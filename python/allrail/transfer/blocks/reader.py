"""The reader side of KV block transfers."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from allrail import _core
from allrail.config import Config
from allrail.errors import AllrailError, ArgumentError, clear_error_frames, escape_unprintable
from allrail.transfer.blocks.cache import BlockCache, SourceKey, compute_offer_id
from allrail.transfer.blocks.pool import ConnectionPool
from allrail.transfer.blocks.reports import ReportQueue
from allrail.transfer.lifecycle import Closeable, append_result, closing_method, make_lock
from allrail.transfer.net.addresses import parse_sources

_RETRY_INTERVAL = 0.002
_CANCELLED_MESSAGE = "the request was cancelled"


@dataclass(frozen=True)
class Blocks:
    """One part of a request: the local blocks to fill from one source.

    `request` is the offer's name at the source, if it differs. `first` is the index in the offer at
    which to start. Without it, the offer must have exactly as many blocks as `blocks`.
    """

    source: str | Sequence[str]  # One or more addresses of one node.
    blocks: Any
    request: str | None = None
    first: int | None = None


@dataclass(frozen=True, kw_only=True)
class ShardBlocks(Blocks):
    """A part for a ShardedCache: one source's share of the blocks of one section.

    The shares of several sources fill the same blocks, so the caller prevents conflicts.
    """

    shard: tuple[int, int]  # The source's rank and size.
    section_index: int
    reader_count: int  # The number of readers that will release the offer.


@dataclass(frozen=True)
class Fetched:
    """The result of a request. None of its parts writes to the cache any more."""

    request: str
    invalid_blocks: list[int]  # The blocks of the parts that failed.
    errors: dict[str, str]  # The reason, by source.

    @property
    def ok(self) -> bool:
        return not self.errors


@dataclass
class _PartState:
    request: "_RequestState"
    source: SourceKey
    offer_id: int
    first_index: int | None
    blocks: Any
    section_index: int = 0
    reader_count: int = 0
    error: str | None = None  # None until it has ended, and empty if it succeeded.


@dataclass(eq=False)
class _RequestState:
    name: str
    offer_deadline: float
    parts: list[_PartState] = field(default_factory=list)
    fetch_ids: list[int] = field(default_factory=list)  # One for each attempt at a part.
    # By source and offer ID. A list is nonempty once the release has been queued.
    releases: dict[tuple[SourceKey, int], list[None]] = field(default_factory=dict)


class BlockReader(Closeable):
    """Fetches blocks into a cache. Created by `Node.block_reader`. Thread-safe.

    A signal handler can raise between any two statements. So each step is idempotent, and its
    input is discarded only after its result is stored.
    """

    def __init__(self, cache: BlockCache, config: Config, timeout: float) -> None:
        super().__init__()
        self.identity = cache.identity
        self._cache: BlockCache | None = cache
        self._completions = _core.FetchCompletions()
        self._pool = ConnectionPool(cache, config, self._completions, timeout)
        self._lock = make_lock()
        self._fetch_ids = itertools.count(1)
        self._requests: dict[str, _RequestState] = {}  # Until they are reported.
        self._parts: dict[int, _PartState] = {}  # Unfinished parts, by fetch ID.
        self._retry_times: dict[int, float] = {}  # Of parts whose offer does not exist yet.
        self._completion_batches: deque[list[tuple[int, str, bool]]] = deque()
        self._ended: dict[str, _RequestState] = {}
        self._reports = ReportQueue[_RequestState, Fetched](self._lock)
        self._is_block_busy = np.zeros(cache.block_count, bool)

    @property
    def is_closed(self) -> bool:
        return self._cache is None

    @clear_error_frames
    def fetch(
        self,
        request: str,
        parts: Blocks | Sequence[Blocks],
        *,
        patience: float = 0.0,
        settled: bool = False,
    ) -> None:
        """Starts filling the blocks of `parts`, retrying a missing offer for `patience` seconds.

        On a GPU this waits for the current stream, unless `settled` states that no queued kernel
        accesses the blocks.
        """
        compute_offer_id(request)  # Validates the name.
        if not isinstance(patience, int | float) or not patience >= 0:
            raise ArgumentError(f"patience={patience!r}: expected a number of seconds >= 0")
        cache, state = self._get_open_cache(), _RequestState(request, time.monotonic() + patience)
        cache.check_not_moved()
        parts = list(parts) if isinstance(parts, list | tuple) else [parts]  # type: ignore[list-item]
        state.parts = [self._validate_part(cache, state, part) for part in parts]
        exclusive_blocks = (part.blocks for part in state.parts if not part.source.shard)
        blocks = np.sort(np.concatenate([np.empty(0, np.uint32), *exclusive_blocks]))
        if not settled:
            cache.table.wait_for_stream()
        with self._lock:
            self._get_open_cache()
            if request in self._requests:
                raise ArgumentError(f"request {request!r} is in progress, or has not been polled")
            for conflicts in (
                blocks[1:][blocks[1:] == blocks[:-1]],
                blocks[self._is_block_busy[blocks]],
            ):
                if conflicts.size:
                    raise ArgumentError(
                        f"block {conflicts[0]} would be filled by two parts at once"
                    )
            try:
                self._requests[request] = state
                self._is_block_busy[blocks] = True
                for part in state.parts:
                    # An empty share waits for its offer, so that the release is not lost.
                    if part.blocks.size or part.source.shard:
                        self._start_part(part)
                    else:
                        part.error = ""
                self._end_if_complete(state)
            except BaseException:
                self._cancel_request(state)
                raise

    def poll(self, timeout: float = 0.0) -> list[Fetched]:
        """Returns each request that has ended since the last call, once.

        While requests are in progress, waits up to `timeout` seconds for one to end.
        """
        self.check_process()
        deadline, wait_time = time.monotonic() + timeout, 0.0

        def collect_reports() -> bool:
            nonlocal wait_time
            self._advance_parts()
            now = time.monotonic()
            if self._ended or self._reports.pending or not self._parts or now >= deadline:
                self._make_reports()
                return True
            wait_time = min(deadline - now, _RETRY_INTERVAL if self._retry_times else 0.1)
            return False

        return self._reports.drain(collect_reports, lambda: self._take_completions(wait_time))

    def wait_for_request(self, request: str) -> None:
        """For allrail's plug-ins. Drives `request` to its end, and leaves the reports to `poll`."""
        while True:
            with self._lock:
                self._take_completions(0.0)
                self._advance_parts()
                if request in self._ended or request not in self._requests:
                    return
            time.sleep(_RETRY_INTERVAL)

    def cancel(self, request: str) -> None:
        """Stops the request's writes. `poll` reports it, as failed unless it had ended."""
        self.check_process()
        with self._lock:
            if state := self._requests.get(request):
                self._cancel_request(state)

    @closing_method
    def close(self) -> None:
        """Cancels every request. `poll` still reports them."""
        with self._lock:
            for state in self._requests.values():
                self._cancel_request(state)
            self._cache = None
        self._pool.close()

    def _get_open_cache(self) -> BlockCache:
        self.check_process()
        if not self._cache:
            raise AllrailError("the block reader is closed")
        return self._cache

    def _validate_part(self, cache: BlockCache, state: _RequestState, part: Blocks) -> _PartState:
        if not isinstance(part, Blocks):
            raise ArgumentError(f"expected allrail.Blocks, not a {type(part).__name__}")
        if not (part.first is None or (isinstance(part.first, int) and 0 <= part.first < 1 << 32)):
            raise ArgumentError(f"first={part.first!r}: expected a block index in [0, 2**32)")
        if not (source := ",".join(parse_sources(part.source, self.identity))):
            raise ArgumentError("Blocks.source is empty")
        offer_id = compute_offer_id(state.name if part.request is None else part.request)
        if isinstance(part, ShardBlocks):
            key, indices = (
                SourceKey(source, part.shard),
                cache.validate_indices(part.blocks, part.section_index),
            )
            return _PartState(
                state, key, offer_id, part.first, indices, part.section_index, part.reader_count
            )
        indices = cache.validate_indices(part.blocks)
        return _PartState(state, SourceKey(source), offer_id, part.first, indices)

    def _take_completions(self, timeout: float) -> None:
        append_result(self._completion_batches, self._completions.take_completions, timeout)

    # The remaining methods require `_lock`.
    def _advance_parts(self) -> None:
        self._apply_completions()
        now = time.monotonic()
        for fetch_id, retry_time in list(self._retry_times.items()):
            if retry_time <= now:
                self._retry_part(fetch_id)

    def _apply_completions(self) -> None:
        while self._completion_batches:
            for completion in self._completion_batches[0]:
                self._complete_part(*completion)
            self._completion_batches.popleft()

    def _start_part(self, part: _PartState) -> None:
        fetch_id = next(self._fetch_ids)
        part.request.fetch_ids.append(fetch_id)
        self._parts[fetch_id] = part
        self._pool.add_fetch(
            part.source,
            fetch_id,
            part.offer_id,
            part.first_index,
            part.blocks.tobytes(),
            part.section_index,
        )

    def _retry_part(self, fetch_id: int) -> None:
        part = self._parts[fetch_id]
        try:
            del self._retry_times[fetch_id], self._parts[fetch_id]
            part.request.fetch_ids.remove(fetch_id)
            self._start_part(part)
        except BaseException:  # The fetch queue may or may not have the part.
            self._cancel_request(part.request)
            raise

    def _complete_part(self, fetch_id: int, error: str, is_offer_missing: bool) -> None:
        if not (part := self._parts.get(fetch_id)):
            return
        if is_offer_missing and (now := time.monotonic()) < part.request.offer_deadline:
            self._retry_times[fetch_id] = now + _RETRY_INTERVAL
            return
        if part.error is None:
            part.error = error
        self._end_if_complete(part.request)
        self._retry_times.pop(fetch_id, None)
        del self._parts[fetch_id]

    def _cancel_request(self, state: _RequestState) -> None:
        for fetch_id in state.fetch_ids:
            if part := self._parts.get(fetch_id):
                self._pool.cancel_fetch(part.source, fetch_id)
        self._take_completions(0.0)
        self._apply_completions()
        for fetch_id in state.fetch_ids:
            self._complete_part(fetch_id, _CANCELLED_MESSAGE, False)
        for part in state.parts:
            part.error = _CANCELLED_MESSAGE if part.error is None else part.error
        self._end_if_complete(state)

    def _end_if_complete(self, state: _RequestState) -> None:
        if self._requests.get(state.name) is not state or any(
            part.error is None for part in state.parts
        ):
            return
        self._ended[state.name] = state
        for part in state.parts:
            # A second release would count as another reader's.
            if not (results := state.releases.setdefault((part.source, part.offer_id), [])):
                # The release is the only purpose of an empty part, so it opens a connection.
                connect = not (part.blocks.size or part.source.shard)
                self._pool.release_offer(
                    part.source, part.offer_id, part.reader_count, results, connect=connect
                )
        self._completions.wake_waiter()

    def _make_reports(self) -> None:
        move_error = self._cache.find_move_error() if self._cache and self._ended else ""
        for name, state in list(self._ended.items()):
            if self._requests.get(name) is state:
                failed = [part for part in state.parts if part.error or move_error]
                invalid_blocks = [block for part in failed for block in part.blocks.tolist()]
                errors = {
                    part.source.addresses: escape_unprintable(part.error or move_error)
                    for part in failed
                }
                self._reports.pending[state] = Fetched(name, invalid_blocks, errors)
                for part in state.parts:
                    self._is_block_busy[part.blocks] = False
                del self._requests[name]
            del self._ended[name]
