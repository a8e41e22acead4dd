"""Refuses the vLLM options that need NCCL, or that would move a group's traffic off allrail."""

from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform

from allrail.errors import ConfigError
from allrail.log import Log

HOOK_POINTS = {"vllm.platforms:current_platform.check_and_update_config": ["vllm_config"]}
_ALL_TO_ALL_BACKENDS = ("allgather_reducescatter", "naive")
_NEEDS_NCCL = "needs NCCL. Remove it"
_BYPASSES_GROUP = "would bypass allrail. Remove it"


def install_hooks() -> None:
    update_config = current_platform.check_and_update_config

    def check_config(platform: object, vllm_config: Any) -> None:
        _raise_first(_find_engine_conflicts(vllm_config.parallel_config))
        update_config(vllm_config)

    type(current_platform).check_and_update_config = classmethod(check_config)


def check_group_options(kind: str | None, uses_all_to_all: bool) -> None:
    """Called for each group that allrail carries. An NVLink group may use these options."""
    if config := get_current_vllm_config_or_none():
        _raise_first(_find_group_conflicts(config, kind, uses_all_to_all))
        if kind == "eplb" and (name := _get_eplb_communicator(config)) != "torch_nccl":
            Log("info").warning(
                f"does not carry the expert weights that EPLB moves: its communicator is {name}."
                """ For allrail, set "communicator": "torch_nccl" and "use_async": false in"""
                " --eplb-config"
            )


def _raise_first(conflicts: Iterator[str]) -> None:
    if conflict := next(conflicts, None):
        raise ConfigError(f"ALLRAIL_ENABLE is set, but {conflict}, or unset ALLRAIL_ENABLE")


def _get_eplb_communicator(config: Any) -> Any:
    return config.parallel_config.eplb_config.communicator


def _find_engine_conflicts(parallel_config: Any) -> Iterator[str]:
    if parallel_config.enable_elastic_ep:
        yield f"--enable-elastic-ep {_NEEDS_NCCL}"
    if parallel_config.enable_fault_tolerance:
        yield "--enable-fault-tolerance needs groups that survive the loss of a rank. Remove it"
    if envs.VLLM_DISTRIBUTED_USE_SPLIT_GROUP:
        yield f"VLLM_DISTRIBUTED_USE_SPLIT_GROUP {_NEEDS_NCCL}"


def _find_group_conflicts(config: Any, kind: str | None, uses_all_to_all: bool) -> Iterator[str]:
    if kind == "world":
        if config.load_config.load_format == "instanttensor":
            yield f"--load-format instanttensor {_NEEDS_NCCL}"
        if "nccl" in (backend := getattr(config.weight_transfer_config, "backend", "")):
            yield f"the --weight-transfer-config backend {backend} needs NCCL. Use allrail"
        return
    if envs.VLLM_USE_NCCL_SYMM_MEM:
        yield f"VLLM_USE_NCCL_SYMM_MEM {_NEEDS_NCCL}"
    if kind == "tp" and envs.VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC:
        yield f"VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC {_BYPASSES_GROUP}"
    if kind == "tp" and config.kernel_config.monokernel:
        yield f"monokernel in --kernel-config {_BYPASSES_GROUP}"
    if kind == "pp" and envs.VLLM_PP_TRANSPORT == "copy_engine":
        yield f"VLLM_PP_TRANSPORT=copy_engine {_BYPASSES_GROUP}"
    backend = config.parallel_config.all2all_backend
    if uses_all_to_all and backend not in _ALL_TO_ALL_BACKENDS:
        yield f"--all2all-backend {backend} {_BYPASSES_GROUP}"
    if kind == "eplb" and (name := _get_eplb_communicator(config)) in ("pynccl", "symm_mem"):
        yield f"the --eplb-config communicator {name} {_BYPASSES_GROUP}"
