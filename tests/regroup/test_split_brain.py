"""After a partition or a suspension, at most one side continues."""

import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import allrail
from allrail import StartupError
from allrail.regroup import has_quorum
from harness.ranks import spawn_local_ranks
from harness.reference import check_all_reduce

SETTINGS = {"transport": "tcp", "peer_timeout": 1}


def regroup_after_losing(ctx, lost_count, options=None):
    ctx.wait_until(lambda: len(ctx.group.stats()["lost"]) >= lost_count)
    ctx.group = ctx.group.regroup(**options or {})
    ctx.rank, ctx.size = ctx.group.rank, ctx.group.size
    check_all_reduce(ctx)
    return ctx.group.former_ranks


@given(st.lists(st.sampled_from(["a", "b", "dead", "dead_to_a", "dead_to_b"]), max_size=8))
def test_two_sides_never_both_have_a_quorum(roles):
    def get_mask(*selected):
        return sum(1 << rank for rank, role in enumerate([*roles, "b", "a"]) if role in selected)

    a_continues = has_quorum(get_mask("a"), get_mask("b", "dead_to_b"))
    b_continues = has_quorum(get_mask("b"), get_mask("a", "dead_to_a"))
    assert not (a_continues and b_continues)
    assert a_continues or b_continues or get_mask("dead_to_a", "dead_to_b")


@pytest.mark.parametrize(
    ("hosts", "expected_ranks"), [([0, 1], [0]), ([0, 1, 1], [1, 2]), ([1, 0, 0, 1], [0, 3])]
)
def test_one_side_of_a_partition_continues(network, hosts, expected_ranks):
    ranks = network.add_rails(1).spawn_ranks(hosts)
    ranks.start_group(**SETTINGS)
    network.run_shell(0, "ip link set rail0 down")
    results = ranks.try_run(
        lambda ctx: regroup_after_losing(ctx, len(hosts) - hosts.count(hosts[ctx.rank]))
    )
    for rank, result in enumerate(results):
        if rank in expected_ranks:
            assert result == expected_ranks
        else:
            assert isinstance(result, StartupError)
            assert "no quorum" in str(result)


def test_least_replaces_the_quorum(network):
    ranks = network.add_rails(1).spawn_ranks()
    ranks.start_group(**SETTINGS)
    network.run_shell(0, "ip link set rail0 down")
    assert ranks.run(regroup_after_losing, 1, {"least": 1}, on=[1]) == [[1]]


def test_refused_connection_after_a_partition_is_not_an_exit(network):
    ranks = network.add_rails(1).spawn_ranks()
    ranks.start_group(**SETTINGS)
    for host in (0, 1):
        network.drop_packets(host, "rail0")
    assert ranks.run(regroup_after_losing, 1, on=[0]) == [[0]]
    # Wait until the kernel has discarded the closed connections and their regroup messages.
    ranks.run(lambda ctx: ctx.wait_until(lambda: not ctx.run_shell("ss -Htn")), on=[0])
    assert all(network.stop_dropping(host, "rail0") for host in (0, 1))
    ranks.run(lambda ctx: ctx.wait_until(lambda: "died" in str(ctx.group.stats()["error"])), on=[1])
    (error,) = ranks.try_run(regroup_after_losing, 1, on=[1])
    assert "no quorum" in str(error)


def test_firewall_that_rejects_does_not_split_the_group(network):
    ranks = network.add_rails(1).spawn_ranks()
    ranks.start_group(**SETTINGS)
    for host in (0, 1):
        network.run_shell(
            host,
            "nft 'add table ip f; add chain ip f c { type filter hook input priority 0; };"
            " add rule ip f c iifname rail0 meta l4proto tcp reject'",
        )
    first, second = ranks.try_run(regroup_after_losing, 1)
    assert first == [0]
    assert "no quorum" in str(second)


@pytest.mark.parametrize("was_suspended", [False, True])
def test_minority_continues_if_the_others_were_killed(network, was_suspended):
    ranks = network.add_rails(1).spawn_ranks([0, 0, 1])
    ranks.start_group(**SETTINGS)
    for signal_number in (signal.SIGSTOP, signal.SIGKILL)[not was_suspended :]:
        for process in ranks.processes[:2]:
            os.kill(process.pid, signal_number)
        ranks.run(lambda ctx: ctx.wait_until(lambda: ctx.group.stats()["lost"] == [0, 1]), on=[2])
    ranks.run(
        lambda ctx: ctx.wait_until(lambda: allrail._core.get_exited_ranks(ctx.group) == 3), on=[2]
    )
    assert ranks.run(regroup_after_losing, 2, on=[2]) == [[2]]


@pytest.mark.parametrize("suspended_rank", [0, 1])
def test_one_of_two_ranks_continues_after_a_suspension(suspended_rank):
    with spawn_local_ranks(2) as ranks:
        ranks.start_group(peer_timeout=0.5)
        os.kill(ranks.processes[suspended_rank].pid, signal.SIGSTOP)
        results = {
            1 - suspended_rank: ranks.try_run(regroup_after_losing, 1, on=[1 - suspended_rank])
        }
        os.kill(ranks.processes[suspended_rank].pid, signal.SIGCONT)
        results[suspended_rank] = ranks.try_run(regroup_after_losing, 1, on=[suspended_rank])
    assert results[0] == [[0]]
    assert isinstance(results[1][0], StartupError)


def test_replaced_rank_cannot_regroup_with_or_without_the_store(tmp_path):
    def open_store():
        from torch.distributed import FileStore

        return FileStore(str(tmp_path / "store"))

    def start_three_ranks(ctx):
        ctx.size = 3
        ctx.start_group(peer_timeout=0.5, timeout=60)

    def replace_suspended_ranks(ctx):
        if ctx.group:
            ctx.wait_until(lambda: ctx.group.stats()["lost"] == [1, 2])
            ctx.group = ctx.group.regroup(open_store(), 2)
        else:
            ctx.group = allrail.Group.from_store(open_store(), 1, 2)

    with spawn_local_ranks(4) as ranks:
        ranks.run(start_three_ranks, on=[0, 1, 2])
        for signal_number in (signal.SIGSTOP, signal.SIGCONT):
            for process in ranks.processes[1:3]:
                os.kill(process.pid, signal_number)
            if signal_number == signal.SIGSTOP:
                ranks.run(replace_suspended_ranks, on=[0, 3])
        errors = ranks.try_run(
            lambda ctx: ctx.group.regroup(open_store() if ctx.rank == 1 else None), on=[1, 2]
        )
    assert all("regrouped without this rank" in str(error) for error in errors), errors
