"""torch's collectives, implemented with those of `Group`.

Each function appends native calls to `calls`, and returns the collective's output tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from allrail.errors import ArgumentError
from allrail.group import Group
from allrail.torch.call_sequence import CallSequence, Tensors

# Keyed by hash(op), which depends only on `op.op` and is faster than reading that attribute.
NATIVE_OPS = {
    hash(ReduceOp(ReduceOp.SUM)): "sum",
    hash(ReduceOp(ReduceOp.AVG)): "avg",
    hash(ReduceOp(ReduceOp.MAX)): "max",
    hash(ReduceOp(ReduceOp.MIN)): "min",
    hash(ReduceOp(ReduceOp.PRODUCT)): "prod",
}
_BITWISE_OPS = {
    hash(ReduceOp(ReduceOp.BAND)): torch.bitwise_and,
    hash(ReduceOp(ReduceOp.BOR)): torch.bitwise_or,
    hash(ReduceOp(ReduceOp.BXOR)): torch.bitwise_xor,
}
_BOOL_OP_EQUIVALENTS = {"sum": "max", "max": "max", "prod": "min", "min": "min"}


def get_single_item[T](name: str, items: Sequence[T]) -> T:
    if len(items) != 1:
        raise ArgumentError(f"{name} has {len(items)} entries, expected 1")
    return items[0]


def _check_one_per_rank(name: str, group: Group, parts: Tensors, reference: Tensor) -> None:
    if len(parts) != group.size or any(
        part.dtype != reference.dtype or part.device != reference.device for part in parts
    ):
        raise ArgumentError(
            f"{name}: expected a list of {group.size} tensors of {reference.dtype}"
            f" on {reference.device}"
        )


def _check_root(group: Group, root: int) -> None:
    if not 0 <= root < group.size:
        raise ArgumentError(f"root={root} is not a rank of this group of {group.size}")


def _zip_outputs_and_inputs[A, B](outputs: Sequence[A], inputs: Sequence[B]) -> "zip[tuple[A, B]]":
    if len(outputs) != len(inputs):
        raise ArgumentError(
            f"got {len(outputs)} outputs for {len(inputs)} inputs, expected one each"
        )
    return zip(outputs, inputs, strict=True)


def _add_reduction(
    calls: CallSequence,
    group: Group,
    x: Tensor,
    out: Tensor,
    op: Any,
    sizes: list[int] | None = None,
) -> None:
    """Add an all-reduce or, if `sizes` is given, a reduce-scatter of the 1-D tensor `x`."""
    op_hash = hash(op)
    if bitwise_op := _BITWISE_OPS.get(op_hash):
        if x.is_floating_point() or x.is_complex():
            raise ArgumentError(f"a bitwise reduction does not support {x.dtype}")
        parts = x.new_empty((group.size, *out.shape))
        if sizes:
            calls.add(group.all_to_all, x, sizes, [out.numel()] * group.size, out=parts.view(-1))
        else:
            calls.add(group.all_gather, x[None], out=parts)
        first, *others = parts.unbind()
        for part in others:
            calls.add(bitwise_op, first, part, out=first)
        calls.add(out.copy_, first)
        return
    if not (name := NATIVE_OPS.get(op_hash, "")):
        if op.op != ReduceOp.PREMUL_SUM:
            raise ArgumentError(f"op={op.op} is not supported")
        name = "sum"
        calls.add(torch.mul, x, op.__getstate__()[1], out=(scaled := torch.empty_like(x)))
        x = scaled
    if x.dtype is torch.bool and name in _BOOL_OP_EQUIVALENTS and out.dtype is torch.bool:
        x, out, name = x.view(torch.uint8), out.view(torch.uint8), _BOOL_OP_EQUIVALENTS[name]
    elif x.is_complex() and out.is_complex():
        if name not in ("sum", "avg"):
            raise ArgumentError(f"op={name} is not supported on {x.dtype}; use sum or avg")
        x, out = torch.view_as_real(x), torch.view_as_real(out)
    if sizes:
        calls.add(group.reduce_scatter, x, 0, name, sizes=sizes, out=out)
    else:
        calls.add(group.all_reduce, x, name, out=out)


def all_reduce(calls: CallSequence, group: Group, tensors: Tensors, op: Any) -> Tensors:
    x = get_single_item("tensors", tensors)
    _add_reduction(calls, group, x, x, op)
    return [x]


def all_reduce_coalesced(calls: CallSequence, group: Group, tensors: Tensors, op: Any) -> Tensors:
    # An in-place reduction would reduce memory that two tensors share twice.
    may_alias = len({x.untyped_storage().data_ptr() for x in tensors}) < len(tensors)
    for x in tensors:
        out = torch.empty_like(x) if may_alias else x
        _add_reduction(calls, group, x, out, op)
        if may_alias:
            calls.add_write_back(x, out)
    return list(tensors)


def reduce(calls: CallSequence, group: Group, tensors: Tensors, op: Any, root: int) -> Tensors:
    _check_root(group, root)
    x = get_single_item("tensors", tensors)
    _add_reduction(calls, group, x, x if group.rank == root else torch.empty_like(x), op)
    return [x]


def broadcast(calls: CallSequence, group: Group, tensors: Tensors, root: int) -> Tensors:
    x = get_single_item("tensors", tensors)
    calls.add(group.broadcast, x, root)
    return [x]


def all_gather_single(
    calls: CallSequence, group: Group, outputs: Tensors, inputs: Tensors
) -> Tensors:
    for out, x in _zip_outputs_and_inputs(outputs, inputs):
        calls.add(group.all_gather, calls.flatten_input(x), out=calls.flatten_output(out))
    return list(outputs)


def reduce_scatter_single(
    calls: CallSequence, group: Group, outputs: Tensors, inputs: Tensors, op: Any
) -> Tensors:
    for out, x in _zip_outputs_and_inputs(outputs, inputs):
        flat_input, flat_output = calls.flatten_input(x), calls.flatten_output(out)
        _add_reduction(calls, group, flat_input, flat_output, op, [out.numel()] * group.size)
    return list(outputs)


def all_gather(
    calls: CallSequence, group: Group, outputs: list[Tensors], inputs: Tensors
) -> Tensors:
    for parts, x in _zip_outputs_and_inputs(outputs, inputs):
        _check_one_per_rank("output_tensors", group, parts, x)
        sizes = [part.numel() for part in parts]
        calls.add(
            group.all_gather,
            calls.flatten_input(x),
            sizes=sizes,
            out=calls.allocate_output_buffer(parts),
        )
    return [part for parts in outputs for part in parts]


def reduce_scatter(
    calls: CallSequence, group: Group, outputs: Tensors, inputs: list[Tensors], op: Any
) -> Tensors:
    for out, parts in _zip_outputs_and_inputs(outputs, inputs):
        _check_one_per_rank("input_tensors", group, parts, out)
        flat_input, sizes = calls.concatenate(parts), [part.numel() for part in parts]
        _add_reduction(calls, group, flat_input, calls.flatten_output(out), op, sizes)
    return list(outputs)


def _count_elements(name: str, group: Group, x: Tensor, split_sizes: list[int]) -> list[int]:
    """Return each rank's element count in `x`. Empty `split_sizes` means an equal split."""
    row_count = x.shape[0] if x.ndim else 1
    if not split_sizes and x.numel() % group.size == 0:
        return [x.numel() // group.size] * group.size
    if len(split_sizes) != group.size or sum(split_sizes) != row_count:
        raise ArgumentError(
            f"{name}={list(split_sizes)} does not divide {row_count} rows among {group.size} ranks"
        )
    row_size = x.numel() // max(row_count, 1)
    return [size * row_size for size in split_sizes]


def all_to_all_single(
    calls: CallSequence,
    group: Group,
    out: Tensor,
    x: Tensor,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
) -> Tensors:
    # Counts are always sent: a rank that omits its split sizes cannot know that the others do.
    calls.add(
        group.all_to_all,
        calls.flatten_input(x),
        _count_elements("input_split_sizes", group, x, input_split_sizes),
        _count_elements("output_split_sizes", group, out, output_split_sizes),
        out=calls.flatten_output(out),
    )
    return [out]


def all_to_all(calls: CallSequence, group: Group, outputs: Tensors, inputs: Tensors) -> Tensors:
    _check_one_per_rank("input_tensors", group, inputs, inputs[0])
    _check_one_per_rank("output_tensors", group, outputs, inputs[0])
    counts = ([part.numel() for part in parts] for parts in (inputs, outputs))
    calls.add(
        group.all_to_all,
        calls.concatenate(inputs),
        *counts,
        out=calls.allocate_output_buffer(outputs),
    )
    return list(outputs)


def _make_counts(group: Group, count: int, peer: int) -> list[int]:
    return [count if rank == peer else 0 for rank in range(group.size)]


def gather(
    calls: CallSequence, group: Group, outputs: list[Tensors], inputs: Tensors, root: int
) -> Tensors:
    _check_root(group, root)
    x = get_single_item("input_tensors", inputs)
    if group.rank == root:
        parts = list(get_single_item("output_tensors", outputs))
        _check_one_per_rank("output_tensors", group, parts, x)
        out, recv_counts = calls.allocate_output_buffer(parts), [part.numel() for part in parts]
    else:
        parts, out, recv_counts = [], x.new_empty(0), [0] * group.size
    send_counts = _make_counts(group, x.numel(), root)
    calls.add(group.all_to_all, calls.flatten_input(x), send_counts, recv_counts, out=out)
    return parts


def gather_single(calls: CallSequence, group: Group, out: Tensor, x: Tensor, root: int) -> Tensors:
    if group.rank != root:
        return gather(calls, group, [], [x], root)
    if out.numel() != group.size * x.numel():
        raise ArgumentError(
            f"the output has {out.numel()} elements, expected {group.size * x.numel()}"
        )
    counts = _make_counts(group, x.numel(), root), [x.numel()] * group.size
    calls.add(group.all_to_all, calls.flatten_input(x), *counts, out=calls.flatten_output(out))
    return [out]


def scatter(
    calls: CallSequence, group: Group, outputs: Tensors, inputs: list[Tensors], root: int
) -> Tensors:
    _check_root(group, root)
    out = get_single_item("output_tensors", outputs)
    if group.rank == root:
        parts = get_single_item("input_tensors", inputs)
        _check_one_per_rank("input_tensors", group, parts, out)
        x, send_counts = calls.concatenate(parts), [part.numel() for part in parts]
    else:
        x, send_counts = out.new_empty(0), [0] * group.size
    recv_counts = _make_counts(group, out.numel(), root)
    calls.add(group.all_to_all, x, send_counts, recv_counts, out=calls.flatten_output(out))
    return [out]


def barrier(calls: CallSequence, group: Group) -> Tensors:
    calls.add(group.barrier)
    return []
