"""Times all-reduces through the real consumer, and gives every rank the same cost model."""

import time

import numpy as np

from allrail import _core
from allrail.plan import cost_model
from allrail.plan.cost_model import Costs, Timings
from allrail.plan.group_plan import Plan
from allrail.startup.bootstrap import Bootstrap
from allrail.startup.self_test import run_all_reduce

_SAMPLE_COUNT = 7
_TIME_LIMIT_SECONDS = 0.008


def calibrate_schedule(
    group: _core.NativeGroup, plan: Plan, bootstrap: Bootstrap, gpu: _core.Gpu | None
) -> Costs | None:
    """A collective call. Returns the costs that it has set, or None if the default ones remain."""
    # Two ranks have no choice to make, and ranks that share CPUs would measure the scheduler.
    if bootstrap.size <= 2 or any(map(plan.is_oversubscribed, range(bootstrap.size))):
        return None
    costs = cost_model.estimate_from_probes(plan)
    if large_bytes := cost_model.choose_large_size(costs, bootstrap.size):
        sizes = cost_model.SMALL_BYTES, large_bytes
        timings_by_rank = bootstrap.gather_results(
            lambda: _time_all_reduces(group, gpu, sizes), list[Timings]
        )
        if all(timings_by_rank):
            costs = cost_model.fit_costs(timings_by_rank, large_bytes) or costs
    _set_costs(group, costs or cost_model.REFERENCE_COSTS)
    return costs


def _set_costs(group: _core.NativeGroup, costs: Costs) -> None:
    _core.set_cost_model(group, _core.CostModel(costs.round_seconds, 0, costs.bytes_per_second))


def _time_all_reduces(
    group: _core.NativeGroup, gpu: _core.Gpu | None, sizes: tuple[int, int]
) -> list[Timings]:
    """Return the timings of each size in bytes, or [] on every rank if one ran out of time."""
    run_all_reduce(group, gpu, np.zeros(1, np.float32))  # Waits for the last rank to arrive.
    deadline = time.perf_counter() + _TIME_LIMIT_SECONDS
    timings_by_size = {size: Timings([], []) for size in sizes}
    for size, timings in timings_by_size.items():
        values = np.zeros(size // 4, np.float32)
        # An expensive round forces one-shot, and a free one forces two-shot.
        schedules = [(1, timings.one_shot), (0, timings.two_shot)]
        for round_seconds, samples in schedules * _SAMPLE_COUNT:
            _set_costs(group, Costs(round_seconds, 1e12))
            start_time = time.perf_counter()
            values[0] = start_time > deadline  # The sum tells all ranks to stop at the same call.
            if run_all_reduce(group, gpu, values)[0]:
                return []
            samples.append(time.perf_counter() - start_time)
    return list(timings_by_size.values())
