"""A reader's handle to one connected source."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from allrail import _core
from allrail.transfer.manifest.identity import get_rank_and_size
from allrail.transfer.manifest.schema import Manifest
from allrail.transfer.net.addresses import Candidate
from allrail.transfer.net.connection import Connection

CANCELLED_MESSAGE = "the pull was cancelled"


@dataclass(eq=False)
class Source:
    """A source that has passed all checks. Its lease lasts as long as `connection`."""

    candidate: Candidate
    manifest: Manifest
    content_hash: str
    connection: Connection
    bytes_transferred: _core.Counter = field(default_factory=_core.Counter)

    @property
    def shard(self) -> tuple[int, int]:
        return get_rank_and_size(self.manifest.identity)

    def terminate(self, reason: str = "the reader is done") -> None:
        """Interrupts the transfers on `connection`. Thread-safe."""
        self.connection.terminate(reason)

    def release(self) -> None:
        self.terminate()
        self.connection.close()


def release_sources(sources: Iterable[Source]) -> None:
    for source in sources:
        source.release()


def get_content_hash(sources: list[Source]) -> str | None:
    """Returns None for a sliced pull, whose content has no single hash."""
    return None if any(source.candidate.shard for source in sources) else sources[0].content_hash
