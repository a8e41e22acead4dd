"""Replaces the gather and the reduce-scatter around vLLM's experts with dispatch and combine."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.distributed import get_ep_group
from vllm.v1.worker.ubatching import dbo_enabled

from allrail.engines.patching import override_attribute, wrap_function
from allrail.engines.token_routing import RoutedBatch
from allrail.group import Group
from allrail.log import Log
from allrail.vllm.groups import is_on_allrail

_PREPARE_FINALIZE = (
    "vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep"
    ":MoEPrepareAndFinalizeNaiveDPEPModular"
)
_MANAGER = "vllm.distributed.device_communicators.all2all:AgRsAll2AllManager"
_COORDINATOR = "vllm.distributed.parallel_state:GroupCoordinator"
HOOK_POINTS = {
    f"{_PREPARE_FINALIZE}.prepare": [
        "self",
        "a1",
        "topk_weights",
        "topk_ids",
        "num_experts",
        "expert_map",
    ],
    f"{_PREPARE_FINALIZE}.finalize": ["self"],
    f"{_MANAGER}._get_comm_group": ["self", "is_sequence_parallel"],
    f"{_MANAGER}._get_sizes": ["self", "num_local_tokens", "comm_group"],
    f"{_COORDINATOR}.dispatch": ["self", "hidden_states", "topk_weights", "topk_ids"],
    f"{_COORDINATOR}.combine_into_output": ["self", "hidden_states", "output"],
}


class _LayerRouter:
    """Has the signatures of the EP coordinator's two methods, for one layer."""

    def __init__(self, manager: Any, coordinator: Any, expert_map: torch.Tensor) -> None:
        self._manager = manager
        self._coordinator = coordinator
        self._group: Group = coordinator.device_communicator.allrail_group
        # With TP, the other experts belong to other groups, whose results vLLM adds afterwards.
        is_owner = self._group.all_gather(expert_map[None] >= 0)
        owners = torch.where(is_owner.any(0), is_owner.int().argmax(0), -1)
        self._owners = torch.nn.functional.pad(owners, (0, 1), value=-1)  # For the id -1.
        self._remote_expert_id = int(expert_map.argmin())
        self.has_unique_owners = bool(is_owner.sum(0).max() == 1)
        self._batch: RoutedBatch | None = None

    def dispatch(
        self,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        is_sequence_parallel: bool = False,
        extra_tensors: list[torch.Tensor] | None = None,
    ) -> tuple[Any, ...]:
        token_counts = self._manager._get_sizes(len(hidden_states), self._coordinator)  # noqa: SLF001
        self._batch = batch = RoutedBatch(
            self._group,
            hidden_states,
            self._owners[topk_ids.long()],
            [topk_weights, topk_ids, *(extra_tensors or ())],
            max(token_counts),
        )
        weights, expert_ids, *extras = batch.attachments
        routed = batch.tokens, weights, batch.mask_expert_ids(expert_ids, self._remote_expert_id)
        row_count = sum(token_counts)  # The rows after these are never used.
        tensors = tuple(tensor[:row_count] for tensor in routed)
        if extra_tensors is None:
            return tensors
        return (*tensors, [extra[:row_count] for extra in extras])

    def combine_into_output(
        self, hidden_states: torch.Tensor, output: torch.Tensor, is_sequence_parallel: bool = False
    ) -> torch.Tensor:
        batch, self._batch = self._batch, None
        assert batch is not None
        if padding := len(batch.tokens) - len(hidden_states):
            hidden_states = torch.nn.functional.pad(hidden_states, (0, 0, 0, padding))
        return batch.combine(hidden_states, output)


def install_hooks() -> None:
    wrap_function(f"{_PREPARE_FINALIZE}.prepare", _prepare)
    wrap_function(f"{_PREPARE_FINALIZE}.finalize", _finalize)


def _create_router(is_sequence_parallel: bool, expert_map: Any) -> _LayerRouter | None:
    """Collective. Return None if every rank needs every token, or allrail does not carry them."""
    manager = get_ep_group().device_communicator.all2all_manager
    coordinator = manager._get_comm_group(is_sequence_parallel)  # noqa: SLF001
    if expert_map is None or not is_on_allrail(coordinator):
        return None
    router = _LayerRouter(manager, coordinator, expert_map)
    if not router.has_unique_owners:
        return None
    _log_dispatch(coordinator.unique_name)
    return router


@functools.cache
def _log_dispatch(group_name: str) -> None:
    Log("info").info(f"dispatches and combines the experts' tokens in {group_name}")


def _prepare(
    original: Callable[..., Any],
    layer: Any,
    a1: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    num_experts: int,
    expert_map: torch.Tensor | None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    # vLLM runs the model once before it captures a graph.
    if not hasattr(layer, "allrail_router"):
        layer.allrail_router = _create_router(layer.is_sequence_parallel, expert_map)
    with _redirect_to_router(layer, "dispatch"):
        return original(
            layer, a1, topk_weights, topk_ids, num_experts, expert_map, *arguments, **keywords
        )


def _finalize(original: Callable[..., None], layer: Any, *arguments: Any, **keywords: Any) -> None:
    with _redirect_to_router(layer, "combine_into_output"):
        original(layer, *arguments, **keywords)


def _redirect_to_router(layer: Any, name: str) -> AbstractContextManager[None]:
    # Overlapped microbatches alternate between two threads, which share the layer.
    if (router := layer.allrail_router) is None or dbo_enabled():
        return nullcontext()
    return override_attribute(get_ep_group(), name, getattr(router, name))
