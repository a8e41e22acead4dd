"""Typed, size-limited frames on the handshake socket of a reader and a source."""

import errno
import os
import select
import socket
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import msgspec

from allrail.errors import AllrailError
from allrail.transfer.lifecycle import make_lock, running_thread

DEFAULT_MAX_FRAME_BYTES = 32 << 10  # Manifests and start-up messages have larger limits.
_MESSAGE_FRAME, _REJECTION_FRAME = b"\x00", b"\x01"
_KEEPALIVE_HEADER = b"\x02" + bytes(4)
_KEEPALIVE_INTERVAL = 0.1  # Seconds. The peer's timeout is unknown.


class RejectedError(AllrailError):
    """The peer rejected this side, or the handshake with it failed."""


class FramedSocket:
    """A frame is a type byte, a 4-byte length and MessagePack. Failures raise RejectedError."""

    def __init__(self, timeout: float, connected_socket: socket.socket | None = None) -> None:
        self.timeout = timeout
        self._socket = connected_socket
        self._lock = make_lock()
        self._is_aborted = False

    @property
    def raw_socket(self) -> socket.socket:
        assert self._socket
        self._socket.settimeout(self.timeout)
        return self._socket

    def replace_socket(self, new_socket: socket.socket) -> None:
        with self._lock:
            old_socket, self._socket = self._socket, new_socket
            if self._is_aborted:
                raise RejectedError("the connection was aborted")
        if old_socket:
            old_socket.close()

    def detach(self) -> int:
        """Releases ownership of the socket, and returns its non-blocking descriptor."""
        with self._lock:
            assert self._socket
            self._socket.setblocking(False)
            return self._socket.detach()

    def connect(self, family: int, address: Any) -> None:
        try:
            self.replace_socket(new_socket := socket.socket(family))
            new_socket.setblocking(False)
            with self._lock:  # `abort` cannot interrupt a connect that has not started.
                error_code = errno.ECANCELED if self._is_aborted else new_socket.connect_ex(address)
            if error_code == errno.EINPROGRESS:
                is_ready = poll_sockets([new_socket], select.POLLOUT, self.timeout)
                error_code = (
                    new_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                    if is_ready
                    else errno.ETIMEDOUT
                )
            if not error_code and family != socket.AF_UNIX:
                new_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError as error:
            error_code = error.errno or errno.EIO
        if error_code:
            raise RejectedError(f"unreachable: {os.strerror(error_code)}")

    def send(self, message: object, frame_type: bytes = _MESSAGE_FRAME) -> None:
        body = msgspec.msgpack.encode(message)
        frame = memoryview(frame_type + len(body).to_bytes(4) + body)
        try:
            while frame:  # With sendall, the timeout would apply to the whole frame.
                frame = frame[self.raw_socket.send(frame) :]
        except OSError as error:
            raise self._convert_error(error) from None

    def send_rejection(self, reason: str) -> None:
        with suppress(RejectedError):
            self.send(reason[: DEFAULT_MAX_FRAME_BYTES // 8], _REJECTION_FRAME)

    def sending_keepalives(self) -> AbstractContextManager[None]:
        """Restarts the peer's timeout while the block prepares a response. It must not send."""

        def send_until_stopped(stop_event: threading.Event) -> None:
            with suppress(OSError):
                while not stop_event.wait(_KEEPALIVE_INTERVAL):
                    self.raw_socket.sendall(_KEEPALIVE_HEADER)

        return running_thread("allrail-keepalive", send_until_stopped)

    def receive[T](self, message_type: type[T], max_bytes: int = DEFAULT_MAX_FRAME_BYTES) -> T:
        while (header := self._read_exactly(5)) == _KEEPALIVE_HEADER:
            pass
        size = int.from_bytes(header[1:])
        if header[:1] not in (_MESSAGE_FRAME, _REJECTION_FRAME):
            raise RejectedError("the peer does not use allrail's protocol")
        if size > max_bytes:
            raise RejectedError(
                f"the peer sent a frame of {size} bytes, and the limit is {max_bytes}"
            )
        body = self._read_exactly(size)
        if header[:1] == _REJECTION_FRAME:
            raise RejectedError(decode_message(body, str))
        return decode_message(body, message_type)

    def abort(self) -> None:
        """Interrupts current and future blocking calls. Thread-safe."""
        with self._lock, suppress(OSError):
            self._is_aborted = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            if self._socket:
                self._socket.close()

    def _read_exactly(self, size: int) -> bytearray:
        """Allocates as data arrives, since the peer's `size` is untrusted."""
        data = bytearray()
        try:
            while len(data) < size:
                if not (chunk := self.raw_socket.recv(min(size - len(data), 1 << 20))):
                    raise RejectedError("the peer closed the connection")
                data += chunk
        except OSError as error:
            raise self._convert_error(error) from None
        return data

    def _convert_error(self, error: OSError) -> RejectedError:
        if isinstance(error, TimeoutError):
            return RejectedError(f"the peer did not respond within {self.timeout:g} s")
        return RejectedError(f"the connection failed: {error.strerror}")


def poll_sockets(sockets: Iterable[socket.socket], events: int, timeout: float) -> set[int]:
    """Returns the descriptors that become ready within `timeout` seconds."""
    poller = select.poll()
    for each in sockets:
        poller.register(each, events)
    return {descriptor for descriptor, _ in poller.poll(min(timeout, 3600) * 1000)}


def decode_message[T](body: bytes | bytearray, message_type: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(body, type=message_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RejectedError(f"the peer sent a malformed message: {error}") from None
