"""The model loader for `--load-format allrail`."""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import vllm
import vllm.envs
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.preload.utils import EXPORTED_MODEL_ATTRS

from allrail.engines.cold_start.launcher import locate_model
from allrail.engines.groups import check_hook_points
from allrail.engines.identity import compute_file_revision, identify
from allrail.engines.replica import Replica, list_replicas, withdraw_all_replicas
from allrail.log import Log

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_WEIGHT_UPDATES = ("_start_weight_update", "reload_weights", "reset_weights")
# The variables and kernel options that select a kernel, and so the layout or values of weights.
_WEIGHT_SETTING = re.compile(
    r"QUANT|GEMM|MOE|KERNEL|MARLIN|HUMMING|AITER|AWQ|FP[48]|INT[48]|W4A|PAD|PREPACK|SHARD|REPLICATE"
    r"|BACKEND|BATCH_INVARIANT|HW_AGNOSTIC|HPC_OPS|LOW_LATENCY|USE_TRTLLM|FLASH_ATTN_VERSION|DTYPE",
    re.IGNORECASE,
)
_RUNTIME_SETTING = re.compile(
    r"WARMUP|AUTOTUNE|THRESHOLD|TOKENS|TIMEOUT|_DIR|LOG|DEBUG|BUFFER|WORKSPACE|ALLREDUCE"
    r"|QUICK_REDUCE|STRICT|ATOMIC|SKIP_PADDING|(VIDEO|XGRAMMAR|TOKENIZER|USAGE|CHANNEL)_",
    re.IGNORECASE,
)


class _CheckpointLoader(DefaultModelLoader):  # type: ignore[misc]
    """Under Ray no launcher runs on a worker's host, so the worker looks for the files itself."""

    def _prepare_weights(
        self,
        model_name_or_path: str,
        subfolder: str | None,
        revision: str | None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        path = locate_model(model_name_or_path, revision, cache=self.load_config.download_dir)
        return super()._prepare_weights(path, subfolder, revision, *arguments, **keywords)


class AllrailModelLoader(BaseModelLoader):  # type: ignore[misc]
    """Loads the model from a replica if one is reachable, and otherwise from disk.

    With a replica, vLLM builds and post-processes the model with dummy weights, and a pull
    overwrites the resulting tensors. If the pull fails, the same model is reloaded from disk.
    """

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        disk_config, dummy_config = copy.copy(load_config), copy.copy(load_config)
        disk_config.load_format, dummy_config.model_loader_extra_config = "auto", {}
        self._disk_loader = _CheckpointLoader(disk_config)
        self._dummy_loader = DummyModelLoader(dummy_config)
        self._active_loader = self._disk_loader

    def download_model(self, model_config: Any) -> None:
        """Do nothing: files are downloaded later, and only if no replica has the model."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        self._active_loader.load_weights(model, model_config)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Any:
        return self._disk_loader.get_all_weights(model_config, model)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        _hook_worker()
        replica = _create_replica(vllm_config, model_config, prefix)
        has_source = replica.find_source()
        self._active_loader = self._dummy_loader if has_source else self._disk_loader
        try:
            model = super().load_model(vllm_config, model_config, prefix)
        finally:
            self._active_loader = self._disk_loader
        if has_source and not replica.pull(model):
            super().reload_model(vllm_config, model_config, model)
        if vllm_config.parallel_config.enable_eplb:
            Log("info").warning("not publishing: expert load balancing moves the weights")
        else:
            replica.publish(model)
        return model

    def reload_model(self, *arguments: Any, **keywords: Any) -> None:
        """The new weights may differ, so stop publishing under the old identity."""
        withdraw_all_replicas()
        super().reload_model(*arguments, **keywords)

    def on_sleep(self, level: int) -> None:
        _prepare_sleep(level)

    def on_wake_up(self, tags: list[str] | None) -> None:
        """vLLM notifies only the main model's loader, so resume the draft model too."""
        if tags is None or "weights" in tags:
            for replica in list_replicas():
                replica.resume()


def _prepare_sleep(level: int = 1) -> None:
    for replica in list_replicas():
        replica.suspend() if level == 1 else replica.withdraw()


def _prepare_discard(tags: tuple[str, ...]) -> None:
    if "weights" in tags:
        withdraw_all_replicas()


@functools.cache
def _hook_worker() -> None:
    """Stop publishing before the worker modifies or frees weights. vLLM has no loader callback."""
    hooks: dict[str, Callable[..., None]] = {
        "sleep": _prepare_sleep,  # The main model may use a different loader from the draft.
        "discard": _prepare_discard,
        **dict.fromkeys(_WEIGHT_UPDATES, lambda *_, **__: withdraw_all_replicas()),
    }
    check_hook_points("vLLM", {f"{_WORKER}.{name}": ["self"] for name in hooks})
    from vllm.v1.worker.gpu_worker import Worker

    for name, hook in hooks.items():
        setattr(Worker, name, _run_hook_before(getattr(Worker, name), hook))


def _run_hook_before(method: Callable[..., Any], hook: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call_wrapped(worker: Any, *arguments: Any, **keywords: Any) -> Any:
        hook(*arguments, **keywords)
        return method(worker, *arguments, **keywords)

    return call_wrapped


def _create_replica(config: Any, model_config: Any, prefix: str) -> Replica:
    tp, pp, parallel = get_tp_group(), get_pp_group(), config.parallel_config
    rank, size = pp.rank_in_group * tp.world_size + tp.rank_in_group, pp.world_size * tp.world_size
    worker_index = parallel.data_parallel_rank * size + rank
    if parallel.enable_expert_parallel:  # Data-parallel workers then hold different experts.
        rank, size = worker_index, size * parallel.data_parallel_size
    settings = {
        "vllm": vllm.__version__,
        "tensor_parallel_size": tp.world_size,
        "enable_expert_parallel": parallel.enable_expert_parallel,
        "prefix": prefix,
        "dtype": model_config.dtype,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "kernel_config": _select_weight_settings(vars(config.kernel_config)),
        "attention_config": _select_weight_settings(vars(config.attention_config)),
    } | _select_weight_settings(vllm.envs.compile_factors())
    revision = model_config.revision
    path = locate_model(model_config.model, revision, cache=config.load_config.download_dir)
    identity = identify(
        path,
        revision,
        model_config.hf_config,
        torch.device(config.device_config.device),
        rank=rank,
        size=size,
        quantization=model_config.quantization,
        settings=settings,
    )
    get_file_revision = functools.partial(compute_file_revision, path, revision)
    return Replica(identity, worker_index, EXPORTED_MODEL_ATTRS, get_file_revision)


def _select_weight_settings(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if _WEIGHT_SETTING.search(name) and not _RUNTIME_SETTING.search(name)
    }
