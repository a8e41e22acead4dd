"""The prefill side: offers each chunk of a request's pages to the decode ranks that need it."""

import ctypes
import queue
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import zmq
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVManager, CommonKVSender
from sglang.srt.environ import envs
from sglang.srt.utils.network import NetworkAddress

from allrail.engines.kv import KvSource
from allrail.engines.metrics_export import NODES_BY_NAME
from allrail.errors import AllrailError
from allrail.sglang.disaggregation import layout
from allrail.sglang.disaggregation.messages import (
    ChunkOffer,
    TransferAbort,
    TransferFailure,
    TransferRequest,
    flatten_indices,
    receive_message,
)

_POLL_INTERVAL = 0.001  # Seconds between checks for released offers, while there are any.


@dataclass(eq=False)
class _Transfer:
    room: int
    offer_names: set[str] = field(default_factory=set)  # Until they are released.
    is_fully_offered: bool = False


@dataclass
class _Chunk:
    transfer: _Transfer
    section_blocks: list[Any]
    metadata_index: int | None  # Set in the last chunk.
    event: Any  # Completes when the pages have been written.


class PrefillManager(CommonKVManager):  # type: ignore[misc]
    def __init__(self, args: Any, *arguments: Any) -> None:
        layout.check_settings(args)
        super().__init__(args, *arguments)
        self._lease = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        self._lock = threading.RLock()  # Guards both tables, and is taken before SGLang's locks.
        self._transfers: dict[int, _Transfer] = {}
        self._transfer_by_offer: dict[str, _Transfer] = {}
        self._chunks: queue.SimpleQueue[_Chunk] = queue.SimpleQueue()

    def start_transfers(self, bootstrap_queue: Any) -> None:
        self._source = KvSource(*layout.describe_cache(self, bootstrap_queue))
        NODES_BY_NAME["kv"] = self._source.node
        for function in (self._receive_requests, self._offer_chunks):
            threading.Thread(target=function, name="allrail-prefill", daemon=True).start()

    def add_transfer_request(
        self,
        room: int,
        kv_indices: Any,
        index_slice: slice,
        is_last_chunk: bool,
        *,
        aux_index: int | None,
        state_indices: list[Any] | None,
        wait_event: Any,
        **_: Any,
    ) -> None:
        """Called by SGLang for each chunk, in order."""
        with self._lock:
            if self.check_status(room) == KVPoll.Failed:
                return
            transfer = self._transfers.setdefault(room, _Transfer(room))
        section_blocks = [flatten_indices(each) for each in (kv_indices, *(state_indices or ()))]
        self._chunks.put(
            _Chunk(transfer, section_blocks, aux_index if is_last_chunk else None, wait_event)
        )

    def withdraw_offers(self, room: int) -> None:
        """On return no decoder reads the room's pages, so SGLang may reuse them."""
        with self._lock:
            transfer = self._transfers.pop(room, None)
            for name in transfer.offer_names if transfer else ():
                self._source.blocks.withdraw(name)
                del self._transfer_by_offer[name]

    def update_status(self, bootstrap_room: int, status: int) -> None:
        if status == KVPoll.Failed:
            self.withdraw_offers(bootstrap_room)
        super().update_status(bootstrap_room, status)

    def send_kv_status_message(
        self, *, bootstrap_room: int, status: int, failure_reason: str | None = None, **_: Any
    ) -> None:
        """A decoder detects success itself, so only failures are sent."""
        for request in self._list_requests(bootstrap_room) if status == KVPoll.Failed else ():
            with suppress(zmq.ZMQError):
                self._send_message(
                    request, TransferFailure(request.key, failure_reason or "the prefill failed")
                )

    def _list_requests(self, room: int) -> list[TransferRequest]:
        return list(self.transfer_infos.get(room, {}).values())

    def _send_message(self, request: TransferRequest, message: msgspec.Struct) -> None:
        """Never blocks, so that a dead decoder does not delay the requests of others."""
        address = NetworkAddress(request.endpoint, request.dst_port)
        socket = self._connect(address.to_tcp(), address.is_ipv6)
        with self._socket_send_locks[address.to_tcp()]:
            socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)

    def _receive_requests(self) -> None:
        while True:
            message = receive_message(self.server_socket, TransferRequest | TransferAbort)
            if isinstance(message, TransferRequest):
                with self._lock:
                    requests = self.transfer_infos.setdefault(message.room, {})
                    requests[message.endpoint, message.dst_port] = message
                    if len(requests) == message.required_dst_info_num:
                        self._on_transfer_info_ready(message.room)
            elif message and self.check_status(message.room) not in (KVPoll.Success, KVPoll.Failed):
                self._mark_aborted_by_decode(message.room)

    def _offer_chunks(self) -> None:
        held_chunks: list[_Chunk] = []  # Computed before the decoder allocated its pages.
        while True:
            with suppress(queue.Empty):
                is_active = held_chunks or self._transfer_by_offer
                held_chunks.append(self._chunks.get(timeout=_POLL_INTERVAL if is_active else None))
            chunks, held_chunks, held_transfers = held_chunks, [], set()
            for chunk in chunks:
                room = chunk.transfer.room
                if (
                    chunk.transfer in held_transfers
                    or self.check_status(room) == KVPoll.Bootstrapping
                ):
                    held_transfers.add(chunk.transfer)
                    held_chunks.append(chunk)
                    continue
                try:
                    self._offer_chunk(chunk)
                except (AllrailError, zmq.ZMQError) as error:
                    self.conclude_failure(bootstrap_room=room, failure_reason=str(error))
            self._collect_releases()

    def _offer_chunk(self, chunk: _Chunk) -> None:
        if chunk.event:
            chunk.event.synchronize()
        transfer, name, rows = chunk.transfer, secrets.token_hex(16), None
        with self._lock:
            if self._transfers.get(transfer.room) is not transfer:
                return
            requests = self._list_requests(transfer.room)
            self._source.blocks.offer(
                name, chunk.section_blocks, lease=self._lease, readers=len(requests), settled=True
            )
            transfer.offer_names.add(name)
            self._transfer_by_offer[name] = transfer
            if (index := chunk.metadata_index) is not None:
                transfer.is_fully_offered = True
                buffers = zip(self.kv_args.aux_data_ptrs, self.kv_args.aux_item_lens, strict=True)
                rows = [ctypes.string_at(address + index * size, size) for address, size in buffers]
        page_count = len(chunk.section_blocks[0])
        for request in requests:
            self._send_message(
                request,
                ChunkOffer(request.key, name, self._source.worker, self.pp_rank, page_count, rows),
            )

    def _collect_releases(self) -> None:
        failed_rooms = []
        with self._lock:
            for released in self._source.blocks.poll():
                transfer = self._transfer_by_offer.pop(released.request)
                transfer.offer_names.remove(released.request)
                if released.expired:
                    failed_rooms.append(transfer.room)
                elif (
                    transfer.is_fully_offered
                    and not transfer.offer_names
                    and transfer.room not in failed_rooms
                ):
                    del self._transfers[transfer.room]
                    self.update_status(transfer.room, KVPoll.Success)
        for room in failed_rooms:
            reason = f"the decoder did not fetch the KV pages within {self._lease} s"
            self.conclude_failure(bootstrap_room=room, failure_reason=reason)


class Sender(CommonKVSender):  # type: ignore[misc]
    def clear(self) -> None:
        room = self.bootstrap_room
        self.kv_mgr.withdraw_offers(room)
        if self.kv_mgr.check_status(room) != KVPoll.Success:  # Another rank may have failed.
            self.kv_mgr.send_kv_status_message(bootstrap_room=room, status=KVPoll.Failed)
        super().clear()
