"""Failover between network namespaces, under load, with every result checked."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from allrail import PeerError
from harness import chaos, load
from harness.reference import check_all_reduce


@pytest.fixture(params=[None, "emulated"], ids=["cpu", "gpu"])
def start_load(request, network):
    def start_load(rail_count=2, **settings):
        ranks = network.add_rails(rail_count).spawn_ranks()
        ranks.start_group(gpu=request.param, transport="tcp", **settings)
        ranks.run(load.start_collectives)
        return ranks

    return start_load


def get_failover_counts(ranks, rail):
    return ranks.run(lambda ctx: ctx.get_link_field("failovers")[rail])


def wait_for_both_connections(ctx):
    """Wait until the rail and the control path are both connected."""
    ctx.wait_until(lambda: len(ctx.run_shell("ss -Htn state established").splitlines()) >= 2)


def wait_for_traffic(ctx, rail):
    before = ctx.get_link_field("bytes_sent")[rail]
    ctx.wait_until(lambda: ctx.get_link_field("bytes_sent")[rail] > before)


@pytest.mark.parametrize("kind", chaos.FAULT_KINDS)
def test_each_rail_fails_over_and_is_reused(network, start_load, kind):
    ranks = start_load()
    for rail in (0, 1):
        name, before = f"rail{rail}", get_failover_counts(ranks, f"rail{rail}")[0]
        remove_fault = chaos.inject_fault(network, kind, rail, rail)
        ranks.run(
            lambda ctx, name=name, before=before: ctx.wait_until(
                lambda: ctx.get_link_field("failovers")[name] > before
            )
        )
        ranks.run(load.wait_for_progress)
        assert remove_fault()
        ranks.run(load.wait_for_link_states, {"rail0": "up", "rail1": "up"})
        ranks.run(wait_for_traffic, name)
    ranks.run(load.stop_collectives)
    for log in ranks.get_logs("rail1 [198.18.1.2] is restored"):
        assert any(
            line.startswith("allrail: lost the rail") and "198.18.0.1" in line for line in log
        )


def test_graph_replays_continue_across_failovers(network):
    ranks = network.add_rails(2).spawn_ranks()
    ranks.start_group(gpu="emulated", transport="tcp")
    ranks.run(load.start_replays)
    for rail in (0, 1):
        remove_fault = chaos.inject_fault(network, "silent loss", rail, rail)
        ranks.run(load.wait_for_link_states, {f"rail{rail}": "down"})
        assert remove_fault()
        ranks.run(load.wait_for_link_states, {"rail0": "up", "rail1": "up"})
    ranks.run(load.stop_collectives)


def test_late_peers_and_slow_rails_cause_no_failover(network):
    def run_late_calls(ctx):
        x = np.ones(500_000, np.float32)
        for root in (0, 1):
            time.sleep(0.3 * (ctx.rank == root))
            ctx.group.broadcast(x, root)
            ctx.group.all_reduce(x)
        return ctx.get_link_field("failovers")

    network.add_rails(2).limit_rate("rail0", 100)
    network.limit_rate("rail1", 100)
    ranks = network.spawn_ranks()
    ranks.start_group(transport="tcp")
    assert ranks.run(run_late_calls) == [{"rail0": 0, "rail1": 0}] * 2


def test_idle_group_detects_a_fault_and_reconnects(network):
    ranks = network.add_rails(2).spawn_ranks()
    ranks.start_group(transport="tcp")
    network.drop_packets(1, "rail1")
    ranks.run(
        lambda ctx: ctx.wait_until(
            lambda: ctx.get_link_field("state") == {"rail0": "up", "rail1": "down"}
        )
    )
    assert network.stop_dropping(1, "rail1")
    ranks.get_logs("is restored")
    ranks.run(check_all_reduce)


@pytest.mark.parametrize("kind", ["silent loss", "address removed"])
def test_group_survives_an_outage_of_all_rails_within_peer_timeout(network, start_load, kind):
    ranks = start_load(peer_timeout=60)
    fault_removers = [chaos.inject_fault(network, kind, 0, rail) for rail in (0, 1)]
    time.sleep(3)
    assert ranks.run(lambda ctx: (ctx.group.check(), ctx.load.is_alive())) == [(None, True)] * 2
    assert all(remove_fault() for remove_fault in fault_removers[::-1])
    ranks.run(load.wait_for_progress)
    ranks.run(load.stop_collectives)


def test_group_survives_repeated_resets_of_all_connections(network, start_load):
    ranks = start_load(rail_count=1)
    for host in (0, 1, 0, 1):
        ranks.run(wait_for_both_connections)
        assert network.reset_connections(host) >= 2
        ranks.run(load.wait_for_link_states, {"rail0": "up"})
    ranks.run(load.stop_collectives)


def test_interface_excluded_by_nccl_socket_ifname_is_a_standby(network):
    ranks = network.add_rails(2).spawn_ranks()
    ranks.run(lambda ctx: os.environ.update(NCCL_SOCKET_IFNAME="rail1"))
    ranks.start_group(transport="tcp")
    ranks.run(load.start_collectives)
    ranks.run(load.wait_for_link_states, {"rail0": "standby", "rail1": "up"})
    remove_fault = chaos.inject_fault(network, "link down", 0, 1)
    ranks.run(load.wait_for_link_states, {"rail0": "up", "rail1": "down"})
    remove_fault()
    ranks.run(load.wait_for_link_states, {"rail0": "standby", "rail1": "up"})
    ranks.run(load.stop_collectives)
    ranks.get_logs("goes over the TCP standby on rail0")


def test_flapping_rail_is_temporarily_disabled(network, start_load):
    ranks = start_load()
    while "It is flapping; reconnect is delayed by 2 s" not in str(ranks.get_logs()[0]):
        ranks.run(lambda ctx: ctx.wait_until(lambda: ctx.get_link_field("state")["rail1"] == "up"))
        before = get_failover_counts(ranks, "rail1")[0]
        assert before < 30
        network.reset_connections(0, "198.18.1.1")
        ranks.run(
            lambda ctx, before=before: ctx.wait_until(
                lambda: ctx.get_link_field("failovers")["rail1"] > before
            ),
            on=[0],
        )
    # The flapping rail is re-enabled early once it is the only one left.
    remove_fault = chaos.inject_fault(network, "silent loss", 0, 0)
    ranks.run(load.wait_for_link_states, {"rail0": "down", "rail1": "up"})
    assert remove_fault()
    ranks.run(load.stop_collectives)


def test_degraded_rail_is_disabled_until_it_recovers(network, start_load):
    ranks = start_load()
    network.run_shell(0, "tc qdisc add dev rail0 root tbf rate 20mbit burst 16k latency 100ms")
    ranks.run(load.wait_for_link_states, {"rail0": "down"})
    before = get_failover_counts(ranks, "rail0")
    time.sleep(1.5)
    assert ranks.run(lambda ctx: ctx.get_link_field("state")["rail0"]) == ["down"] * 2
    assert get_failover_counts(ranks, "rail0") == before
    network.run_shell(0, "tc qdisc del dev rail0 root")
    ranks.run(load.wait_for_link_states, {"rail0": "up"})
    ranks.run(load.stop_collectives)


def test_small_messages_leave_a_degraded_rail_and_return_after_its_repair(network):
    def wait_for_primary_rail(ctx, *rails):
        """Wait until 20 consecutive calls use only one of `rails`, and return it."""
        while True:
            before, call_count = ctx.get_link_field("bytes_sent"), ctx.load.call_count
            ctx.wait_until(lambda start=call_count: ctx.load.call_count > start + 20)
            after = ctx.get_link_field("bytes_sent")
            used_rails = [name for name in after if after[name] != before[name]]
            if len(used_rails) == 1 and used_rails[0] in rails:
                return used_rails[0]

    network.add_rails(2).limit_rate("rail0", 500)
    network.limit_rate("rail1", 500)
    ranks = network.spawn_ranks()
    ranks.start_group(transport="tcp")
    ranks.run(load.start_collectives, (8_000,))  # One chunk, even on slow rails.
    # On a busy host, start-up can measure either rail as the much faster one.
    (primary,) = ranks.run(wait_for_primary_rail, "rail0", "rail1", on=[0])
    network.limit_rate(primary, 50)
    ranks.get_logs("is degraded: it sends at about", on=[0])
    ranks.run(wait_for_primary_rail, *{"rail0", "rail1"} - {primary}, on=[0])
    network.limit_rate(primary, 500)
    ranks.get_logs("is no longer degraded", on=[0])
    ranks.run(wait_for_primary_rail, primary, on=[0])
    ranks.run(load.stop_collectives)


def wait_for_peer_error(ranks):
    (error,) = ranks.try_run(load.wait_for_error, on=[0])
    assert isinstance(error, PeerError)
    assert "rail0 [198.18.0.2] is " in str(error)
    assert "rail1 [198.18.1.2] is " in str(error)
    return str(error)


def test_frozen_and_unreachable_peers_get_different_errors(network, start_load):
    ranks = start_load(peer_timeout=3)
    os.kill(ranks.processes[1].pid, signal.SIGSTOP)
    assert "rank 1 is unresponsive" in wait_for_peer_error(ranks)

    ranks = network.spawn_ranks()
    ranks.start_group(transport="tcp", peer_timeout=3)
    ranks.run(load.start_collectives)
    for rail in (0, 1):
        chaos.inject_fault(network, "silent loss", 0, rail)
    assert "rank 1 is unreachable" in wait_for_peer_error(ranks)


def test_peer_death_is_detected_while_a_rail_is_down(network, start_load):
    ranks = start_load(peer_timeout=100)
    chaos.inject_fault(network, "silent loss", 0, 1)
    ranks.run(load.wait_for_link_states, {"rail1": "down"})
    ranks.processes[1].kill()
    error = wait_for_peer_error(ranks)
    assert "rank 1 died" in error
    assert "rail1 [198.18.1.2] is down (" in error


def test_collectives_are_correct_under_random_faults(namespaces):
    report = chaos.run_random_faults(size=3, fault_count=25, collective_count=10_000, seed=1)
    assert report.failover_count >= 5


def test_cpu_oversubscription_causes_no_errors_on_eight_ranks(network):
    ranks = network.add_rails(2, host_count=8).spawn_ranks(range(8))
    busy_loop_command = [
        sys.executable,
        "-c",
        "import time\nend = time.time() + 100\nwhile time.time() < end: pass",
    ]
    busy_processes = [subprocess.Popen(busy_loop_command) for _ in os.sched_getaffinity(0)]
    try:
        ranks.start_group(transport="tcp")
        ranks.run(load.start_collectives)
        time.sleep(5)
        ranks.run(lambda ctx: ctx.wait_until(lambda: ctx.load.call_count or ctx.load.error))
        assert min(ranks.run(load.stop_collectives)) > 0
        assert "is degraded" not in str(ranks.get_logs())
    finally:
        for process in busy_processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    ("flags", "error_count"), [([], 0), (["-DNO_FENCE"], 1), (["-DRESEND_ALL"], 1)]
)
@pytest.mark.slow
def test_spin_model_passes_and_fails_without_each_safeguard(tmp_path, flags, error_count):
    model = Path(__file__).parents[2] / "spec/failover.pml"
    # A defective model must corrupt data, not only deadlock.
    ignore_deadlock = ["-E"] * error_count
    output = subprocess.check_output(
        ["spin", *flags, "-search", "-O1", "-m100000", *ignore_deadlock, model],
        cwd=tmp_path,
        text=True,
    )
    assert f"errors: {error_count}\n" in output
    assert ("assertion violated" in output) == bool(error_count)
    assert "too small" not in output
