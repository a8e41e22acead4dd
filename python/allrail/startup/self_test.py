"""The last step of start-up: checked traffic through the assembled fabric, on every rail."""

import numpy as np
from numpy.typing import NDArray

from allrail import _core
from allrail.errors import StartupError
from allrail.plan.group_plan import Plan

# A prime, so that a chunk at the wrong offset is detected, and small enough for exact fp32 sums.
_PATTERN_PERIOD = 4093


def run_self_test(
    mesh: _core.NativeMesh, plan: Plan, rank: int, layout: _core.Layout, gpu: _core.Gpu | None
) -> list[int]:
    """Run all-reduces on the code path that a group will use, or else exchange a pattern.

    Returns the indices in `plan.get_links(rank)` of the rails that failover disabled meanwhile.
    """
    if rank >= plan.member_count:
        return []
    if isinstance(mesh, _core.NativeGroup):
        mismatch_count = _count_all_reduce_mismatches(mesh, plan, rank, layout, gpu)
        failure = f"all-reduce gave {mismatch_count} wrong values" if mismatch_count else ""
    else:
        failure = "" if _core.exchange_test_pattern(mesh) else "pattern was corrupted"
    if failure:
        path_list = "; ".join(str(result.path) for result in plan.get_links(rank) if result.passed)
        raise StartupError(
            f"the self-test {failure} over {path_list}. Test the rails one at a time"
        )
    failed_indices = []
    for index, (result, (state, bytes_sent, _)) in enumerate(
        zip(plan.get_links(rank), _core.get_counters(mesh)[1], strict=True)
    ):
        if result.path.purpose == "standby" or not result.passed:
            continue
        if state == "standby":  # A pending rail has joined already.
            continue
        if state != "up":
            failed_indices.append(index)
        elif not bytes_sent and max(result.path.ranks) < plan.member_count:
            raise StartupError(f"the rail {result.path} did not carry the self-test")
    return failed_indices


def run_all_reduce(
    group: _core.NativeGroup, gpu: _core.Gpu | None, values: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Sum on `gpu`, if given, then run a barrier. `values` may be overwritten."""
    if gpu:
        _core.all_reduce_on_gpu(group, gpu, values)
    else:
        values = group.all_reduce(values)
        group.barrier()
    return values


def _count_all_reduce_mismatches(
    group: _core.NativeGroup, plan: Plan, rank: int, layout: _core.Layout, gpu: _core.Gpu | None
) -> int:
    """Run a small all-reduce and one with a chunk on every rail. They use different GPU kernels."""
    size = plan.member_count
    max_rail_count = max((len(selector.get_rails()) for selector in plan.rails.values()), default=1)
    mismatch_count = 0
    for count in (1020, layout.max_chunk_size * size * max_rail_count // 4 - 1):
        pattern = np.resize(np.arange(_PATTERN_PERIOD, dtype=np.float32), count)
        values = run_all_reduce(group, gpu, pattern * np.float32(2 * rank + 1))
        # The first `size` odd numbers sum to `size ** 2`.
        mismatch_count += int(np.count_nonzero(values != pattern * np.float32(size * size)))
    return mismatch_count
