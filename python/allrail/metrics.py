"""A Prometheus collector over `stats()`. Needs the `metrics` extra.

prometheus_client.REGISTRY.register(allrail.metrics.Collector(tp=group, weights=node))
"""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from prometheus_client import registry
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from allrail.group import Group, get_latest_group
from allrail.transfer.node import Node

_FAMILIES = {
    "healthy": ("gauge", "1 until the group fails or closes"),
    "collectives": ("counter", "Collectives started"),
    "collective_latency_seconds": ("histogram", "Latency of finished collectives"),
    "straggler_wait_seconds": ("counter", "Time spent waiting for the peer as the last to arrive"),
    "link_state": ("gauge", "1 for the link's state"),
    "link_degraded": ("gauge", "1 while the link is much slower than expected"),
    "link_rate_bytes_per_second": ("gauge", "The rate that the link can carry now"),
    "link_sent_bytes": ("counter", "Bytes sent"),
    "link_failovers": ("counter", "Link failures"),
    "publication_readers": ("gauge", "Leases held"),
    "publication_sent_bytes": ("counter", "Bytes sent to readers"),
}
_LINK_LABELS = ["name", "rank", "peer", "rail", "transport"]
_PUBLICATION_LABELS = ["name", "model", "revision", "kind", "rank", "root"]


class _Scrape:
    def __init__(self) -> None:
        self.families = {
            name: Metric(f"allrail_{name}", description, kind)
            for name, (kind, description) in _FAMILIES.items()
        }
        self._label_counts: Counter[tuple[tuple[str, str], ...]] = Counter()

    def add_group(self, stats: dict[str, Any]) -> None:
        labels = {"name": stats["name"], "rank": str(stats["rank"])}
        self._add_sample("healthy", labels, stats["error"] is None)
        self._add_sample("collectives", labels, stats["collectives"])
        for peer, seconds in enumerate(stats["straggler_wait_seconds"]):
            if peer != stats["rank"]:
                self._add_sample("straggler_wait_seconds", labels | {"peer": str(peer)}, seconds)
        name, latency = "collective_latency_seconds", stats["latency"]
        bounds = map(floatToGoString, [*latency["upper_bounds_seconds"], float("inf")])
        for bound, count in zip(bounds, accumulate(latency["counts"]), strict=True):
            self._add_sample(name, labels | {"le": bound}, count, "_bucket")
        self._add_sample(name, labels, sum(latency["counts"]), "_count")
        self._add_sample(name, labels, latency["sum_seconds"], "_sum")

    def add_link(self, link: dict[str, Any]) -> None:
        labels = self._make_unique_labels(_LINK_LABELS, link)
        for state in ("up", "down", "standby"):
            self._add_sample("link_state", labels | {"state": state}, link["state"] == state)
        self._add_sample("link_sent_bytes", labels, link["bytes_sent"])
        self._add_sample("link_failovers", labels, link["failovers"])
        if link.get("bytes_per_second") is not None:
            self._add_sample("link_degraded", labels, link["degraded"])
            self._add_sample("link_rate_bytes_per_second", labels, link["bytes_per_second"])

    def add_publication(self, publication: dict[str, Any]) -> None:
        labels = self._make_unique_labels(_PUBLICATION_LABELS, publication)
        self._add_sample("publication_readers", labels, publication["readers"])
        self._add_sample("publication_sent_bytes", labels, publication["bytes_sent"])

    def _make_unique_labels(self, names: list[str], values: dict[str, Any]) -> dict[str, str]:
        """`index` distinguishes otherwise equal labels, as of two rails on one device."""
        key = tuple((name, str(values[name])) for name in names)
        self._label_counts[key] += 1
        return dict(key, index=str(self._label_counts[key] - 1))

    def _add_sample(
        self, name: str, labels: dict[str, str], value: float, suffix: str = ""
    ) -> None:
        family = self.families[name]
        suffix = "_total" if family.type == "counter" else suffix
        family.add_sample(family.name + suffix, labels, value)


class Collector(registry.Collector):
    """Each keyword is the `name` label of a group or node. A scrape never waits for a GPU.

    After `regroup()`, a group's successor is reported in its place.
    """

    def __init__(self, **sources: Group | Node) -> None:
        self._sources = sources

    def collect(self) -> Iterable[Metric]:
        scrape = _Scrape()
        for name, source in self._sources.items():
            latest = get_latest_group(source) if isinstance(source, Group) else source
            stats: dict[str, Any] = latest.stats() | {"name": name}
            if isinstance(latest, Group):
                scrape.add_group(stats)
            for link in stats.get("links", ()):
                scrape.add_link(stats | link)
            for publication in stats.get("publications", ()):
                scrape.add_publication(stats | publication | publication["identity"])
        return list(scrape.families.values())
