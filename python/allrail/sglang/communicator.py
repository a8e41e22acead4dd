"""Takes the place of SGLang's `PyNcclCommunicator`, so that a coordinator's calls reach allrail."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist

from allrail.engines.groups import can_reduce
from allrail.group import Group


class Communicator:
    """`group` is the Group that the torch backend uses for `process_group`.

    As in PyNCCL, only the element counts of an input and its output must correspond, unless
    `sizes` gives each rank's row count.
    """

    available = True
    disabled = False  # SGLang enables PyNCCL only in graphs, but allrail serves eager calls too.

    def __init__(self, group: Group, process_group: Any) -> None:
        self.group = group
        self._process_group = process_group

    def all_reduce(self, tensor: Any) -> None:
        if can_reduce(tensor):
            self.group.all_reduce(tensor)
        else:
            dist.all_reduce(tensor, group=self._process_group)

    def outplace_all_reduce(self, tensor: Any) -> Any:
        if can_reduce(tensor):
            return self.group.all_reduce(tensor, out=tensor.new_empty(tensor.shape))
        self.all_reduce(result := tensor.clone())
        return result

    def all_gather(self, output: Any, tensor: Any, sizes: Sequence[int] | None = None) -> None:
        if sizes is None:
            tensor, output = tensor.reshape(-1), output.view(-1)
        self.group.all_gather(tensor, sizes=sizes, out=output)

    def reduce_scatter(self, output: Any, tensor: Any, sizes: Sequence[int] | None = None) -> None:
        if sizes is None:
            tensor, output = tensor.reshape(-1), output.view(-1)
        self.group.reduce_scatter(tensor, sizes=sizes, out=output)

    def all_to_all_single(self, output: Any, tensor: Any) -> None:
        self.group.all_to_all(tensor.reshape(-1), out=output.view(-1))

    def broadcast(self, tensor: Any, src: int) -> None:
        self.group.broadcast(tensor, src)

    def send(self, tensor: Any, peer: int) -> None:
        self.group.send(tensor, peer)

    def recv(self, tensor: Any, peer: int) -> None:
        self.group.recv(tensor, peer)

    def change_state(self, enable: bool | None = None) -> nullcontext[None]:
        return nullcontext()

    def group_start(self) -> None:
        """SGLang batches only collectives, and those can run one after another."""

    group_end = group_start


def find_group(coordinator: Any) -> Group | None:
    """Return the Group of a `GroupCoordinator`, or None if it has one rank or stays on NVLink."""
    communicator = getattr(coordinator, "pynccl_comm", None)
    return communicator.group if isinstance(communicator, Communicator) else None
