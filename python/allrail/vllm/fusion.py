"""The operator for all-reduce, residual addition and RMSNorm, and its use in uncompiled models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.v1.worker import ubatching

from allrail.engines.patching import wrap_function
from allrail.vllm.groups import is_tp_on_allrail

_FUSE_NORM = "vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm"
_FUSE_GEMMA_NORM = (
    "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm:fused_allreduce_gemma_rms_norm"
)
HOOK_POINTS = {
    _FUSE_NORM: ["hidden_states", "residual", "norm"],
    _FUSE_GEMMA_NORM: ["hidden_states", "residual", "norm"],
    "vllm.platforms:current_platform.get_pass_manager_cls": [],
    "vllm.compilation.passes.pass_manager:PostGradPassManager.configure": ["self", "config"],
}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OVERLAP_SCHEDULE = "all-reduce-overlap"


def _run_operator(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, weight_offset: float
) -> None:
    # As in vLLM's own all-reduce, another microbatch computes meanwhile, if there is one.
    ubatching.dbo_switch_to_comm_sync(_OVERLAP_SCHEDULE)
    group = get_tp_group().device_communicator.allrail_group
    group.all_reduce_rms_norm(x, residual, weight, eps, weight_offset)
    ubatching.dbo_yield_and_switch_from_comm_to_compute(_OVERLAP_SCHEDULE)


_LIBRARY = torch.library.Library("allrail_vllm", "DEF")
_LIBRARY.define(
    "all_reduce_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps,"
    " float weight_offset) -> ()"
)
_LIBRARY.impl("all_reduce_rms_norm", _run_operator, "CompositeExplicitAutograd")
torch.library.register_fake("allrail_vllm::all_reduce_rms_norm", lambda *_: None, lib=_LIBRARY)
ALL_REDUCE_RMS_NORM = torch.ops.allrail_vllm.all_reduce_rms_norm.default


def install_hooks() -> None:
    wrap_function(_FUSE_NORM, partial(_fuse_norm, is_gemma=False))
    wrap_function(_FUSE_GEMMA_NORM, partial(_fuse_norm, is_gemma=True))
    type(current_platform).get_pass_manager_cls = classmethod(
        lambda _: "allrail.vllm.fusion_pass.PassManager"
    )


def is_fusion_enabled() -> bool:
    """Batch-invariant mode promises the rounding of vLLM's own norm kernel."""
    return is_tp_on_allrail() and not envs.VLLM_BATCH_INVARIANT


def can_fuse(x: torch.Tensor, residual: Any, weight: Any) -> bool:
    return (
        isinstance(residual, torch.Tensor)
        and isinstance(weight, torch.Tensor)
        and x.dtype in _DTYPES
        and residual.dtype == x.dtype
        and weight.dtype in (x.dtype, torch.float32)
        and residual.shape == x.shape
        and weight.shape == x.shape[-1:]
    )


def _fuse_norm(
    original: Callable[..., Any],
    hidden_states: torch.Tensor,
    residual: torch.Tensor | None,
    norm: Any,
    *,
    is_gemma: bool,
) -> Any:
    if not (
        is_fusion_enabled()
        and can_fuse(hidden_states, residual, norm.weight)
        and getattr(norm, "variance_size_override", None) is None
    ):
        return original(hidden_states, residual, norm)
    # vLLM's RMSNorm may overwrite `residual`, but its Gemma variant never does.
    total = torch.clone(residual) if is_gemma else residual
    weight = norm.weight.data
    ALL_REDUCE_RMS_NORM(hidden_states, total, weight, norm.variance_epsilon, float(is_gemma))
    return hidden_states, total
