"""The trainer's side of weight updates."""

import functools
import secrets
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from allrail.config import Config
from allrail.engines.updates.index import (
    INDEX_IDENTITY,
    LIVENESS_IDENTITY,
    PROBE_NAME,
    IndexContent,
    TensorInfo,
    VersionIndex,
    make_shard_identity,
)
from allrail.engines.updates.request import DEFAULT_TIMEOUT, describe_error
from allrail.engines.updates.shards import ShardReader, assign_shards, make_shard_reader
from allrail.errors import AllrailError, ArgumentError
from allrail.transfer.lifecycle import Closeable, validate_duration
from allrail.transfer.manifest.boxes import Box
from allrail.transfer.net.addresses import join_address, split_address
from allrail.transfer.node import Node
from allrail.transfer.server.publication import Publication


class WeightPublisher(Closeable):
    """Publishes versions of a trainer's weights. Every rank of `group` makes the same calls.

    `model` is a torch Module, a mapping of checkpoint names to tensors or DTensors, or a function
    that returns such a mapping. Each rank keeps its shard in host memory, converted to `dtype`,
    except for a Module's buffers and the names that match a pattern in `keep_dtype`. Rank r adds r
    to a nonzero port in `listen`. `address` is the `source` to give to engines.
    """

    def __init__(
        self,
        model: Any,
        listen: str | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        keep_dtype: Collection[str] = (),
        group: Any = None,
        track_changes: bool = True,
        drain: float = DEFAULT_TIMEOUT,
        config: Config | None = None,
    ) -> None:
        super().__init__()
        self.version: int | None = None  # The last that was published.
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self._size = dist.get_world_size(group) if dist.is_initialized() else 1
        self._group = group
        self._track_changes = track_changes
        self._drain_timeout = validate_duration("drain", drain)
        self._read_shards: ShardReader = make_shard_reader(model, dtype, keep_dtype)
        self._run_id = ""
        self._buffers: dict[str, torch.Tensor] = {}  # By index in `_layout`.
        self._layout: list[tuple[TensorInfo, list[Box]]] = []
        self._shard_publication: Publication | None = None
        self._index_publication: Publication | None = None
        self._resources = ExitStack()
        try:
            self._addresses = self.run_on_all_ranks(lambda: self._listen(listen, config))
        except BaseException:
            self.close()
            raise
        self.address = ",".join(self._addresses[0])

    def publish(self, version: int | None = None) -> int:
        """Publishes the model's current values, and returns their version.

        `version` must increase, and defaults to the previous one plus 1. Engines that are loading
        the previous version get `drain` seconds to finish. The model may change on return.
        """
        self.check_process()
        previous = -1 if self.version is None else self.version
        version = max(previous, 0) + 1 if version is None else version
        if len(set(self.run_on_all_ranks(lambda: repr(version)))) > 1:
            raise ArgumentError(f"version={version!r} differs between the trainer's ranks")
        if type(version) is not int or not previous < version < 1 << 63:
            raise ArgumentError(f"version={version!r}: expected an integer above {previous}")
        try:
            with ExitStack() as updates:
                # The index is unavailable from before the first shard changes until after the last.
                if self._index_publication:
                    updates.enter_context(self._index_publication.update(drain=self._drain_timeout))
                self.run_on_all_ranks(lambda: None)
                if not self._shard_publication:
                    self._assign_shards()
                revision = f"{self._run_id}-{version}"
                self.run_on_all_ranks(functools.partial(self._publish_shards, revision))
                self._index = VersionIndex(version, revision, self._addresses, self._tensors)
        except BaseException:
            self._close_publications()  # The next call starts afresh.
            raise
        if self.rank == 0 and not self._index_publication:
            self._index_publication = self._node.publish_content(
                INDEX_IDENTITY, lambda identity: IndexContent(identity, self._index), None
            )
        self.version = version
        return version

    def stats(self) -> dict[str, int]:
        """This rank's `bytes` in one version, and its `bytes_sent` of all versions."""
        stats = self._shard_publication.stats() if self._shard_publication else {}
        return {key: stats.get(key, 0) for key in ("bytes", "bytes_sent")}

    def close(self) -> None:
        """Engines that are loading get `drain` seconds to finish."""
        if self._index_publication:
            self._index_publication.close(drain=self._drain_timeout)
        self._resources.close()
        self._close_publications()

    def run_on_all_ranks[T](self, function: Callable[[], T]) -> list[T]:
        """Returns every rank's result. If `function` raises on one rank, all ranks raise."""
        if self._size == 1:
            return [function()]
        result, failure = None, None
        try:
            result = function()
        except Exception as error:
            failure = error
        outcomes: list[Any] = [None] * self._size
        dist.all_gather_object(outcomes, (result, failure and describe_error(failure)), self._group)
        if failure:
            raise failure
        for rank, (_, message) in enumerate(outcomes):
            if message:
                raise AllrailError(f"trainer rank {rank} failed: {message}", peer=rank)
        return [result for result, _ in outcomes]

    def _listen(self, listen: str | None, config: Config | None) -> list[str]:
        config = config or Config()
        try:
            host, port = split_address(listen or (":0" if config.token else "127.0.0.1:0"))
        except ValueError as error:
            raise ArgumentError(f"listen={listen!r}: {error}") from None
        address = join_address(host, port and port + self.rank)
        self._node = self._resources.enter_context(Node(address, config=config))
        if self.rank == 0:
            self._node.publish_content(LIVENESS_IDENTITY, IndexContent, None)
        return self._node.addresses

    def _assign_shards(self) -> None:
        layouts = self.run_on_all_ranks(
            lambda: [(shard.info, shard.boxes) for shard in self._read_shards()]
        )
        self._tensors, assigned_indices = assign_shards(layouts)
        self._layout, self._assigned_indices = layouts[self.rank], assigned_indices[self.rank]
        self._run_id = self.run_on_all_ranks(lambda: secrets.token_hex(8))[0]

    def _publish_shards(self, revision: str) -> None:
        if self._shard_publication:
            with self._shard_publication.update(revision, track_changes=self._track_changes):
                self._copy_shards()
            return
        self._copy_shards()
        boxes = {key: self._layout[int(key)][1] for key in self._buffers}
        self._shard_publication = self._node.publish(
            make_shard_identity(revision, self.rank, self._size),
            self._buffers | {PROBE_NAME: torch.zeros(1, dtype=torch.int64, device="cpu")},
            boxes=boxes | {PROBE_NAME: [Box((self._size,), (self.rank,))]},
        )

    def _copy_shards(self) -> None:
        layout = []
        for index, (info, boxes, tensor) in enumerate(self._read_shards()):
            layout.append((info, boxes))
            if index not in self._assigned_indices or layout[index] != self._layout[index]:
                continue
            if (key := str(index)) not in self._buffers:
                dtype = getattr(torch, info.dtype)
                self._buffers[key] = torch.empty(tensor.shape, dtype=dtype, device="cpu")
            self._buffers[key].copy_(tensor.detach())
        if layout != self._layout:
            raise ArgumentError(
                "the model's tensor names, shapes or sharding differ from the previous version's."
                " If that is intended, call publish() again"
            )

    def _close_publications(self) -> None:
        for publication in filter(None, (self._index_publication, self._shard_publication)):
            publication.close(drain=0)
        self._index_publication = self._shard_publication = None
        self._buffers = {}
