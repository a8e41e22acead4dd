"""Stops a scheduler whose groups have failed, and exports the groups' metrics."""

import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from allrail.config import Config
from allrail.engines.groups import check_all_groups, exclude_from_health_checks
from allrail.engines.metrics_export import start_metrics_export, stop_metrics_export
from allrail.engines.watchdog import start_watchdog, stop_watchdog
from allrail.sglang.communicator import find_group
from allrail.sglang.hooks import Hook
from allrail.torch import uses_allrail

_STATE = "distributed.parallel_state"
_STREAMER = "managers.scheduler_components.output_streamer.SchedulerOutputStreamer"


def _start_monitoring(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    original(*arguments, **keywords)
    start_watchdog()  # SGLang stops its HTTP server when a scheduler exits.
    start_metrics_export(os.environ.get("PROMETHEUS_MULTIPROC_DIR"))


def _stop_monitoring(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    stop_watchdog()
    stop_metrics_export()
    original(*arguments, **keywords)


def _stream_output(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    check_all_groups()  # A kernel cannot raise, so check before tokens are sent.
    return original(*arguments, **keywords)


def _send_stage_output(
    original: Callable[..., Any], coordinator: Any, *arguments: Any, **keywords: Any
) -> Any:
    """The first stage streams the tokens, and it cannot check the TP groups of the other stages."""
    tp_group = find_group(get_parallel().tp_group)
    if tp_group and tp_group.device != "cpu" and not coordinator.is_first_rank:
        torch.cuda.current_stream().synchronize()
        check_all_groups()
    return original(coordinator, *arguments, **keywords)


def _create_external_group(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    process_group = original(*arguments, **keywords)
    if uses_allrail(process_group, "cpu") or uses_allrail(process_group, "cuda"):
        exclude_from_health_checks(f"external:{process_group.group_name}", process_group)
    return process_group


def get_hooks(config: Config) -> list[Hook]:
    return [
        Hook("distributed.bootstrap.init_parallel_runtime", _start_monitoring),
        # The first step of a graceful shutdown, after which the peers leave at different times.
        Hook("managers.scheduler.Scheduler.release_host_resources", _stop_monitoring, ["self"]),
        Hook(f"{_STATE}.destroy_model_parallel", _stop_monitoring),
        Hook(f"{_STATE}.GroupCoordinator.send_tensor_dict", _send_stage_output, ["self"]),
        Hook("utils.process_group.init_custom_process_group", _create_external_group),
        Hook(f"{_STREAMER}.stream_output", _stream_output, ["self"]),
    ]
