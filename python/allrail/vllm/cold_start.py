"""With `--load-format allrail`, starts vLLM on hosts that do not have the checkpoint."""

from collections.abc import Callable
from typing import Any

from allrail.config import Config
from allrail.engines.cold_start.launcher import locate_model, serve_model
from allrail.engines.cold_start.tensor_stream import filter_files, is_streamed, stream_tensors
from allrail.engines.patching import wrap_function

_ARG_UTILS = "vllm.engine.arg_utils"
_WEIGHT_UTILS = "vllm.model_executor.model_loader.weight_utils"
_ITERATORS = ("safetensors_weights_iterator", "multi_thread_safetensors_weights_iterator")
_FILE_FILTER = f"{_WEIGHT_UTILS}:filter_safetensors_files_by_weight_name"
HOOK_POINTS = {
    f"{_ARG_UTILS}:EngineArgs.create_engine_config": ["self"],
    f"{_ARG_UTILS}:get_model_path": ["model"],
    _FILE_FILTER: ["hf_weights_files"],
    **{f"{_WEIGHT_UTILS}:{name}": ["hf_weights_files"] for name in _ITERATORS},
}


def install_hooks() -> None:
    wrap_function(f"{_ARG_UTILS}:EngineArgs.create_engine_config", _create_engine_config)
    wrap_function(f"{_ARG_UTILS}:get_model_path", _get_offline_model_path)
    wrap_function(_FILE_FILTER, filter_files)
    for name in _ITERATORS:
        wrap_function(f"{_WEIGHT_UTILS}:{name}", _iterate_weights)


def _get_offline_model_path(
    original: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any
) -> Any:
    """With HF_HUB_OFFLINE, vLLM rejects a missing model before the load format is considered."""
    try:
        return original(model, *arguments, **keywords)
    except (OSError, ValueError):
        if Config().sources:
            return model
        raise


def _create_engine_config(
    original: Callable[..., Any], engine_arguments: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Runs in the launcher, before vLLM reads the model's configuration."""
    if engine_arguments.load_format == "allrail":
        _prepare_models(engine_arguments)
    return original(engine_arguments, *arguments, **keywords)


def _prepare_models(arguments: Any) -> None:
    is_multi_node = arguments.nnodes > 1 or bool(arguments.data_parallel_address)

    def prepare_model(name: str, revision: str | None) -> str:
        serve_model(name, revision, arguments.download_dir)
        return locate_model(
            name, revision, cache=arguments.download_dir, is_multi_node=is_multi_node
        )

    name = str(arguments.model)
    if (path := prepare_model(name, arguments.revision)) != name:
        arguments.model = path
        arguments.served_model_name = arguments.served_model_name or name
        if arguments.tokenizer == name:
            arguments.tokenizer = path
    draft = arguments.speculative_config
    if isinstance(draft, dict) and "/" in (draft.get("model") or ""):  # Not a method, as "ngram".
        draft_path = prepare_model(draft["model"], draft.get("revision"))
        arguments.speculative_config = draft | {"model": draft_path}


def _iterate_weights(
    original: Callable[..., Any], hf_weights_files: list[str], *arguments: Any, **keywords: Any
) -> Any:
    if not is_streamed(hf_weights_files):
        return original(hf_weights_files, *arguments, **keywords)
    from vllm.distributed import get_tp_group
    from vllm.model_executor.model_loader.weight_utils import should_skip_weight

    group, expert_ids = get_tp_group(), keywords.get("local_expert_ids")
    tensors = stream_tensors(hf_weights_files, group.rank_in_group, group.world_size)
    return (each for each in tensors if not should_skip_weight(each[0], expert_ids))
