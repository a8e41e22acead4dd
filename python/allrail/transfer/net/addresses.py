"""Parses and resolves the addresses of sources."""

import re
import socket
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from allrail.config import normalize_value
from allrail.errors import ArgumentError
from allrail.transfer.lifecycle import run_in_threads
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.net.registry import MAX_SOURCE_COUNT, SourceRegistry, is_torch_store

DEFAULT_PORT = 7400


class Candidate(NamedTuple):
    name: str  # As given, or the numeric address if the name resolves to several.
    family: int
    address: Any
    # The publication to request, if not the target's identity.
    shard: Identity | None = None


def split_address(text: object, port: int = DEFAULT_PORT) -> tuple[str, int]:
    """Accepts host:port, host, :port, [IPv6]:port and a bare IPv6 address."""
    text = normalize_value(text).removeprefix("tcp://").rstrip("/")
    match = re.fullmatch(r"(?:\[([^]\s]+)]|([^\s:/\[\]]*))(?::([0-9]{1,5}))?", text)
    if not match and re.fullmatch(r"[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*", text):
        return text, port
    if not text or not match or int(match[3] or 0) > 65535 or text.isdecimal():
        raise ValueError(f"expected host:port, such as spark-1:{DEFAULT_PORT}")
    return match[1] or match[2], int(match[3] or port)


def get_default_listen_address(token: str | None) -> str:
    return f"{'' if token else '127.0.0.1'}:{DEFAULT_PORT}"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_sources(sources: Any, identity: Identity) -> list[str]:
    """`sources` is a list, a string of comma- or space-separated addresses, or a torch store."""
    if is_torch_store(sources):
        return SourceRegistry(sources, identity).list_addresses()
    is_collection = isinstance(sources, Iterable) and not isinstance(sources, str)
    entries = list(sources) if is_collection else [sources]
    if not all(isinstance(entry, str) for entry in entries):
        raise ArgumentError("sources must be addresses such as 'spark-1:7400', or a torch store")
    parts = (normalize_value(part) for entry in entries for part in re.split(r"[,;\s]+", entry))
    names = list(dict.fromkeys(filter(None, parts)))
    if len(names) > MAX_SOURCE_COUNT:
        raise ArgumentError(f"{len(names)} sources were given, and the limit is {MAX_SOURCE_COUNT}")
    for name in names:
        try:
            split_address(name)
        except ValueError as error:
            raise ArgumentError(f"source {name!r}: {error}") from None
    return names


def resolve_sources(names: list[str], rejected: dict[str, str]) -> list[Candidate]:
    """Resolves `names` concurrently, and records each failure in `rejected`."""

    def resolve_name(name: str) -> list[Candidate]:
        try:
            host, port = split_address(name)
            records = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM)
        except (OSError, ValueError) as error:
            rejected[name] = f"unreachable: {getattr(error, 'strerror', error)}"
            return []
        families = {record[4]: record[0] for record in records}
        return [
            Candidate(
                name if len(families) == 1 else join_address(str(address[0]), port), family, address
            )
            for address, family in families.items()
        ]

    def store_candidates(name: str) -> None:
        candidates[name] = resolve_name(name)

    candidates: dict[str, list[Candidate]] = {}
    run_in_threads("allrail-resolve", (partial(store_candidates, name) for name in names))
    return [candidate for name in names for candidate in candidates[name]][:MAX_SOURCE_COUNT]
