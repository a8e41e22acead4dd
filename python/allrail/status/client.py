"""Queries the ranks on this host, each of which gathers the reports of its whole group."""

import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from allrail.status.endpoint import Endpoint, GroupDescription, list_endpoints

_QUERY_TIMEOUT = 3  # Seconds. A rank waits for 1 s for a peer that does not respond.
_MAX_RESPONSE_BYTES = 16 << 20


# csrc/collective/rank_reports.cpp writes the next five types.
class Call(msgspec.Struct):
    operation: str
    sequence: int | None  # None for a send or a receive.
    description: str
    waits_for: list[int]  # Empty once the call has finished.


class LinkState(msgspec.Struct, array_like=True):
    peer: int
    rail: str
    state: str
    degraded: bool
    bytes_per_second: int
    bytes_sent: int
    failovers: int


class RankState(msgspec.Struct, array_like=True):
    pid: int
    pending_microseconds: int
    error: str | None
    straggler_wait_microseconds: list[int]
    links: list[LinkState]


class RankReport(msgspec.Struct):
    liveness: str
    sequence: int
    calls: list[Call]
    state: RankState | None  # None if the rank did not respond.


class GroupReport(msgspec.Struct):
    first_difference: str
    ranks: list[RankReport]


@dataclass
class Snapshot:
    """One query of one group. It has no `report` if no local rank responded."""

    description: GroupDescription | None = None
    report: GroupReport | None = None
    time: float = 0
    # By local rank: its state ("stopped", "no response" or "denied") and its process id.
    failed_queries: dict[int, tuple[str, int]] = field(default_factory=dict)


def take_snapshots(token: str | None, group_prefix: str = "") -> dict[str, Snapshot]:
    """Return a snapshot of each group that has a rank on this host, by group id."""
    endpoints_by_group: dict[str, list[Endpoint]] = {}
    for endpoint in list_endpoints():
        if endpoint.group_id.startswith(group_prefix):
            endpoints_by_group.setdefault(endpoint.group_id, []).append(endpoint)
    with ThreadPoolExecutor(32) as pool:
        snapshots = pool.map(lambda each: _query_group(each, token), endpoints_by_group.values())
        return {
            group_id: snapshot
            for group_id, snapshot in zip(endpoints_by_group, snapshots, strict=True)
            if snapshot.report or snapshot.failed_queries
        }


def _query_group(endpoints: list[Endpoint], token: str | None) -> Snapshot:
    snapshot = Snapshot()
    for endpoint in endpoints:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as connection:
            connection.settimeout(_QUERY_TIMEOUT)
            pid = 0
            try:
                connection.connect(endpoint.address)
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                pid, uid, _ = struct.unpack("iII", credentials)
                if _is_stopped(pid):
                    snapshot.failed_queries[endpoint.rank] = "stopped", pid
                elif not snapshot.report:
                    is_trusted = os.geteuid() in (uid, 0)
                    proof = b"" if is_trusted else endpoint.compute_token_proof(token)
                    if not _read_response(connection, proof, snapshot) and not is_trusted:
                        snapshot.failed_queries[endpoint.rank] = "denied", pid
            except ConnectionRefusedError:
                pass  # The group has closed since it was listed.
            except (OSError, msgspec.DecodeError):  # A timeout, or a full backlog.
                snapshot.failed_queries[endpoint.rank] = "no response", pid
    return snapshot


def _read_response(connection: socket.socket, proof: bytes, snapshot: Snapshot) -> bool:
    """Fill `snapshot`. Return False if the rank closes the connection without a response."""
    request_time = time.monotonic()
    response = bytearray()
    with suppress(ConnectionError):
        connection.sendall(proof)
        connection.shutdown(socket.SHUT_WR)
    with suppress(ConnectionError):
        while len(response) < _MAX_RESPONSE_BYTES and (chunk := connection.recv(1 << 16)):
            response += chunk
    if not response:
        return False
    first_line, _, body = response.decode(errors="replace").partition("\n")
    description = msgspec.json.decode(first_line, type=GroupDescription)
    report = msgspec.json.decode(body, type=GroupReport)
    size = len(description.hosts)
    if len(report.ranks) != size or any(
        len(rank.state.straggler_wait_microseconds) != size for rank in report.ranks if rank.state
    ):
        raise msgspec.DecodeError("the response has inconsistent rank counts")
    snapshot.description, snapshot.report, snapshot.time = description, report, request_time
    return True


def _is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False
