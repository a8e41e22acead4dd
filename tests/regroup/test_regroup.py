"""Groups that lose and gain ranks. benchmarks/regroup.py runs the long cycles."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import allrail
from allrail import ArgumentError, PeerError, StartupError
from harness import churn, load
from harness.ranks import spawn_local_ranks
from harness.reference import check_all_reduce
from harness.weights import IDENTITY, compute_digest, make_model


def regroup_and_check(ctx, **options):
    ctx.group = ctx.group.regroup(**options)
    ctx.rank, ctx.size = ctx.group.rank, ctx.group.size
    check_all_reduce(ctx)
    return ctx.group.former_ranks


def signal_rank(ranks, rank, signal_number=signal.SIGKILL):
    os.kill(ranks.processes[rank].pid, signal_number)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_survivors_regroup_without_a_store_until_one_remains(transport):
    with spawn_local_ranks(4) as ranks:
        ranks.start_group(transport=transport)
        ranks.run(load.start_collectives)
        signal_rank(ranks, 0)
        assert all(
            isinstance(error, PeerError)
            for error in ranks.try_run(load.wait_for_error, on=[1, 2, 3])
        )
        assert ranks.run(regroup_and_check, on=[1, 2, 3]) == [[1, 2, 3]] * 3
        ranks.run(lambda ctx: ctx.group.close(), on=[2])
        assert ranks.run(regroup_and_check, on=[1, 3]) == [[0, 2]] * 2
        signal_rank(ranks, 1)
        (error,) = ranks.try_run(lambda ctx: regroup_and_check(ctx, least=2), on=[3])
        assert "only ranks [1] remain, but least=2" in str(error)
        (error,) = ranks.try_run(regroup_and_check, on=[3])
        assert isinstance(error, ArgumentError)


@pytest.mark.parametrize("message_count", [1, 3, 5])
def test_rank_killed_during_regroup_is_excluded(message_count):
    def regroup_or_exit(ctx):
        send, sent_messages = allrail._core.send_regroup_message, set()

        def send_then_exit(group, is_odd_round, message):
            send(group, is_odd_round, message)
            sent_messages.add(message)
            if len(sent_messages) == message_count:
                os.kill(os.getpid(), signal.SIGKILL)

        if ctx.rank == 1:
            allrail._core.send_regroup_message = send_then_exit
        return regroup_and_check(ctx)

    with spawn_local_ranks(3) as ranks:
        ranks.start_group(peer_timeout=1)
        first, exited, last = ranks.try_run(regroup_or_exit)
        assert (first, exited.code, last) == ([0, 2], -signal.SIGKILL, [0, 2])


def test_suspended_rank_is_excluded_and_raises_after_resuming():
    with spawn_local_ranks(3) as ranks:
        ranks.start_group(peer_timeout=1)
        signal_rank(ranks, 1, signal.SIGSTOP)
        assert ranks.run(regroup_and_check, on=[0, 2]) == [[0, 2]] * 2
        signal_rank(ranks, 1, signal.SIGCONT)
        (error,) = ranks.try_run(regroup_and_check, on=[1])
        assert isinstance(error, StartupError)
        assert "has regrouped without this rank" in str(error)


def test_store_regroup_replaces_a_lost_rank_and_adds_one(tmp_path):
    def join_through_store(ctx):
        from torch.distributed import FileStore

        store = FileStore(str(tmp_path / "store"))
        if ctx.group:
            ctx.group = ctx.group.regroup(store, 3)
        else:
            ctx.group = allrail.Group.from_store(store, ctx.rank, 3)
        check_all_reduce(ctx)
        return ctx.group.rank

    def start_pair(ctx):
        ctx.size = 2
        ctx.start_group()

    with spawn_local_ranks(3) as ranks:
        ranks.run(start_pair, on=[0, 1])
        ranks.try_run(lambda ctx: os.kill(os.getpid(), signal.SIGKILL), on=[0])
        ranks.respawn_worker(0)
        assert ranks.run(join_through_store) == [0, 1, 2]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_lost_peer_resources_are_released_without_affecting_other_groups(transport, is_killed):
    def count_mappings_and_descriptors(ctx):
        return Path("/proc/self/maps").read_text().count("memfd:allrail"), load.count_resources()[0]

    def start_group_and_node(ctx):
        ctx.first_group = ctx.start_group(transport=transport)
        ctx.node, ctx.model = allrail.Node("127.0.0.1:0"), make_model()
        ctx.node.publish(IDENTITY, ctx.model)

    def start_second_group(ctx):
        ctx.size = 2
        ctx.start_group(transport=transport)
        ctx.initial_counts = count_mappings_and_descriptors(ctx)

    def run_checks(ctx):
        mappings, descriptors = ctx.initial_counts
        expected = (mappings - 1, descriptors - 1) if transport == "shm" else (0, descriptors - 2)
        ctx.wait_until(lambda: count_mappings_and_descriptors(ctx) == expected)
        assert ctx.first_group.stats()["lost"] == [2]
        x = np.full(100_000, ctx.rank)  # The two survivors can still send and recv.
        assert not (
            ctx.first_group.recv(x, 0) if ctx.rank else (ctx.first_group.send(x, 1), x)[1]
        ).any()
        with pytest.raises(PeerError):
            ctx.first_group.all_reduce(x)
        ctx.first_group.regroup().close()
        ctx.size = 2
        check_all_reduce(ctx)
        ctx.node.pull(IDENTITY, copy := make_model(seed=0), [ctx.node.address])
        assert compute_digest(copy) == compute_digest(ctx.model)

    with spawn_local_ranks(3) as ranks:
        ranks.run(start_group_and_node)
        ranks.run(start_second_group, on=[0, 1])
        signal_rank(ranks, 2) if is_killed else ranks.run(
            lambda ctx: ctx.first_group.close(), on=[2]
        )
        ranks.run(run_checks, on=[0, 1])


def test_regroup_aborts_a_call_in_another_thread():
    def run_checks(ctx):
        errors, group = [], ctx.group

        def block_in_recv():
            with pytest.raises(allrail.AllrailError) as error_info:
                group.recv(np.zeros(1), 1 - ctx.rank)
            errors.append(error_info)

        (thread := threading.Thread(target=block_in_recv)).start()
        regroup_and_check(ctx)
        thread.join()
        return str(errors[0].value)

    with spawn_local_ranks(2) as ranks:
        ranks.start_group()
        assert all("in order to regroup" in message for message in ranks.run(run_checks))


@pytest.mark.parametrize("settings", [{"transport": "tcp"}, {}, {"gpu": "emulated"}], ids=str)
def test_regroup_cycles_leak_no_resources(settings):
    with spawn_local_ranks(3) as ranks:
        churn.run_cycles(ranks, 4, **settings)
        before = ranks.run(churn.measure_usage, on=[0, 1])
        churn.run_cycles(ranks, 10, **settings)
        for (usage_before, _), (usage_after, _) in zip(
            before, ranks.run(churn.measure_usage, on=[0, 1]), strict=True
        ):
            assert usage_after[:3] == usage_before[:3]


def test_regroup_cycles_leak_no_rdma_resources(lab):
    def get_rdma_resources(ctx):
        return ctx.run_shell("rdma resource show"), load.count_resources()

    with lab.spawn_ranks() as ranks:
        churn.run_cycles(ranks, 1, transport="verbs")
        before = ranks.run(get_rdma_resources, on=[0])
        churn.run_cycles(ranks, 2, transport="verbs")
        assert ranks.run(get_rdma_resources, on=[0]) == before


def test_lost_peer_queue_pairs_are_destroyed_before_close(lab):
    def count_queue_pairs(ctx):
        return ctx.run_shell("rdma resource show qp").count("type RC")

    with lab.spawn_ranks() as ranks:
        ranks.start_group(transport="verbs")
        assert ranks.run(count_queue_pairs) == [2, 2]
        ranks.try_run(lambda ctx: os.kill(os.getpid(), signal.SIGKILL), on=[1])
        ranks.run(lambda ctx: ctx.wait_until(lambda: count_queue_pairs(ctx) == 0), on=[0])
