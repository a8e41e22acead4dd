"""Rendezvous at rank 0's address for manually started ranks. It does not need torch.

After the handshake, a client sends its rank and size. Rank 0 then sends the list of missing ranks
whenever a rank joins, so every rank can name them on a timeout. An empty list ends the rendezvous.
"""

import select
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from allrail.errors import Diagnosis, StartupError
from allrail.rendezvous.tcp_store import open_listener
from allrail.startup.bootstrap import Exchange
from allrail.transfer.net.auth import authenticate_reader, authenticate_source
from allrail.transfer.net.framing import FramedSocket, RejectedError, poll_sockets

_MAX_MESSAGE_BYTES = 64 << 20
# Handshakes run one at a time, so a silent client delays the others by this many seconds.
_HANDSHAKE_TIMEOUT = 2.0
_MAX_REASON_LENGTH = 200  # An unauthenticated client can supply the text.
_FIX = "Run the command on every host, with rank 0's address and the same --size and ALLRAIL_TOKEN"


class _Rendezvous:
    def __init__(
        self, rank: int, size: int, host: str, port: int, timeout: float, token: str | None
    ) -> None:
        self._rank = rank
        self._size = size
        self._address = host, port
        self._timeout = timeout
        self._token = token
        self._deadline = time.monotonic() + timeout
        self._connections: dict[int, FramedSocket] = {}  # By the peer's rank.

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def join(self) -> None:
        try:
            if self._rank == 0:
                self._accept_ranks()
            else:
                self._join_rank_0()
        except OSError as error:
            raise self._make_error(str(error)) from None
        for connection in self._connections.values():
            connection.timeout = self._timeout

    def exchange(self, payload: bytes) -> list[bytes]:
        peer = 0
        try:
            if self._rank != 0:
                self._connections[0].send(payload)
                return self._connections[0].receive(list[bytes], _MAX_MESSAGE_BYTES)
            payloads = [payload]
            for peer in range(1, self._size):
                payloads.append(self._connections[peer].receive(bytes, _MAX_MESSAGE_BYTES))
            for peer in range(1, self._size):
                self._connections[peer].send(payloads)
            return payloads
        except RejectedError as error:
            message = f"start-up failed while waiting for rank {peer}: {error}"
            if self._rank == 0:
                self._send_rejections(f"it lost rank {peer}: {error}")
            raise StartupError(message, peer=peer) from None

    def _make_error(self, cause: str, missing_ranks: list[int] | None = None) -> StartupError:
        if missing_ranks:
            names = ", ".join(f"rank {rank}" for rank in missing_ranks)
            cause = f"{names} of {self._size} did not join ({cause})"
        host, port = self._address
        return StartupError(
            Diagnosis(f"rendezvous at {host}:{port} failed: {cause}", _FIX),
            peer=missing_ranks[0] if missing_ranks else None,
        )

    def _get_remaining_seconds(self) -> float:
        if (remaining := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        return remaining

    def _send_rejections(self, reason: str) -> None:
        for connection in self._connections.values():
            connection.timeout = _HANDSHAKE_TIMEOUT
            connection.send_rejection(reason)

    def _accept_ranks(self) -> None:
        last_rejection = ""
        with open_listener(*self._address) as server:
            while self._announce_missing_ranks():
                try:
                    server.settimeout(self._get_remaining_seconds())
                    self._accept_rank(FramedSocket(_HANDSHAKE_TIMEOUT, server.accept()[0]))
                except RejectedError as error:
                    last_rejection = f"; a client was rejected: {str(error)[:_MAX_REASON_LENGTH]}"
                except TimeoutError:
                    missing_ranks = self._announce_missing_ranks()
                    cause = f"rank 0 timed out after {self._timeout:g} s{last_rejection}"
                    self._send_rejections(cause)
                    raise self._make_error(cause, missing_ranks) from None

    def _remove_closed_connections(self) -> None:
        """A waiting rank sends nothing, so a readable socket was closed. Its rank may rejoin."""
        for rank, connection in list(self._connections.items()):
            if poll_sockets([connection.raw_socket], select.POLLIN, 0):
                self._connections.pop(rank).close()

    def _announce_missing_ranks(self) -> list[int]:
        self._remove_closed_connections()
        missing_ranks = [rank for rank in range(1, self._size) if rank not in self._connections]
        for connection in self._connections.values():
            with suppress(RejectedError):  # The next poll or exchange detects the failure.
                connection.send(missing_ranks)
        return missing_ranks

    def _accept_rank(self, connection: FramedSocket) -> None:
        try:
            connection.send(bool(self._token))
            connection.receive(bool)
            if self._token:
                authenticate_reader(connection, self._token, b"")
            rank, size = connection.receive(tuple[int, int])
            if size != self._size or not 0 < rank < size:
                raise RejectedError(f"rank {rank} has --size {size}, but rank 0 has {self._size}")
            self._remove_closed_connections()
            if rank in self._connections:
                raise RejectedError(f"duplicate rank: two processes have --rank {rank}")
        except RejectedError as error:
            connection.send_rejection(str(error))
            connection.close()
            raise
        self._connections[rank] = connection

    def _connect_to_rank_0(self) -> FramedSocket:
        while True:
            try:
                remaining = self._get_remaining_seconds()
                return FramedSocket(
                    self._timeout, socket.create_connection(self._address, remaining)
                )
            except OSError as error:
                # A refusal means that rank 0 is not listening yet.
                is_refused = isinstance(error, ConnectionRefusedError)
                if not is_refused or time.monotonic() + 0.1 >= self._deadline:
                    raise self._make_error(f"timeout {self._timeout:g} s: {error}", [0]) from None
            time.sleep(0.1)

    def _join_rank_0(self) -> None:
        connection = self._connections[0] = self._connect_to_rank_0()
        missing_ranks: list[int] = []
        try:
            if connection.receive(bool) != bool(self._token):
                raise RejectedError(f"only one of rank 0 and rank {self._rank} has ALLRAIL_TOKEN")
            connection.send(True)
            if self._token:
                authenticate_source(connection, self._token)
            connection.send((self._rank, self._size))
            while missing_ranks := connection.receive(list[int]):
                pass
        except RejectedError as error:
            connection.send_rejection(str(error))
            raise self._make_error(str(error), missing_ranks) from None


@contextmanager
def open_rendezvous(
    rank: int, size: int, host: str, port: int, timeout: float, token: str | None
) -> Iterator[Exchange]:
    with closing(_Rendezvous(rank, size, host, port, timeout, token)) as rendezvous:
        rendezvous.join()
        yield rendezvous.exchange
