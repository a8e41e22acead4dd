"""Runs the watchdog and the metrics export in each worker, and adds the metrics to /metrics."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from prometheus_client import REGISTRY
from prometheus_client.multiprocess import MultiProcessCollector

from allrail.engines.metrics_export import start_metrics_export, stop_metrics_export
from allrail.engines.watchdog import start_watchdog, stop_watchdog
from allrail.vllm.worker import wrap_worker_method

HOOK_POINTS = {
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": ["self"],
    "vllm.v1.worker.worker_base:WorkerWrapperBase.shutdown": ["self"],
}
# The server's first process sets this variable, and its workers inherit it.
DIRECTORY_VARIABLE = "_ALLRAIL_METRICS_DIRECTORY"


def install_hooks() -> None:
    if not Path(os.environ.get(DIRECTORY_VARIABLE) or os.devnull).is_dir():
        os.environ[DIRECTORY_VARIABLE] = _create_directory().name
    MultiProcessCollector(REGISTRY, os.environ[DIRECTORY_VARIABLE])  # type: ignore[no-untyped-call]
    wrap_worker_method("init_device", _start_monitoring)
    wrap_worker_method("shutdown", _stop_monitoring)


@functools.cache
def _create_directory() -> tempfile.TemporaryDirectory[str]:
    """Cached, so that the directory exists until this process exits."""
    return tempfile.TemporaryDirectory(prefix="allrail-metrics-", ignore_cleanup_errors=True)


def _start_monitoring(init_device: Callable[..., None], worker: Any) -> None:
    init_device(worker)
    # With several API servers, vLLM sets this variable and serves only that directory.
    start_metrics_export(os.environ.get("PROMETHEUS_MULTIPROC_DIR", os.environ[DIRECTORY_VARIABLE]))
    # With an external launcher the process is the user's program, which may outlive its peers.
    executor = worker.vllm_config.parallel_config.distributed_executor_backend
    if dist.get_world_size() > 1 and executor != "external_launcher":
        start_watchdog()


def _stop_monitoring(shutdown: Callable[..., None], worker: Any) -> None:
    stop_watchdog()
    stop_metrics_export()
    shutdown(worker)
