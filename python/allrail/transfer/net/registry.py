"""A list of sources in a torch store."""

import hashlib
import random
from collections.abc import Callable
from typing import Any

from allrail.transfer.manifest.identity import Identity

MAX_SOURCE_COUNT = 256


def is_torch_store(value: object) -> bool:
    return hasattr(value, "compare_set")


class SourceRegistry:
    """One key of a torch store, which lists the nodes that publish one shard of a model.

    The list may be stale: the entries of crashed nodes stay until newer entries evict them.
    """

    def __init__(self, store: Any, identity: Identity) -> None:
        shard = ascii((identity.model, identity.kind, identity.rank, identity.size))
        self._store = store
        self._key = f"allrail/sources/{hashlib.sha256(shard.encode()).hexdigest()[:32]}"

    def list_addresses(self) -> list[str]:
        """The order is random, which balances readers across the sources."""
        addresses = list(dict.fromkeys(self._read_value().split()))[-MAX_SOURCE_COUNT:]
        random.shuffle(addresses)
        return addresses

    def add_addresses(self, addresses: list[str]) -> None:
        self._update_entries(lambda entries: (entries + addresses)[-MAX_SOURCE_COUNT:])

    def remove_addresses(self, addresses: list[str]) -> None:
        """Removes one entry for each address, since a node may publish several revisions."""

        def remove_entries(entries: list[str]) -> list[str]:
            for address in set(addresses) & set(entries):
                entries.remove(address)
            return entries

        self._update_entries(remove_entries)

    def _read_value(self) -> str:
        exists = self._store.check([self._key])
        return self._store.get(self._key).decode(errors="replace") if exists else ""

    def _update_entries(self, transform: Callable[[list[str]], list[str]]) -> None:
        while True:
            old = self._read_value()
            new = " ".join(transform(old.split())) + " "  # compare_set treats "" as a missing key.
            if self._store.compare_set(self._key, old, new) == new.encode():
                return
