"""A trainer rank's shards of the model, under their checkpoint names."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from allrail.engines.updates.conversion import CheckpointPart, list_part_views, trace_conversion
from allrail.engines.updates.index import TensorInfo
from allrail.errors import ArgumentError
from allrail.transfer.manifest.boxes import Box, get_dtensor_boxes, normalize_boxes


@dataclass(frozen=True)
class BoxedTensor:
    """A value in a trainer's mapping that is one box of a global tensor."""

    tensor: torch.Tensor
    box: Box


class LocalShard(NamedTuple):
    info: TensorInfo  # The global shape, and the published dtype.
    boxes: list[Box]
    tensor: torch.Tensor


type ShardReader = Callable[[], Iterator[LocalShard]]


def make_shard_reader(model: Any, dtype: torch.dtype, keep_dtype: Collection[str]) -> ShardReader:
    """See `WeightPublisher`. A function may also return an iterator of (name, tensor) pairs."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise ArgumentError(f"dtype={dtype!r}: expected a torch float type of at least 16 bits")
    if not (isinstance(model, Mapping) or callable(model)):
        raise ArgumentError(
            f"model is a {type(model).__name__}: expected a torch Module, a mapping of names to"
            " tensors, or a function that returns one"
        )
    patterns = [keep_dtype] if isinstance(keep_dtype, str) else list(keep_dtype)
    is_module = isinstance(model, torch.nn.Module)
    if is_module:
        model = getattr(model, "_orig_mod", model)  # The wrapper of torch.compile.
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        # transformers loads these in float32 whatever the model's dtype.
        patterns += [
            f"*{name}*" for name in getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        ]

    def read_model_shards() -> Iterator[LocalShard]:
        tensors = (
            _list_module_tensors(model) if is_module else model() if callable(model) else model
        )
        for name, value in tensors.items() if isinstance(tensors, Mapping) else tensors:
            tensor, shape, boxes = _locate_shard(name, value)
            is_converted = (
                tensor.is_floating_point()
                and tensor.element_size() >= 2
                and (not is_module or isinstance(value, torch.nn.Parameter))
                and not any(fnmatchcase(name, pattern) for pattern in patterns)
            )
            dtype_name = str(dtype if is_converted else tensor.dtype).removeprefix("torch.")
            yield LocalShard(TensorInfo(name, dtype_name, shape), boxes, tensor)

    @functools.lru_cache(maxsize=1)
    def get_conversion(tensors: tuple[TensorInfo, ...]) -> dict[str, list[CheckpointPart]]:
        return trace_conversion(model, list(tensors))

    def read_checkpoint_shards() -> Iterator[LocalShard]:
        shards = list(read_model_shards())
        conversion = get_conversion(tuple(shard.info for shard in shards))
        for shard in shards:
            if shard.info.name not in conversion:
                yield shard
            for part in conversion.get(shard.info.name, ()):
                info = TensorInfo(part.name, shard.info.dtype, part.shape)
                yield LocalShard(info, [], shard.tensor)  # Gives all ranks the same order of names.
                for view, box in list_part_views(shard.tensor, shard.boxes, part):
                    yield LocalShard(info, [box], view)

    return read_checkpoint_shards if is_module else read_model_shards


def _list_module_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A tied tensor has only its first name, as in a checkpoint."""
    seen_ids = set()
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor) and id(value) not in seen_ids:
            seen_ids.add(id(value))
            yield name.replace("_orig_mod.", ""), value


def _locate_shard(name: str, value: Any) -> tuple[torch.Tensor, tuple[int, ...], list[Box]]:
    """Returns the local tensor, the global shape, and the boxes that the former covers."""
    if isinstance(value, BoxedTensor):
        tensor, shape, boxes = value.tensor, value.box.shape, [value.box]
    elif not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{name!r} is a {type(value).__name__}: expected a torch tensor")
    elif not hasattr(value, "device_mesh"):
        tensor, shape, boxes = value, value.shape, [Box(value.shape, (0,) * value.ndim)]
    elif value.device_mesh.get_coordinate() is None:
        return value.to_local(), tuple(value.shape), []
    elif (dtensor_boxes := get_dtensor_boxes(value)) is None:
        raise ArgumentError(f"{name!r} has placements={value.placements}: expected no partial sum")
    else:
        tensor, shape, boxes = value.to_local(), value.shape, dtensor_boxes
    boxes = normalize_boxes(boxes, name, tuple(tensor.shape)) if tensor.numel() else []
    return tensor, tuple(shape), boxes


def assign_shards(
    layouts: list[list[tuple[TensorInfo, list[Box]]]],
) -> tuple[list[TensorInfo], list[set[int]]]:
    """Returns the global tensors, and the indices in its layout that each rank publishes.

    A shard that several ranks hold goes to the one with the fewest elements so far.
    """
    tensors: dict[str, TensorInfo] = {}
    indices_by_shard: dict[tuple[str, tuple[Box, ...]], dict[int, int]] = defaultdict(dict)
    for rank, layout in enumerate(layouts):
        for index, (info, boxes) in enumerate(layout):
            if (first := tensors.setdefault(info.name, info)) != info:
                raise ArgumentError(f"trainer rank {rank} has {info}, but another has {first}")
            if boxes:
                indices_by_shard[info.name, tuple(boxes)][rank] = index
    if not indices_by_shard:
        raise ArgumentError("the model has no tensors")
    assigned: list[set[int]] = [set() for _ in layouts]
    element_counts = [0] * len(layouts)
    for (_, shard_boxes), indices in indices_by_shard.items():
        rank = min(indices, key=element_counts.__getitem__)
        assigned[rank].add(indices[rank])
        element_counts[rank] += sum(math.prod(box.extent or ()) for box in shard_boxes)
    return list(tensors.values()), assigned
