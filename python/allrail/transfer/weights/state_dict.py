"""Maps the tensors of a torch Module to their names in a checkpoint."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from allrail.errors import PullError
from allrail.transfer.manifest.schema import Part
from allrail.transfer.model.collect import CollectedState, SkipPredicate, collect_state
from allrail.transfer.model.pins import disable_tensor_overrides, is_torch_tensor
from allrail.transfer.model.table import TensorTable


def _identify_memory(tensor: Any) -> object:
    """Equal for two tensors that are the same view of the same memory."""
    if not is_torch_tensor(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _index_by_memory(state: CollectedState) -> dict[object, list[str]]:
    names = defaultdict(list)
    with disable_tensor_overrides():
        for name, tensor in state.tensors.items():
            names[_identify_memory(tensor)].append(name)
    return names


def _match_keys(
    module: Any, table: TensorTable, skip: SkipPredicate | None
) -> dict[str, list[str]]:
    """Returns the `state_dict` keys of each tensor. A wrapper's hook may have renamed it."""
    state_dict = {
        key: value for key, value in module.state_dict().items() if not (skip and skip(key, value))
    }
    tensors = {key: value for key, value in state_dict.items() if is_torch_tensor(value)}
    saved = _index_by_memory(collect_state(tensors, None))
    live = _index_by_memory(table.state)
    missing = saved.keys() - live.keys()
    if missing and skip:
        missing -= _index_by_memory(collect_state(module, None)).keys()
    if keys := (state_dict.keys() - tensors.keys()) | {saved[memory][0] for memory in missing}:
        raise PullError(
            f"the state_dict entry {min(keys)!r} is not a tensor in the model's own memory, so a"
            " checkpoint pull cannot write it. Use load_state_dict, or exclude it with skip="
        )
    return {name: saved[memory] for memory in saved.keys() & live.keys() for name in live[memory]}


def name_checkpoint_parts(
    module: Any, table: TensorTable, parts: list[Part], skip: SkipPredicate | None
) -> list[Part]:
    """Returns the parts that a checkpoint must provide, under the checkpoint's names.

    Only a non-persistent buffer, or a view of other memory, may be absent from the checkpoint.
    """
    keys = _match_keys(module, table, skip)
    layouts = {layout.view.name: layout for layout in table.list_byte_layouts()}
    covered_names = keys.keys() | table.state.transient_names
    dense_ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for layout in (layouts[name] for name in covered_names & layouts.keys()):
        dense_ranges[layout.view.storage] += [] if layout.dims else [(layout.low, layout.high)]
    boxed_names = {
        name for part in parts if part.name != (name := table.views[part.view_index].name)
    }
    for name in sorted(layouts.keys() - covered_names - boxed_names):
        layout = layouts[name]
        if not any(
            low <= layout.low and layout.high <= high
            for low, high in dense_ranges[layout.view.storage]
        ):
            raise PullError(
                f"the tensor {name!r} is not in the model's state_dict, so a checkpoint pull would"
                " leave it stale. If it does not depend on the weights, register it as a buffer"
                " with persistent=False, or exclude it with skip="
            )
    # An alias of a tensor with declared boxes is written through those boxes.
    declared = {
        key
        for part in parts
        if (name := table.views[part.view_index].name) in boxed_names or part.extent != part.shape
        for key in keys.get(name, ())
    }
    named_parts = []
    for part in parts:
        name = table.views[part.view_index].name
        if name in boxed_names:
            named_parts.append(part)
        elif part.extent != part.shape or declared.isdisjoint(keys.get(name, ())):
            named_parts += [replace(part, name=key) for key in keys.get(name, ())]
    return named_parts
