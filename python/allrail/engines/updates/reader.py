"""Pulls parts of one version from all of a trainer's ranks."""

import math
import re
from collections.abc import Callable
from typing import Protocol

import torch

from allrail.engines.updates.index import PROBE_NAME, TensorInfo, VersionIndex, make_shard_identity
from allrail.errors import PullError
from allrail.transfer.manifest.boxes import Box
from allrail.transfer.node import Node
from allrail.transfer.weights.plan import Plan
from allrail.transfer.weights.tensors import ModelTensors

BUFFER_BYTES = 256 << 20  # For tensors that a loader transforms. One tensor may exceed it.

type BoxTarget = tuple[torch.Tensor, Box]


class TensorReader(Protocol):
    tensors: dict[str, TensorInfo]  # In loading order.
    has_written: bool

    def pull_boxes(self, targets: list[BoxTarget]) -> None: ...
    def fetch_tensor(self, name: str, device: torch.device) -> torch.Tensor: ...


def _get_name_pattern(name: str) -> str:
    """Equal for the same tensor of every layer and expert."""
    return re.sub(r"\d+", "", name)


def _count_bytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * int(getattr(torch, info.dtype).itemsize)


class VersionReader:
    def __init__(self, node: Node, index: VersionIndex) -> None:
        self.index = index
        self.tensors = {info.name: info for info in index.tensors}
        self.transferred_bytes = 0
        self.has_written = False  # Whether `pull_boxes` has modified a target.
        self._node = node
        self._is_probed = False
        self._sources = [address for addresses in index.addresses for address in addresses]
        self._positions = {name: position for position, name in enumerate(self.tensors)}
        self._fetched_patterns: set[str] = set()
        self._prefetched: dict[str, torch.Tensor] = {}

    def probe_sources(self) -> None:
        """Raises PullError unless every trainer rank serves this version. Runs only once."""
        if not self._is_probed:
            size = len(self.index.addresses)
            probe = torch.empty(size, dtype=torch.int64, device="cpu")
            plan = self._prepare([(probe, Box((size,), (0,), PROBE_NAME))])
            plan.run()
            # The report omits a source whose element `probe` happens to hold already.
            self._sources, self._is_probed = plan.sources, True

    def pull_boxes(self, targets: list[BoxTarget]) -> None:
        self.probe_sources()
        self.prepare_boxes(targets)()

    def prepare_boxes(self, targets: list[BoxTarget]) -> Callable[[], None]:
        """Checks and leases the sources, and returns the function that writes `targets`."""
        plan = self._prepare(targets)

        def write_targets() -> None:
            had_written, self.has_written = self.has_written, True
            try:
                self.transferred_bytes += plan.run().bytes
            except PullError as error:
                self.has_written = had_written or error.dirty
                raise

        return write_targets

    def fetch_tensor(self, name: str, device: torch.device) -> torch.Tensor:
        """The same pull prefetches later tensors of the kinds that have been fetched so far."""
        if name not in self._prefetched:
            self._fetched_patterns.add(_get_name_pattern(name))
            self.probe_sources()
            batch = self._select_batch(name)
            self._prefetched = {key: each for key, each in self._prefetched.items() if key in batch}
            tensors = {
                key: torch.empty(info.shape, dtype=getattr(torch, info.dtype), device=device)
                for key, info in batch.items()
                if key not in self._prefetched
            }
            targets = [
                (each, Box(each.shape, (0,) * each.ndim, key)) for key, each in tensors.items()
            ]
            self.transferred_bytes += self._prepare(targets).run().bytes
            self._prefetched |= tensors
        return self._prefetched.pop(name)

    def _select_batch(self, first_name: str) -> dict[str, TensorInfo]:
        batch: dict[str, TensorInfo] = {}
        byte_count = 0
        for info in self.index.tensors[self._positions[first_name] :]:
            if _get_name_pattern(info.name) in self._fetched_patterns:
                byte_count += _count_bytes(info)
                if batch and byte_count > BUFFER_BYTES:
                    break
                batch[info.name] = info
        return batch

    def _prepare(self, targets: list[BoxTarget]) -> Plan:
        tensors = {str(key): tensor for key, (tensor, _) in enumerate(targets)}
        boxes = {str(key): box for key, (_, box) in enumerate(targets)}
        identity = make_shard_identity(self.index.revision)
        target = ModelTensors(identity, tensors, None, boxes, writable=True).to_sliced_target()
        return self._node.prepare_target(target, self._sources)
