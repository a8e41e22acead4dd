"""The messages between a served directory and its readers.

After `ManifestRequest(requests_files=True)` the source sends a `Listing`. The reader then sends any
number of `FileRequest`s, each of which has one response. A content offset addresses the
concatenation of the listed files.
"""

from typing import Annotated

from msgspec import Meta, Struct

MAX_FILE_COUNT = 4096
_Size = Annotated[int, Meta(ge=0, le=1 << 50)]
_FileIndices = Annotated[list[int], Meta(max_length=MAX_FILE_COUNT)]
_Strings = Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(max_length=256)]


class FileEntry(Struct, array_like=True, frozen=True):
    name: str
    size: _Size
    header_size: _Size = 0  # The bytes before the first tensor of a safetensors file.


class Listing(Struct):
    model: str
    revision: str
    # A digest of the files' sizes, inodes and modification times. It survives a restart of the
    # source, but differs between two copies of the same content.
    version: Annotated[str, Meta(pattern=r"\A[0-9a-f]{40}\Z")]
    files: Annotated[list[FileEntry], Meta(max_length=MAX_FILE_COUNT)]
    commit: Annotated[str, Meta(pattern=r"\A([0-9a-f]{40})?\Z")] = ""  # Of a hub snapshot.
    refs: _Strings = []  # The branches and tags that point to `commit`.
    addresses: _Strings = []  # For reconnection after the rail of the first address fails.


class ChunkDigests(Struct, array_like=True):
    """The digests of one file. Chunks restart at each extent, so a moved tensor still matches."""

    extent_sizes: list[_Size]
    digests: bytes


class StridedRange(Struct, array_like=True, frozen=True):
    """`run_count` runs of `run_size` bytes of one file, `stride` bytes apart."""

    file_index: int
    offset: _Size
    run_size: _Size
    stride: _Size = 0
    run_count: _Size = 1


class ConnectRequest(Struct, tag=True):
    """Starts the rails on this socket. `extra_ranges` are appended to the content."""

    extra_ranges: list[StridedRange]


class DigestRequest(Struct, tag=True):
    """The response is a `ChunkDigests`."""

    file_index: int


class CheckRequest(Struct, tag=True):
    """The response is the name of a file that was modified since it was listed, or ""."""

    file_indices: _FileIndices


class WaitRequest(Struct, tag=True):
    """The response is the offset up to which a peer has the content, once that exceeds `offset`."""

    offset: _Size


class PeerRequest(Struct, tag=True):
    """The response is the address of another reader to pull from, or "" for the source itself."""

    address: Annotated[str, Meta(max_length=256)]  # Where this reader serves. May be empty.
    subnets: _Strings
    file_indices: _FileIndices
    failed_addresses: _Strings


FileRequest = ConnectRequest | DigestRequest | CheckRequest | WaitRequest | PeerRequest
