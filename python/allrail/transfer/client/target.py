"""The interface through which a pull checks sources and writes to its destination."""

from allrail import _core
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.manifest.schema import Manifest, SliceRequest


class Target:
    """Base class of pull destinations.

    By default it copies the full content of any source whose manifest is compatible with
    `identity`.
    """

    identity: Identity
    max_active_sources = 4  # Each connection allocates an arena.
    has_boxes = False  # Whether any of its tensors declares a box.
    # Whether the position of each tensor in its global tensor is known.
    is_sliceable = False
    compares_sources = True  # Whether sources with different content would give different results.
    requests_digests = False  # Whether `list_parts_to_digest` applies.
    _pull: _core.Pull | None = None

    def find_rejection_reason(self, manifest: Manifest) -> str:
        """Returns an empty string if the source is acceptable."""
        return manifest.find_incompatibility(self.identity)

    def to_sliced_target(self) -> "Target":
        """Returns a target with the same memory, for sources that are sharded differently."""
        return self

    def list_slice_requests(self, manifest: Manifest) -> list[SliceRequest] | None:
        """Returns the slices that the target could use from a source, or None for all content."""
        return None

    def list_parts_to_digest(self, manifest: Manifest) -> list[int]:
        """Returns indices in `list_parts`. Their digests are stored in `manifest.part_digests`."""
        return []

    def find_source_error(self, manifests: list[Manifest]) -> str:
        """Returns why these sources together cannot fill the target, or an empty string."""
        return "" if manifests else "no source"

    def compute_total_bytes(self, manifests: list[Manifest]) -> int:
        return manifests[0].size

    def assign_transfers(
        self, manifests: list[Manifest], verify: bool, timeout: float
    ) -> list[_core.Pull | None]:
        """Returns each source's transfer. Called again with new sources until `is_filled`."""
        manifest = manifests[0]
        self._pull = self._pull or _core.Pull.create_full(
            self.open_content(manifest), manifest.digests, verify, timeout
        )
        return [self._pull] * len(manifests)

    def is_filled(self) -> bool:
        """Called after all assigned transfers have stopped."""
        return bool(self._pull and self._pull.complete)

    def open_content(self, manifest: Manifest) -> _core.SegmentList:
        raise NotImplementedError

    def mark_modified(self) -> None:
        """Called before the first write and after the last, whether or not the pull succeeds."""

    def commit(self, manifest: Manifest) -> list[str]:
        """The last step of a successful pull. Returns the names of the floats that it changed."""
        return []
