"""The torch backend's asynchronous calls: futures, point-to-point, timeouts and signals."""

import gc
import signal
import sys
import threading
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from allrail import ArgumentError, MismatchError, PeerError, _core
from harness.process_groups import start_process_groups
from harness.ranks import spawn_local_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with spawn_local_ranks(3) as local_ranks:
        local_ranks.run(start_process_groups, tmp_path_factory.mktemp("waits") / "store")
        yield local_ranks


def test_callbacks_may_wait_for_other_collectives_at_any_depth(ranks):
    def check_rank(ctx):
        x = torch.ones(2)

        def reduce_recursively(depth):
            future = dist.all_reduce(x, async_op=True).get_future()
            return future.then(lambda _: depth and reduce_recursively(depth - 1).wait())

        time.sleep(0.1 * ctx.rank)  # Rank 0 adds its callback before the collective completes.
        reduce_recursively(4).wait()
        assert x.tolist() == [3**5] * 2
        time.sleep(0.1 * ctx.rank)
        first, second = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
        second_future = second.get_future()
        return first.get_future().then(lambda _: second_future.wait()[0].item()).wait()

    assert ranks.run(check_rank) == [3] * 3


def test_ddp_with_the_powersgd_hook_matches_gloo(ranks):
    def train_model(ctx, group):
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

        torch.manual_seed(ctx.rank)
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(32, 32), process_group=group
        )
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for x in torch.randn(6, 4, 32):
            model.zero_grad()
            model(x).square().sum().backward()
        assert state.total_numel_after_compression < state.total_numel_before_compression
        return model.module.weight.grad

    ranks.run(
        lambda ctx: torch.testing.assert_close(train_model(ctx, None), train_model(ctx, ctx.gloo))
    )


def test_a_future_is_complete_once_wait_has_returned(ranks):
    def check_rank(ctx):
        for index in range(200):
            work = dist.all_reduce(x := torch.ones(1), async_op=True)
            future = work.get_future() if index % 2 else None
            work.wait()
            assert (future or work.get_future()).done()
            assert work.get_future().value()[0] is work.result()[0] is x

    ranks.run(check_rank)


def test_thousands_of_tags_use_one_thread(ranks):
    def check_rank(ctx):
        tags = range(5000)
        tensors = [torch.full((4,), tag * (ctx.rank == 0)) for tag in tags]
        thread_count, start_time = threading.active_count(), time.monotonic()
        if ctx.rank == 0:
            works = [dist.isend(tensors[tag], 1, tag=tag) for tag in reversed(tags)]
        else:
            works = [dist.irecv(tensors[tag], 0, tag=tag) for tag in tags]
        assert threading.active_count() <= thread_count + 1
        assert all(work.wait() for work in works)
        assert time.monotonic() - start_time < 60  # About a second is normal.
        assert [int(tensor[3]) for tensor in tensors] == list(tags)

    ranks.run(check_rank, on=[0, 1])


def test_an_isend_whose_work_was_dropped_completes_in_the_background(ranks):
    def check_rank(ctx):
        if ctx.rank == 0:
            dist.isend(torch.arange(300_000), 1)
            gc.collect()
        elif ctx.rank == 1:
            dist.recv(x := torch.zeros(300_000, dtype=torch.int64), 0)
            assert x.equal(torch.arange(300_000))
        ctx.barrier()

    ranks.run(check_rank)


def test_recv_without_a_source_preserves_the_order_of_each_sender(ranks):
    def check_rank(ctx):
        if ctx.rank != 0:
            other_tag_work = dist.isend(torch.tensor([-ctx.rank]), 0, tag=9)
            for index in range(20):
                dist.send(torch.tensor([100 * ctx.rank + index]), 0, tag=4)
            return other_tag_work.wait()
        x, received = torch.tensor([0]), {1: [], 2: []}
        for _ in range(40):
            received[dist.recv(x, tag=4)].append(int(x))
        assert received == {rank: list(range(100 * rank, 100 * rank + 20)) for rank in (1, 2)}
        works = {dist.irecv(y := torch.tensor([0]), tag=9): y for _ in range(2)}
        assert all(work.wait() and work._source_rank() == -int(y) for work, y in works.items())
        return sorted(map(int, works.values()))

    assert ranks.run(check_rank)[0] == [-2, -1]


def test_a_ring_of_blocking_sends_completes(ranks):
    def check_rank(ctx):
        dist.send(torch.full((100_000,), ctx.rank), (ctx.rank + 1) % 3)
        dist.recv(x := torch.full((100_000,), -1), (ctx.rank - 1) % 3)
        return x.unique().tolist()

    assert ranks.run(check_rank) == [[2], [0], [1]]


def test_an_isend_size_mismatch_is_detected_without_wait(ranks):
    def check_rank(ctx):
        group = dist.new_group()
        if ctx.rank == 0:
            dist.isend(torch.ones(2), 1, group)
        if ctx.rank == 1:
            with pytest.raises(MismatchError, match="2 x float32"):
                dist.recv(torch.ones(3), 0, group)
        ctx.barrier()
        dist.destroy_process_group(group)

    ranks.run(check_rank)


@pytest.mark.parametrize("call", ["options", "keyword", "broadcast", "barrier"])
def test_a_timeout_applies_to_one_call(ranks, call):
    short_timeout = timedelta(seconds=0.2)

    def run_with_timeout(group, timeout):
        (options := dist.AllreduceOptions()).timeout = timeout
        options.asyncOp = False
        return {
            "options": lambda: group.allreduce([torch.ones(1)], options),
            "keyword": lambda: group.allreduce(torch.ones(1), timeout=timeout),
            "broadcast": lambda: group.broadcast(torch.ones(1), 1, timeout),
            "barrier": lambda: group.barrier(timeout),
        }[call]().wait()

    def check_rank(ctx):
        group = dist.new_group()
        timeouts, set_timeout = [], _core.set_timeout

        def record_timeout(native_group, seconds):
            timeouts.append(seconds)
            set_timeout(native_group, seconds)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_core, "set_timeout", record_timeout)
            run_with_timeout(group, timedelta(seconds=60))
        assert timeouts == [60, group.group.config.timeout]
        with pytest.raises(ArgumentError):
            group.allreduce(torch.ones(1, dtype=torch.float8_e5m2), timeout=short_timeout).wait()
        time.sleep(0.4 * (ctx.rank == 1))  # Longer than `short_timeout`, which no longer applies.
        dist.barrier(group)
        if ctx.rank == 0:
            with pytest.raises(PeerError, match=r"timed out after 0\.2 s"):
                run_with_timeout(group, short_timeout)
        ctx.barrier()
        dist.destroy_process_group(group)

    ranks.run(check_rank)


def test_a_failed_collective_fails_the_ddp_backward_pass(ranks):
    def check_rank(ctx):
        group = dist.new_group()
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(2, 2), process_group=group
        )
        loss = model(torch.ones(2)).sum()
        ctx.barrier()
        if ctx.rank == 2:
            group.abort()
        with pytest.raises(RuntimeError, match="aborted"):
            loss.backward()
        dist.destroy_process_group(group)

    ranks.run(check_rank)


def launch_and_wait(style, x):
    if style in ("behind_async", "async_behind_async"):
        dist.all_reduce(torch.ones(1), async_op=True)
    if style == "list":
        dist.all_gather(list(x.split(1)), torch.tensor([3.0]))
    elif work := dist.all_reduce(x, async_op=style.startswith("async")):
        work.wait()


def signal_during_call(ctx, style, initial_count):
    """Send SIGUSR1 once the main thread is blocked in the call, and then release the peers."""
    main_thread_id = threading.main_thread().ident

    def is_blocked():
        frames = traceback.walk_stack(sys._current_frames()[main_thread_id])
        is_in_wait = any(frame.f_code.co_name == "_wait_until" for frame, _ in frames)
        has_started = ctx.group.stats()["collectives"] > initial_count
        return has_started and (is_in_wait or "async" not in style)

    ctx.wait_until(is_blocked)
    signal.pthread_kill(main_thread_id, signal.SIGUSR1)
    time.sleep(0.1)  # Gives a faulty backend time to run the handler inside the call.
    ctx.barrier()


STYLES = ["sync", "list", "async", "behind_async", "async_behind_async"]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("handler", ["collective", "interrupt"])
def test_a_signal_handler_runs_after_the_call_as_on_gloo(ranks, style, handler):
    def check_rank(ctx):
        x, y = torch.ones(3), torch.ones(2)
        for _ in range(3):  # After these calls, wait() runs asynchronous calls on its own thread.
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        run_collective = (lambda *_: dist.all_reduce(y)) if handler == "collective" else None
        signal.signal(signal.SIGUSR1, run_collective or signal.default_int_handler)
        was_interrupted = False
        if ctx.rank == 0:
            arguments = ctx, style, ctx.group.stats()["collectives"]
            (signal_thread := threading.Thread(target=signal_during_call, args=arguments)).start()
        else:
            ctx.barrier()
        try:
            launch_and_wait(style, x)
        except KeyboardInterrupt:
            was_interrupted = True
        if ctx.rank == 0:
            signal_thread.join()
        assert x.tolist() == [3] * 3
        if ctx.rank != 0 or not run_collective:
            dist.all_reduce(y)
        return was_interrupted, y.tolist()

    assert ranks.run(check_rank) == [
        (handler == "interrupt" and not rank, [3, 3]) for rank in range(3)
    ]


def test_destroying_a_group_stops_its_threads(ranks):
    def check_without_idle_exit(ctx):
        with pytest.MonkeyPatch.context() as patch:
            ctx.wait_until(lambda: not any("async" in each.name for each in threading.enumerate()))
            patch.setattr("allrail.torch.threads._IDLE_EXIT_SECONDS", 600)
            check_rank(ctx)

    def check_rank(ctx):
        threads = set(threading.enumerate())
        group = dist.new_group()
        time.sleep(0.05 * ctx.rank)
        dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
        pending = dist.irecv(torch.ones(1), (ctx.rank + 1) % 3, group)
        assert len(set(threading.enumerate()) - threads) >= 2
        dist.destroy_process_group(group)
        assert pending.is_completed()
        assert not pending.is_success()
        ctx.wait_until(lambda: set(threading.enumerate()) <= threads)

    ranks.run(check_without_idle_exit)
