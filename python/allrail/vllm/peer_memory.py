"""Turns off vLLM's kernels that access peers' GPU memory directly, for groups that allrail carries.

They would bypass allrail, and between hosts without NVLink they cannot work.
"""

from collections.abc import Callable
from typing import Any

from vllm.distributed import parallel_state

from allrail.engines.patching import wrap_function
from allrail.errors import ConfigError
from allrail.vllm.groups import is_on_allrail, is_tp_on_allrail

_COMMUNICATORS = "vllm.distributed.device_communicators"
_GET_TOPOLOGY = f"{_COMMUNICATORS}.nvlink_fabric:get_symmetric_memory_topology"
_RESOLVE_FLASHINFER = f"{_COMMUNICATORS}.flashinfer_all_reduce:_resolve_fi_ar_backend"
_CAN_FUSE_GATHER = "vllm.models.common.ops.sequence_parallel:can_sp_all_gather_matmul"
_RENDEZVOUS = "torch.distributed._symmetric_memory:rendezvous"
HOOK_POINTS = {
    _GET_TOPOLOGY: ["group"],
    _RESOLVE_FLASHINFER: ["group"],
    _CAN_FUSE_GATHER: ["x", "weight"],
    _RENDEZVOUS: ["tensor", "group"],
}


class SymmetricMemoryError(ConfigError, RuntimeError):
    """vLLM's optional kernels fall back to the group's collectives on a RuntimeError."""


def install_hooks() -> None:
    wrap_function(_GET_TOPOLOGY, _get_topology)
    wrap_function(_RESOLVE_FLASHINFER, _resolve_flashinfer_backend)
    wrap_function(_CAN_FUSE_GATHER, _can_fuse_gather)
    wrap_function(_RENDEZVOUS, _rendezvous)


def _find_carried_group(group: Any) -> str | None:
    """If `group`, a process group or its name, is on allrail, return its coordinator's name."""
    name = getattr(group, "group_name", group)
    for reference in parallel_state._groups.values():  # noqa: SLF001
        if is_on_allrail(coordinator := reference()) and hasattr(coordinator, "device_group"):
            process_groups = coordinator.cpu_group, coordinator.device_group
            if any(each.group_name == name for each in process_groups):
                return str(coordinator.unique_name)
    return None


def _get_topology(original: Callable[..., Any], group: Any) -> Any:
    from vllm.distributed.device_communicators.nvlink_fabric import SymmetricMemoryTopology

    return SymmetricMemoryTopology.UNSUPPORTED if _find_carried_group(group) else original(group)


def _resolve_flashinfer_backend(original: Callable[..., Any], group: Any) -> Any:
    return (None, False) if _find_carried_group(group) else original(group)


def _can_fuse_gather(original: Callable[..., bool], x: Any, weight: Any) -> bool:
    return not is_tp_on_allrail() and original(x, weight)


def _rendezvous(original: Callable[..., Any], tensor: Any, group: Any) -> Any:
    if name := _find_carried_group(group):
        raise SymmetricMemoryError(
            f"ALLRAIL_ENABLE is set, but a kernel of this model needs symmetric memory on {name},"
            " whose GPUs do not share NVLink"
        )
    return original(tensor, group)
