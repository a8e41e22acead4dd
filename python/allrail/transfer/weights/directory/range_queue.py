"""The byte ranges that a pull has yet to transfer."""

import heapq
import threading

from allrail import _core
from allrail.transfer.weights.directory.files import Range

_WAIT_TIMEOUT = 0.25  # Seconds. Well below the timeout of the peer's request.


class RangeQueue:
    """Hands out batches in ascending order, so that a prefix is always complete. Thread-safe."""

    def __init__(self, ranges: list[Range], content_size: int) -> None:
        self.total_bytes = sum(size for _, size in ranges)
        self.completed_bytes = 0
        self._content_size = content_size
        self._pending = sorted(ranges)  # A heap.
        self._active_offsets: set[int] = set()  # The start of each batch in transfer.
        self._changed = threading.Condition()
        self._is_stopped = False

    def is_complete(self) -> bool:
        return self.completed_bytes == self.total_bytes

    def wait_for_pending_offset(self) -> int | None:
        """Returns the lowest offset that no batch has, or None once complete or stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self.is_complete() or self._is_stopped)
            return self._pending[0][0] if self._pending and not self._is_stopped else None

    def take_batch(self, max_bytes: int, end_offset: int) -> list[Range]:
        """Returns up to `max_bytes` below `end_offset`. Pass a non-empty batch to `end_batch`."""
        batch: list[Range] = []
        with self._changed:
            while self._pending and max_bytes > 0 and self._pending[0][0] < end_offset:
                offset, size = heapq.heappop(self._pending)
                whole_chunks = -(-max_bytes // _core.BULK_CHUNK_SIZE) * _core.BULK_CHUNK_SIZE
                taken_size = min(size, whole_chunks, end_offset - offset)
                if taken_size < size:
                    heapq.heappush(self._pending, (offset + taken_size, size - taken_size))
                batch.append((offset, taken_size))
                max_bytes -= taken_size
            self._active_offsets.update(offset for offset, _ in batch[:1])
        return batch

    def end_batch(self, batch: list[Range], *, is_complete: bool) -> None:
        """An incomplete batch becomes pending again."""
        with self._changed:
            self._active_offsets.remove(batch[0][0])
            for offset, size in batch:
                if is_complete:
                    self.completed_bytes += size
                else:
                    heapq.heappush(self._pending, (offset, size))
            self._changed.notify_all()

    def wait_for_offset(self, offset: int) -> int:
        """Returns the end of the complete prefix, once it exceeds `offset` or after a timeout."""

        def get_prefix_end() -> int:
            pending_offsets = (start for start, _ in self._pending[:1])
            return min([self._content_size, *self._active_offsets, *pending_offsets])

        with self._changed:
            self._changed.wait_for(lambda: get_prefix_end() > offset, _WAIT_TIMEOUT)
            return get_prefix_end()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
