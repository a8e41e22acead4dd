"""The two-rank mesh that carries a transfer, and the request that precedes it."""

from functools import cached_property
from typing import Annotated

from msgspec import Meta, Struct

from allrail import _core
from allrail.config import Config
from allrail.mesh import Mesh
from allrail.rendezvous import MIN_ROUND_TIMEOUT
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.net import cores
from allrail.transfer.net.framing import FramedSocket

READER, SOURCE = 0, 1
_MAX_BOOTSTRAP_BYTES = 1 << 20
MAX_SHARD_COUNT = 256
ShardList = Annotated[list[Identity], Meta(max_length=MAX_SHARD_COUNT)]


class ManifestRequest(Struct):
    """A reader's first message.

    The source responds with the shards that the reader could slice, and then with a leased
    manifest.
    """

    identity: Identity
    any_model: bool = False  # Accept any model and revision.
    has_boxes: bool = False  # The target declares boxes.
    # Indices of parts to digest will follow the manifest.
    requests_digests: bool = False
    # If set, this socket is the data connection of the tunnel with this key.
    join_key: bytes = b""
    requests_files: bool = False  # Selects the protocol of `manifest.listing` instead.


class Connection(Mesh):
    """Verifies every rail with data. After that, a failure of `channel` has no effect."""

    def __init__(
        self, rank: int, channel: FramedSocket, session_key: bytes, config: Config
    ) -> None:
        def exchange(payload: bytes) -> list[bytes]:
            if rank == READER:
                channel.send(payload)
            remote_payload = channel.receive(bytes, _MAX_BOOTSTRAP_BYTES)
            if rank == SOURCE:
                channel.send(payload)
            return [payload, remote_payload]

        channel.timeout = max(channel.timeout, MIN_ROUND_TIMEOUT)
        self.rank, self.size = rank, 2
        self._connect(exchange, config, bulk_key=session_key)

    @cached_property
    def free_core_count(self) -> int:
        """For the native transfer, which starts helper threads on these cores."""
        return cores.count_free_cores()

    def terminate(self, reason: str) -> None:
        """Fails the transfers of both ranks immediately. Thread-safe."""
        _core.fail_group(self, reason)
