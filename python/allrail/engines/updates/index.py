"""The index, in which a trainer's rank 0 describes its current version."""

import msgspec
import numpy as np
from msgspec import Struct

from allrail.transfer.manifest.identity import Identity
from allrail.transfer.manifest.schema import Manifest
from allrail.transfer.weights.tensors import ModelTensors

# Always published, unlike the index, so it distinguishes a busy trainer from an unreachable one.
LIVENESS_IDENTITY = Identity("trainer", kind="checkpoint", layout="liveness")
INDEX_IDENTITY = Identity("trainer", kind="checkpoint", layout="index 1")
# A tensor of which every trainer rank publishes one element. Pulling it tests all of them.
PROBE_NAME = "allrail.probe"


class TensorInfo(Struct, array_like=True, frozen=True):
    name: str
    dtype: str
    shape: tuple[int, ...]


class VersionIndex(Struct):
    version: int
    revision: str  # Unlike `version`, it differs between training runs.
    addresses: list[list[str]]  # By trainer rank.
    tensors: list[TensorInfo]  # In loading order.


def make_shard_identity(revision: str, rank: int = 0, size: int = 1) -> Identity:
    return Identity("trainer", revision, rank, size, kind="checkpoint", layout="shards")


class IndexContent(ModelTensors):
    """A publication whose only information is its manifest's metadata."""

    def __init__(self, identity: Identity, index: VersionIndex | None = None) -> None:
        super().__init__(identity, {"unused": np.zeros(1)}, None, writable=False)
        self._metadata = msgspec.msgpack.encode(index)

    def build_manifest(self) -> Manifest:
        manifest = super().build_manifest()
        manifest.metadata = self._metadata
        return manifest
