"""After a failure, every rank gets either the correct result or an error."""

import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from allrail import AllrailError, ConfigError, MismatchError, PeerError, StartupError
from harness.ranks import WorkerExit, spawn_local_ranks
from harness.reference import check_all_reduce


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def ranks(transport):
    with spawn_local_ranks(3) as ranks:
        ranks.start_group(transport=transport)
        yield ranks


def make_ones(shape=1024, dtype="float16"):
    return np.ones(shape, getattr(ml_dtypes, dtype, dtype))


def get_types(results):
    return [type(result) for result in results]


def run_all_reduce(ctx):
    return ctx.group.all_reduce(make_ones()).size


@pytest.mark.parametrize(
    ("common_call", "different_call", "substrings"),
    [
        (
            lambda group: group.all_reduce(make_ones(1024)),
            lambda group: group.all_reduce(make_ones(1025)),
            ["1024 x", "1025 x"],
        ),
        (
            lambda group: group.all_reduce(make_ones()),
            lambda group: group.all_reduce(make_ones(dtype="bfloat16")),
            ["x float16", "x bfloat16"],
        ),
        (
            lambda group: group.all_reduce(make_ones(0)),
            lambda group: group.all_reduce(make_ones(9_000_000)),
            ["(0 x", "9000000 x"],
        ),
        (
            lambda group: group.all_reduce(make_ones()),
            lambda group: group.all_reduce(make_ones(), "max"),
            ["op=sum", "op=max"],
        ),
        (
            lambda group: group.barrier(),
            lambda group: group.all_gather(make_ones()),
            ["barrier", "all_gather"],
        ),
        (
            lambda group: group.broadcast(make_ones(), 0),
            lambda group: group.broadcast(make_ones(), 2),
            ["root=0", "root=2"],
        ),
        (
            lambda group: group.all_gather(make_ones((4, 4))),
            lambda group: group.all_gather(make_ones((4, 4)), 1),
            ["[1, 4, 4]", "[4, 4, 1]"],
        ),
        (
            lambda group: group.all_to_all(make_ones(3), [1, 1, 1]),
            lambda group: group.all_to_all(make_ones(3), [1, 1, 1], [1, 2, 1]),
            ["sends 1 rows", "expects 2"],
        ),
    ],
)
def test_mismatched_calls_raise_a_persistent_error_on_all_ranks(
    ranks, common_call, different_call, substrings
):
    def run_call(ctx):
        ctx.group.barrier()
        (different_call if ctx.rank == 2 else common_call)(ctx.group)

    errors = ranks.try_run(run_call)
    assert get_types(errors) == [MismatchError] * 3
    for rank, error in enumerate(errors):
        assert all(substring in str(error) for substring in substrings)
        assert (error.rank, error.sequence) == (rank, 2)
    for later_call in (run_all_reduce, lambda ctx: ctx.group.check()):
        assert [str(error) for error in ranks.try_run(later_call)] == [
            str(error) for error in errors
        ]
    assert [len(log) for log in ranks.get_logs()] == [1, 1, 1]


@pytest.mark.parametrize("late_rank", [0, 2])
def test_mismatch_leaves_a_large_broadcast_target_unchanged(ranks, late_rank):
    """Rank 1 matches the root, whose chunks it could receive before rank 2's header."""

    def run_call(ctx):
        x = np.full(2 << 20, ctx.rank, np.float32)
        time.sleep(0.1 * (ctx.rank == late_rank))
        with pytest.raises(MismatchError):
            ctx.group.broadcast(x.view(np.int32) if ctx.rank == 2 else x, 0)
        return set(np.unique(x).tolist())

    assert ranks.run(run_call) == [{0}, {1}, {2}]


def test_mismatch_leaves_the_input_unchanged_and_unreferenced(ranks):
    def run_call(ctx):
        def catch_mismatch():
            x = make_ones(10 + ctx.rank)
            ctx.array = weakref.ref(x)
            try:
                ctx.group.all_reduce(x)
            except MismatchError as error:
                assert (x == 1).all()
                del x
                return error

        ctx.error = catch_mismatch()
        gc.collect()
        return ctx.error.operation, ctx.array()

    assert ranks.run(run_call) == [("all_reduce", None)] * 3


def test_mismatched_send_and_recv_raise_on_both_ranks(ranks):
    def run_call(ctx):
        return ctx.group.send(make_ones(8), 1) if ctx.rank == 0 else ctx.group.recv(make_ones(9), 0)

    errors = ranks.try_run(run_call, on=[0, 1])
    assert get_types(errors) == [MismatchError] * 2
    assert all("send(8 x" in str(error) and "recv(9 x" in str(error) for error in errors)


@pytest.mark.parametrize(
    ("leave_group", "message"),
    [
        (lambda ctx: os.kill(os.getpid(), signal.SIGKILL), "rank 1 died"),
        (lambda ctx: ctx.group.close(), "rank 1 closed its group"),
    ],
)
@pytest.mark.parametrize("count", [8, 5_000_000])
def test_error_names_the_peer_that_died_or_closed(ranks, leave_group, message, count):
    results = ranks.try_run(
        lambda ctx: leave_group(ctx) if ctx.rank == 1 else ctx.group.all_reduce(make_ones(count))
    )
    for error in results[::2]:
        assert isinstance(error, PeerError)
        assert message in str(error)
        assert (error.peer, error.operation, error.sequence) == (1, "all_reduce", 1)


def run_during_first_call(ctx, action):
    """Run `action` on another thread, once the rank has entered its first collective."""

    def wait_and_run():
        ctx.wait_until(lambda: ctx.group.stats()["collectives"])
        action()

    threading.Thread(target=wait_and_run).start()


def wait_for_error(ctx):
    while True:
        ctx.group.check()
        time.sleep(0.01)


def test_check_detects_a_dead_peer_while_the_group_is_idle(ranks):
    assert ranks.try_run(lambda ctx: os._exit(3), on=[1]) == [WorkerExit(3)]
    assert [(type(error), error.peer) for error in ranks.try_run(wait_for_error)] == [
        (PeerError, 1)
    ] * 2


def test_closed_peer_fails_only_calls_that_involve_it(ranks):
    def run_call(ctx):
        data = np.arange(3_000_000)
        if ctx.rank == 0:
            ctx.group.send(data, 1)
            ctx.group.close()  # Possibly before rank 1 has received the last chunks.
        elif ctx.rank == 1:
            received = ctx.group.recv(np.zeros_like(data), 0)
            ctx.wait_until(lambda: ctx.group.stats()["links"][0]["state"] != "up")
            ctx.group.check()
            ctx.group.send(received, 2)
        else:
            assert (ctx.group.recv(np.zeros_like(data), 1) == data).all()

    ranks.run(run_call)
    assert get_types(ranks.try_run(run_all_reduce)) == [AllrailError, PeerError, PeerError]


def test_late_peer_is_logged_and_waited_for(transport):
    peer_timeout = 2

    def run_call(ctx):
        if ctx.rank == 1:
            ctx.barrier()
            return check_all_reduce(ctx)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(check_all_reduce, ctx)
            ctx.wait_until(lambda: ctx.log_messages)
            time.sleep(peer_timeout)  # A late peer still sends heartbeats, so it is not lost.
            ctx.barrier()
            return future.result()

    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport=transport, peer_timeout=peer_timeout)
        ranks.run(run_call)
        waiting_log, late_log = ranks.get_logs()
        assert "Late: rank 1" in waiting_log[0]
        assert late_log == []


def test_peer_that_never_calls_causes_a_timeout_on_all_ranks(transport):
    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport=transport, timeout=2)
        errors = ranks.try_run(lambda ctx: wait_for_error(ctx) if ctx.rank else run_all_reduce(ctx))
        assert [(type(error), error.peer) for error in errors] == [(PeerError, 1), (PeerError, 0)]
        assert all("ALLRAIL_TIMEOUT" in str(error) for error in errors)


def test_frozen_peer_is_lost_after_peer_timeout(transport):
    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport=transport, peer_timeout=2)
        os.kill(ranks.processes[1].pid, signal.SIGSTOP)
        (error,) = ranks.try_run(run_all_reduce, on=[0])
        assert isinstance(error, PeerError)
        assert "rank 1 is unresponsive" in str(error)
        ranks.run(lambda ctx: ctx.group.close(), on=[0])


def test_group_survives_sigstop_of_all_ranks(transport):
    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport=transport, peer_timeout=2)
        for process in ranks.processes:
            os.kill(process.pid, signal.SIGSTOP)
        time.sleep(3)
        for process in ranks.processes:
            os.kill(process.pid, signal.SIGCONT)
        ranks.run(lambda ctx: ctx.group.check())
        ranks.run(check_all_reduce)


def test_sigint_interrupts_a_wait_and_notifies_the_peers(ranks):
    def run_call(ctx):
        if ctx.rank != 0:
            wait_for_error(ctx)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The other thread can run only if the wait has released the GIL.
        run_during_first_call(ctx, lambda: os.kill(os.getpid(), signal.SIGINT))
        run_all_reduce(ctx)

    errors = ranks.try_run(run_call)
    assert get_types(errors) == [KeyboardInterrupt, PeerError, PeerError]
    assert "interrupted" in str(errors[1])


@pytest.mark.parametrize("caller", ["thread", "signal handler"])
def test_close_interrupts_a_wait(ranks, caller):
    def run_call(ctx):
        signal.signal(signal.SIGTERM, lambda *_: ctx.group.close())
        action = (
            ctx.group.close if caller == "thread" else lambda: os.kill(os.getpid(), signal.SIGTERM)
        )
        run_during_first_call(ctx, action)
        run_all_reduce(ctx)

    (error,) = ranks.try_run(run_call, on=[0])
    assert str(error) == "the group is closed"


def test_invalid_setting_on_one_rank_is_reported_on_all_ranks():
    def start_group(ctx):
        import allrail

        os.environ["ALLRAIL_MIN_RAILS"] = "two" if ctx.rank == 1 else "1"
        allrail.Group(ctx.rank, ctx.size, ctx.exchange)

    with spawn_local_ranks(3) as ranks:
        errors = ranks.try_run(start_group)
    assert get_types(errors) == [StartupError, ConfigError, StartupError]
    assert all("ALLRAIL_MIN_RAILS='two'" in str(error) for error in errors)


@pytest.mark.parametrize(
    ("fault_code", "message"),
    [
        ("ctx.rank = 0", "duplicate rank"),
        ("_core.Memory = None", "rank 1 ("),
        ("ctx.size = 3", "disagree on the size"),
        ("_core.PROTOCOL_VERSION += 1", "disagree on the version"),
        (
            "allrail.Group.all_reduce = lambda self, x: _core.NativeGroup.all_reduce(self, x) + 1",
            "wrong values over",
        ),
    ],
)
def test_inconsistent_ranks_fail_at_startup(fault_code, message):
    def start_group(ctx):
        import allrail
        from allrail import _core

        if ctx.rank == 1:
            exec(fault_code, {"ctx": ctx, "allrail": allrail, "_core": _core})
        ctx.start_group(peer_timeout=3)

    with spawn_local_ranks(2) as ranks:
        errors = ranks.try_run(start_group)
    assert get_types(errors) == [StartupError] * 2
    assert all(message in str(error) for error in errors), errors
