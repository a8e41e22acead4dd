"""Refuses the options with which SGLang would start NCCL or communicate without allrail."""

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from sglang.srt.distributed import parallel_state
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context

from allrail.config import Config
from allrail.errors import ConfigError
from allrail.log import Log
from allrail.sglang.hooks import Hook
from allrail.torch import uses_allrail

NVLINK_RANK_SETS: list[set[int]] = []  # The groups of this process that may use NCCL.
_NEEDS_NCCL = "needs NCCL"
_OWN_TRANSPORT = "communicates without allrail"
_DISABLED_VALUES = (None, False, "none", "off")


def _is_set(value: Any) -> bool:
    return value not in _DISABLED_VALUES


def _is_other_dispatcher(value: Any) -> bool:
    return _is_set(value) and value != "deepep"


def _is_instanttensor(value: Any) -> bool:
    return bool(value == "instanttensor")


# For each scope: the option, a test of its value, and the reason to refuse it. The scopes "world"
# and "tp" apply only if allrail carries that group, because a group on NVLink keeps NCCL.
_CONFLICTS: dict[str, list[tuple[str, Callable[[Any], bool], str]]] = {
    "engine": [
        ("elastic_ep_backend", _is_set, _OWN_TRANSPORT),
    ],
    "world": [
        ("enable_symm_mem", _is_set, _NEEDS_NCCL),
        ("load_format", _is_instanttensor, _NEEDS_NCCL),
        ("speculative_draft_load_format", _is_instanttensor, _NEEDS_NCCL),
        ("weight_cache_mode", lambda value: value == "daemon", _NEEDS_NCCL),
        ("cuda_graph_persistence", _is_set, "cannot restore allrail's kernels"),
    ],
    "tp": [
        ("enable_kv_cache_sharding", _is_set, _NEEDS_NCCL),
        ("enable_dsa_cache_layer_split", _is_set, _NEEDS_NCCL),
        ("enable_mscclpp", _is_set, _OWN_TRANSPORT),
        ("enable_torch_symm_mem", _is_set, _OWN_TRANSPORT),
        ("enable_nvidia_megakernel", _is_set, _OWN_TRANSPORT),
        ("moe_a2a_backend", _is_other_dispatcher, _OWN_TRANSPORT),
        ("speculative_moe_a2a_backend", _is_other_dispatcher, _OWN_TRANSPORT),
    ],
}


def _find_conflicts(scope: str) -> Iterator[str]:
    get_option = get_context().config_leaf
    for name, is_conflict, reason in _CONFLICTS[scope]:
        if is_conflict(value := get_option(name)):
            flag = "--" + name.replace("_", "-") + ("" if value is True else f" {value}")
            hint = " (allrail's own dispatcher runs under the name deepep)" * ("a2a" in name)
            yield f"{flag} {reason}{hint}"
    if scope == "tp" and envs.SGLANG_ENABLE_PCIE_IPC_ALLREDUCE.get():
        yield f"SGLANG_ENABLE_PCIE_IPC_ALLREDUCE {_OWN_TRANSPORT}"
    if scope == "tp" and get_option("moe_a2a_backend") == "deepep":
        for name in filter(get_option, ["enable_two_batch_overlap", "enable_single_batch_overlap"]):
            yield f"--{name.replace('_', '-')} needs DeepEP's own dispatcher"
    if (
        scope == "engine"
        and get_option("load_format") == "remote_instance"
        and get_option("remote_instance_weight_loader_backend") == "nccl"
    ):
        yield f"--remote-instance-weight-loader-backend nccl {_NEEDS_NCCL}"


def check_options(scope: str) -> None:
    if conflicts := list(_find_conflicts(scope)):
        raise ConfigError(
            f"ALLRAIL_ENABLE is set, but {', and '.join(conflicts)}. Remove the option, or unset"
            " ALLRAIL_ENABLE"
        )
    if scope == "tp":
        _disable_flashinfer_fusion()


def _disable_flashinfer_fusion() -> None:
    """SGLang enables it by default on some GPUs, so it is replaced instead of refused."""
    if get_context().config_leaf("flashinfer_allreduce_fusion_backend") is not None:
        get_context().override("allrail", flashinfer_allreduce_fusion_backend=None)
        parallel_state.set_flashinfer_allreduce_only(False)
        Log("info").info("replaces --flashinfer-allreduce-fusion-backend with its own fused kernel")


def _create_pynccl(
    original: Callable[..., None], communicator: Any, group: Any, *arguments: Any, **keywords: Any
) -> None:
    """Catches a use of NCCL that `_CONFLICTS` does not list."""
    if isinstance(group, dist.ProcessGroup) and group.size() > 1:
        ranks = dist.get_process_group_ranks(group)
        if not any(set(ranks) <= nvlink_ranks for nvlink_ranks in NVLINK_RANK_SETS):
            raise ConfigError(
                f"ALLRAIL_ENABLE is set, but SGLang starts NCCL on ranks {ranks}. Remove the option"
                " that this traceback shows, or unset ALLRAIL_ENABLE"
            )
    original(communicator, group, *arguments, **keywords)


def _map_peer_memory(original: Callable[..., Any], tensor: Any, group: Any) -> Any:
    """SGLang tries symmetric memory by default, and uses collectives if this call raises."""
    resolve = dist.distributed_c10d._resolve_process_group  # noqa: SLF001
    if uses_allrail(resolve(group) if isinstance(group, str) else group, "cuda"):
        raise ConfigError(
            "ALLRAIL_ENABLE is set, and symmetric memory would bypass allrail. It is available only"
            " to a group whose GPUs all share NVLink"
        )
    return original(tensor, group)


def get_hooks(config: Config) -> list[Hook]:
    pynccl = "distributed.device_communicators.pynccl.PyNcclCommunicator"
    return [
        Hook(f"{pynccl}.__init__", _create_pynccl, ["self", "group"]),
        Hook(
            "torch.distributed._symmetric_memory.rendezvous", _map_peer_memory, ["tensor", "group"]
        ),
    ]
