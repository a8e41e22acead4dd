"""Maps the tensors of a transformers model back to its checkpoint's, which engines expect.

transformers renames and fuses tensors when it loads them, for example a layer's experts. Its
reverse conversion runs here on RemoteTensors, so that no sharded tensor is gathered.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from allrail.engines.updates.deferred import DeferredLoad
from allrail.engines.updates.geometry import BoxCopy, Dim, split_into_boxes
from allrail.engines.updates.index import TensorInfo
from allrail.engines.updates.remote_tensor import RemoteTensor
from allrail.transfer.manifest.boxes import Box, intersect_bounds, make_bounds, subtract_indices


class CheckpointPart(NamedTuple):
    """`copy` moves a box of a model's tensor into the contiguous checkpoint tensor `name`."""

    name: str
    shape: tuple[int, ...]
    copy: BoxCopy


class _ValuesNeededError(Exception):
    """The conversion does more than rename, slice and transpose."""


class _ShapeReader:
    """A reader without values."""

    has_written = False

    def __init__(self, tensors: list[TensorInfo]) -> None:
        self.tensors = {info.name: info for info in tensors}

    def pull_boxes(self, targets: object) -> None:
        raise _ValuesNeededError

    def fetch_tensor(self, name: str, device: torch.device) -> torch.Tensor:
        raise _ValuesNeededError


def trace_conversion(model: Any, tensors: list[TensorInfo]) -> dict[str, list[CheckpointPart]]:
    """Returns the parts of each tensor that differs from the checkpoint's, by the model's name.

    If the conversion needs values, the result is empty and the model's own tensors are published.
    """
    loading = sys.modules.get("transformers.core_model_loading")
    if not loading or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return {}
    shapes = {info.name: info.shape for info in tensors}
    load = DeferredLoad(_ShapeReader(tensors), torch.device("cpu"))
    parts: dict[str, list[CheckpointPart]] = defaultdict(list)
    try:
        converted = loading.revert_weight_conversion(model, dict(load.list_weights()))
    except _ValuesNeededError:
        return {}
    for name, view in converted.items():
        if not isinstance(view, RemoteTensor):  # It is empty.
            continue
        source_name, shape = view.remote_storage.name, tuple(view.shape)
        if (name, shape) == (source_name, shapes[source_name]) and (
            view.is_contiguous() and view.remote_storage.parent is None
        ):
            continue
        copies = view.list_box_copies(torch.empty(shape, dtype=view.dtype, device="meta"))
        if copies is None:
            return {}
        parts[source_name] += [CheckpointPart(name, shape, copy) for copy in copies]
    return parts


def list_part_views(
    tensor: torch.Tensor, boxes: list[Box], part: CheckpointPart
) -> Iterator[tuple[torch.Tensor, Box]]:
    """Yields the views of the local `tensor`, which holds `boxes`, that are boxes of `part`."""
    copy, strides = part.copy, tensor.stride()
    for box in boxes:
        local_bounds = make_bounds(box.offset, box.extent or ())
        if not (bounds := intersect_bounds(local_bounds, make_bounds(copy.start, copy.extent))):
            continue
        low, high = bounds
        part_offset = copy.target_offset + int(
            math.sumprod(subtract_indices(low, copy.start), copy.target_strides)
        )
        local_offset = tensor.storage_offset() + int(
            math.sumprod(subtract_indices(low, local_bounds[0]), strides)
            + math.sumprod(box.start or (), strides)
        )
        dims = list(map(Dim, subtract_indices(high, low), copy.target_strides, strides))
        for each in split_into_boxes(part.shape, part_offset, local_offset, dims):
            view = tensor.detach().as_strided(each.extent, each.target_strides, each.target_offset)
            origin = (0,) * view.ndim
            yield view, Box(part.shape, each.start, part.name, origin, each.extent)
