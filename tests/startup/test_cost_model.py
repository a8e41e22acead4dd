"""The measured costs that choose between one-shot and two-shot all-reduce."""

import numpy as np
import pytest
from msgspec.structs import replace

from allrail.plan import cost_model
from allrail.plan.cost_model import REFERENCE_COSTS, SMALL_BYTES, Timings
from harness.plans import PASSED, build_plan, make_host, make_port
from harness.ranks import spawn_local_ranks
from harness.reference import check_all_reduce

LARGE_BYTES = 200_000


def fit_four_ranks(round_seconds, bytes_per_second, delays=(0,) * 7):
    """Fit the model's own timings, with a fixed overhead and `delays` added to two-shot."""

    def make_timings(size):
        one_shot = 50e-6 + round_seconds + 3 * size / bytes_per_second
        two_shot = 50e-6 + 2 * round_seconds + 1.5 * size / bytes_per_second
        return Timings([one_shot] * len(delays), [two_shot + delay for delay in delays])

    timings = [make_timings(SMALL_BYTES), make_timings(LARGE_BYTES)]
    return cost_model.fit_costs([timings] * 4, LARGE_BYTES)


def test_fit_recovers_the_costs_despite_outliers():
    costs = fit_four_ranks(15e-6, 24e9, delays=(1e-2, 0, 0, 4e-3, 0, 0, 0))
    assert costs == pytest.approx((15e-6, 24e9))


def test_noisy_timings_are_rejected():
    assert fit_four_ranks(5e-6, 24e9, delays=[index * 1e-4 for index in range(7)]) is None
    assert fit_four_ranks(-1e-6, 24e9) is None
    assert fit_four_ranks(5e-6, -24e9) is None


@pytest.mark.parametrize(("round_seconds", "factor"), [(1e-3, 3), (5e-7, 0.5)])
def test_crossover_is_bounded(round_seconds, factor):
    assert fit_four_ranks(round_seconds, 24e9).bytes_per_round == pytest.approx(
        REFERENCE_COSTS.bytes_per_round * factor
    )


def start_and_get_costs(ctx, round_seconds, time_limits=(60, 60, 60)):
    """Run the timed collectives whatever the CPU count, but report made-up times."""
    from allrail.plan.group_plan import Plan
    from allrail.startup import calibration

    time_all_reduces = calibration._time_all_reduces

    def replace_timings(group, gpu, sizes):
        timings = time_all_reduces(group, gpu, sizes)
        return [
            Timings([size / 3e10] * len(one_shot), [round_seconds * (1 + ctx.rank)] * len(two_shot))
            for size, (one_shot, two_shot) in zip(sizes, timings, strict=False)
        ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "is_oversubscribed", lambda self, rank: False)
        patch.setattr(calibration, "_time_all_reduces", replace_timings)
        patch.setattr(calibration, "_TIME_LIMIT_SECONDS", time_limits[ctx.rank])
        return ctx.start_group(transport="tcp").startup_result.costs


def test_all_ranks_apply_the_same_costs():
    size_bytes = 300_000
    with spawn_local_ranks(3) as ranks:
        for round_seconds, expected_fraction in ((1e-6, 2 / 3), (20e-6, 1)):
            (costs,) = set(ranks.run(start_and_get_costs, round_seconds))
            assert costs.round_seconds == pytest.approx(2 * round_seconds)
            ranks.run(lambda ctx: ctx.group.all_reduce(np.ones(size_bytes // 4, np.float32)).size)
            stats = ranks.get_stats()[0]
            assert stats["collectives"] == 1
            assert stats["links"][0]["bytes_sent"] == pytest.approx(
                size_bytes * expected_fraction, rel=0.02
            )
            ranks.run(check_all_reduce)


def test_all_ranks_stop_timing_if_one_runs_out_of_time():
    with spawn_local_ranks(3) as ranks:
        assert ranks.run(start_and_get_costs, 1e-6, (60, -1, 60)) == [None] * 3
        ranks.run(check_all_reduce)


def test_remote_costs_are_estimated_from_the_probes():
    def estimate_costs(round_trip_seconds):
        result = replace(PASSED, round_trip_seconds=round_trip_seconds, bytes_per_second=2e9)
        hosts = [make_host(rank, {"p0": make_port(f"10.0.0.{rank + 1}/24")}) for rank in range(3)]
        return cost_model.estimate_from_probes(build_plan(hosts, lambda pair: (result, result)))

    assert estimate_costs(20e-6) == pytest.approx((20e-6, 4e9))
    assert cost_model.choose_large_size(estimate_costs(20e-6), 3) == 58 * SMALL_BYTES
    assert cost_model.choose_large_size(estimate_costs(100e-6), 3) is None
