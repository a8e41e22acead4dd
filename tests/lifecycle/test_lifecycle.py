"""Threads, forks, limits and leaks."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from allrail import AllrailError, ArgumentError, Config, Group, PeerError, StartupError, _core
from harness.load import count_resources
from harness.ranks import spawn_local_ranks
from harness.reference import check_all_reduce


def run_in_threads(size, function, **settings):
    """Return each rank's `function(group)`, in a group whose ranks are threads of this process."""
    barrier, payloads = threading.Barrier(size), [b""] * size

    def run_rank(rank):
        def exchange(payload):
            payloads[rank] = payload
            barrier.wait()
            replies = list(payloads)
            barrier.wait()
            return replies

        with Group(rank, size, exchange, config=Config(**settings)) as group:
            return function(group)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run_rank, range(size)))


def test_groups_with_different_settings_share_a_process():
    def run_calls(group):
        for index in range(300):
            assert group.all_reduce(np.full(5000, index))[-1] == index * group.size
        return group.stats()["links"][0]["transport"]

    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(run_in_threads, size, run_calls, transport=name)
            for size, name in [(2, "shm"), (3, "tcp"), (2, "tcp")]
        ]
        assert [future.result() for future in futures] == [["shm"] * 2, ["tcp"] * 3, ["tcp"] * 2]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_tagged_messages_complete_out_of_order_during_a_pending_collective(transport):
    def run_calls(group):
        peer = 1 - group.rank
        sent = {tag: np.arange(tag * 300_000) + group.rank for tag in range(4)}
        with ThreadPoolExecutor(8) as pool:
            sends = [pool.submit(group.send, x, peer, tag) for tag, x in sent.items()]
            # Rank 0 waits in the barrier during the transfers. Rank 1 enters it afterwards.
            barrier = pool.submit(group.barrier) if group.rank == 0 else None
            for tag in reversed(sent):
                assert (
                    group.recv(np.zeros_like(sent[tag]), peer, tag) == sent[tag] - group.rank + peer
                ).all()
            barrier.result() if barrier else group.barrier()
        return [future.result() for future in sends]

    assert run_in_threads(2, run_calls, transport=transport) == [[None] * 4] * 2


def test_concurrent_collectives_on_one_group_are_rejected():
    rejected = threading.Event()

    def run_calls(group):
        if group.rank == 1:
            rejected.wait()
            return group.barrier()
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(group.barrier)
            while group.stats()["collectives"] == 0:
                time.sleep(0.01)
            with pytest.raises(ArgumentError, match="another collective is in progress"):
                group.barrier()
            rejected.set()
            return first.result()

    assert run_in_threads(2, run_calls) == [None, None]


def test_stats_contain_the_documented_fields():
    def run_calls(group):
        group.all_reduce(np.ones(1000, np.float32))
        return json.loads(json.dumps(group.stats()))

    stats = run_in_threads(2, run_calls, transport="tcp")[0]
    assert (stats["rank"], stats["size"], stats["collectives"]) == (0, 2, 1)
    expected = {"peer": 1, "rail": "lo", "transport": "tcp", "bytes_sent": 4056, "failovers": 0}
    assert stats["links"][0].items() >= expected.items()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_no_resources_leak_while_closed_groups_and_errors_are_referenced(transport):
    def run_cycles(ctx):
        ctx.start_group(transport=transport).close()
        before, references = count_resources(), []
        for _ in range(10):
            references.append(ctx.start_group(transport=transport))
            assert count_resources() > before
            check_all_reduce(ctx)
            ctx.group.close()
            ctx.group.close()
        exchange = ctx.exchange
        for round_count in range(7):  # Fail start-up in each of its exchange rounds.
            exchanges = iter([exchange] * round_count)
            ctx.exchange = lambda payload, exchanges=exchanges: next(exchanges)(payload)
            with pytest.raises(StartupError) as raised:
                ctx.start_group(transport=transport)
            references.append(raised.value)
        return before, count_resources()

    with spawn_local_ranks(2) as ranks:
        for before, after in ranks.run(run_cycles):
            assert after == before


def test_forked_child_cannot_use_the_group_or_mask_the_parents_death():
    def fork_and_call(ctx):
        if (child_pid := os.fork()) == 0:
            try:
                ctx.group.barrier()
            except AllrailError as error:
                ctx.group.close()
                os._exit(7 if "forked" in str(error) else 1)
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])

    def fork_and_sleep(ctx):
        if (child_pid := os.fork()) == 0:
            ctx.connection.close()
            time.sleep(60)
            os._exit(0)
        return child_pid

    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport="tcp", peer_timeout=30)
        assert ranks.run(fork_and_call) == [7, 7]
        ranks.run(check_all_reduce)
        (child_pid,) = ranks.run(fork_and_sleep, on=[1])
        try:
            ranks.processes[1].kill()
            (error,) = ranks.try_run(lambda ctx: ctx.group.barrier(), on=[0])
        finally:
            os.kill(child_pid, signal.SIGKILL)
        assert isinstance(error, PeerError)
        assert "rank 1 died" in str(error)


def test_exit_is_clean_while_a_daemon_thread_waits_in_a_collective():
    script = """
import queue, sys, threading, time, allrail
queues = [queue.Queue(), queue.Queue()]
groups = {}
def start_group(rank):
    def exchange(payload):
        queues[1 - rank].put(payload)
        return [payload, queues[rank].get()]
    return allrail.Group(rank, 2, exchange)
def wait_forever():
    try:
        groups[1] = start_group(1)
        groups[1].barrier()
    except allrail.AllrailError:
        pass
threading.Thread(target=wait_forever, daemon=True).start()
groups[0] = start_group(0)
while 1 not in groups or not groups[1].stats()["collectives"]:
    time.sleep(0.01)
print("torch" in sys.modules)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (process.returncode, process.stdout) == (0, "False\n"), process.stderr


def test_group_of_64_ranks():
    with spawn_local_ranks(64) as ranks:
        assert [len(stats["links"]) for stats in ranks.start_group(peer_timeout=60)] == [63] * 64
        ranks.run(check_all_reduce, 5003)
        assert all(
            gathered == list(range(64))
            for gathered in ranks.run(lambda ctx: ctx.group.all_gather(np.array(ctx.rank)).tolist())
        )


@pytest.mark.parametrize("transport_type", _core.TransportType.__members__.values())
def test_arena_size_is_bounded(transport_type):
    assert all(
        _core.Layout(size, transport_type, True).arena_size <= 64 << 20 for size in range(3, 9)
    )
    assert all(
        _core.Layout(size, transport_type, False).arena_size <= 64 << 20 for size in range(1, 17)
    )
    assert all(
        _core.Layout(size, transport_type, False).arena_size <= 160 << 20 for size in range(17, 65)
    )
