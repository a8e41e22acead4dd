"""Runs vLLM's process groups on allrail, except those whose GPUs all share NVLink."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from vllm import envs
from vllm.distributed import parallel_state
from vllm.platforms import current_platform

from allrail.engines import groups
from allrail.engines.patching import override_attribute, wrap_function
from allrail.engines.world import check_enabled_ranks
from allrail.errors import ConfigError
from allrail.torch import set_group_name
from allrail.vllm.options import check_group_options

_STATE = "vllm.distributed.parallel_state"
_COORDINATOR = f"{_STATE}:GroupCoordinator"
_COMMUNICATORS = "vllm.distributed.device_communicators"
_COMMUNICATOR_REPLACEMENTS = {
    f"{_COMMUNICATORS}.cuda_communicator.CudaCommunicator": "allrail.vllm.cuda.Communicator",
    f"{_COMMUNICATORS}.cpu_communicator.CpuCommunicator": "allrail.vllm.cpu.Communicator",
}
_BASE_COMMUNICATOR = f"{_COMMUNICATORS}.base_device_communicator:DeviceCommunicatorBase"
_CREATE_PP_TRANSPORT = "vllm.distributed.pp_transport:create_pp_transport"
HOOK_POINTS = {
    "vllm.platforms:current_platform.get_device_communicator_cls": [],
    f"{_STATE}:init_distributed_environment": [],
    f"{_COORDINATOR}.__init__": ["self", "group_ranks", "local_rank", "torch_distributed_backend"],
    f"{_COORDINATOR}.make_sibling_device_group": ["self", "group_desc"],
    f"{_COORDINATOR}.isend_tensor_dict": ["self"],
    f"{_COORDINATOR}.irecv_tensor_dict": ["self"],
    f"{_BASE_COMMUNICATOR}.__init__": [
        "self",
        "cpu_group",
        "device",
        "device_group",
        "unique_name",
    ],
    f"{_BASE_COMMUNICATOR}.all_reduce": ["self", "input_"],
    f"{_BASE_COMMUNICATOR}.all_gather": ["self", "input_", "dim"],
    f"{_BASE_COMMUNICATOR}.all_gatherv": ["self", "input_", "dim", "sizes"],
    f"{_BASE_COMMUNICATOR}.reduce_scatter": ["self", "input_", "dim"],
    f"{_BASE_COMMUNICATOR}.reduce_scatterv": ["self", "input_", "dim", "sizes"],
    f"{_BASE_COMMUNICATOR}.reduce_scatterv_into_output": ["self", "input_", "output", "dim"],
    _CREATE_PP_TRANSPORT: [],
}


def install_hooks() -> None:
    get_original_class_name = current_platform.get_device_communicator_cls

    def get_replacement_class_name(platform: object) -> str:
        # Checked lazily, because a process that only routes requests may have no device.
        if (name := get_original_class_name()) not in _COMMUNICATOR_REPLACEMENTS:
            raise ConfigError(f"ALLRAIL_ENABLE is set, but allrail has no replacement for {name}")
        return _COMMUNICATOR_REPLACEMENTS[name]

    type(current_platform).get_device_communicator_cls = classmethod(get_replacement_class_name)
    wrap_function(f"{_STATE}:init_distributed_environment", _initialize_world)
    wrap_function(f"{_COORDINATOR}.__init__", _initialize_coordinator)
    wrap_function(f"{_COORDINATOR}.make_sibling_device_group", _make_sibling_group)
    wrap_function(f"{_COORDINATOR}.isend_tensor_dict", _transfer_tensor_dict)
    wrap_function(f"{_COORDINATOR}.irecv_tensor_dict", _transfer_tensor_dict)
    wrap_function(_CREATE_PP_TRANSPORT, _create_pipeline_transport)


def is_on_allrail(coordinator: Any) -> bool:
    """Whether `coordinator`, which may be None, has several ranks and allrail carries it."""
    backend = getattr(coordinator, "torch_distributed_backend", None)
    return bool(backend == groups.BACKEND_NAME and coordinator.world_size > 1)


def is_tp_on_allrail() -> bool:
    return is_on_allrail(parallel_state._TP)  # noqa: SLF001


def _initialize_world(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    with check_enabled_ranks():
        original(*arguments, **keywords)


def _initialize_coordinator(
    original: Callable[..., None],
    coordinator: Any,
    group_ranks: list[list[int]],
    local_rank: int,
    torch_distributed_backend: str,
    *arguments: Any,
    **keywords: Any,
) -> None:
    groups.start_logging_connections()
    ranks = next(ranks for ranks in group_ranks if dist.get_rank() in ranks)
    has_nvlink = len(ranks) > 1 and current_platform.is_cuda() and _shares_nvlink(group_ranks)
    if len(ranks) > 1 and not has_nvlink:
        check_group_options(keywords.get("group_name"), keywords.get("use_all2all", False))
    backend = current_platform.dist_backend if has_nvlink else groups.BACKEND_NAME
    original(coordinator, group_ranks, local_rank, backend, *arguments, **keywords)
    if has_nvlink:
        groups.log_nvlink_group(coordinator.unique_name, ranks)
    else:
        set_group_name(coordinator.device_group, coordinator.unique_name)
        coordinator.use_custom_op_call = True  # On the CPU, Dynamo would trace the communicator.


def _shares_nvlink(group_ranks: list[list[int]]) -> bool:
    """Collective over the world. Return the result for the group that contains this rank."""
    from vllm.distributed.device_communicators import nvlink_fabric

    cpu_group, _ = dist.new_subgroups_by_enumeration(group_ranks, backend="gloo")

    def gather_values(value: Any) -> list[Any]:
        values = [None] * cpu_group.size()
        dist.all_gather_object(values, value, cpu_group)
        return values

    if all(parallel_state.in_the_same_node_as(cpu_group)):
        device_index = torch.accelerator.current_device_index()
        device_ids = gather_values(
            current_platform.visible_device_id_to_physical_device_id(device_index)
        )
        is_distinct = len(set(device_ids)) == len(device_ids)
        has_nvlink = is_distinct and current_platform.is_fully_connected(device_ids)
    else:
        has_nvlink = nvlink_fabric.has_cross_node_nvlink(cpu_group)
    has_nvlink = all(gather_values(has_nvlink))
    dist.destroy_process_group(cpu_group)
    return has_nvlink


def _make_sibling_group(
    original: Callable[..., Any], coordinator: Any, group_desc: str | None = None
) -> Any:
    sibling = original(coordinator, group_desc)
    if is_on_allrail(coordinator):
        name = group_desc or f"{coordinator.unique_name}:sibling"
        groups.connect_group(name, sibling, coordinator.device)
    return sibling


def _transfer_tensor_dict(
    original: Callable[..., Any], coordinator: Any, *arguments: Any, **keywords: Any
) -> Any:
    """vLLM sends CPU tensors over `cpu_group`. On the CPU, those are the pipeline's activations."""
    if coordinator.device.type != "cpu":
        return original(coordinator, *arguments, **keywords)
    with override_attribute(coordinator, "cpu_group", coordinator.device_group):
        return original(coordinator, *arguments, **keywords)


def _create_pipeline_transport(
    original: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """The transport named "nccl" uses the group's own backend. "auto" may bypass it."""
    uses_group = is_on_allrail(parallel_state.get_pp_group())
    with override_attribute(envs, "VLLM_PP_TRANSPORT", "nccl") if uses_group else nullcontext():
        return original(*arguments, **keywords)
