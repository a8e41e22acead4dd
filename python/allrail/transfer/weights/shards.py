"""Checks that the shards which a sliced pull combines are one version of one model."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from allrail.transfer.manifest.schema import Manifest, Part


class Fingerprint(NamedTuple):
    """The digest of a part that the target could also take from another rank or name."""

    tensor_index: int  # In the target.
    part: Part
    digest: bytes
    is_assumed_replicated: bool  # It has no box, although its source is one shard of several.


class ShardSet:
    """The versions, floats and fingerprints of the sources that have one `size`."""

    def __init__(self, size: int, *, compares_floats: bool) -> None:
        self._compares_floats = compares_floats
        self._size = size
        self._update_counts: dict[int, set[int]] = defaultdict(set)  # By rank.
        self._floats: dict[int, dict[str, float]] = {}
        self._fingerprints: dict[int, list[Fingerprint]] = {}

    def add(self, manifest: Manifest, fingerprints: Iterable[Fingerprint]) -> None:
        """Replicas of one rank have equal content, but may differ in `update_count`."""
        rank = manifest.identity.rank
        self._update_counts[rank].add(manifest.update_count)
        self._floats[rank] = manifest.floats
        self._fingerprints[rank] = list(fingerprints)

    def find_conflict(self) -> str:
        if not set.intersection(*self._update_counts.values()):
            counts = ", ".join(
                f"rank {rank}: {max(each)}" for rank, each in sorted(self._update_counts.items())
            )
            return (
                f"the shards are at different versions (calls of update() under this revision:"
                f" {counts}). Pass the same new revision to update() on every rank"
            )
        if self._compares_floats and len(set(map(repr, self._floats.values()))) > 1:
            return "the shards' floats differ, so the target's values are ambiguous"
        return self._compare_fingerprints()

    def _compare_fingerprints(self) -> str:
        first_seen: dict[object, tuple[int, Fingerprint]] = {}
        for rank, fingerprints in sorted(self._fingerprints.items()):
            for each in fingerprints:
                key = each.tensor_index, each.part.offset, each.part.extent
                first_rank, first = first_seen.setdefault(key, (rank, each))
                if first.digest == each.digest:
                    continue
                if first.part.name != each.part.name:
                    return (
                        f"{first.part.name!r} and {each.part.name!r} are tied here, but have"
                        " different values at the source. Untie them"
                    )
                return (
                    f"{each.part.name!r} differs between source ranks {first_rank} and {rank}."
                    " Declare it in boxes=, or publish one version on all ranks"
                )
        if len(self._fingerprints) < self._size:
            missing_rank = min(set(range(len(self._fingerprints) + 1)) - self._fingerprints.keys())
            for _, each in first_seen.values():
                if each.is_assumed_replicated:
                    return (
                        f"{each.part.name!r} has no box, and without source rank {missing_rank} of"
                        f" {self._size} it is not known to be equal on all ranks. List every rank"
                    )
        return ""
