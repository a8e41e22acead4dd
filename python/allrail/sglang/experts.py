"""Expert parallelism through `dispatch_tokens` and `combine_tokens`.

SGLang's models select their token layout by the dispatcher's name, and a model that does not know
a name computes wrong results. So allrail takes over the name that all of them know, `deepep`.
"""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.eplb import expert_distribution
from sglang.srt.layers.dp_attention import get_dp_global_num_tokens
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardDispatcher,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeA2ABackend, get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_parallel

from allrail.config import Config
from allrail.engines.token_routing import RoutedBatch
from allrail.errors import ConfigError
from allrail.group import Group
from allrail.log import Log
from allrail.sglang.communicator import find_group
from allrail.sglang.hooks import Hook

# The others route by themselves, or store their weights in a layout for DeepEP.
_SUPPORTED_RUNNERS = ("triton", "deep_gemm", "marlin", "flashinfer_cutlass")


class Dispatcher(StandardDispatcher):  # type: ignore[misc]
    """Gives SGLang's kernels the same kind of batch as its standard dispatcher does."""

    def __init__(self, group: Group, runner_config: Any) -> None:
        super().__init__(runner_config)
        self._group = group
        # With DeepEP, a fused shared expert is one of the experts in each rank's range.
        self.num_local_routed_experts, self.num_local_shared_experts = self.num_local_experts, 0

    def dispatch(self, hidden_states: Any, topk_output: Any) -> Any:
        group, expert_ids = self._group, topk_output.topk_ids.int()
        batch = self._batch = RoutedBatch(
            group,
            hidden_states,
            expert_ids // self.num_local_experts,
            [topk_output.topk_weights, expert_ids],
            _get_max_token_count(len(hidden_states)),
        )
        weights, expert_ids = batch.attachments
        remote_expert_id = (group.rank + 1) % group.size * self.num_local_experts
        expert_ids = batch.mask_expert_ids(expert_ids, remote_expert_id)
        self.prebuild()
        if not self.skip_local_expert_mapping:
            expert_ids = self.local_expert_mapping[expert_ids]
        logits = weights.new_empty(len(weights), self.num_experts)  # Only its shape is read.
        return StandardDispatchOutput(
            batch.tokens, None, StandardTopKOutput(weights, expert_ids, logits)
        )

    def combine(self, combine_input: Any) -> Any:
        output = self._batch.combine(combine_input.hidden_states)
        del self._batch  # Otherwise every layer would keep its buffer.
        return output


def _get_max_token_count(token_count: int) -> int:
    """Return a bound on every rank's `token_count`, which is the same on all ranks."""
    parallel = get_parallel()
    if parallel.attn_dp_enabled:
        token_count = -(-max(get_dp_global_num_tokens()) // parallel.attn_tp_size)
    return max(token_count, 1)


def _find_expert_group(backend_name: Any = None) -> Group | None:
    backend = MoeA2ABackend(backend_name or get_moe_a2a_backend())
    return find_group(get_parallel().tp_group) if backend.is_deepep() else None


@functools.cache
def _log_replacement() -> None:
    Log("info").info("dispatches and combines the experts' tokens instead of DeepEP")


def _create_dispatcher(original: Callable[..., Any], runner_config: Any, quant_method: Any) -> Any:
    if (group := _find_expert_group()) is None:
        return original(runner_config, quant_method)
    if (runner := runner_config.runner_backend) and runner.value not in _SUPPORTED_RUNNERS:
        raise ConfigError(
            f"allrail's dispatcher does not support --moe-runner-backend {runner.value}. Select one"
            f" of {', '.join(_SUPPORTED_RUNNERS)}, or pass --moe-a2a-backend none"
        )
    # With DeepEP the model applies this factor, so the runner must not apply it again.
    runner_config.routed_scaling_factor = None
    _log_replacement()
    return Dispatcher(group, runner_config)


def _get_layer_class(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return FusedMoE if _find_expert_group() else original(*arguments, **keywords)


def _get_fused_runner(
    original: Callable[..., Any], pool: Any, dispatch_name: str, runner_name: str
) -> Any:
    return original(pool, "none" if _find_expert_group() else dispatch_name, runner_name)


def _needs_global_token_counts(original: Callable[..., bool], moe_a2a_backend: Any = None) -> bool:
    """If true, DP ranks exchange their token counts and replay graphs of the same size."""
    return original(moe_a2a_backend=moe_a2a_backend) or bool(
        get_parallel().attn_dp_enabled and _find_expert_group(moe_a2a_backend)
    )


def _create_load_recorder(original: Callable[..., Any], metadata: Any, rank: int) -> Any:
    """DeepEP's own recorder would read no load, and expert rebalancing depends on it."""
    if _find_expert_group() and get_exec().moe.expert_distribution_recorder_mode != "per_token":
        return expert_distribution._SelectExpertsSinglePassGatherer(metadata, rank)  # noqa: SLF001
    return original(metadata, rank)


def get_hooks(config: Config) -> list[Hook]:
    return [
        Hook(
            "layers.moe.fused_moe_triton.layer.create_moe_dispatcher",
            _create_dispatcher,
            ["moe_runner_config", "quant_method"],
        ),
        Hook("layers.moe.ep_moe.layer.get_moe_impl_class", _get_layer_class),
        Hook(
            "layers.moe.moe_runner.base.FusedOpPool.get_fused_func",
            _get_fused_runner,
            ["dispatch_name", "runner_name"],
        ),
        Hook("layers.dp_attention.require_mlp_tp_gather", _needs_global_token_counts),
        Hook(
            "eplb.expert_distribution._SinglePassGatherer.init_new",
            _create_load_recorder,
            ["expert_location_metadata", "rank"],
        ),
    ]
