"""Code shared by the CUDA and CPU communicators."""

from functools import cached_property
from typing import Any

import torch
from vllm import envs

from allrail.engines.groups import can_reduce, connect_group
from allrail.engines.patching import override_attribute
from allrail.group import Group
from allrail.torch import uses_allrail


class CommunicatorMixin:
    """Precedes a vLLM communicator in the base class list.

    vLLM calls the collectives on the current stream, and expects each to return a new tensor. The
    inherited methods use `device_group`, whose backend has the same `Group`.
    """

    supports_sharded_sequential_sampling = True

    def __new__(cls, *, device: torch.device, device_group: Any, **keywords: Any) -> Any:
        """A group that allrail does not carry gets vLLM's own class."""
        if uses_allrail(device_group, device):
            return super().__new__(cls)
        return cls.__bases__[-1](device=device, device_group=device_group, **keywords)

    def __init__(self: Any, *, unique_name: str, **keywords: Any) -> None:
        # vLLM selects by name the groups that get its own all-reduce kernels, and its EP manager.
        is_expert_group = unique_name.startswith("ep:")
        base_name = unique_name if is_expert_group else f"allrail_{unique_name}"
        with override_attribute(envs, "VLLM_DISABLE_PYNCCL", True):
            super().__init__(unique_name=base_name, **keywords)  # type: ignore[call-arg]
        self.unique_name = unique_name
        if self.use_all2all or not is_expert_group:  # Plain TP leaves the EP group idle.
            _ = self.allrail_group

    @cached_property
    def allrail_group(self: Any) -> Group:
        return connect_group(self.unique_name, self.device_group, self.device)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if not can_reduce(input_):
            return super().all_reduce(input_.clone())  # type: ignore[misc]
        return self.allrail_group.all_reduce(input_, out=torch.empty_like(input_))

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self.allrail_group.all_gather(input_, dim)

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        """`input_` is a tensor, or a list of tensors that are each gathered."""
        if isinstance(input_, list | tuple):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        return self.allrail_group.all_gather(input_, dim, sizes=_omit_equal_sizes(sizes))

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self.allrail_group.reduce_scatter(input_, dim)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        return self.reduce_scatterv_into_output(input_, None, dim, sizes)

    def reduce_scatterv_into_output(
        self,
        input_: torch.Tensor,
        output: torch.Tensor | None,
        dim: int = -1,
        sizes: list[int] | None = None,
    ) -> torch.Tensor:
        sizes = _omit_equal_sizes(sizes)
        return self.allrail_group.reduce_scatter(input_, dim, sizes=sizes, out=output)

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> torch.Tensor:
        return self.allrail_group.broadcast(tensor, src)


def _omit_equal_sizes(sizes: list[int] | None) -> list[int] | None:
    """vLLM ignores equal `sizes`, which then need not match the tensor."""
    return sizes if sizes and len(set(sizes)) > 1 else None
