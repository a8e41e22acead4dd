"""Fills a rank's tensors from sources that are sharded differently.

The reader sends each source all the slices that it could use, which form that source's selection.
It then fetches only some byte ranges of each selection, so that every box is transferred once and
replicas share the load.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from allrail import _core
from allrail.errors import ArgumentError
from allrail.transfer.client.target import Target
from allrail.transfer.manifest.boxes import (
    Bounds,
    intersect_bounds,
    make_bounds,
    subtract_bounds,
    subtract_indices,
)
from allrail.transfer.manifest.identity import find_accelerator_mismatch, is_packed, is_shard_of
from allrail.transfer.manifest.schema import (
    Manifest,
    Part,
    SliceRequest,
    digest_content,
    list_parts,
)
from allrail.transfer.model.table import TensorTable
from allrail.transfer.weights.shards import Fingerprint, ShardSet


def _build_content(
    table: TensorTable, parts: list[Part], requests: list[SliceRequest]
) -> _core.SegmentList:
    content = _core.SegmentList(table.device)
    for request in requests:
        table.add_slice(content, parts, request)
    return content


@dataclass
class _TargetSlice:
    part: Part
    element_size: int
    names: list[str]  # Tied tensors are filled once, under any of their names.
    missing: list[Bounds]

    @property
    def box(self) -> Bounds:
        return make_bounds(self.part.offset, self.part.extent)


class _Match(NamedTuple):
    slice_index: int  # In `SlicedTarget._target_slices`.
    part_index: int  # In the source's `list_parts`.
    source_part: Part
    intersection: Bounds


class SlicedTarget(Target):
    max_active_sources = 16
    is_sliceable = True
    requests_digests = True

    def __init__(self, table: TensorTable, parts: list[Part]) -> None:
        self.identity = table.identity
        self._table = table
        self._has_floats = self.identity.kind != "checkpoint"
        target_slices: dict[object, _TargetSlice] = {}
        for part in (part for part in parts if 0 not in part.extent):
            location = table.addresses[part.view_index]
            box = make_bounds(part.offset, part.extent)
            key = location.address + part.byte_offset, part.strides, part.dtype, box
            names = target_slices.setdefault(
                key, _TargetSlice(part, location.element_size, [], [box])
            ).names
            names += [part.name] * (part.name not in names)
        self._target_slices = list(target_slices.values())
        self._assignments: list[tuple[_core.Pull, list[_Match]]] = []
        # Sources of different sizes cannot be compared, so all bytes come from those of one size.
        self._source_size: int | None = None
        self._used_manifests: dict[int, Manifest] = {}  # By rank.
        views_by_storage = defaultdict(set)
        for target_slice in self._target_slices:
            view_index = target_slice.part.view_index
            views_by_storage[table.views[view_index].storage].add(view_index)
        self._overlapping = {
            index
            for index, target_slice in enumerate(self._target_slices)
            if len(views_by_storage[table.views[target_slice.part.view_index].storage]) > 1
        }

    def find_rejection_reason(self, manifest: Manifest) -> str:
        remote = manifest.identity
        if manifest.block_count or not is_shard_of(remote, self.identity):
            return manifest.find_incompatibility(self.identity)
        if reason := find_accelerator_mismatch(
            remote, self.identity, manifest.list_quantized_names()
        ):
            return reason
        if remote.size > 1 and not manifest.parts:
            return "the source's tensors declare no boxes"
        if self._has_floats and (
            quantization := remote.quantization or next(manifest.list_quantized_names(), "")
        ):
            return (
                f"the source's quantized weights ({quantization}) are laid out for their own shard,"
                " and cannot be sliced. Pull from the same rank and size, or pull the checkpoint"
            )
        for index, _, part in self._find_parts_by_name(manifest):
            target_part = self._target_slices[index].part
            for field in ("dtype", "shape"):
                if getattr(part, field) != getattr(target_part, field):
                    return (
                        f"mismatch: the global tensor {part.name!r} has {field}"
                        f" {getattr(part, field)} at the source and"
                        f" {getattr(target_part, field)} here"
                    )
            is_same_box = (part.offset, part.extent) == (target_part.offset, target_part.extent)
            if is_packed(part.dtype, len(part.shape)) and not is_same_box:
                return f"{part.name!r} holds packed values ({part.dtype}), and cannot be sliced"
        for parts in self._group_parts_by_slice(manifest).values():
            boxes = defaultdict(set)
            for _, part in parts:
                boxes[part.name].add((part.offset, part.extent))
            if len(set(map(frozenset, boxes.values()))) > 1:
                return f"{list(boxes)} are tied here, but sharded differently at the source"
        mismatch = self._table.find_value_mismatch(manifest) if self._has_floats else ""
        return mismatch and f"mismatch: {mismatch}"

    def list_slice_requests(self, manifest: Manifest) -> list[SliceRequest]:
        return [
            _make_request(each.part_index, each.source_part, each.intersection)
            for each in self._find_matches(manifest)
        ]

    def list_parts_to_digest(self, manifest: Manifest) -> list[int]:
        """The parts that another rank or name also provides, or whose targets overlap."""
        indices, is_sharded = set(), manifest.identity.size > 1
        for slice_index, parts in self._group_parts_by_slice(manifest).items():
            names = {part.name for _, part in parts}
            views = [
                manifest.views[part.view_index]
                for _, part in parts
                if 0 <= part.view_index < len(manifest.views)
            ]
            locations = {
                (view.storage, view.offset + part.byte_offset, part.strides, part.offset)
                for view, (_, part) in zip(views, parts, strict=False)
            }
            is_untied = len(locations) > len({part.offset for _, part in parts})
            target_names = self._target_slices[slice_index].names
            is_tied_across_ranks = is_sharded and len(names) < len(target_names)
            for index, part in parts:
                is_replicated = is_sharded and part.extent == part.shape
                if (
                    is_untied
                    or is_tied_across_ranks
                    or is_replicated
                    or slice_index in self._overlapping
                ):
                    indices.add(index)
        return sorted(indices)

    def find_source_error(self, manifests: list[Manifest]) -> str:
        return self._select_size(manifests)[1]

    def compute_total_bytes(self, manifests: list[Manifest]) -> int:
        return sum(
            target_slice.element_size * math.prod(target_slice.part.extent)
            for target_slice in self._target_slices
        )

    def assign_transfers(
        self, manifests: list[Manifest], verify: bool, timeout: float
    ) -> list[_core.Pull | None]:
        parts = [target_slice.part for target_slice in self._target_slices]
        pulls: list[_core.Pull | None] = []
        size, _ = self._select_size(manifests)
        if size != self._source_size:
            self._source_size, self._used_manifests = size, {}
            for target_slice in self._target_slices:
                target_slice.missing = [target_slice.box]
        self._used_manifests |= {
            each.identity.rank: each for each in manifests if each.identity.size == size
        }
        chosen_by_source, _ = self._choose_matches(manifests, size)
        for manifest, chosen in zip(manifests, chosen_by_source, strict=True):
            matches = list(self._find_matches(manifest))
            ranges: list[tuple[int, int]] = []
            offset = 0
            for index, match in enumerate(matches):
                byte_count = self._count_bytes(match)
                if index in chosen:
                    range_start = ranges.pop()[0] if index - 1 in chosen else offset
                    ranges.append((range_start, offset + byte_count - range_start))
                offset += byte_count
            requests = [
                _make_request(each.slice_index, parts[each.slice_index], each.intersection)
                for each in matches
            ]
            pull = _core.Pull(_build_content(self._table, parts, requests), ranges, verify, timeout)
            self._assignments.append((pull, [matches[index] for index in chosen]))
            pulls.append(pull if ranges else None)
        return pulls

    def is_filled(self) -> bool:
        for pull, matches in self._assignments:
            for match in matches if pull.complete else ():
                target_slice = self._target_slices[match.slice_index]
                target_slice.missing = subtract_bounds(target_slice.missing, match.intersection)
        self._assignments = []
        return not any(target_slice.missing for target_slice in self._target_slices)

    def mark_modified(self) -> None:
        self._table.increment_versions()

    def commit(self, manifest: Manifest) -> list[str]:
        used = list(self._used_manifests.values())
        for each in used if self._overlapping else ():
            self._verify_overlapping(each)
        return self._table.finish_pull(used[0].floats if self._has_floats else None)

    def _verify_overlapping(self, manifest: Manifest) -> None:
        """Tensors that share memory here overwrite each other if they differ at the source."""
        for match in self._find_matches(manifest):
            part = self._target_slices[match.slice_index].part
            source_box = make_bounds(match.source_part.offset, match.source_part.extent)
            if match.slice_index in self._overlapping and match.intersection == source_box:
                content = _build_content(self._table, [part], [_make_request(0, part, source_box)])
                if digest_content(content) != manifest.part_digests[match.part_index]:
                    raise ArgumentError(
                        f"{part.name!r} shares memory with another tensor here, but"
                        " not at the source. Untie them"
                    )

    def _select_size(self, manifests: list[Manifest]) -> tuple[int, str]:
        """Returns the size of the sources to use, or else why no size is usable."""
        sizes = {manifest.identity.size for manifest in manifests}
        errors = []
        for size in sorted(sizes, key=lambda size: (size != self._source_size, size)):
            if not (
                error := self._find_uncovered_range(manifests, size)
                or self._find_conflict(manifests, size)
            ):
                return size, ""
            errors.append(error)
        return 0, errors[0] if errors else self._find_uncovered_range([], 0) or "no source"

    def _find_uncovered_range(self, manifests: list[Manifest], size: int) -> str:
        _, missing_by_slice = self._choose_matches(manifests, size)
        for target_slice, missing in zip(self._target_slices, missing_by_slice, strict=True):
            if missing:
                index_range = ", ".join(
                    f"{low}:{high}" for low, high in zip(*missing[0], strict=True)
                )
                return f"no source has {target_slice.part.name!r}[{index_range}]"
        return ""

    def _find_conflict(self, manifests: list[Manifest], size: int) -> str:
        shards = ShardSet(size, compares_floats=self._has_floats)
        for manifest in (*self._used_manifests.values(), *manifests):
            if manifest.identity.size == size:
                shards.add(manifest, self._list_fingerprints(manifest))
        return shards.find_conflict()

    def _list_fingerprints(self, manifest: Manifest) -> Iterator[Fingerprint]:
        for slice_index, index, part in (
            self._find_parts_by_name(manifest) if manifest.part_digests else ()
        ):
            if index in manifest.part_digests:
                has_no_box = manifest.identity.size > 1 and index >= len(manifest.parts)
                yield Fingerprint(slice_index, part, manifest.part_digests[index], has_no_box)

    def _group_parts_by_slice(self, manifest: Manifest) -> dict[int, list[tuple[int, Part]]]:
        groups = defaultdict(list)
        for slice_index, index, part in self._find_parts_by_name(manifest):
            groups[slice_index].append((index, part))
        return groups

    def _count_bytes(self, match: _Match) -> int:
        low, high = match.intersection
        element_count = math.prod(subtract_indices(high, low))
        return self._target_slices[match.slice_index].element_size * element_count

    def _find_parts_by_name(self, manifest: Manifest) -> Iterator[tuple[int, int, Part]]:
        """Yields a target slice's index, and the index and part of each same-named source box."""
        by_name = defaultdict(list)
        for index, part in enumerate(list_parts(manifest.identity, manifest.views, manifest.parts)):
            by_name[part.name].append((index, part))
        for index, target_slice in enumerate(self._target_slices):
            for name in target_slice.names:
                for part_index, part in by_name.get(name, ()):
                    yield index, part_index, part

    def _find_matches(self, manifest: Manifest) -> Iterator[_Match]:
        for slice_index, part_index, part in self._find_parts_by_name(manifest):
            target_box = self._target_slices[slice_index].box
            if intersection := intersect_bounds(target_box, make_bounds(part.offset, part.extent)):
                yield _Match(slice_index, part_index, part, intersection)

    def _choose_matches(
        self, manifests: list[Manifest], size: int
    ) -> tuple[list[set[int]], list[list[Bounds]]]:
        """Returns the matches to fetch from each source of `size`, and each slice's gaps."""
        candidates_by_slice = defaultdict(list)
        for source_index, manifest in enumerate(manifests):
            if manifest.identity.size == size:
                for index, match in enumerate(self._find_matches(manifest)):
                    candidates_by_slice[match.slice_index].append((source_index, index, match))
        chosen: list[set[int]] = [set() for _ in manifests]
        bytes_by_source = [0] * len(manifests)
        missing_by_slice = [
            target_slice.missing if size == self._source_size else [target_slice.box]
            for target_slice in self._target_slices
        ]
        for slice_index, candidates in candidates_by_slice.items():
            candidates.sort(key=lambda each: bytes_by_source[each[0]])
            for source_index, index, match in candidates:
                missing = missing_by_slice[slice_index]
                if any(intersect_bounds(box, match.intersection) for box in missing):
                    missing_by_slice[slice_index] = subtract_bounds(missing, match.intersection)
                    chosen[source_index].add(index)
                    bytes_by_source[source_index] += self._count_bytes(match)
        return chosen, missing_by_slice


def _make_request(index: int, part: Part, intersection: Bounds) -> SliceRequest:
    low, high = intersection
    return SliceRequest(index, subtract_indices(low, part.offset), subtract_indices(high, low))
