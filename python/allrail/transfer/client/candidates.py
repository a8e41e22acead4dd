"""What a reader has learned about the candidate sources of one transfer."""

from allrail.config import Config, make_log
from allrail.transfer.net.addresses import Candidate, resolve_sources


class CandidateTable:
    def __init__(self, names: list[str], config: Config) -> None:
        self._config = config
        self.rejected: dict[str, str] = {}  # The reason, by name.
        self.incompatible: set[str] = set()  # The names that were rejected for their manifests.
        self.untried = resolve_sources(names, self.rejected)
        self.other_shards: list[Candidate] = []  # Publications that the target could slice.
        # The content hash of each shard that transfers have been assigned to, by rank and size.
        self.expected_hashes: dict[tuple[int, int], str] = {}
        # The shard and content hash of each compatible source, whether or not it is in use.
        self.contents: dict[Candidate, tuple[tuple[int, int], str]] = {}

    def reject(self, candidate: Candidate, reason: str) -> None:
        self.rejected[candidate.name] = reason
        self.contents.pop(candidate, None)
        if all(each.name != candidate.name for each in self.other_shards):
            make_log(self._config).warning(f"skipped the source {candidate.name}: {reason}")

    def retry_as_shards(self, shards: list[Candidate]) -> None:
        self.untried += dict.fromkeys(shards)
        for candidate in shards:
            self.rejected.pop(candidate.name, None)
            self.incompatible.discard(candidate.name)

    def find_content_conflict(self) -> str:
        """Describes two sources of one shard whose hashes differ, or returns an empty string."""
        first_by_shard: dict[tuple[int, int], tuple[str, str]] = {}
        contents = sorted((each.name, *content) for each, content in self.contents.copy().items())
        for name, shard, content_hash in contents:
            first_name, first_hash = first_by_shard.setdefault(shard, (name, content_hash))
            if content_hash != first_hash:
                return (
                    f"{name} has a different content hash from {first_name} under the same identity"
                )
        return ""
