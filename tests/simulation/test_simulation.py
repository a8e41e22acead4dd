"""The real fabric and collectives under seeded faults, in virtual time. See main.cpp."""

import json
import re
import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[2] / "build/python/tests/simulation/simulation"


def run_simulation(*arguments, expected_status=0):
    assert PROGRAM.exists(), "run `make install` first"
    result = subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    assert result.returncode == expected_status, result.stdout[-3000:] + result.stderr
    return result.stdout


def run_seeds(*arguments):
    """Return the figures of each scenario run, and the totals."""
    *runs, totals = map(json.loads, run_simulation(*arguments).splitlines())
    return runs, totals


def run_scenario(name, fault, seed_count=6):
    """Six seeds cover each kind of link in both variants of a scenario."""
    runs, totals = run_seeds("--scenario", name, "--count", seed_count)
    assert len(runs) == seed_count
    assert fault is None or totals["faults"][fault] >= seed_count
    return runs


def test_results_are_correct_and_rails_return_under_random_faults():
    _, totals = run_seeds("--count", 250)
    assert min(totals["faults"].values()) > 1000
    assert totals["failovers"] > 4000
    assert totals["second_failures"] > 1000
    assert totals["relayed_bytes"] > 0


def test_a_seed_replays_exactly():
    first, second, other = (
        run_seeds("--seed", seed, "--count", 5)[1]["trace_hash"] for seed in (1000, 1000, 1001)
    )
    assert first == second != other


@pytest.mark.parametrize("mutation", ["no-fence", "resend-all"])
def test_a_broken_fence_is_found_and_its_seed_replays(mutation):
    output = run_simulation("--mutation", mutation, "--count", 1000, expected_status=1)
    assert "stale write" in output
    (seed,) = re.findall(r"replay with --seed (\d+)", output)
    replay = run_simulation("--mutation", mutation, "--seed", seed, "--verbose", expected_status=1)
    assert replay.endswith(output)
    run_simulation("--seed", seed)


@pytest.mark.parametrize(
    ("scenario", "fault"),
    [("all-rails-paused", "delay_writes"), ("all-rails-lossy", "lose_writes")],
)
def test_a_200_ms_pause_of_all_rails_causes_no_failover(scenario, fault):
    for run in run_scenario(scenario, fault, 24):
        assert run["failover_count"] == 0
        assert 0.19 < run["stall_seconds"] < 0.225


def test_one_silent_rail_costs_less_than_25_ms():
    for run in run_scenario("one-rail-silent", "lose_writes", 12):
        assert run["failover_count"] == 2
        assert run["stall_seconds"] < 0.025


def test_the_standby_takes_over_from_silent_rails():
    for run in run_scenario("all-rails-silent", "lose_writes")[1::2]:
        assert run["failover_count"] == 4
        assert run["stall_seconds"] < 0.35


def test_an_absent_rail_joins_and_returns_a_hundred_times_within_5_s():
    for run in run_scenario("rail-return", "port_down", 1):
        assert run["standby_bytes"] > 0
        assert run["failover_count"] == 100
        assert run["join_seconds"] < 1.5
        assert run["return_seconds"] < 3


@pytest.mark.parametrize(
    ("scenario", "healthy_share", "degraded_share"),
    [("degraded-single-chunk", 1, 0), ("degraded-striped", 0.5, 0.06)],
)
def test_traffic_follows_a_rail_rate_within_2_s(scenario, healthy_share, degraded_share):
    for run in run_scenario(scenario, "low_rate"):
        assert run["healthy_share"] == pytest.approx(healthy_share, abs=0.07)
        assert run["degraded_share"] == pytest.approx(degraded_share, abs=0.07)
        assert run["repaired_share"] == pytest.approx(healthy_share, abs=0.07)
        assert run["early_warning_count"] == run["warning_count"] == run["repair_count"] == 1
        assert run["failover_count"] == 0


def test_descheduling_causes_no_warning():
    for run in run_scenario("loaded-host", "preempt_thread", 12):
        assert run["log_line_count"] == 0


def test_small_messages_to_different_peers_use_different_rails():
    for run in run_scenario("rail-spread", None, 1):
        assert run["max_share"] <= 0.75
