"""An engine worker's end of KV transfers, between engines of any TP and PP sizes."""

import platform
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import torch

from allrail.config import Config
from allrail.transfer.blocks.cache import SourceKey
from allrail.transfer.blocks.heads import list_overlapping_ranks
from allrail.transfer.blocks.reader import BlockReader, ShardBlocks
from allrail.transfer.blocks.shards import ShardedCache
from allrail.transfer.blocks.source import BlockSource
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.net.addresses import (
    get_default_listen_address,
    join_address,
    parse_sources,
    split_address,
)
from allrail.transfer.node import DEFAULT_TIMEOUT, Node

MAX_WORKER_COUNT = 1024
type Sections = Sequence[Mapping[str, Any]]  # See ShardedCache.


class SourceWorker(msgspec.Struct, frozen=True, array_like=True):
    """A worker of a prefill engine."""

    addresses: tuple[str, ...]
    tp_rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_WORKER_COUNT)]
    tp_size: Annotated[int, msgspec.Meta(gt=0, le=MAX_WORKER_COUNT)]


class SectionBlocks(NamedTuple):
    section_index: int
    blocks: Any
    first_index: int | None = None  # As `Blocks.first`.


def describe_cpu(device: torch.device) -> list[str]:
    """CPU attention kernels arrange a block's elements for the instruction set."""
    if device.type != "cpu":
        return []
    has_amx = torch.cpu._is_amx_tile_supported()  # noqa: SLF001
    return [platform.machine(), torch.backends.cpu.get_cpu_capability(), *["AMX"] * has_amx]


class KvSource:
    """Offers a worker's blocks. `blocks.offer` takes a list of indices for each section."""

    def __init__(self, identity: Identity, sections: Sections, port: int = 0) -> None:
        cache, config = ShardedCache(identity, sections, writable=False), Config()
        host, _ = split_address(config.listen or get_default_listen_address(config.token))
        self.node = Node(join_address(host, port), config=config)
        self.blocks = BlockSource(cache, self.node.publish_content(identity, lambda _: cache, None))
        self.worker = SourceWorker(tuple(self.node.addresses), identity.rank, identity.size)

    def close(self) -> None:
        self.node.close(drain=0)


class KvReader:
    """Fetches a worker's heads and layers from the workers of a prefill engine."""

    def __init__(self, identity: Identity, sections: Sections) -> None:
        self._identity = identity
        self._cache = ShardedCache(identity, sections, writable=True)
        self._node = Node()  # Closes the reader at exit.
        self.blocks: BlockReader = self._node.add_block_reader(self._cache, DEFAULT_TIMEOUT)

    def select_sources(self, workers: Iterable[SourceWorker]) -> list[SourceWorker]:
        """Returns the workers, of every stage, whose offers this rank must release."""
        rank, size = self._identity.rank, self._identity.size
        return [
            each
            for each in workers
            if each.tp_rank in list_overlapping_ranks(rank, size, each.tp_size)
        ]

    def start_fetch(
        self,
        request: str,
        offer: str,
        sources: Iterable[SourceWorker],
        sections: Sequence[SectionBlocks],
        *,
        stage_count: int,
        offer_timeout: float = 0.0,
    ) -> None:
        """`stage_count` stages of this engine read each source. No kernel may write the blocks.

        Without `sections`, this only releases the offers.
        """
        parts = [
            ShardBlocks(
                source.addresses,
                section.blocks,
                offer,
                section.first_index,
                shard=(source.tp_rank, source.tp_size),
                section_index=section.section_index,
                reader_count=stage_count
                * len(list_overlapping_ranks(source.tp_rank, source.tp_size, self._identity.size)),
            )
            for source in sources
            for section in sections or [SectionBlocks(0, [])]
        ]
        self.blocks.fetch(request, parts, patience=offer_timeout, settled=True)
        if not sections:  # An engine with no request to wait for may stop polling.
            threading.Thread(
                target=self.blocks.wait_for_request,
                args=[request],
                name="allrail-release",
                daemon=True,
            ).start()

    def find_coverage_error(self, sources: Iterable[SourceWorker]) -> str:
        """Call after successful fetches from `sources`. Describes a tensor that is incomplete."""
        return self._cache.find_coverage_error(
            SourceKey(
                ",".join(parse_sources(each.addresses, self._identity)),
                (each.tp_rank, each.tp_size),
            )
            for each in sources
        )

    def close(self) -> None:
        self._node.close(drain=0)
