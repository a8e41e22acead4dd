"""Derives the costs that choose between one-shot and two-shot all-reduce from measurements.

With n ranks and S bytes, two-shot takes one more round than one-shot and sends fewer bytes:

    two_shot - one_shot = round_seconds - S (n - 1) (n - 2) / (n bytes_per_second)

The difference at two sizes gives both costs, and cancels the overhead of calling and timing.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from allrail.plan.group_plan import Plan


class Costs(NamedTuple):
    round_seconds: float  # Includes the writes to all peers.
    bytes_per_second: float  # From one rank to all peers.

    @property
    def bytes_per_round(self) -> float:
        return self.round_seconds * self.bytes_per_second


class Timings(NamedTuple):
    """The seconds that each of several all-reduces of one size took."""

    one_shot: list[float]
    two_shot: list[float]


SMALL_BYTES = 4096
# Four DGX Sparks. It is used if nothing was measured, and it bounds the effect of a measurement.
REFERENCE_COSTS = Costs(5.75e-6, 24.3e9)
# Two-shot costs up to twice as much if it begins too early, so the lower bound is the tighter one.
_MIN_FACTOR, _MAX_FACTOR = 0.5, 3
# On a slower network, the timed collectives would not finish within their time limit.
_MAX_TIMED_ROUND_SECONDS = 40e-6
_MAX_RELATIVE_NOISE = 0.25


def find_max_rail_rate(plan: Plan) -> float:
    """The bytes per second of the fastest rail between hosts, or infinity if there is none."""
    selectors = (selector for selector in plan.rails.values() if not selector.is_local)
    rates = (result.bytes_per_second for selector in selectors for result in selector.selected)
    return max(rates, default=math.inf)


def estimate_from_probes(plan: Plan) -> Costs | None:
    """Return None if all ranks are on one host, since local paths are not measured."""
    rate_by_rank: dict[int, float] = {}
    round_trips = []
    for ranks, selector in plan.rails.items():
        if selector.is_local or not selector.selected:
            continue
        round_trips.append(
            min(result.round_trip_seconds for result in selector.selected[0].endpoint_results)
        )
        # All rails were measured at once, so their sum is what a rank can send.
        rate = sum(result.bytes_per_second for result in selector.selected)
        for rank in ranks:
            rate_by_rank[rank] = rate_by_rank.get(rank, 0) + rate
    if not round_trips:
        return None
    costs = Costs(max(round_trips), min(rate_by_rank.values()))
    return _clamp_costs(costs) if costs.bytes_per_round else None


def choose_large_size(estimate: Costs | None, rank_count: int) -> int | None:
    """Return the second size to time, twice the expected crossover, or None to time nothing."""
    costs = estimate or REFERENCE_COSTS
    if costs.round_seconds > _MAX_TIMED_ROUND_SECONDS:
        return None
    crossover_bytes = costs.bytes_per_round / _compute_saved_fraction(rank_count)
    return max(int(2 * crossover_bytes) // SMALL_BYTES, 4) * SMALL_BYTES


def fit_costs(timings_by_rank: Sequence[Sequence[Timings]], large_bytes: int) -> Costs | None:
    """Each rank gives its timings at SMALL_BYTES and `large_bytes`. None if they are too noisy."""
    (small_difference, small_noise), (large_difference, large_noise) = (
        _compute_difference(timings) for timings in zip(*timings_by_rank, strict=True)
    )
    saved_seconds = small_difference - large_difference
    if (
        small_noise >= small_difference * _MAX_RELATIVE_NOISE
        or small_noise + large_noise >= saved_seconds * _MAX_RELATIVE_NOISE
    ):
        return None
    seconds_per_byte = saved_seconds / (large_bytes - SMALL_BYTES)
    return _clamp_costs(
        Costs(
            small_difference + SMALL_BYTES * seconds_per_byte,
            _compute_saved_fraction(len(timings_by_rank)) / seconds_per_byte,
        )
    )


def _compute_difference(timings_by_rank: Sequence[Timings]) -> tuple[float, float]:
    """Return the median of two-shot minus one-shot, and the median deviation from it."""
    differences_by_rank = (
        [two_shot - one_shot for one_shot, two_shot in zip(*timings, strict=True)]
        for timings in timings_by_rank
    )
    differences = [median(sample) for sample in zip(*differences_by_rank, strict=True)]
    center = median(differences)
    return center, median(abs(difference - center) for difference in differences)


def _compute_saved_fraction(rank_count: int) -> float:
    return (rank_count - 1) * (rank_count - 2) / rank_count


def _clamp_costs(costs: Costs) -> Costs:
    """Adjust the rate so that the crossover stays near that of REFERENCE_COSTS."""
    reference = REFERENCE_COSTS.bytes_per_round
    clamped = min(max(costs.bytes_per_round, reference * _MIN_FACTOR), reference * _MAX_FACTOR)
    return Costs(costs.round_seconds, clamped / costs.round_seconds)
