"""Makes every worker's metrics available to the engine's HTTP server.

The server reads a directory in prometheus_client's multiprocess format. Workers on other hosts
send their files through the default group's store, so a scrape never waits for a worker.
"""

import fcntl
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from prometheus_client.core import Metric
from prometheus_client.mmap_dict import MmapedDict, mmap_key

from allrail.engines.periodic import PeriodicTask
from allrail.log import Log
from allrail.metrics import Collector
from allrail.torch import get_connected_groups
from allrail.transfer.node import Node

# The worker's nodes to report, by their `name` label.
NODES_BY_NAME: weakref.WeakValueDictionary[str, Node] = weakref.WeakValueDictionary()
# "max" is a gauge mode that adds no `pid` label. Each series is in only one file.
_FILE_PREFIXES = {"counter": "counter", "gauge": "gauge_max", "histogram": "histogram"}
_TASK = PeriodicTask("allrail-metrics", interval=2.0)


def start_metrics_export(directory: str | None) -> None:
    """Call this in every worker. `directory` is None if no server on this host reads metrics."""
    exporter = _Exporter(Path(directory) if directory and Path(directory).is_dir() else None)
    _TASK.start(exporter.export_metrics)


def stop_metrics_export() -> None:
    _TASK.stop()


class _Exporter:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        store = dist.distributed_c10d._get_default_store()  # noqa: SLF001
        # A FileStore grows with every write, and the engines use one only within a host.
        is_remote = isinstance(store._underlying_non_prefix_store, dist.TCPStore)  # noqa: SLF001
        self._store: Any = store if is_remote else None
        self._has_warned = False
        if directory:
            self._lock_descriptor = os.open(directory, os.O_RDONLY)
            weakref.finalize(self, os.close, self._lock_descriptor)

    def export_metrics(self) -> None:
        try:
            families = list(self._collect_families())
            for kind in _FILE_PREFIXES:
                contents = _encode_file(family for family in families if family.type == kind)
                if self._store:
                    self._store.set(_make_key(kind, self._rank), zlib.compress(contents, 1))
                else:
                    self._write_file(kind, self._rank, contents)
            if self._store and self._directory and self._try_lock_directory():
                self._copy_files_from_store()
        except dist.DistError:
            _TASK.stop()  # The store's host has exited.
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                Log(None).warning(f"cannot update the engine's /metrics: {error}")

    def _collect_families(self) -> Iterable[Metric]:
        collectors: list[tuple[Collector, dict[str, str]]] = [(Collector(**NODES_BY_NAME), {})]
        collectors += [
            (Collector(**{entry.name: entry.group}), {"device": entry.group.device})
            for entry in get_connected_groups()
        ]
        for collector, labels in collectors:
            for family in collector.collect():
                for sample in family.samples:
                    sample.labels.update(labels, worker=str(self._rank))
                yield family

    def _try_lock_directory(self) -> bool:
        """Of the workers that share a directory, the one that holds this lock copies the files."""
        try:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _copy_files_from_store(self) -> None:
        for rank in range(self._size):
            keys = [_make_key(kind, rank) for kind in _FILE_PREFIXES]
            if self._store.check(keys):
                for kind, contents in zip(_FILE_PREFIXES, self._store.multi_get(keys), strict=True):
                    self._write_file(kind, rank, zlib.decompress(contents))

    def _write_file(self, kind: str, rank: int, contents: bytes) -> None:
        if self._directory:
            temporary_path = self._directory / f"allrail{self._rank}.tmp"
            temporary_path.write_bytes(contents)
            temporary_path.replace(self._directory / f"{_FILE_PREFIXES[kind]}_allrail{rank}.db")


def _make_key(kind: str, rank: int) -> str:
    return f"allrail/metrics/{kind}/{rank}"


def _encode_file(families: Iterable[Metric]) -> bytes:
    """In this format, a histogram's buckets are not cumulative and it has no `_count` sample."""
    with tempfile.NamedTemporaryFile(prefix="allrail-") as file:
        values = MmapedDict(file.name)  # type: ignore[no-untyped-call]
        for family in families:
            previous_total = 0.0  # A family has at most one histogram.
            for name, labels, value, *_ in family.samples:
                increment = value - previous_total if "le" in labels else value
                previous_total = value
                if name != f"{family.name}_count":
                    key = mmap_key(
                        family.name, name, [*labels], [*labels.values()], family.documentation
                    )
                    values.write_value(key, increment, 0.0)  # type: ignore[no-untyped-call]
        values.close()  # type: ignore[no-untyped-call]
        return file.read()
