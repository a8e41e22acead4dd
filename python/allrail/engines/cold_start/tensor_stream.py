"""Streams the tensors of a mirror's safetensors files from its source into memory."""

import itertools
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from allrail import _core
from allrail.engines.cold_start.lazy_tensor import LazyTensor, intercept_data_assignment, view_bytes
from allrail.engines.cold_start.mirror import MirrorRecord, find_mirror
from allrail.engines.cold_start.remote_files import RemoteFiles
from allrail.log import Log
from allrail.transfer.manifest.listing import StridedRange
from allrail.transfer.weights.checkpoint import get_dtype_and_shape, read_header
from allrail.transfer.weights.directory.files import Range
from allrail.transfer.weights.directory.session import SourceSession

MAX_PREFETCH_BYTES = 512 << 20
_MAX_EAGER_SIZE = 16 << 10  # Smaller tensors are plain, and one request has all those of a file.
_MIN_COLUMN_BYTES = 256  # Narrower column shards are slower to read than whole rows.


@dataclass(frozen=True)
class _Region:
    """A byte range of a tensor, or of its column shard."""

    is_column_shard: bool
    offset: int
    size: int


@dataclass(eq=False)
class _RemoteTensor:
    reader: "_Reader"
    name: str
    view: Any  # A meta tensor.
    file_index: int
    offset: int  # In the source's content.
    columns: StridedRange | None = None  # This worker's TP shard of the last dimension.
    columns_offset: int = 0  # In the source's content.
    successor: "_RemoteTensor | None" = None  # The same tensor of the next layer.
    prefetched: dict[_Region, Future[Any]] = field(default_factory=dict)
    used_regions: set[_Region] = field(default_factory=set)
    data: Any = None  # Set by `read_all`.

    def read_all(self) -> Any:
        if self.data is None:
            self.data = self.reader.read_region(self, _Region(False, 0, self.view.nbytes))
        return self.data

    def read_view(self, view: Any) -> Any:
        if not view.numel():
            return torch.empty_like(view, device="cpu")
        if self.data is not None:
            return view_bytes(
                self.data, view.dtype, view.shape, view.stride(), view.storage_offset()
            )
        item_size = view.element_size()
        start = view.storage_offset() * item_size
        strides = [stride * item_size for stride in view.stride()]
        if shard_view := self._locate_in_column_shard(start, view.shape, strides, item_size):
            start, strides = shard_view
        region = _Region(bool(shard_view), start, _get_span(view.shape, strides) + item_size)
        strides = [stride // item_size for stride in strides]
        return view_bytes(self.reader.read_region(self, region), view.dtype, view.shape, strides, 0)

    def _locate_in_column_shard(
        self, start: int, shape: Sequence[int], strides: list[int], item_size: int
    ) -> tuple[int, list[int]] | None:
        """Converts a view's byte offset and strides, if the column shard has all its elements."""
        if not (columns := self.columns) or columns.run_size % item_size:
            return None
        row_size, width = columns.stride, columns.run_size
        row, column = divmod(start, row_size)
        column -= self.reader.shard_index * width
        inner_strides = [stride % row_size for stride in strides]
        if column < 0 or column + _get_span(shape, inner_strides) + item_size > width:
            return None
        new_strides = [stride // row_size * width + stride % row_size for stride in strides]
        return row * width + column, new_strides


def _get_span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


class _Reader:
    """Transfers on one background thread, while the loader copies earlier tensors.

    A loader uses the same region of a tensor in every layer, so each read prefetches that region
    of the next layer. The connection closes when no tensor references this object.
    """

    def __init__(self, record: MirrorRecord, shard_index: int) -> None:
        self.shard_index = shard_index
        self.column_ranges: list[StridedRange] = []  # Complete before the first read.
        self.transferred_bytes = 0
        self._remote = remote = RemoteFiles(record, self.column_ranges)
        self._executor = ThreadPoolExecutor(1, "allrail-stream")
        self._predictions: deque[tuple[weakref.ref[_RemoteTensor], _Region]] = deque()
        self._prefetching: weakref.WeakSet[_RemoteTensor] = weakref.WeakSet()
        weakref.finalize(self, _close_reader, self._executor, remote).atexit = False
        intercept_data_assignment(self)

    def submit_read(self, file_index: int, ranges: list[Range]) -> Future[Any]:
        data = torch.empty(sum(size for _, size in ranges), dtype=torch.uint8, device="cpu")
        self.transferred_bytes += data.nbytes

        def read_data(session: SourceSession) -> Any:
            target = _core.SegmentList(None)
            target.add_memory(data.data_ptr(), data.nbytes, (), False, 0)
            session.read_ranges(ranges, target)
            session.check_unmodified([file_index])
            return data

        return self._executor.submit(self._remote.call_source, read_data)

    def read_region(self, tensor: _RemoteTensor, region: _Region) -> Any:
        future = tensor.prefetched.pop(region, None) or self._submit_region(tensor, region)
        tensor.used_regions.add(region)
        if tensor.successor:
            self._predictions.append((weakref.ref(tensor.successor), region))
        self._start_prefetches()
        return future.result()

    def _submit_region(self, tensor: _RemoteTensor, region: _Region) -> Future[Any]:
        base = tensor.columns_offset if region.is_column_shard else tensor.offset
        return self.submit_read(tensor.file_index, [(base + region.offset, region.size)])

    def _start_prefetches(self) -> None:
        self._prefetching -= {each for each in self._prefetching if not each.prefetched}
        byte_count = sum(region.size for each in self._prefetching for region in each.prefetched)
        while self._predictions:
            reference, region = self._predictions[0]
            tensor = reference()
            if tensor and region not in {*tensor.used_regions, *tensor.prefetched}:
                if (byte_count := byte_count + region.size) > MAX_PREFETCH_BYTES:
                    return
                tensor.prefetched[region] = self._submit_region(tensor, region)
                self._prefetching.add(tensor)
            self._predictions.popleft()


def _close_reader(executor: ThreadPoolExecutor, remote: RemoteFiles) -> None:
    """A finalizer may run on any thread, so the executor's own thread closes the session."""
    executor.submit(remote.close)
    executor.shutdown(wait=False)


def _get_natural_key(text: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def _list_tensors(
    reader: _Reader, directory: Path, record: MirrorRecord, paths: list[Path], shard_count: int
) -> deque[_RemoteTensor]:
    entries = record.listing.files
    indices = {directory / entry.name: index for index, entry in enumerate(entries)}
    offsets = [0, *itertools.accumulate(entry.size for entry in entries)]
    tensors: deque[_RemoteTensor] = deque()
    content_size = offsets[-1]
    previous_by_pattern: dict[object, _RemoteTensor] = {}
    for path in sorted(paths, key=lambda path: _get_natural_key(str(path))):
        with path.open("rb") as file:
            header_size, header = read_header(file.fileno())
        for name in sorted(header, key=_get_natural_key):
            dtype, shape = get_dtype_and_shape(header[name])
            torch_dtype = getattr(torch, dtype.replace("fnx2", "fn_x2"))
            view = torch.empty(shape, dtype=torch_dtype, device="meta")
            index, offset = indices[path], header_size + header[name].data_offsets[0]
            tensors.append(
                tensor := _RemoteTensor(reader, name, view, index, offsets[index] + offset)
            )
            if view.nbytes <= _MAX_EAGER_SIZE:
                continue
            row_size = shape[-1] * view.element_size()
            width, row_count = row_size // shard_count, view.nbytes // row_size
            if shard_count > 1 and not shape[-1] % shard_count and width >= _MIN_COLUMN_BYTES:
                offset += reader.shard_index * width
                tensor.columns = StridedRange(index, offset, width, row_size, row_count)
                tensor.columns_offset, content_size = content_size, content_size + width * row_count
                reader.column_ranges.append(tensor.columns)
            pattern = re.sub(r"\d+", "", name, count=1), dtype, shape
            if previous := previous_by_pattern.get(pattern):
                previous.successor = tensor
            previous_by_pattern[pattern] = tensor
    return tensors


def is_streamed(paths: Sequence[str]) -> bool:
    """Whether `paths` are header-only files of a mirror."""
    if not paths or not (mirror := find_mirror(paths[0])):
        return False
    return Path(paths[0]).relative_to(mirror[0]).as_posix() in mirror[1].header_only_names


def filter_files(
    original: Callable[..., Any], hf_weights_files: list[str], *arguments: Any, **keywords: Any
) -> Any:
    """Wraps an engine's filter of unused files, which cannot open those of a mirror."""
    if is_streamed(hf_weights_files):
        return hf_weights_files
    return original(hf_weights_files, *arguments, **keywords)


def stream_tensors(paths: Sequence[str], tp_rank: int, tp_size: int) -> Iterator[tuple[str, Any]]:
    """Yields the name and the CPU tensor of each entry of `paths`, which must be `is_streamed`."""
    mirror = find_mirror(paths[0])
    assert mirror
    directory, record = mirror
    reader = _Reader(record, tp_rank)
    tensors = _list_tensors(reader, directory, record, [*map(Path, paths)], tp_size)
    total_bytes = sum(tensor.view.nbytes for tensor in tensors)
    file_index, eager_data = None, {}
    while tensors:  # Each tensor is released as soon as the loader drops it.
        if tensors[0].file_index != file_index:
            file_index = tensors[0].file_index
            eager_data = _read_small_tensors(reader, tensors, file_index)
        name, view = tensors[0].name, tensors[0].view
        if (data := eager_data.pop(name, None)) is None:
            yield name, LazyTensor(tensors.popleft(), view)
        else:
            tensors.popleft()
            yield name, view_bytes(data.clone(), view.dtype, view.shape, view.stride(), 0)
    Log("info").info(
        f"streamed {reader.transferred_bytes:,} of the {total_bytes:,} bytes of"
        f" {record.listing.model} from {record.source}"
    )


def _read_small_tensors(
    reader: _Reader, tensors: deque[_RemoteTensor], file_index: int
) -> dict[str, Any]:
    in_file = itertools.takewhile(lambda tensor: tensor.file_index == file_index, tensors)
    small = [tensor for tensor in in_file if tensor.view.nbytes <= _MAX_EAGER_SIZE]
    sizes = [tensor.view.nbytes for tensor in small]
    if not sum(sizes):
        return {tensor.name: torch.empty(0, dtype=torch.uint8, device="cpu") for tensor in small}
    ranges = [(tensor.offset, tensor.view.nbytes) for tensor in small if tensor.view.nbytes]
    data = reader.submit_read(file_index, ranges).result()
    return {tensor.name: part for tensor, part in zip(small, data.split(sizes), strict=True)}
