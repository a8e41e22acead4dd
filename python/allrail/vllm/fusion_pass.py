"""Fuses all-reduce, residual addition and RMSNorm in vLLM's compiled graphs."""

import operator
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx.experimental.symbolic_shapes import statically_known_true
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.distributed import get_tp_group

from allrail.engines.patching import override_attribute
from allrail.vllm import fusion
from allrail.vllm.groups import is_tp_on_allrail

_ATEN = torch.ops.aten
_RESHAPES = (
    _ATEN.reshape.default,
    _ATEN.view.default,
    _ATEN.unsqueeze.default,
    _ATEN.squeeze.dim,
)


class PassManager(PostGradPassManager):  # type: ignore[misc]
    def configure(self, config: Any) -> None:
        if not is_tp_on_allrail():
            super().configure(config)
            return
        # FlashInfer's fusion would bypass allrail.
        with override_attribute(config.compilation_config.pass_config, "fuse_allreduce_rms", False):
            super().configure(config)
        if fusion.is_fusion_enabled():
            # It precedes the fusion with quantization, which would take the norm.
            self.passes.insert(int(bool(self.pass_config.eliminate_noops)), NormFusionPass())


class NormFusionPass(InductorPass):  # type: ignore[misc]
    """Inductor later runs the operator in place, and copies only operands that have other uses."""

    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if node.target is torch.ops.vllm_ir.fused_add_rms_norm.default:
                _fuse_native_norm(node)
            elif node.target is torch.ops.vllm_ir.rms_norm.default:
                _fuse_separate_addition(node)
        stable_topological_sort(graph)
        graph.eliminate_dead_code()

    def uuid(self) -> str:
        return str(self.hash_source(Path(__file__).read_text()))


def _fuse_native_norm(norm: fx.Node) -> None:
    if results := _insert_operator(norm, norm.args[:2], norm.args[2:]):
        for output in list(norm.users):
            _replace_node(output, results[output.args[1]])
        norm.graph.erase_node(norm)


def _fuse_separate_addition(norm: fx.Node) -> None:
    """Models on the Transformers backend add the residual themselves."""
    addition = norm.args[0]
    if (
        addition.target is _ATEN.add.Tensor
        and not addition.kwargs
        and (results := _insert_operator(norm, addition.args, norm.args[1:]))
    ):
        _replace_node(norm, results[0])
        _replace_node(addition, results[1])


def _insert_operator(norm: fx.Node, addends: Any, norm_arguments: Any) -> list[fx.Node] | None:
    """Return the nodes of the normalized result and the new residual, or None if none applies."""
    weight, eps, *variance_size = norm_arguments
    if any(variance_size) or any(norm.kwargs.values()):
        return None
    for reduced, residual in (addends, addends[::-1]):
        partial_sum = _find_partial_sum(reduced)
        if partial_sum and fusion.can_fuse(*map(_get_value, (reduced, residual, weight))):
            break
    else:
        return None
    with norm.graph.inserting_before(norm):
        x, residual = map(_copy_input_or_view, (_insert_reshapes(reduced, partial_sum), residual))
        operands = {"x": x, "residual": residual, "weight": weight, "eps": eps}
        call = _insert_call(
            norm.graph,
            auto_functionalized,
            fusion.ALL_REDUCE_RMS_NORM,
            **operands,
            weight_offset=0.0,
        )
        return [_insert_call(norm.graph, operator.getitem, call, index) for index in (1, 2)]


def _find_partial_sum(node: Any) -> fx.Node | None:
    """If `node` is the only use of a TP all-reduce, possibly reshaped, return that call's input."""
    if not isinstance(node, fx.Node) or len(node.users) != 1:
        return None
    if node.target in _RESHAPES:
        return _find_partial_sum(node.args[0])
    is_all_reduce = node.target is torch.ops.vllm.all_reduce.default
    names = *node.args[1:], *node.kwargs.values()
    return node.args[0] if is_all_reduce and names == (get_tp_group().unique_name,) else None


def _insert_reshapes(node: fx.Node, partial_sum: fx.Node) -> fx.Node:
    """Apply to `partial_sum` the reshapes that lead from the all-reduce to `node`."""
    if node.target not in _RESHAPES:
        return partial_sum
    source = _insert_reshapes(node.args[0], partial_sum)
    return _insert_call(node.graph, node.target, source, *node.args[1:])


def _copy_input_or_view(node: fx.Node) -> fx.Node:
    """Copy a graph input or an offset view, because Inductor's own copy mishandles the offset."""
    input_storages = map(get_node_storage, node.graph.find_nodes(op="placeholder"))
    has_zero_offset = statically_known_true(_get_value(node).storage_offset() == 0)
    if has_zero_offset and get_node_storage(node) not in input_storages:
        return node
    return _insert_call(node.graph, _ATEN.mul.Tensor, node, 1)  # vLLM would remove a `clone`.


def _get_value(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, fx.Node) else node


def _insert_call(graph: fx.Graph, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
    node = graph.call_function(target, arguments, keywords)
    values, keyword_values = fx.map_arg((arguments, keywords), _get_value)
    with torch._guards.detect_fake_mode([values, dict(keyword_values)]):  # noqa: SLF001
        node.meta["val"] = target(*values, **keyword_values)
    return node


def _replace_node(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
