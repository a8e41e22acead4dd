"""When the torch backend connects its groups, and the API that engines use to share them."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import allrail.torch
from allrail import AllrailError, ArgumentError, Group, PeerError, StartupError, _core
from harness import cuda, load
from harness.process_groups import start_default_group, start_process_groups
from harness.ranks import spawn_local_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with spawn_local_ranks(3) as local_ranks:
        local_ranks.run(start_process_groups, tmp_path_factory.mktemp("connections") / "store")
        yield local_ranks


@pytest.fixture(scope="module")
def spare_workers():
    with spawn_local_ranks(3) as local_ranks:
        yield local_ranks


@pytest.fixture
def fresh_ranks(spare_workers, tmp_path):
    """Ranks with a default process group of their own, which the test must end."""
    for rank in list(spare_workers.exited):
        spare_workers.respawn_worker(rank)
    spare_workers.run(start_default_group, tmp_path / "store")
    return spare_workers


def list_names():
    return [entry.name for entry in allrail.torch.get_connected_groups()]


def create_group(ctx, ranks=None, **options):
    ctx.subgroup = dist.new_group(ranks, **options)


def test_idle_groups_use_no_thread_descriptor_or_arena(ranks):
    def check_rank(ctx):
        resources, names = load.count_resources(), list_names()
        groups = [dist.new_group() for _ in range(30)]
        assert (load.count_resources(), list_names()) == (resources, names)
        ctx.barrier()
        dist.all_reduce(x := torch.ones(1), group=groups[7])
        assert x.item() == 3
        assert load.count_resources() != resources
        for group in groups:
            dist.destroy_process_group(group)
        ctx.wait_until(lambda: load.count_resources() == resources)
        with pytest.raises(AllrailError, match="the group is closed"):
            groups[0].allreduce([x])

    ranks.run(check_rank)


def transfer_to_rank_1(ctx):
    if ctx.rank == 0:
        dist.send(torch.arange(5), 1, ctx.subgroup)
    dist.recv(x := torch.zeros(5, dtype=torch.int64), 0, ctx.subgroup) if ctx.rank else None
    return x.tolist() if ctx.rank else None


@pytest.mark.parametrize("third_rank", ["idle", "destroyed"])
def test_the_first_call_may_be_a_transfer_between_two_of_three_members(ranks, third_rank):
    ranks.run(create_group)
    if third_rank == "destroyed":
        ranks.run(lambda ctx: dist.destroy_process_group(ctx.subgroup), on=[2])
    assert ranks.run(transfer_to_rank_1, on=[0, 1]) == [None, [0, 1, 2, 3, 4]]
    if third_rank == "idle":
        ranks.run(lambda ctx: dist.barrier(ctx.subgroup))
    else:
        (error,) = ranks.try_run(lambda ctx: dist.barrier(ctx.subgroup), on=[0])
        assert "rank 2 closed its group" in str(error)
        ranks.run(lambda ctx: dist.destroy_process_group(ctx.subgroup), on=[0, 1])


def test_first_calls_may_reach_groups_in_any_order(ranks):
    def check_rank(ctx):
        groups, tensors = [dist.new_group() for _ in range(3)], torch.ones(3, 1)
        indices = [(ctx.rank + offset) % 3 for offset in range(3)]
        works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in indices]
        assert all(work.wait() for work in works)
        return tensors.flatten().tolist()

    assert ranks.run(check_rank) == [[3, 3, 3]] * 3


def test_connection_survives_lost_control_messages(ranks):
    def check_rank(ctx):
        send_message, counts = _core.send_subgroup_message, {"lost": 0}
        generator = np.random.default_rng(ctx.rank)

        def send_or_drop(*arguments):
            is_lost = generator.random() < 0.3
            counts["lost"] += is_lost
            return None if is_lost else send_message(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_core, "send_subgroup_message", send_or_drop)
            dist.all_reduce(x := torch.ones(1), group=dist.new_group())
        return x.item(), counts["lost"] > 0

    assert ranks.run(check_rank) == [(3, True)] * 3


def test_startup_payloads_may_exceed_a_control_message(ranks):
    sizes = [0, 32 << 10, 200_001]

    def check_rank(ctx):
        with ctx.group.subgroup_service.rendezvous("large", range(3), 60) as exchange:
            payloads = exchange(np.random.default_rng(ctx.rank).bytes(sizes[ctx.rank]))
        return payloads == [np.random.default_rng(rank).bytes(sizes[rank]) for rank in range(3)]

    assert ranks.run(check_rank) == [True] * 3


def test_a_member_that_never_creates_the_group_is_named(ranks):
    def check_rank(ctx):
        timeout = timedelta(seconds=0.3)
        group = dist.new_group([0, 2], timeout=timeout, use_local_synchronization=True)
        dist.distributed_c10d._world.group_count -= 1  # Keeps later names equal on all ranks.
        for _ in range(2):
            with pytest.raises(StartupError, match=r"timed out after 0\.3 s waiting for rank 2"):
                dist.barrier(group)
        dist.destroy_process_group(group)

    ranks.run(check_rank, on=[0])


def test_connect_returns_the_group_that_carries_torch_calls(ranks):
    def check_rank(ctx):
        entries = []
        allrail.torch.add_connect_callback(entries.append)
        ctx.barrier()
        process_group = dist.new_group([0, 2], group_desc="pair")
        assert allrail.torch.uses_allrail(process_group) == (ctx.rank != 1)
        assert not allrail.torch.uses_allrail(ctx.gloo)
        with pytest.raises(ArgumentError, match="the backend 'allrail' for cpu"):
            allrail.torch.connect(ctx.gloo)
        assert allrail.torch.connect() is ctx.group
        if ctx.rank == 1:
            return
        group = allrail.torch.connect(process_group)
        assert entries == [("pair", (0, 2), group)]
        assert all(link["state"] == "up" for link in group.stats()["links"])
        group.all_reduce(x := torch.ones(1))
        dist.all_reduce(x, group=process_group)
        assert (x.item(), group.stats()["collectives"]) == (4, 2)
        assert allrail.torch.connect(process_group, torch.device("cpu")) is group
        allrail.torch.set_group_name(process_group, "tp:0")
        assert (list_names()[0], list_names()[-1]) == ("world", "tp:0")
        with Group.from_process_group(process_group) as own_group:
            assert own_group is not group
            assert own_group.all_reduce(x).item() == 8
        dist.destroy_process_group(process_group)
        assert "tp:0" not in list_names()
        allrail.torch.check_groups()

    ranks.run(check_rank)


def test_process_group_without_the_default_group(ranks, tmp_path):
    def check_rank(ctx):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        group = allrail.torch.create_process_group(
            store, ctx.rank, 2, timedelta(seconds=60), name="dp"
        )
        dist.all_reduce(x := torch.ones(1), group=group)
        assert "dp" in list_names()
        group.shutdown()
        return x.item(), "dp" in list_names()

    assert ranks.run(check_rank, on=[0, 1]) == [(2, False)] * 2


def test_a_member_that_finishes_first_stays_until_the_others_have_connected(fresh_ranks):
    def check_rank(ctx):
        create_group(ctx)
        result = None
        if ctx.rank != 2:
            time.sleep(0.3)
            result = transfer_to_rank_1(ctx)
        dist.destroy_process_group()
        ctx.wait_until(lambda: not any("allrail" in each.name for each in threading.enumerate()))
        return result

    assert fresh_ranks.run(check_rank) == [None, [0, 1, 2, 3, 4], None]


@pytest.mark.parametrize("is_rank_1_closed", [False, True])
def test_a_dead_rank_fails_the_health_check_and_the_first_call(fresh_ranks, is_rank_1_closed):
    """A rank that closes its group in response is not named as the cause."""

    def check_health(ctx):
        ctx.wait_until(lambda: ctx.group.stats()["lost"])
        with pytest.raises(PeerError, match="rank 2 died"):
            allrail.torch.check_groups()

    def call_subgroup(ctx):
        expected = "start: rank 2 of its parent group closed that group, died"
        with pytest.raises(PeerError, match=expected) as raised:
            dist.barrier(ctx.subgroup)
        dist.destroy_process_group()
        assert raised.value.peer == 2

    fresh_ranks.run(create_group)
    fresh_ranks.run(lambda ctx: allrail.torch.check_groups())
    fresh_ranks.try_run(lambda ctx: os.kill(os.getpid(), signal.SIGKILL), on=[2])
    fresh_ranks.run(check_health)
    if is_rank_1_closed:
        fresh_ranks.run(lambda ctx: dist.destroy_process_group(), on=[1])
        fresh_ranks.run(lambda ctx: ctx.wait_until(lambda: 1 in ctx.group.stats()["lost"]), on=[0])
    fresh_ranks.run(call_subgroup, on=[0] if is_rank_1_closed else [0, 1])


class EmulatedTensor(cuda.Tensor):
    is_cuda, device = True, torch.device("cuda:0")

    def record_stream(self, stream):
        pass


class EmulatedStream:
    """torch.cuda.Stream on the emulator. It also serves as its own event."""

    def __init__(self, device=None, priority=0, handle=None):
        self.device, self.handle = device, handle or cuda.create_stream()

    def wait_stream(self, other):
        cuda.wait_for_stream(self.handle, other.handle)

    def record_event(self):
        return SimpleNamespace(wait=lambda stream: stream.wait_stream(self))

    def synchronize(self):
        cuda.synchronize_stream(self.handle)


@contextmanager
def emulate_torch_cuda():
    """This torch has no GPU, so its streams are replaced. allrail's kernels run on the emulator."""
    cuda.select_runtime("emulated")
    future_type = torch.futures.Future
    with pytest.MonkeyPatch.context() as patch, cuda.use_stream(cuda.create_stream()):
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "Stream", EmulatedStream)
        patch.setattr(torch.cuda, "stream", lambda stream: cuda.use_stream(stream.handle))
        patch.setattr(
            torch.cuda, "current_stream", lambda _: EmulatedStream(handle=cuda.get_current_stream())
        )
        patch.setattr(torch.futures, "Future", lambda devices: future_type())
        yield


def test_the_first_gpu_call_may_be_a_transfer_between_two_of_three_members(ranks):
    def check_rank(ctx):
        with emulate_torch_cuda():
            process_group = dist.new_group()
            backend = process_group._get_backend(torch.device("cuda"))
            x = EmulatedTensor(np.arange(70_000) * (ctx.rank == 0))
            if ctx.rank != 2:
                (backend.recv if ctx.rank else backend.send)([x], 1 - ctx.rank, 0).wait()
                assert np.array_equal(x.get(), np.arange(70_000))
            ctx.barrier()
            assert backend.connections.cpu_group is None
            group = allrail.torch.connect(process_group, "cuda:0")
            assert group is process_group.gpu_group
            assert group.all_reduce(x).get()[1] == 2
            with pytest.raises(ArgumentError, match="connected on cuda:0, not cuda:1"):
                allrail.torch.connect(process_group, "cuda:1")
            dist.barrier(process_group)
            dist.destroy_process_group(process_group)

    ranks.run(check_rank)


def test_a_gpu_group_can_connect_during_a_graph_capture(ranks):
    def check_rank(ctx):
        with emulate_torch_cuda():
            process_group, x = dist.new_group(), EmulatedTensor(np.ones(64, np.float32))
            replay = cuda.capture_graph(
                lambda: allrail.torch.connect(process_group, "cuda:0").all_reduce(x)
            )
            replay()
            replay()
            total = x.get()[0]
            dist.destroy_process_group(process_group)
        return total

    assert ranks.run(check_rank) == [9] * 3
