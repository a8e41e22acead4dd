"""Tokens between network namespaces, through relays and failovers."""

import dataclasses

import pytest

from harness.experts import Routing, check_round_trip


@pytest.mark.parametrize("gpu", [None, "emulated"], ids=["cpu", "gpu"])
def test_rail_cut_during_a_dispatch(network, gpu):
    routing = Routing((70, 70), local_expert_count=1, hidden=2**14, dtype="float32")
    ranks = network.add_rails(2).spawn_ranks()
    ranks.start_group(gpu=gpu, transport="tcp")
    # The rail goes silent after 300 kB, which is within the 4 MB of the dispatch.
    network.drop_packets(1, "rail0", "quota over 300 kbytes")
    for seed in range(5):  # Until the rail has carried that much.
        ranks.run(
            lambda ctx, r: check_round_trip(ctx.group, r), dataclasses.replace(routing, seed=seed)
        )
        if any(ranks.run(lambda ctx: ctx.get_link_field("failovers")["rail0"])):
            break
    else:
        raise AssertionError("rail0 did not fail over")
    assert network.stop_dropping(1, "rail0") > 0


def test_tokens_are_relayed_on_a_ring(network):
    ranks = network.add_ring(4).spawn_ranks(range(4))
    ranks.start_group({2: {"gpu": "emulated"}}, transport="tcp")
    ranks.run(lambda ctx: check_round_trip(ctx.group, Routing((70, 0, 33, 5), hidden=4096)))
    for stats in ranks.get_stats():
        assert [link for link in stats["links"] if link.get("via") and link["bytes_sent"]]
