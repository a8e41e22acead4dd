"""isend and irecv on CPU tensors. `_core` matches them, and one thread progresses all of them."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from torch import Tensor

from allrail import _core
from allrail.errors import AllrailError, ArgumentError
from allrail.group import Group
from allrail.torch.threads import CallbackPool, PollingThread
from allrail.torch.work import HostWork


class HostTransfers:
    def __init__(self, connect_group: Callable[[], Group], callback_pool: CallbackPool) -> None:
        self._connect_group = connect_group
        self._callback_pool = callback_pool
        self._ids = itertools.count(1)
        # Prevents `thread` from looking up a transfer id before `post` has added it to `pending`.
        self._post_lock = threading.RLock()
        # Keeps the tensors alive even if the caller drops the work.
        self.pending: dict[int, TransferWork] = {}
        self.thread = PollingThread("allrail-p2p", self._run_in_background)
        self.was_waited_immediately = {True: False, False: False}  # Keyed by `is_send`.

    @cached_property
    def group(self) -> Group:
        return self._connect_group()

    def post(self, tensor: Tensor, peer: int, tag: int, *, is_send: bool) -> "TransferWork":
        group, transfer_id = self.group, next(self._ids)
        with self._post_lock:
            transfer = _core.AsyncTransfer(group, is_send, tensor, peer, tag, transfer_id)
            work = TransferWork(self, transfer, transfer_id, tensor, self._callback_pool, is_send)
            self.pending[transfer_id] = work
        self.thread.notify(wake=not self.was_waited_immediately[is_send])
        self.was_waited_immediately[is_send] = False
        return work

    def _run_in_background(self) -> bool:
        while True:
            try:
                # The loop makes one extra call, to discard ids that waiting threads have handled.
                completed_ids = _core.advance_async_transfers(self.group)
            except AllrailError:
                completed_ids = list(self.pending)
            with self._post_lock:
                works = [work for each in completed_ids if (work := self.pending.get(each))]
            for work in works:
                work.poll()
            if not works:
                return bool(self.pending)


class TransferWork(HostWork):
    _peer: int | None = None

    def __init__(
        self,
        owner: HostTransfers,
        transfer: _core.AsyncTransfer,
        transfer_id: int,
        tensor: Tensor,
        callback_pool: CallbackPool,
        is_send: bool,
    ) -> None:
        super().__init__([tensor], callback_pool)
        self._owner = owner
        self._transfer: _core.AsyncTransfer | None = transfer
        self._id = transfer_id
        self._is_send = is_send

    def poll(self, timeout: float | None = 0.0) -> None:
        if transfer := self._transfer:
            try:
                if (peer := transfer.wait(timeout)) is None:
                    return
                self._peer = peer
            except AllrailError as error:
                if self._peer is None:
                    self._set_error(error)
                with suppress(AllrailError):
                    self._owner.group.check()  # Logs the group's first error.
        self._set_done()
        self._owner.pending.pop(self._id, None)
        self._transfer = None

    def is_completed(self) -> bool:
        if not self._is_done:
            self.poll()
        return super().is_completed()

    def source_rank(self) -> int:
        if self._is_send or self._peer is None:
            raise ArgumentError("source_rank() requires a completed receive")
        return self._peer

    _source_rank = source_rank

    def _wait_until(self, deadline: float | None) -> None:
        self._owner.was_waited_immediately[self._is_send] = True
        self.poll(None if deadline is None else max(deadline - time.monotonic(), 0.0))

    def _start_in_background(self) -> None:
        self._owner.thread.notify(wake=True)
