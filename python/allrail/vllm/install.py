"""Installs the hooks of every module of the plug-in into vLLM."""

import functools
import os
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from typing import Any

from allrail.config import Config
from allrail.engines.groups import check_hook_points
from allrail.engines.patching import wrap_function
from allrail.engines.replica import list_replicas

# Each module defines `HOOK_POINTS`, for `check_hook_points`, and `install_hooks()`.
_HOOK_MODULES = (
    "options",
    "groups",
    "health",
    "monitoring",
    "update_coordinator",
    "cold_start",
)
# These import kernel libraries, which may open a device, so only workers install them.
_WORKER_HOOK_MODULES = ("peer_memory", "fusion", "experts")
_BASE_LOADER = "vllm.model_executor.model_loader.base_loader:BaseModelLoader"
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_HOOK_POINTS = {
    "vllm.v1.worker.worker_base:WorkerBase.load_model": ["self"],
    "vllm.envs:compile_factors": [],
    "vllm.preload.utils:export_model_attrs": ["model"],
    f"{_BASE_LOADER}.load_model": ["self", "vllm_config", "model_config", "prefix"],
    f"{_BASE_LOADER}.reload_model": ["self", "vllm_config", "model_config", "model"],
}


@functools.cache
def install() -> None:
    Config()  # Raises on an invalid setting, before the engine starts.
    check_hook_points("vLLM", _HOOK_POINTS)
    _install_modules(_HOOK_MODULES)
    from vllm import envs
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.model_executor.model_loader import register_model_loader

    from allrail.vllm.groups import is_tp_on_allrail
    from allrail.vllm.loader import AllrailModelLoader
    from allrail.vllm.worker import wrap_worker_method

    register_model_loader("allrail")(AllrailModelLoader)
    KVConnectorFactory.register_connector(
        "AllrailConnector", "allrail.vllm.connector", "AllrailConnector"
    )
    wrap_function("vllm.distributed.parallel_state:GroupCoordinator.__init__", _prepare_worker)
    wrap_worker_method("load_model", _finish_loading)
    # Compiled graphs contain allrail's operator, so this is part of the compile cache's key.
    release = version("allrail")
    envs.environment_variables["ALLRAIL_ENABLE"] = lambda: f"{release} {is_tp_on_allrail()}"
    prefixes = [*os.environ.get(_RAY_PREFIXES, "").split(","), "ALLRAIL_", "_ALLRAIL_"]
    os.environ[_RAY_PREFIXES] = ",".join(filter(None, dict.fromkeys(prefixes)))


@functools.cache
def _install_modules(names: tuple[str, ...]) -> None:
    for name in names:
        module = import_module(f"allrail.vllm.{name}")
        check_hook_points("vLLM", module.HOOK_POINTS)
        module.install_hooks()


def _prepare_worker(initialize: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    _install_modules(_WORKER_HOOK_MODULES)
    initialize(*arguments, **keywords)


def _finish_loading(load_model: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    result = load_model(*arguments, **keywords)
    for replica in list_replicas():
        replica.release_replaced_modules()
    return result
