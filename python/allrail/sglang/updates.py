"""Withdraws a worker's publications before its weights change."""

from collections.abc import Callable
from typing import Any

from allrail.config import Config
from allrail.sglang.hooks import Hook

UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_WEIGHT_UPDATES = (
    "begin_weight_update",
    "plugin_weight_update",
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
)


def _update_weights(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    from allrail.engines.replica import withdraw_all_replicas

    withdraw_all_replicas()
    return original(*arguments, **keywords)


def _release_memory(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    if recv_req.tags and "weights" not in recv_req.tags:
        return original(updater, recv_req)
    return _update_weights(original, updater, recv_req)


def get_hooks(config: Config) -> list[Hook]:
    if not (config.sources or config.listen):
        return []
    return [
        *(Hook(f"{UPDATER}.{name}", _update_weights, ["self"]) for name in _WEIGHT_UPDATES),
        Hook(f"{UPDATER}.release_memory_occupation", _release_memory, ["self", "recv_req"]),
    ]
