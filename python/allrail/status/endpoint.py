"""The socket on which a rank responds to `allrail status`.

Its name is in the abstract Unix namespace, so it is reachable only from the rank's network
namespace, and disappears with the process.
"""

import hashlib
import hmac
import os
import re
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from allrail import _core

_NAME_PATTERN = re.compile(r" @allrail-status-([0-9a-f]{16})-(\d{1,2})$", re.MULTILINE)


class Endpoint(NamedTuple):
    group_id: str
    rank: int

    @property
    def address(self) -> bytes:
        return f"\0allrail-status-{self.group_id}-{self.rank}".encode()

    def compute_token_proof(self, token: str | None) -> bytes:
        """The proof is valid for this endpoint only, so another listener cannot replay it."""
        return hmac.digest(os.fsencode(token), self.address, hashlib.sha256) if token else b""


class GroupDescription(msgspec.Struct):
    """The first line of a response."""

    program: str
    device: str
    hosts: list[str]  # Indexed by rank.


def start_status_server(
    group: _core.NativeGroup, endpoint: Endpoint, device: str, hosts: list[str], token: str | None
) -> None:
    # The arguments are omitted, since they may contain secrets.
    program = Path(sys.argv[0]).name if sys.argv else ""
    description = GroupDescription(program.encode(errors="replace").decode(), device, hosts)
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind(endpoint.address)
        listener.listen()
        proof = endpoint.compute_token_proof(token)
        _core.start_status_server(group, listener.detach(), proof, msgspec.json.encode(description))


def list_endpoints() -> list[Endpoint]:
    table = Path("/proc/thread-self/net/unix").read_text(errors="replace")
    return sorted({Endpoint(name[1], int(name[2])) for name in _NAME_PATTERN.finditer(table)})
