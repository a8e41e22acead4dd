"""The rendezvous of `--rank` and `--address`."""

import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from allrail import StartupError
from allrail.cli import rendezvous

TIMEOUT = 60


@pytest.fixture
def start_rank(monkeypatch):
    """Return a function that starts a rank, whose future yields its payloads or its error."""
    server = socket.create_server(("127.0.0.1", 0))
    address = server.getsockname()
    monkeypatch.setattr(rendezvous, "open_listener", lambda host, port: server)

    def run_rank(rank, size, timeout, token):
        try:
            with rendezvous.open_rendezvous(rank, size, *address, timeout, token) as exchange:
                return exchange(bytes([rank]))
        except StartupError as error:
            return str(error)

    with server, ThreadPoolExecutor(8) as executor:
        yield lambda rank, size, timeout=TIMEOUT, token=None: executor.submit(
            run_rank, rank, size, timeout, token
        )


def test_every_rank_names_the_missing_ranks(start_rank):
    for future in [start_rank(2, 4), start_rank(0, 4, timeout=1)]:
        assert "rank 1, rank 3 of 4 did not join (rank 0 timed out after 1 s)" in future.result()


def test_rank_that_times_out_names_the_missing_rank_and_can_rejoin(start_rank):
    first = start_rank(0, 3)
    assert "rank 2 of 3 did not join" in start_rank(1, 3, timeout=1).result()
    for future in [first, start_rank(1, 3), start_rank(2, 3)]:
        assert future.result() == [b"\0", b"\1", b"\2"]


def test_invalid_ranks_are_rejected_while_rank_0_waits(start_rank):
    token = "shared-token"
    first = start_rank(0, 3, token=token)
    assert "rank 1 has --size 2, but rank 0 has 3" in start_rank(1, 2, token=token).result()
    assert "only one of rank 0 and rank 1 has ALLRAIL_TOKEN" in start_rank(1, 3).result()
    assert "rendezvous at" in start_rank(1, 3, token="other-token").result()
    duplicates = as_completed([start_rank(2, 3, token=token) for _ in range(2)])
    assert "two processes have --rank 2" in next(duplicates).result()
    for future in [start_rank(1, 3, token=token), first, next(duplicates)]:
        assert future.result() == [b"\0", b"\1", b"\2"]


def test_rank_0_reports_why_a_client_was_rejected(start_rank):
    _, first = start_rank(1, 3), start_rank(0, 2, timeout=1)
    assert "a client was rejected: rank 1 has --size 3, but rank 0 has 2" in first.result()
