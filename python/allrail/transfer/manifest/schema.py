"""The manifest, in which a source describes its content, and requests for slices of it."""

import hashlib
import operator
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from allrail import _core
from allrail.errors import ArgumentError
from allrail.transfer.manifest.boxes import is_inside
from allrail.transfer.manifest.identity import (
    Identity,
    find_accelerator_mismatch,
    format_mismatches,
    is_directory,
    is_quantized,
    list_mismatches,
)

MAX_TENSOR_COUNT = 1_000_000
MAX_MANIFEST_BYTES = 128 << 20
CLASS_KEY = "__class__"  # In `constants`, the suffix of a name whose value describes a class.
_DIGEST_BYTES = 8
_Dims = Annotated[tuple[int, ...], Meta(max_length=32)]


class View(Struct, array_like=True, gc=False):
    """A tensor. `storage` is the index of the memory range that overlapping tensors share."""

    name: str
    dtype: str
    shape: _Dims
    strides: _Dims  # In bytes. Zero for an empty tensor or a dimension of extent 1.
    storage: int
    offset: int


class Part(Struct, array_like=True, gc=False):
    """A box of a global tensor, which starts `byte_offset` bytes into the view `view_index`."""

    name: str
    dtype: str
    shape: _Dims
    offset: _Dims
    extent: _Dims
    view_index: int
    byte_offset: int
    strides: _Dims

    def __post_init__(self) -> None:
        if not is_inside(self.offset, self.extent, self.shape):
            raise ValueError("a box lies outside its tensor")


class SliceRequest(Struct, array_like=True, gc=False):
    """The region of one part that a reader requests."""

    part_index: int
    start: _Dims
    extent: _Dims


SliceRequests = Annotated[list[SliceRequest], Meta(max_length=MAX_TENSOR_COUNT)]


class Constant(Struct, array_like=True, gc=False):
    """A value that a pull does not write, so it must already be equal in the target."""

    text: str
    is_required: bool  # If false, it is compared only when both models have it.
    is_per_shard: bool  # It may depend on the shard, as a head count does.


class Manifest(Struct):
    identity: Identity
    views: Annotated[list[View], Meta(max_length=MAX_TENSOR_COUNT)]  # In order of name.
    floats: Annotated[dict[str, float], Meta(max_length=MAX_TENSOR_COUNT)]
    size: Annotated[int, Meta(ge=0)]
    digests: bytes
    parts: Annotated[list[Part], Meta(max_length=MAX_TENSOR_COUNT)] = []  # Only declared boxes.
    block_count: int = 0  # Nonzero for a live cache, whose `views` then describe one block.
    constants: Annotated[dict[str, Constant], Meta(max_length=MAX_TENSOR_COUNT)] = {}
    update_count: int = 0  # Calls of `update` since the revision was set.
    metadata: bytes = b""  # Opaque here. The engine plug-ins define it.
    # By index in `list_parts`. The reader requests them separately and stores them here.
    part_digests: dict[int, bytes] = {}

    def __post_init__(self) -> None:
        if len(self.digests) != -(-self.size // _core.BULK_CHUNK_SIZE) * _DIGEST_BYTES:
            raise ValueError(f"the digests do not cover size={self.size}")

    def compute_content_hash(self) -> str:
        """Equal hashes mean equal tensors and floats."""
        encoded = msgspec.msgpack.encode((self.views, self.floats, self.digests))
        return hashlib.sha256(encoded).hexdigest()

    def find_incompatibility(self, target: Identity, *, is_live_cache: bool = False) -> str:
        """Returns why this content does not suit `target`, or an empty string."""
        if mismatches := list_mismatches(self.identity, target):
            return f"the source has {format_mismatches(mismatches)}"
        if is_live_cache and not self.block_count:
            return "the source is not a live cache"
        if self.block_count and not is_live_cache:
            return "the source is a live cache, which requires a block reader"
        return find_accelerator_mismatch(self.identity, target, self.list_quantized_names())

    def list_quantized_names(self) -> Iterator[str]:
        return (view.name for view in self.views if is_quantized(view.dtype, len(view.shape)))


def list_parts(identity: Identity, views: list[View], declared_parts: list[Part]) -> list[Part]:
    """A tensor without a declared box is one part. A directory's views are files, so add none."""
    if is_directory(identity):
        return declared_parts
    boxed_view_indices = {part.view_index for part in declared_parts}
    return declared_parts + [
        Part(
            view.name,
            view.dtype,
            view.shape,
            (0,) * len(view.shape),
            view.shape,
            index,
            0,
            view.strides,
        )
        for index, view in enumerate(views)
        if index not in boxed_view_indices
    ]


def locate_slice(
    request: SliceRequest, parts: list[Part]
) -> tuple[Part, int, list[tuple[int, int]]]:
    """Returns the part, the slice's byte offset in its view, and its extents and strides."""
    if not 0 <= request.part_index < len(parts) or not is_inside(
        request.start, request.extent, parts[request.part_index].extent
    ):
        raise ArgumentError(
            f"the requested slice of part {request.part_index} is outside the content"
        )
    part = parts[request.part_index]
    byte_offset = part.byte_offset + sum(map(operator.mul, request.start, part.strides))
    return part, byte_offset, list(zip(request.extent, part.strides, strict=True))


def get_byte_range(
    byte_offset: int, element_size: int, dims: list[tuple[int, int]]
) -> tuple[int, int]:
    """Returns the offset and size of the smallest range that contains a strided slice."""
    spans = [(extent - 1) * stride for extent, stride in dims]
    return byte_offset + sum(min(each, 0) for each in spans), element_size + sum(map(abs, spans))


def digest_content(content: _core.SegmentList) -> bytes:
    return hashlib.sha256(content.compute_digests()).digest()


def request_whole_part(index: int, part: Part) -> SliceRequest:
    return SliceRequest(index, (0,) * len(part.extent), part.extent)
