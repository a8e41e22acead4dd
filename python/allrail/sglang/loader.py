"""Loads a model from a replica or from another host's files, before SGLang reads it from disk."""

import gc
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from allrail.config import Config
from allrail.engines.cold_start.launcher import locate_model, serve_model
from allrail.engines.cold_start.tensor_stream import filter_files, is_streamed, stream_tensors
from allrail.engines.identity import compute_file_revision, identify
from allrail.engines.replica import Replica
from allrail.sglang.hooks import Hook

# The back ends that select a kernel for weights, unlike those for sampling, grammars or caches.
_WEIGHT_BACKEND = re.compile(r".*(attention|attn|gemm|moe|mamba|dsa|dsv4|ple_offload).*_backend")
_WEIGHT_UTILS = "model_loader.weight_utils"


def _resolve_arguments(original: Callable[..., None], arguments: Any) -> None:
    """Runs in the launcher, before SGLang reads the model's configuration."""

    def prepare_model(name: str, revision: str | None, load_format: str) -> str:
        if load_format == "dummy":
            return name
        serve_model(name, revision, arguments.download_dir)
        return locate_model(
            name,
            revision,
            cache=arguments.download_dir,
            is_multi_node=arguments.nnodes > 1,
            can_stream=load_format in ("auto", "safetensors", "mistral"),
        )

    if not getattr(arguments, "_resolution_finished", False):
        name = arguments.model_path
        if (path := prepare_model(name, arguments.revision, arguments.load_format)) != name:
            arguments.model_path = path
            arguments.served_model_name = arguments.served_model_name or name
            if arguments.tokenizer_path == name:
                arguments.tokenizer_path = path
        if draft_name := arguments.speculative_draft_model_path:
            arguments.speculative_draft_model_path = prepare_model(
                draft_name,
                arguments.speculative_draft_model_revision,
                arguments.speculative_draft_load_format or arguments.load_format,
            )
    original(arguments)


def _iterate_weights(
    original: Callable[..., Any], hf_weights_files: list[str], *arguments: Any, **keywords: Any
) -> Any:
    if not is_streamed(hf_weights_files):
        return original(hf_weights_files, *arguments, **keywords)
    from sglang.srt.distributed.parallel_state import get_tp_group

    group = get_tp_group()
    return stream_tensors(hf_weights_files, group.rank_in_group, group.world_size)


def _load_model(
    original: Callable[..., Any], loader: Any, *, model_config: Any, device_config: Any
) -> Any:
    import sglang
    import torch
    from sglang.srt.distributed import parallel_state
    from sglang.srt.model_loader import loader as loader_module
    from sglang.srt.runtime_context import get_server_args

    server_args = get_server_args()
    world, device = parallel_state.get_world_group(), torch.device(device_config.device)
    group_getters = {
        "tp_size": parallel_state.get_tp_group,
        "attn_tp_size": parallel_state.get_attn_tp_group,
        "ep_size": parallel_state.get_moe_ep_group,
    }
    identity = identify(
        model_config.model_path,
        model_config.revision,
        model_config.hf_config,
        device,
        rank=world.rank_in_group,
        size=world.world_size,
        quantization=model_config.quantization,
        settings={
            "sglang": sglang.__version__,
            "dtype": model_config.dtype,
            "is_draft_model": model_config.is_draft_model,
            **{name: get_group().world_size for name, get_group in group_getters.items()},
            **{
                name: getattr(server_args, name)
                for name in filter(_WEIGHT_BACKEND.fullmatch, dir(server_args))
                if not callable(getattr(server_args, name))
            },
        },
    )
    get_file_revision = partial(
        compute_file_revision, model_config.model_path, model_config.revision
    )
    replica, model = Replica(identity, world.rank_in_group, (), get_file_revision), None
    if replica.find_source():
        model = loader.construct_model(model_config=model_config, device_config=device_config)
        with loader_module.set_default_torch_dtype(model_config.dtype):
            loader_module.initialize_dummy_weights(model)
            loader_module.post_load_weights(model)
            loader.postprocess_weights(model, device)
        if not replica.pull(model.eval()):
            # SGLang cannot undo its post-processing, so the model must be rebuilt. Free the weights
            # explicitly first, because other objects may still reference the model.
            for parameter in model.parameters():
                parameter.data = parameter.new_empty(0)
            model = None
            gc.collect()
    if model is None:
        model = original(loader, model_config=model_config, device_config=device_config)
    replica.publish(model)
    return model


def get_hooks(config: Config) -> list[Hook]:
    if not (config.sources or config.listen):
        return []
    iterators = (
        "safetensors_weights_iterator",
        "buffered_multi_thread_safetensors_weights_iterator",
    )
    return [
        Hook("server_args.ServerArgs.resolve_once", _resolve_arguments, ["self"]),
        Hook(
            "model_loader.loader.DefaultModelLoader.load_model",
            _load_model,
            ["self", "model_config", "device_config"],
        ),
        *(
            Hook(f"{_WEIGHT_UTILS}.{name}", _iterate_weights, ["hf_weights_files"])
            for name in iterators
        ),
        Hook(
            f"{_WEIGHT_UTILS}.filter_safetensors_files_by_weight_name",
            filter_files,
            ["hf_weights_files"],
        ),
    ]
