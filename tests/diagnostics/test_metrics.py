"""The Prometheus collector."""

import threading

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from allrail import Group, Identity
from allrail.metrics import Collector
from harness.ranks import spawn_local_ranks


def scrape_metrics(**sources):
    registry = CollectorRegistry()
    registry.register(Collector(**sources))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return [sample for family in families for sample in family.samples if sample.value]


def test_group_metrics():
    def get_metric_values(ctx):
        return {sample.name: sample.value for sample in scrape_metrics(tp=ctx.group)}

    with spawn_local_ranks(2) as ranks:
        ranks.start_group()
        ranks.run(lambda ctx: ctx.group.all_reduce(np.ones(1000, np.uint8)).size)
        values = ranks.run(get_metric_values)[0]
        assert values.pop("allrail_collective_latency_seconds_sum") > 0
        values.pop("allrail_straggler_wait_seconds_total", None)  # Zero if rank 0 came last.
        assert values == {
            "allrail_collective_latency_seconds_bucket": 1,
            "allrail_collective_latency_seconds_count": 1,
            "allrail_healthy": 1,
            "allrail_collectives_total": 1,
            "allrail_link_state": 1,
            "allrail_link_sent_bytes_total": 1056,
        }
        ranks.processes[1].kill()
        ranks.run(
            lambda ctx: ctx.wait_until(lambda: "allrail_healthy" not in get_metric_values(ctx)),
            on=[0],
        )


def test_metrics_follow_regroup_and_a_regrouping_rank_is_not_lost(tmp_path):
    def open_store():
        from torch.distributed import FileStore

        return FileStore(str(tmp_path / "store"))

    def start_regrouping(ctx):
        ctx.thread = threading.Thread(
            target=lambda: setattr(ctx, "successor", ctx.group.regroup(open_store(), 2))
        )
        ctx.thread.start()

    def check_rank(ctx):
        ctx.wait_until(lambda: ctx.get_link_field("state") == {"lo": "down"})
        assert ctx.group.stats()["lost"] == []
        ctx.successor = ctx.group.regroup(open_store(), 2)

    def regroup_again(ctx):
        ctx.successor = ctx.successor.regroup()
        return {sample.name for sample in scrape_metrics(tp=ctx.group)}

    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport="tcp")
        ranks.run(start_regrouping, on=[1])
        ranks.run(check_rank, on=[0])
        ranks.run(lambda ctx: ctx.thread.join(), on=[1])
        for names in ranks.run(regroup_again):
            assert "allrail_healthy" in names


def test_links_with_equal_names_have_distinct_series():
    group = Group(0, 1, list)
    link = {
        "peer": 1,
        "rail": "eth0",
        "transport": "tcp",
        "state": "up",
        "bytes_sent": 1,
        "failovers": 0,
        "degraded": True,
        "bytes_per_second": 5,
    }
    stats = group.stats() | {"links": [link, link]}
    group.stats = lambda: stats
    series = [(sample.name, str(sample.labels)) for sample in scrape_metrics(tp=group)]
    assert len(set(series)) == len(series) == 9


def test_node_metrics_escape_label_values(node):
    identity = Identity('a"} 1\nforged{b="')
    node.publish(identity, {"w": np.ones(5)})
    node.pull(identity, {"w": np.zeros(5)}, node.address)
    sample = scrape_metrics(weights=node)[-1]
    assert (sample.name, sample.value) == ("allrail_publication_sent_bytes_total", 40)
    assert sample.labels["model"] == identity.model
