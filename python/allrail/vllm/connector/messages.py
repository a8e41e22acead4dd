"""What the connector passes between engines, and between an engine's scheduler and workers."""

from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from allrail.engines.kv import MAX_WORKER_COUNT, SectionBlocks, SourceWorker

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class OfferedGroup(msgspec.Struct, array_like=True):
    block_size: _Count  # Tokens in a block, or 0 for a state that is always one block.
    first_position: _Count  # The index in the request's block table of the first offered block.


class RemotePrefill(msgspec.Struct):
    """The prefiller's `kv_transfer_params`, which a client forwards to the decoder."""

    allrail_offer: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    allrail_sources: Annotated[
        list[SourceWorker], msgspec.Meta(min_length=1, max_length=MAX_WORKER_COUNT)
    ]
    allrail_groups: list[OfferedGroup]
    remote_num_tokens: _Count


@dataclass
class BlockOffer:
    request_id: str
    name: str
    section_blocks: list[list[int]]


@dataclass
class BlockLoad:
    request_id: str | None  # None to release the offer without fetching or reporting anything.
    remote: RemotePrefill
    sections: list[SectionBlocks] = field(default_factory=list)
    error: str = ""  # If set, the workers release the offer and report a failure.


@dataclass
class StepMetadata(base.KVConnectorMetadata):  # type: ignore[misc]
    offers: list[BlockOffer] = field(default_factory=list)
    loads: list[BlockLoad] = field(default_factory=list)


@dataclass
class WorkerMetadata(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    worker: SourceWorker
