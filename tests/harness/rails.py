"""Checks of rails that were down at start-up."""

from harness.reference import check_all_reduce


def check_rail_joins(ranks, rail):
    """Wait until `rail` is up, then check that it carries data and is no longer left out."""
    ranks.run(lambda ctx: ctx.wait_until(lambda: ctx.get_link_field("state")[rail] == "up"))
    for _ in range(100):  # A rail that measured a low rate gets only an occasional chunk.
        ranks.run(check_all_reduce, 400_003)
        if all(ranks.run(lambda ctx: ctx.get_link_field("bytes_sent")[rail])):
            break
    else:
        raise AssertionError(f"{rail} is up but carries no data")
    for stats in ranks.get_stats():
        assert rail not in [entry["rail"] for entry in stats["left_out"]]
