"""A block reader's connections: one for each source, opened on demand."""

import threading
from dataclasses import dataclass
from functools import partial

from allrail import _core
from allrail.config import Config
from allrail.errors import AllrailError
from allrail.transfer.blocks.cache import BlockCache, BlockTarget, SourceKey
from allrail.transfer.client.selector import InsufficientSourcesError, SourceSelector
from allrail.transfer.client.source import Source, release_sources
from allrail.transfer.lifecycle import append_result, make_lock

_IDLE_TIMEOUT = 60.0  # Seconds after which an unused connection and its arena are freed.
_RELEASE_TIMEOUT = 0.25  # Seconds that `close` waits for queued releases to be sent.


@dataclass
class _PoolEntry:
    queue: _core.BlockFetchQueue
    thread: threading.Thread
    selector: SourceSelector | None = None
    source: Source | None = None


class ConnectionPool:
    def __init__(
        self, cache: BlockCache, config: Config, completions: _core.FetchCompletions, timeout: float
    ) -> None:
        self._cache: BlockCache | None = cache
        self._config = config
        self._completions = completions
        self._timeout = timeout
        self._lock = make_lock()
        self._entries: dict[SourceKey, _PoolEntry] = {}
        self._threads: list[threading.Thread] = []

    def add_fetch(
        self,
        source: SourceKey,
        fetch_id: int,
        offer_id: int,
        first_index: int | None,
        blocks: bytes,
        section_index: int,
    ) -> None:
        with self._lock:
            self._get_queue(source).add_fetch(
                fetch_id, offer_id, first_index, blocks, section_index
            )

    def release_offer(
        self,
        source: SourceKey,
        offer_id: int,
        reader_count: int,
        results: list[None],
        *,
        connect: bool,
    ) -> None:
        """Appends to `results` if, and only if, the release is queued."""
        with self._lock:
            if connect or source in self._entries:
                release = partial(self._get_queue(source).release_offer, offer_id)
                append_result(results, release, reader_count)

    def cancel_fetch(self, source: SourceKey, fetch_id: int) -> None:
        with self._lock:
            if entry := self._entries.get(source):
                entry.queue.cancel_fetch(fetch_id)

    def close(self) -> None:
        with self._lock:
            self._cache = None
            entries, threads = list(self._entries.values()), self._threads
        for entry in entries:
            entry.queue.stop()
        for entry in entries:
            entry.thread.join(_RELEASE_TIMEOUT if entry.source else 0)
            with self._lock:
                if entry.selector:
                    entry.selector.cancel()
                if entry.source:
                    entry.source.terminate()
        for thread in threads:
            thread.join()

    def _get_queue(self, source: SourceKey) -> _core.BlockFetchQueue:
        if source not in self._entries:
            assert self._cache
            target = self._cache.make_target(source)
            queue = _core.BlockFetchQueue(target.content, self._completions, self._timeout)
            thread = threading.Thread(
                target=self._run_connection,
                args=(source, target),
                name="allrail-blocks",
                daemon=True,
            )
            thread.start()
            self._entries[source] = _PoolEntry(queue, thread)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return self._entries[source].queue

    def _run_connection(self, key: SourceKey, target: BlockTarget) -> None:
        with self._lock:
            entry = self._entries[key]
        sources: list[Source] = []
        try:
            selector = SourceSelector(target, key.addresses.split(","), self._config)
            with self._lock:
                entry.selector = selector
                if not self._cache:
                    selector.cancel()
            try:
                selector.acquire_sources(sources)
            except InsufficientSourcesError:
                raise AllrailError("; ".join(selector.rejected.values())) from None
            release_sources(sources[1:])
            target.bind_source(sources[0].manifest)
            with self._lock:
                entry.source = sources[0]
            while self._cache:
                entry.queue.run(sources[0].connection, _IDLE_TIMEOUT)
                with self._lock:
                    if entry.queue.empty():
                        del self._entries[key]
                        return
            raise AllrailError("the reader is closed")
        except Exception as error:
            with self._lock:
                entry.queue.fail_all_fetches(str(error) or "the source is unreachable")
                del self._entries[key]
        finally:
            entry.selector = None  # It references the cache.
            release_sources(sources)
