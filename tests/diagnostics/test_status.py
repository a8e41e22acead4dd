"""`allrail status`, run as an operator would, against real groups."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from click.testing import CliRunner

from allrail.cli import main
from allrail.status.endpoint import list_endpoints
from harness import load


def run_status(ctx, *arguments, token=None):
    arguments = ["status", "--interval", "0.3", *arguments]
    result = CliRunner().invoke(
        main, arguments, env={"ALLRAIL_TOKEN": token}, catch_exceptions=False
    )
    return json.loads(result.stdout)["groups"] if "--json" in arguments else result


def wait_for_finding(ctx, kind, **fields):
    """Return the only group's status, once it has a matching finding."""
    deadline = time.monotonic() + 30
    while True:
        (group,) = run_status(ctx, "--json")
        if any((fields | {"kind": kind}).items() <= each.items() for each in group["findings"]):
            return group
        assert time.monotonic() < deadline, group["findings"]


def get_findings(group, kind):
    return {each["rank"]: each["message"] for each in group["findings"] if each["kind"] == kind}


def start_thread(ctx, function):
    ctx.thread = threading.Thread(target=function, args=(ctx,), daemon=True)
    ctx.thread.start()


def run_until_stopped(ctx):
    while not ctx.group.all_reduce(np.full((2, 3), ctx.is_stopping, np.int32)).any():
        time.sleep(0.02 * (ctx.rank == 2))


def test_status_identifies_each_fault_on_three_hosts(network):
    ranks = network.add_rails(2, 3).spawn_ranks(range(3))
    shells = network.spawn_ranks(range(3))
    ranks.start_group(transport="tcp", peer_timeout=60)

    # Rank 2 is 20 ms late.
    ranks.run(lambda ctx: setattr(ctx, "is_stopping", False))
    ranks.run(start_thread, run_until_stopped)
    (group,) = shells.run(lambda ctx: wait_for_finding(ctx, "straggler", rank=2), on=[0])
    assert [rank["pid"] for rank in group["ranks"]] == [each.pid for each in ranks.processes]
    assert {(link["peer"], link["rail"]) for link in group["ranks"][1]["links"]} == {
        (peer, rail) for peer in (0, 2) for rail in ("rail0", "rail1")
    }
    assert all(link["bytes_per_second"] for link in group["ranks"][1]["links"])
    assert any(link["sent_bytes_per_second"] for link in group["ranks"][1]["links"])

    # Rank 1 is frozen. Its own host shows that too.
    os.kill(ranks.processes[1].pid, signal.SIGSTOP)
    remote, local = shells.run(lambda ctx: wait_for_finding(ctx, "lost", rank=1), on=[0, 1])
    assert [rank["state"] for rank in remote["ranks"]] == ["running", "no response", "running"]
    assert remote["ranks"][0]["waits_for"] == [1]
    assert [(rank["rank"], rank["state"]) for rank in local["ranks"]] == [(1, "stopped")]
    os.kill(ranks.processes[1].pid, signal.SIGCONT)
    ranks.run(lambda ctx: (setattr(ctx, "is_stopping", True), ctx.thread.join()))

    # Rank 1 is blocked in another call.
    def run_different_calls(ctx):
        if ctx.rank == 1:
            ctx.group.recv(np.zeros((5, 2), np.float32), 2, tag=7)
        ctx.group.all_reduce(np.zeros((3, 4), np.float32))

    ranks.run(start_thread, run_different_calls)
    (group,) = shells.run(lambda ctx: wait_for_finding(ctx, "blocking", rank=1), on=[2])
    assert list(get_findings(group, "blocking")) == [1]
    assert (
        "recv(10 x float32, tag=7) of shape (5, 2) from rank 2"
        in get_findings(group, "blocking")[1]
    )
    (call,) = group["ranks"][0]["pending_calls"]
    assert (call["operation"], call["sequence"]) == (
        "all_reduce",
        group["ranks"][1]["sequence"] + 1,
    )
    assert [rank["waits_for"] for rank in group["ranks"]] == [[1], [2], [1]]
    ranks.run(lambda ctx: ctx.group.send(np.zeros(10, np.float32), 1, tag=7), on=[2])
    ranks.run(lambda ctx: ctx.thread.join())

    # Rank 2 sends slowly on rail1.
    network.run_shell(2, "tc qdisc add dev rail1 root tbf rate 150mbit burst 32k latency 200ms")
    ranks.run(load.start_collectives, (1 << 20,))
    shells.run(lambda ctx: wait_for_finding(ctx, "degraded", rank=2, rail="rail1"), on=[0])
    assert "overlimits 0 " not in network.run_shell(2, "tc -s qdisc show dev rail1")
    ranks.run(load.stop_collectives)


def test_status_works_while_a_rank_holds_the_gil(network):
    ranks, shell = network.spawn_ranks([0, 0]), network.spawn_ranks([0])
    ranks.start_group()
    ranks.run(start_thread, lambda ctx: ctx.group.barrier(), on=[1])

    def hang_with_gil(ctx):
        signal.signal(signal.SIGUSR1, lambda *_: ctypes.PyDLL(None).pause())

    ranks.run(hang_with_gil, on=[0])
    os.kill(ranks.processes[0].pid, signal.SIGUSR1)
    shell.run(lambda ctx: wait_for_finding(ctx, "blocking", rank=0))

    def check_text(ctx):
        result = run_status(ctx, "--calls")
        assert result.exit_code == 1
        assert "rank 0 blocks rank 1: it is not in any call of this group" in result.stdout
        assert result.stdout.count("barrier") >= 3

    shell.run(check_text)


def test_groups_are_listed_until_they_close_or_die(network):
    first, second = network.spawn_ranks([0, 0]), network.spawn_ranks([0, 0])
    shell = network.spawn_ranks([0])
    first.start_group()
    second.start_group()

    def check_listing(ctx):
        groups = run_status(ctx, "--json")
        assert [group["findings"] for group in groups] == [[], []]
        assert run_status(ctx, groups[1]["group"][:8], "--json") == groups[1:]
        command = [sys.executable, "-m", "allrail", "status", "--watch", "--json", "--interval=.01"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            assert [len(json.loads(watcher.stdout.readline())["groups"]) for _ in range(2)] == [
                2,
                2,
            ]
            watcher.send_signal(signal.SIGINT)
            watcher.communicate()
        assert watcher.returncode == 0

    def fork_child(ctx):
        read_end, ctx.write_end = os.pipe()
        if os.fork() == 0:  # The child must not keep the socket open.
            os.close(ctx.write_end)
            os.read(read_end, 1)
            os._exit(0)

    shell.run(check_listing)
    first.run(fork_child)
    first.run(lambda ctx: ctx.group.close())
    second.processes[1].kill()
    shell.run(lambda ctx: ctx.wait_until(lambda: len(list_endpoints()) == 1))
    shell.run(lambda ctx: wait_for_finding(ctx, "lost", message="rank 1 has died"))
    second.processes[0].kill()
    shell.run(lambda ctx: ctx.wait_until(lambda: not list_endpoints()))
    assert shell.run(lambda ctx: run_status(ctx).exit_code) == [1]


@pytest.mark.parametrize("job_token", [None, "0123456789abcdef"])
def test_other_users_need_the_token(network, job_token):
    ranks, shell = network.spawn_ranks([0, 0]), network.spawn_ranks([0])
    ranks.start_group(token=job_token)

    def get_states(ctx, token):
        return [rank["state"] for rank in run_status(ctx, "--json", token=token)[0]["ranks"]]

    assert shell.run(get_states, None) == [["running"] * 2]  # Also imports every module.
    shell.run(lambda ctx: os.seteuid(65534))
    assert shell.run(get_states, None) == [["denied"] * 2]
    assert shell.run(get_states, "fedcba9876543210") == [["denied"] * 2]
    assert shell.run(get_states, "0123456789abcdef") == [["running" if job_token else "denied"] * 2]
