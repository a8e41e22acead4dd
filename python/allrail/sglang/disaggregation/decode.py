"""The decode side: fetches each offered chunk into the request's pages."""

import ctypes
import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVManager, CommonKVReceiver

from allrail.engines.kv import KvReader, SectionBlocks, SourceWorker
from allrail.errors import AllrailError, escape_unprintable
from allrail.sglang.disaggregation import layout
from allrail.sglang.disaggregation.messages import (
    ChunkOffer,
    TransferAbort,
    TransferFailure,
    TransferRequest,
    flatten_indices,
    receive_message,
)

_POLL_INTERVAL = 0.001  # Seconds between checks for messages, while fetches are in progress.


@dataclass
class _Transfer:
    receiver: "Receiver"
    section_blocks: list[Any]
    metadata_index: int
    offered_page_counts: dict[SourceWorker, int] = field(default_factory=dict)
    last_offers: list[ChunkOffer] = field(default_factory=list)
    fetch_names: set[str] = field(default_factory=set)  # Of the fetches in progress.


class DecodeManager(CommonKVManager):  # type: ignore[misc]
    def __init__(self, args: Any, *arguments: Any) -> None:
        layout.check_settings(args)
        super().__init__(args, *arguments)
        self._lock = threading.RLock()  # Guards both tables.
        self._transfers: dict[str, _Transfer] = {}  # By key.
        self._key_by_fetch: dict[str, str] = {}  # Until the reader reports the fetch.

    def start_transfers(self, prealloc_queue: Any) -> None:
        self._reader = KvReader(*layout.describe_cache(self, prealloc_queue))
        threading.Thread(target=self._run_fetches, name="allrail-decode", daemon=True).start()
        self._start_heartbeat_checker_thread()

    def add_transfer(self, key: str, transfer: _Transfer) -> None:
        with self._lock:
            self._transfers[key] = transfer

    def cancel_transfer(self, key: str) -> bool:
        """Returns whether it was in progress. Nothing writes its pages or metadata afterwards."""
        with self._lock:
            transfer = self._transfers.pop(key, None)
            for name in transfer.fetch_names if transfer else ():
                self._reader.blocks.cancel(name)
            return transfer is not None

    def _run_fetches(self) -> None:
        while True:
            if self.server_socket.poll(0 if self._key_by_fetch else None):
                message = receive_message(self.server_socket, ChunkOffer | TransferFailure)
                if isinstance(message, TransferFailure):
                    self._fail_transfer(message.key, message.reason)
                elif message:
                    self._fail_transfer(message.key, self._start_fetch(message))
                continue
            for fetched in self._reader.blocks.poll(_POLL_INTERVAL):
                key = self._key_by_fetch.pop(fetched.request)
                self._fail_transfer(
                    key, str(fetched.errors or self._finish_fetch(key, fetched.request))
                )

    def _fail_transfer(self, key: str, reason: str) -> None:
        """Does nothing if `reason` is empty or the transfer has ended."""
        with self._lock:
            if not (reason and (transfer := self._transfers.get(key))):
                return
            self.cancel_transfer(key)
            transfer.receiver.fail_request(reason)
        transfer.receiver.ensure_abort_notified()

    def _start_fetch(self, offer: ChunkOffer) -> str:
        """Returns an error message, or an empty string."""
        with self._lock:
            if not (transfer := self._transfers.get(offer.key)):
                return ""
            pages, *states = transfer.section_blocks
            start = transfer.offered_page_counts.get(offer.source, 0)
            end = transfer.offered_page_counts[offer.source] = start + offer.page_count
            is_last = offer.metadata_rows is not None
            if not start <= end <= len(pages) or (is_last and end != len(pages)):
                return f"the prefiller offers {end} pages, and this request has {len(pages)}"
            sections = [SectionBlocks(0, pages[start:end])]
            if is_last:
                transfer.last_offers.append(offer)
                sections += [SectionBlocks(*each) for each in enumerate(states, 1)]
            try:
                self._reader.start_fetch(
                    offer.name, offer.name, [offer.source], sections, stage_count=1
                )
            except AllrailError as error:
                return str(error)
            transfer.fetch_names.add(offer.name)
            self._key_by_fetch[offer.name] = offer.key
            return ""

    def _finish_fetch(self, key: str, name: str) -> str:
        """Completes the transfer after its last fetch. Returns as `_start_fetch` does."""
        with self._lock:
            if not (transfer := self._transfers.get(key)):
                return ""
            transfer.fetch_names.remove(name)
            if transfer.fetch_names or len(transfer.last_offers) < len(
                transfer.receiver.bootstrap_infos
            ):
                return ""
            # The first offer is that of the first TP rank of the last stage, which samples.
            offers = sorted(
                transfer.last_offers, key=lambda each: (each.source.tp_rank, -each.stage)
            )
            if error := self._reader.find_coverage_error(each.source for each in offers):
                return error
            rows, sizes = offers[0].metadata_rows or [], self.kv_args.aux_item_lens
            row_sizes = list(map(len, rows))
            if len(rows) != len(sizes) or not self._aux_rows_match(row_sizes, sizes):
                return f"the prefiller's metadata rows have sizes {row_sizes}, not {sizes}"
            for address, size, row in zip(self.kv_args.aux_data_ptrs, sizes, rows, strict=True):
                ctypes.memmove(address + transfer.metadata_index * size, row, len(row))
            del self._transfers[key]
            self.update_status(transfer.receiver.bootstrap_room, KVPoll.Success)
            return ""


class Receiver(CommonKVReceiver):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._key = secrets.token_hex(16)

    def fail_request(self, reason: str) -> None:
        self.kv_mgr.record_failure(self.bootstrap_room, escape_unprintable(f"allrail: {reason}"))
        self.kv_mgr.update_status(self.bootstrap_room, KVPoll.Failed)

    def _register_kv_args(self) -> bool:
        """There is nothing to register, because a prefiller never writes to this engine."""
        sizes = self.prefill_info.attn_tp_size, self.kv_mgr.attn_tp_size
        if max(sizes) % min(sizes):
            self.fail_request(f"one of the attention TP sizes {sizes} must divide the other")
            self.conclude_state = KVPoll.Failed
        return not max(sizes) % min(sizes)

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int,
        state_indices: list[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        manager = self.kv_mgr
        section_blocks = [flatten_indices(each) for each in (kv_indices, *(state_indices or ()))]
        manager.add_transfer(self._key, _Transfer(self, section_blocks, aux_index))
        request = TransferRequest(
            self.bootstrap_room,
            self._key,
            manager.local_ip,
            manager.rank_port,
            self.required_dst_info_num,
            decode_prefix_len,
        )
        self.init_time = time.time()
        for info in self.bootstrap_infos:
            if not self._send_bootstrap_message(
                bootstrap_info=info,
                message=[msgspec.msgpack.encode(request)],
                operation="send_metadata",
            ):
                self.invalidate_cached_bootstrap_infos()
                return

    def encode_to_prefill(self, body: Any) -> list[bytes]:
        """SGLang calls this only for an abort notification."""
        return [msgspec.msgpack.encode(TransferAbort(self.bootstrap_room))]

    def abort(self) -> None:
        self.kv_mgr.cancel_transfer(self._key)
        super().abort()

    def clear(self) -> None:
        if self.kv_mgr.cancel_transfer(self._key):  # Another rank has failed.
            self.ensure_abort_notified()
        super().clear()
