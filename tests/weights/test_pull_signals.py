"""Signal handlers, Ctrl-C and forks around pulls and block fetches."""

import itertools
import linecache
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

from allrail import AllrailError, Blocks, Config, Identity, Node
from allrail.transfer.lifecycle import DEFAULT_DRAIN_TIMEOUT
from harness import weights
from harness.ranks import spawn_local_ranks
from harness.weights import IDENTITY, MIB, make_model, suspend_process, wait_until

KV = Identity("org/model", kind="kv")
LONG_TIMEOUT = {"peer_timeout": 60}
# Shorter than every wait that a missed interrupt would leave running, of which the drain is first.
MAX_INTERRUPT_DELAY = DEFAULT_DRAIN_TIMEOUT - 1
# The function in which each interrupted call blocks.
BLOCKED_IN = {
    "connect_to_silent_source": "_wait_for_results",
    "start_with_stopped_source": "confirm_leases",
    "pull_slowly": "wait_until_done",
    "digest_large_model": "build_manifest",
    "leave_publication_with_reader": "wait_until_done",
}


class Interrupt(BaseException):
    pass


def call_at_line(line_count, handler, function):
    """Runs `handler` before the given line of allrail's code, as a signal handler would run.

    Returns whether `function` had that many lines.
    """
    counter, fired = itertools.count(), []

    def trace_line(frame, event, argument):
        if "/allrail/transfer/" not in frame.f_code.co_filename:
            return None
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        # The interpreter runs no handler between the body of a `with` and its exit.
        is_exit = (frame, frame.f_lineno) in visited and "with " in line
        if event == "line" and not is_exit:
            visited.add((frame, frame.f_lineno))
            if next(counter) == line_count:
                fired.append(True)
                handler()
        return trace_line

    visited = set()
    sys.settrace(trace_line)
    try:
        function()
    except (Interrupt, AllrailError):
        assert fired
    finally:
        sys.settrace(None)
    return bool(fired)


def raise_interrupt():
    raise Interrupt


@pytest.mark.parametrize("side", ["reader", "source"])
def test_poll_reports_once_when_interrupted_at_any_line(node, side):
    source = node.publish_blocks(KV, {"kv": np.ones((2, 8))})
    reader = node.block_reader(KV, {"kv": np.zeros((2, 8))})
    interrupted, other = (reader, source) if side == "reader" else (source, reader)
    for line_count in itertools.count():
        name, reports = f"request {line_count}", []
        source.offer(name, [0])
        reader.fetch(name, Blocks(node.address, [1]))
        if side == "source":
            assert reader.poll(30)[0].ok
        # For coverage only: `poll` runs more lines if the report is ready.
        time.sleep(0.06 if line_count == 0 else 0.005)

        def poll_reports(reports=reports):
            reports += interrupted.poll()
            return reports

        fired = call_at_line(line_count, raise_interrupt, poll_reports)
        wait_until(poll_reports)
        assert [each.request for each in poll_reports()] == [name]
        if side == "reader":
            assert reports[0].ok
            wait_until(other.poll)
        if not fired:
            break
    assert line_count > 10


def test_close_in_a_signal_handler_returns_at_any_line():
    def check_every_line(ctx):
        for line_count in itertools.count(0, 19):
            with Node("127.0.0.1:0") as node:

                def run_transfers(node=node):
                    node.publish(IDENTITY, {"w": np.ones(4)})
                    node.prepare(IDENTITY, {"w": np.zeros(4)}, node.address).start().wait()
                    node.publish_blocks(KV, {"kv": np.ones((2, 8))}).offer("r", [0])
                    reader = node.block_reader(KV, {"kv": np.zeros((2, 8))})
                    reader.fetch("r", Blocks(node.address, [1]))
                    assert len(reader.poll(30)) == 1
                    node.stats()

                fired = call_at_line(line_count, node.close, run_transfers)
            wait_until(lambda: threading.active_count() == 1)
            if not fired:
                break
        return line_count

    with spawn_local_ranks(1) as ranks:
        assert ranks.run(check_every_line)[0] > 500


def interrupt_when_blocked(ctx, function, handler):
    """Returns the exception's type, and the wall and CPU seconds from SIGINT until it arrived."""

    def is_blocked():
        stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
        return any(frame.f_code.co_name == BLOCKED_IN[function.__name__] for frame, _ in stack)

    def send_signal():
        wait_until(is_blocked)
        time.sleep(0.1)  # For coverage only: lets the call reach its innermost wait.
        start_times.extend((time.monotonic(), time.process_time()))
        os.kill(os.getpid(), signal.SIGINT)

    start_times = []
    signal.signal(signal.SIGINT, handler)
    threading.Thread(target=send_signal).start()
    with pytest.raises(BaseException) as raised:
        function(ctx)
    wall_start, cpu_start = start_times
    return raised.type.__name__, time.monotonic() - wall_start, time.process_time() - cpu_start


def connect_to_silent_source(ctx):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        ctx.node.pull(IDENTITY, make_model(seed=0), address, fallback=pytest.fail)


def start_with_stopped_source(ctx):
    suspend_process(ctx.source_pid)
    ctx.plan.start()


def pull_slowly(ctx):
    ctx.node.pull(IDENTITY, make_model(seed=0), ctx.address, fallback=pytest.fail)


def digest_large_model(ctx):
    ctx.node.publish(IDENTITY, {"w": np.zeros(15 << 30, np.uint8)[::2]})


def leave_publication_with_reader(ctx):
    with ctx.node.publish(IDENTITY, make_model(), max_rate=1000), Node() as reader:
        reader.pull(IDENTITY, make_model(seed=0), ctx.node.address)


def run_interrupted(function, make_handler):
    def prepare_pull(ctx, address, pid):
        ctx.node, ctx.address, ctx.source_pid = (
            Node("127.0.0.1:0", config=Config(**LONG_TIMEOUT)),
            address,
            pid,
        )
        ctx.plan = ctx.node.prepare(IDENTITY, make_model(seed=0), address)

    with spawn_local_ranks(2) as ranks:
        (address,) = ranks.run(
            weights.start_source, "127.0.0.1:0", 3 * MIB, 1, 1000, LONG_TIMEOUT, on=[1]
        )
        ranks.run(prepare_pull, address, ranks.processes[1].pid, on=[0])
        return ranks.run(
            lambda ctx: interrupt_when_blocked(ctx, function, make_handler(ctx)), on=[0]
        )[0]


BLOCKING_CALLS = [connect_to_silent_source, start_with_stopped_source, pull_slowly]


@pytest.mark.parametrize(
    "function", [*BLOCKING_CALLS, digest_large_model, leave_publication_with_reader]
)
def test_ctrl_c_interrupts_a_blocking_call(function):
    exception, wall_seconds, cpu_seconds = run_interrupted(
        function, lambda ctx: signal.default_int_handler
    )
    assert exception == "KeyboardInterrupt"
    assert wall_seconds < MAX_INTERRUPT_DELAY
    assert cpu_seconds < 2


@pytest.mark.parametrize("function", BLOCKING_CALLS)
def test_close_in_a_handler_ends_a_blocking_call(function):
    exception, wall_seconds, cpu_seconds = run_interrupted(
        function, lambda ctx: lambda *_: ctx.node.close()
    )
    assert exception == "PullError"
    assert wall_seconds < MAX_INTERRUPT_DELAY
    assert cpu_seconds < 2


def test_a_forked_child_exits_all_context_managers_cleanly():
    script = """
import os, sys, numpy as np, allrail
from harness.weights import *
kv = allrail.Identity("m", kind="kv")
with (
    allrail.Node("127.0.0.1:0") as node,
    node.publish(IDENTITY, make_model(), max_rate=4 * MIB),
    node.publish_blocks(kv, {"kv": np.ones((8, MIB // 8))}, max_rate=8 * MIB) as source,
    node.block_reader(kv, {"kv": np.zeros((8, MIB // 8))}) as reader,
    node.prepare(IDENTITY, target := make_model(seed=0), node.address) as plan,
):
    source.offer("r", range(8))
    reader.fetch("r", allrail.Blocks(node.address, range(8)))
    job = plan.start()
    wait_until(lambda: job.bytes)
    assert not job.done()
    if (pid := os.fork()) == 0:
        try:
            job.wait()
        except allrail.AllrailError:
            sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    assert reader.poll(30)[0].ok
assert compute_digest(target) == compute_digest(make_model())
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    result = subprocess.run(
        command,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        check=False,
        timeout=60,
    )
    assert (result.returncode, result.stderr) == (0, b"")
