"""Mutual authentication of a reader and a source.

With a token, each side sends an HMAC of both sides' nonces, the reader first. The token is never
sent. Without one, they switch to a Unix socket and compare user IDs with SO_PEERCRED.
"""

import hmac
import os
import re
import secrets
import select
import socket
import struct
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Raw, Struct

from allrail import _core
from allrail.transfer.net.framing import FramedSocket, RejectedError, decode_message, poll_sockets

_Nonce = Annotated[bytes, Meta(min_length=32, max_length=32)]
_NO_TOKEN_MESSAGE = (
    "the source has no token, so it serves only its own user on its own host. Set ALLRAIL_TOKEN on"
    " both"
)

_MIN_TOKEN_LENGTH = 16
_MIN_DISTINCT_CHARACTERS = 6
_PLACEHOLDER = re.compile(
    r"^<.*>$|^\$[{(]?\w.*[})]$|^\$[A-Z_]+$|\{\{|\.\.\.|\u2026|placeholder"
    r"|(change|replace)[-_ ]?(me|this|with)|long[-_ ]random"
    r"|(^|[-_ ])(your|example|insert|todo)[-_ ]|(token|secret)[-_ ]?(goes[-_ ])?here",
    re.IGNORECASE,
)
_UID_COUNT = 2**32 - 1


class _Versioned(Struct):
    """Decodes in every protocol version, whatever other fields the challenge has."""

    version: int


class AuthChallenge(_Versioned):
    node_id: bytes  # Identifies a source that has several addresses.
    nonce: _Nonce
    requires_token: bool


class AuthResponse(Struct):
    nonce: _Nonce
    signature: _Nonce


def generate_token() -> str:
    return secrets.token_hex(32)


def find_token_weakness(token: str) -> str:
    """Returns why `token` can be guessed, or an empty string. It never quotes the token."""
    if len(token) < _MIN_TOKEN_LENGTH:
        return f"has fewer than {_MIN_TOKEN_LENGTH} characters"
    if _PLACEHOLDER.search(token):
        return "is a placeholder"
    if len(set(token)) < _MIN_DISTINCT_CHARACTERS or token in (token + token)[1:-1]:
        return "is repetitive"
    return ""


def _sign(token: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(os.fsencode(token), role + nonces, "sha256")


def _get_unix_address(challenge: AuthChallenge) -> str:
    return f"\0allrail-{challenge.nonce.hex()}"


def _is_own_user(channel: FramedSocket) -> bool:
    credentials = channel.raw_socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return bool(uid == os.geteuid() and (pid == os.getpid() or not _may_be_unmapped(uid)))


def _check_own_user(channel: FramedSocket) -> None:
    if not _is_own_user(channel):
        raise RejectedError(_NO_TOKEN_MESSAGE)


def _may_be_unmapped(uid: int) -> bool:
    """The kernel reports every user that this user namespace does not map as the overflow uid."""
    if uid != int(Path("/proc/sys/kernel/overflowuid").read_text()):
        return False
    return sum(map(int, Path("/proc/self/uid_map").read_text().split()[2::3])) < _UID_COUNT


def authenticate_reader(channel: FramedSocket, token: str | None, node_id: bytes) -> bytes:
    """The source's side. Returns the session key, which is empty without a token."""
    challenge = AuthChallenge(_core.PROTOCOL_VERSION, node_id, secrets.token_bytes(32), bool(token))
    if not token:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(_get_unix_address(challenge))
            listener.listen(1)
            channel.send(challenge)
            if listener.fileno() not in poll_sockets(
                [listener, channel.raw_socket], select.POLLIN, channel.timeout
            ):
                raise RejectedError(_NO_TOKEN_MESSAGE)
            channel.replace_socket(listener.accept()[0])
        _check_own_user(channel)
        return b""
    channel.send(challenge)
    response = channel.receive(AuthResponse)
    nonces = challenge.nonce + response.nonce
    if not hmac.compare_digest(response.signature, _sign(token, b"reader", nonces)):
        raise RejectedError("the tokens differ. Give both the same ALLRAIL_TOKEN")
    channel.send(_sign(token, b"source", nonces))
    return _sign(token, b"secret", nonces)


def authenticate_source(channel: FramedSocket, token: str | None) -> tuple[bytes, bytes]:
    """The reader's side. Returns the source's node ID and the session key."""
    encoded = bytes(channel.receive(Raw))
    if (version := decode_message(encoded, _Versioned).version) != _core.PROTOCOL_VERSION:
        raise RejectedError(
            f"the source uses protocol {version}, not {_core.PROTOCOL_VERSION}. Install"
            " the same allrail version on both hosts"
        )
    challenge = decode_message(encoded, AuthChallenge)
    if not challenge.requires_token:
        try:
            # Keeps the TCP connection open, since the source treats EOF on it as a failure.
            with channel.raw_socket.dup():
                channel.connect(socket.AF_UNIX, _get_unix_address(challenge))
        except RejectedError:
            raise RejectedError(_NO_TOKEN_MESSAGE) from None
        _check_own_user(channel)
        return challenge.node_id, b""
    if not token:
        raise RejectedError("the source requires a token. Set ALLRAIL_TOKEN to the source's value")
    nonce = secrets.token_bytes(32)
    nonces = challenge.nonce + nonce
    channel.send(AuthResponse(nonce, _sign(token, b"reader", nonces)))
    if not hmac.compare_digest(channel.receive(bytes), _sign(token, b"source", nonces)):
        raise RejectedError("the source failed authentication: its HMAC is wrong")
    return challenge.node_id, _sign(token, b"secret", nonces)
