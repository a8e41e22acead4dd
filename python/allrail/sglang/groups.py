"""Creates SGLang's process groups on allrail, except those whose GPUs all share NVLink."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from sglang.srt.distributed import parallel_state
from sglang.srt.distributed.device_communicators import custom_all_reduce_utils

from allrail.config import Config
from allrail.engines import groups
from allrail.engines.world import check_enabled_ranks
from allrail.sglang import options
from allrail.sglang.communicator import Communicator
from allrail.sglang.hooks import Hook
from allrail.torch import set_group_name

_STATE = "distributed.parallel_state"
# The parameters of `GroupCoordinator` that create a communicator with a transport of its own.
_COMMUNICATOR_FLAGS = (
    "use_pynccl",
    "use_mscclpp",
    "use_custom_allreduce",
    "use_torch_symm_mem_all_reduce",
)
_TENSOR_DICT_METHODS = ("send_tensor_dict", "recv_tensor_dict", "recv_tensor_dict_host_part")


def _initialize_world(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """The default group is always allrail's, because it provides routes and detects dead ranks."""
    options.check_options("engine")
    with check_enabled_ranks():
        original(*arguments, **keywords)


@functools.cache
def _shares_nvlink(rank_lists: tuple[tuple[int, ...], ...], device: Any) -> bool:
    """Whether this rank's group does. Every rank of the world must pass the same `rank_lists`."""
    if device.type != "cuda" or all(len(ranks) == 1 for ranks in rank_lists):
        return False
    cpu_group, _ = dist.new_subgroups_by_enumeration(list(map(list, rank_lists)), backend="gloo")
    if shares_nvlink := bool(custom_all_reduce_utils.in_one_nvlink_domain(cpu_group, device)):
        options.NVLINK_RANK_SETS.append(set(dist.get_process_group_ranks(cpu_group)))
    dist.barrier(cpu_group)  # A peer may still be receiving.
    dist.destroy_process_group(cpu_group)
    return shares_nvlink


def _initialize_coordinator(
    original: Callable[..., None], coordinator: Any, *arguments: Any, **keywords: Any
) -> None:
    call = inspect.signature(original).bind(coordinator, *arguments, **keywords).arguments
    kind, rank_lists = call.get("group_name"), tuple(map(tuple, call["group_ranks"]))
    device = parallel_state._group_coordinator_device(call["local_rank"])  # noqa: SLF001
    if _shares_nvlink(rank_lists, device):
        original(**call | {"torch_distributed_backend": "nccl"})
        groups.log_nvlink_group(coordinator.unique_name, coordinator.ranks)
        return
    if len(rank_lists[0]) > 1 and kind in ("world", "tp"):
        options.check_options(kind)
    disabled_flags = dict.fromkeys(_COMMUNICATOR_FLAGS, False)
    original(**call | disabled_flags | {"torch_distributed_backend": "allrail"})
    if coordinator.world_size == 1:
        return
    name, process_group = coordinator.unique_name, coordinator.device_group
    if kind == "world":  # Usually idle, so its first call connects it.
        set_group_name(process_group, name)
        return
    group = groups.connect_group(name, process_group, device)
    coordinator.pynccl_comm = Communicator(group, process_group)
    coordinator.local_size = 0  # Otherwise the CPU build uses its shared-memory collectives.
    if device.type == "cpu":
        _send_host_tensors_on_allrail(coordinator)


def _send_host_tensors_on_allrail(coordinator: Any) -> None:
    """A pipeline sends CPU tensors over `cpu_group`, which is gloo's, even a CPU model's."""
    redirected = copy.copy(coordinator)
    redirected.cpu_group = coordinator.device_group
    for name in _TENSOR_DICT_METHODS:
        setattr(coordinator, name, getattr(redirected, name))


def _create_custom_group(
    original: Callable[..., Any], group_ranks: list[int], backend: str = "gloo"
) -> Any:
    world_backend = dist.get_backend(parallel_state.get_world_group().device_group)
    return original(group_ranks, world_backend if backend == "nccl" else backend)


def get_hooks(config: Config) -> list[Hook]:
    coordinator_parameters = ["self", "group_ranks", "local_rank", "torch_distributed_backend"]
    return [
        Hook(f"{_STATE}.init_distributed_environment", _initialize_world),
        Hook(
            f"{_STATE}.GroupCoordinator.__init__",
            _initialize_coordinator,
            [*coordinator_parameters, *_COMMUNICATOR_FLAGS],
        ),
        Hook(
            f"{_STATE}.create_custom_parallel_group",
            _create_custom_group,
            ["group_ranks", "backend"],
        ),
    ]
