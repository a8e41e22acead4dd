"""Lets torch.compile trace the native methods of `Group`, at no cost to eager calls.

Dynamo replaces each method with a function of this module. That function calls a custom operator,
which calls the method when the graph runs. Every rank must make the same calls in the same order,
so the operators are functional with an ordered effect, which the compiler cannot reorder or remove.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from allrail.group import Group, get_group_by_handle
from allrail.torch.substitution import substitute_native_method

_LIBRARY = torch.library.Library("allrail", "DEF")
_ops = torch.ops.allrail
_Counts = Sequence[int] | None


def _define_operator(schema: str, run: Callable[..., Any], run_fake: Callable[..., Any]) -> None:
    """`run` and `run_fake` receive the Group whose handle is the schema's first argument."""
    name = schema.partition("(")[0]

    def bind_group(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda handle, *arguments: function(get_group_by_handle(int(handle)), *arguments)

    _LIBRARY.define(schema)
    _LIBRARY.impl(name, bind_group(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"allrail::{name}", bind_group(run_fake), lib=_LIBRARY)
    torch.library._register_effectful_op(f"allrail::{name}", EffectType.ORDERED, lib=_LIBRARY)  # noqa: SLF001


def _allocate_like(group: Group, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _clone_contiguous(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _allocate_resized(x: Tensor, dim: int, length: Any) -> Tensor:
    shape = list(x.shape) or [1]
    shape[dim] = length
    return x.new_empty(shape)


def _allocate_gathered(group: Group, x: Tensor, dim: int, sizes: _Counts) -> Tensor:
    length = x.shape[dim] if x.ndim else 1
    return _allocate_resized(x, dim, length * group.size if sizes is None else sum(sizes))


def _allocate_scattered(group: Group, x: Tensor, dim: int, op: str, sizes: _Counts) -> Tensor:
    length = x.shape[dim] // group.size if sizes is None else sizes[group.rank]
    return _allocate_resized(x, dim, length)


def _allocate_exchanged(
    group: Group, x: Tensor, send_counts: _Counts, recv_counts: _Counts, row_count: int | None
) -> Tensor:
    if recv_counts is not None:
        row_count = sum(recv_counts)
    elif send_counts is None:
        row_count = x.shape[0]
    elif row_count is None:
        row_count = torch.library.get_ctx().new_dynamic_size()
    return _allocate_resized(x, 0, row_count)


def _run_all_to_all(
    group: Group, x: Tensor, send_counts: _Counts, recv_counts: _Counts, row_count: int | None
) -> Tensor:
    out = None if row_count is None else _allocate_resized(x, 0, row_count)
    return group.all_to_all(x, send_counts, recv_counts, out=out)


_define_operator(
    "all_reduce(int group, Tensor x, str op) -> Tensor",
    lambda group, x, op: group.all_reduce(x, op, out=x.new_empty(x.shape)),
    _allocate_like,
)
_define_operator(
    "all_reduce_rms_norm(int group, Tensor x, Tensor residual, Tensor weight, float eps,"
    " float weight_offset) -> (Tensor, Tensor)",
    lambda group, x, residual, *arguments: group.all_reduce_rms_norm(
        _clone_contiguous(x), _clone_contiguous(residual), *arguments
    ),
    lambda group, x, residual, *_: (_clone_contiguous(x), _clone_contiguous(residual)),
)
_define_operator(
    "all_gather(int group, Tensor x, int dim, SymInt[]? sizes) -> Tensor",
    lambda group, x, dim, sizes: group.all_gather(x, dim, sizes=sizes),
    _allocate_gathered,
)
_define_operator(
    "reduce_scatter(int group, Tensor x, int dim, str op, SymInt[]? sizes) -> Tensor",
    lambda group, x, dim, op, sizes: group.reduce_scatter(x, dim, op, sizes=sizes),
    _allocate_scattered,
)
_define_operator(
    "all_to_all(int group, Tensor x, SymInt[]? send_counts, SymInt[]? recv_counts,"
    " SymInt? row_count) -> Tensor",
    _run_all_to_all,
    _allocate_exchanged,
)
_define_operator(
    "broadcast(int group, Tensor x, SymInt root) -> Tensor",
    lambda group, x, root: group.broadcast(x, root, out=x.new_empty(x.shape)),
    _allocate_like,
)
_define_operator(
    "recv(int group, Tensor like, SymInt peer, SymInt tag) -> Tensor",
    lambda group, like, peer, tag: group.recv(like.new_empty(like.shape), peer, tag),
    _allocate_like,
)
_define_operator(
    "send(int group, Tensor x, SymInt peer, SymInt tag) -> ()", Group.send, lambda *_: None
)
_define_operator("barrier(int group) -> ()", Group.barrier, lambda *_: None)


def _detach(x: Any) -> Tensor:
    """The collectives are not differentiable, as in eager mode."""
    if not isinstance(x, Tensor):
        torch._dynamo.graph_break()  # Only the native method accepts other array types.  # noqa: SLF001
    return x.detach()


def _store_result(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    # `copy_` would broadcast or convert, but the native method raises an error.
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise ValueError("out differs from the result in shape, dtype or device")
    _detach(out).copy_(result)
    return out


@substitute_native_method
def all_reduce(self: Group, x: Tensor, op: str = "sum", *, out: Tensor | None = None) -> Tensor:
    result = _ops.all_reduce(self._handle, _detach(x), op or "sum")
    return _store_result(result, x if out is None else out)


@substitute_native_method
def all_reduce_rms_norm(
    self: Group,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    normalized, total = _ops.all_reduce_rms_norm(
        self._handle, _detach(x), _detach(residual), _detach(weight), eps, weight_offset
    )
    return _store_result(normalized, x), _store_result(total, residual)


@substitute_native_method
def all_gather(
    self: Group, x: Tensor, dim: int = 0, *, sizes: _Counts = None, out: Tensor | None = None
) -> Tensor:
    return _store_result(_ops.all_gather(self._handle, _detach(x), dim, sizes), out)


@substitute_native_method
def reduce_scatter(
    self: Group,
    x: Tensor,
    dim: int = 0,
    op: str = "sum",
    *,
    sizes: _Counts = None,
    out: Tensor | None = None,
) -> Tensor:
    return _store_result(_ops.reduce_scatter(self._handle, _detach(x), dim, op, sizes), out)


@substitute_native_method
def all_to_all(
    self: Group,
    x: Tensor,
    send_counts: _Counts = None,
    recv_counts: _Counts = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    row_count = None if out is None else out.shape[0]
    result = _ops.all_to_all(self._handle, _detach(x), send_counts, recv_counts, row_count)
    return _store_result(result, out)


@substitute_native_method
def broadcast(self: Group, x: Tensor, root: int = 0, *, out: Tensor | None = None) -> Tensor:
    result = _ops.broadcast(self._handle, _detach(x), root)
    if out is None and root == self.rank:
        return x
    return _store_result(result, x if out is None else out)


@substitute_native_method
def send(self: Group, x: Tensor, peer: int, tag: int = 0) -> None:
    _ops.send(self._handle, _detach(x), peer, tag)


@substitute_native_method
def recv(self: Group, x: Tensor, peer: int, tag: int = 0) -> Tensor:
    return _store_result(_ops.recv(self._handle, _detach(x), peer, tag), x)


@substitute_native_method
def barrier(self: Group) -> None:
    _ops.barrier(self._handle)
