"""Exchanges through a torch.distributed store or process group."""

import hashlib
import hmac
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

from allrail.config import Config, make_log, read_token
from allrail.errors import StartupError

# In seconds. After the rendezvous, a rank needs at most a few seconds between bootstrap rounds.
MIN_ROUND_TIMEOUT = 20.0
# Exists while rank 0 waits for the other ranks, whatever its token.
_WAITING_KEY = "allrail/waiting"
# That key may be left over from a crashed run, so a rank waits this long for its own rank 0.
_STALE_KEY_SECONDS = 3.0


def make_process_group_exchange(process_group: Any) -> Callable[[bytes], list[bytes]]:
    import torch

    def gather_tensors(tensor: Any) -> list[Any]:
        parts = [
            torch.empty_like(tensor) for _ in range(torch.distributed.get_world_size(process_group))
        ]
        torch.distributed.all_gather(parts, tensor, group=process_group)
        return parts

    def exchange(payload: bytes) -> list[bytes]:
        lengths = [
            int(length) for length in gather_tensors(torch.tensor([len(payload)], device="cpu"))
        ]
        padded = torch.frombuffer(bytearray(payload.ljust(max(lengths))), dtype=torch.uint8)
        return [
            part.numpy().tobytes()[:length]
            for part, length in zip(gather_tensors(padded), lengths, strict=True)
        ]

    return exchange


class StoreExchange:
    """An exchange through a torch store, which earlier or crashed groups may have used.

    Each rank writes a random nonce to its rank key. A hash of all nonces prefixes the round keys,
    so any value under that prefix was written by a live rank that has read this rank's nonce.
    The rank keys depend on the token, so a process without it cannot overwrite them.

    `predecessor_id` identifies the group that this one replaces, which can be replaced only once.
    """

    def __init__(
        self, store: Any, rank: int, size: int, config: Config | None, predecessor_id: str = ""
    ) -> None:
        token = config.token if config else read_token()
        digest = hmac.digest(os.fsencode(token or ""), b"store namespace", "sha256")
        self._namespace = f"allrail/{digest.hex()[:16]}"
        self._replaced_key = f"allrail/replaced/{predecessor_id}" if predecessor_id else None
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = config.timeout if config else MIN_ROUND_TIMEOUT
        self._round_timeout = max(config.peer_timeout if config else 0, MIN_ROUND_TIMEOUT)
        self._log = make_log(config)
        self._nonce = secrets.token_hex(16)
        self._prefix = ""
        self._round_index = 0

    def __call__(self, payload: bytes) -> list[bytes]:
        if self._round_index == 0:
            self._run_first_round(payload)
        else:
            self._store.set(self._get_round_keys(self._round_index)[self._rank], payload)
            for _ in self._poll_until_timeout(
                lambda: self._get_round_keys(self._round_index), self._round_timeout
            ):
                if self._store.check(self._get_round_keys(self._round_index)):
                    break
            # All ranks have read the previous round, which holds entropy for the group's secret.
            self._store.delete_key(self._get_round_keys(self._round_index - 1)[self._rank])
        payloads: list[bytes] = self._store.multi_get(self._get_round_keys(self._round_index))
        self._round_index += 1
        return payloads

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(RuntimeError):  # The store's host may already have exited.
            if self._replaced_key and error_type is None:
                self._store.set(self._replaced_key, "1")
            if self._rank == 0:
                self._store.delete_key(_WAITING_KEY)
        self._delete_last_round()

    def _delete_last_round(self) -> None:
        """Rank 0 may host the store, so it waits until the others have read the last round."""
        if self._round_index == 0:
            return
        key = f"{self._prefix}/finished"
        with suppress(RuntimeError, StartupError):
            self._store.add(key, 1)
            for _ in self._poll_until_timeout(list, 2.0) if self._rank == 0 else ():
                if self._store.add(key, 0) == self._size:
                    for used_key in (key, *self._get_round_keys(self._round_index - 1)):
                        self._store.delete_key(used_key)
                    break

    def _get_round_keys(self, round_index: int) -> list[str]:
        return [f"{self._prefix}/{round_index}/{rank}" for rank in range(self._size)]

    def _run_first_round(self, payload: bytes) -> None:
        rank_keys = [f"{self._namespace}/rank/{rank}" for rank in range(self._size)]
        self._check_not_replaced()
        self._store.set(rank_keys[self._rank], self._nonce)
        if self._rank == 0:
            self._store.set(_WAITING_KEY, "1")
        last_match_time = time.monotonic()
        for _ in self._poll_until_timeout(
            lambda: self._get_round_keys(0) if self._prefix else rank_keys, self._timeout
        ):
            if self._prefix and self._store.check(self._get_round_keys(0)):
                return
            self._check_not_replaced()
            if self._rank == 0 or self._may_share_token_with_rank_0(rank_keys[0]):
                last_match_time = time.monotonic()
            elif time.monotonic() - last_match_time > _STALE_KEY_SECONDS:
                raise StartupError(
                    f"ALLRAIL_TOKEN differs between rank {self._rank} and rank 0. Set the same"
                    " value on every rank",
                    peer=0,
                )
            if self._store.check([f"allrail/rejected/{self._nonce}"]):
                raise StartupError(self._store.get(f"allrail/rejected/{self._nonce}").decode())
            nonce_by_rank = {
                rank: self._store.get(rank_key).decode()
                for rank, rank_key in enumerate(rank_keys)
                if self._store.check([rank_key])
            }
            if nonce_by_rank[self._rank] != self._nonce:
                self._reject_duplicate_rank(list(nonce_by_rank.values()))
            prefix = f"allrail/{hashlib.sha256(repr(nonce_by_rank).encode()).hexdigest()[:32]}"
            if len(nonce_by_rank) == self._size and prefix != self._prefix:
                self._prefix = prefix
                self._store.set(self._get_round_keys(0)[self._rank], payload)

    def _check_not_replaced(self) -> None:
        if self._replaced_key and self._store.check([self._replaced_key]):
            raise StartupError("the other ranks have regrouped without this rank")

    def _may_share_token_with_rank_0(self, rank_0_key: str) -> bool:
        return bool(self._store.check([rank_0_key]) or not self._store.check([_WAITING_KEY]))

    def _reject_duplicate_rank(self, nonces: list[str]) -> None:
        message = (
            f"duplicate rank: two processes both claim rank {self._rank}. Give each its own rank, "
            "and groups that start at the same time a PrefixStore each"
        )
        for nonce in nonces:
            self._store.set(f"allrail/rejected/{nonce}", message)
        raise StartupError(message)

    def _poll_until_timeout(
        self, get_awaited_keys: Callable[[], list[str]], timeout: float
    ) -> Iterator[None]:
        """Yield until `timeout` expires, then raise. The store's own wait would ignore SIGINT."""
        start_time = time.monotonic()
        next_warning = 10.0
        while True:
            yield
            elapsed = time.monotonic() - start_time
            if elapsed >= min(timeout, next_warning):
                missing_ranks = [
                    rank
                    for rank, key in enumerate(get_awaited_keys())
                    if not self._store.check([key])
                ]
                missing_text = ", ".join(f"rank {rank}" for rank in missing_ranks)
                if elapsed >= timeout:
                    raise StartupError(
                        f"timed out after {timeout:g} s waiting for {missing_text} of"
                        f" {self._size}. See their logs, and check that all ranks have the same"
                        " size, store and ALLRAIL_TOKEN",
                        peer=missing_ranks[0] if missing_ranks else None,
                    )
                self._log.warning(
                    f"rank {self._rank} has waited {elapsed:.0f} s for {missing_text} to start"
                )
                next_warning *= 2
            time.sleep(min(0.0002 + elapsed / 8, 0.05))
