"""Runs the all-reduce, residual addition and RMSNorm between SGLang's layers as one call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.layer_boundary import FfnInputFusion, SumGroup, UnreducedOutput
from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm
from sglang.srt.runtime_context import get_exec, get_parallel

from allrail.config import Config
from allrail.group import get_group_by_handle
from allrail.sglang.communicator import find_group
from allrail.sglang.hooks import Hook

_FUSIONS = "layers.layer_boundary.fusions.allreduce"
_FUSED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _all_reduce_rms_norm(
    group_handle: int,
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    weight_offset: float,
) -> None:
    get_group_by_handle(group_handle).all_reduce_rms_norm(x, residual, weight, eps, weight_offset)


# SGLang splits its compiled graphs and captures the pieces, and its own collectives are in-place
# operators too. The operator that Dynamo would use for the Group's method copies its operands.
_FUSED_OPERATOR = torch.library.custom_op(
    "allrail_sglang::all_reduce_rms_norm", _all_reduce_rms_norm, mutates_args=["x", "residual"]
)


def _get_weight_offset(norm: Any) -> float | None:
    """Return None unless `norm` computes the formula of `all_reduce_rms_norm`."""
    if get_exec().deterministic.rl_on_policy_target:  # It requires the trainer's exact bits.
        return None
    if type(norm) is GemmaRMSNorm:
        return 1.0
    is_plain = type(norm) is RMSNorm and not (
        norm.cast_x_before_out_mul
        or norm.fp32_residual
        or norm.override_orig_dtype
        or norm.variance_size_override
    )
    return 0.0 if is_plain and norm.has_weight else None


def _run_fused(
    norm: Any, weight_offset: float, coordinator: Any, x: Any, residual: Any
) -> tuple[Any, Any] | None:
    """Return None to decline. Every condition has the same value on all ranks of the group."""
    group, weight = find_group(coordinator), norm.weight
    if (
        group is None
        or residual is None
        or x.dtype not in _FUSED_DTYPES
        or (residual.dtype, residual.shape) != (x.dtype, x.shape)
        or weight.dtype not in (x.dtype, torch.float32)
        or weight.shape != x.shape[-1:]
        or weight.device != x.device
        or x.shape[0] == 0
    ):
        return None
    operands = x, residual, weight.detach(), norm.variance_epsilon, weight_offset
    if torch.compiler.is_compiling():
        _FUSED_OPERATOR(group._handle, *operands)  # noqa: SLF001
    else:
        group.all_reduce_rms_norm(*operands)
    return x, residual


def _fuse_attention_input(
    run_fused: Callable[..., Any], output: Any, residual: Any, batch: Any, addend: Any
) -> Any:
    if not isinstance(output, UnreducedOutput) or output.complete_sum or addend is not None:
        return None
    return run_fused(output.group, output.partial, residual)


def _fuse_ffn_input(
    run_fused: Callable[..., Any], coordinator: Any, x: Any, residual: Any, batch: Any
) -> Any:
    return run_fused(coordinator, x, residual)


def _get_attention_fusions(original: Callable[..., Any], plan: Any, *arguments: Any) -> Any:
    fusions = original(plan, *arguments)
    if (weight_offset := _get_weight_offset(plan.norm)) is None:
        return fusions
    return partial(_fuse_attention_input, partial(_run_fused, plan.norm, weight_offset)), *fusions


def _get_ffn_fusions(original: Callable[..., Any], plan: Any) -> Any:
    fusions, parallel = original(plan), get_parallel()
    if (weight_offset := _get_weight_offset(plan.norm)) is None:
        return fusions
    run_fused = partial(_run_fused, plan.norm, weight_offset)
    coordinators = {
        SumGroup.ATTN_TP: parallel.attn_tp_group,
        SumGroup.ATTN_CP: parallel.attn_cp_group,
        SumGroup.TP: parallel.tp_group,
    }
    own_fusions = (
        FfnInputFusion(sum_group, partial(_fuse_ffn_input, run_fused, coordinator))
        for sum_group, coordinator in coordinators.items()
        if find_group(coordinator)
    )
    return *own_fusions, *fusions


def _can_fuse_matmul(original: Callable[..., bool], linear: Any) -> bool:
    """Without its symmetric-memory kernels, sequence-parallel prefill calls the TP collectives."""
    return find_group(get_parallel().tp_group) is None and original(linear)


def get_hooks(config: Config) -> list[Hook]:
    return [
        Hook(f"{_FUSIONS}.attn_input_fusions", _get_attention_fusions, ["plan"]),
        Hook(f"{_FUSIONS}.ffn_input_fusions", _get_ffn_fusions, ["plan"]),
        Hook("layers.layernorm_sp.sp_fused_matmul_eligible", _can_fuse_matmul, ["linear"]),
    ]
