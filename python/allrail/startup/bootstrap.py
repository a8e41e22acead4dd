"""The all-gather rounds of start-up. An error on one rank is raised on every rank."""

import os
from collections.abc import Callable, Sequence

import msgspec

from allrail import _core
from allrail.errors import AllrailError, ConfigError, StartupError

Exchange = Callable[[bytes], Sequence[bytes]]


class _Envelope(msgspec.Struct):
    """Every protocol version must be able to decode this, so its fields never change."""

    version: int
    rank: int
    size: int
    host: str
    error: str
    body: bytes


class Bootstrap:
    def __init__(self, rank: int, size: int, exchange: Exchange) -> None:
        self.rank = rank
        self.size = size
        self._exchange = exchange

    def gather_results[T](self, function: Callable[[], T], result_type: type[T]) -> list[T]:
        """Call `function` and return every rank's result. If it fails on any rank, all raise."""
        try:
            body = msgspec.msgpack.encode(function())
        except Exception as error:
            is_allrail_error = isinstance(error, AllrailError)
            envelopes = self._exchange_envelopes(
                str(error) if is_allrail_error else f"{type(error).__name__}: {error}", b""
            )
            if isinstance(error, ConfigError):
                raise
            raise self._make_first_error(envelopes) from (None if is_allrail_error else error)
        envelopes = self._exchange_envelopes("", body)
        if any(envelope.error for envelope in envelopes):
            raise self._make_first_error(envelopes)
        return [msgspec.msgpack.decode(envelope.body, type=result_type) for envelope in envelopes]

    def _make_first_error(self, envelopes: list[_Envelope]) -> StartupError:
        failed = next(envelope for envelope in envelopes if envelope.error)
        peer = None if failed.rank == self.rank else failed.rank
        return StartupError(f"rank {failed.rank} ({failed.host}): {failed.error}", peer=peer)

    def _exchange_envelopes(self, error: str, body: bytes) -> list[_Envelope]:
        local_envelope = _Envelope(
            _core.PROTOCOL_VERSION, self.rank, self.size, os.uname().nodename, error, body
        )
        try:
            payloads = self._exchange(msgspec.msgpack.encode(local_envelope))
            envelopes = [msgspec.msgpack.decode(payload, type=_Envelope) for payload in payloads]
        except AllrailError:
            raise
        except Exception as cause:
            raise StartupError(
                f"the exchange between ranks failed: {cause}. See the other ranks' logs"
            ) from cause
        envelopes.sort(key=lambda envelope: envelope.rank)
        for field, fix in (
            ("version", "Install the same allrail version on every host"),
            ("size", "Pass the same size on every rank"),
        ):
            if len({getattr(envelope, field) for envelope in envelopes}) > 1:
                values = ", ".join(
                    f"rank {envelope.rank} ({envelope.host}) has {getattr(envelope, field)}"
                    for envelope in envelopes
                )
                raise StartupError(f"the ranks disagree on the {field}: {values}. {fix}")
        if (ranks := [envelope.rank for envelope in envelopes]) != list(range(self.size)):
            raise StartupError(
                f"the exchange returned ranks {ranks}, but a group of {self.size} needs each of 0"
                f" to {self.size - 1} once. Look for a duplicate rank"
            )
        return envelopes
