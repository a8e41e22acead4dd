"""The CPU group and the GPU group of one process group, and when they are connected.

A process group without a parent connects its CPU group at once, through its store. Every other
group is a subgroup of such a group, and is connected on first use.
"""

import sys
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from allrail import _core
from allrail.config import Config, make_log
from allrail.errors import AllrailError, ArgumentError
from allrail.group import Group
from allrail.torch import registry
from allrail.torch.lazy_group import LazyGroup

_CPU = torch.device("cpu")
_ROOTS: "weakref.WeakSet[Connections]" = weakref.WeakSet()


class Connections:
    """`ranks` are the members' ranks in `parent`. `torch_name` is equal on all members."""

    def __init__(
        self,
        store: Any,
        rank: int,
        ranks: Sequence[int],
        timeout: float,
        *,
        name: str,
        torch_name: str = "",
        parent: "Connections | None" = None,
        bound_device: torch.device | None = None,
    ) -> None:
        self.rank, self.size, self.name = rank, len(ranks), name
        self.cpu_group: Group | None = None
        self.gpu_group: Group | None = None
        self._ranks = tuple(ranks)
        self._bound_device = bound_device
        self._initial_device = _get_current_gpu() if torch.cuda.is_initialized() else None
        self._has_warned = False
        try:
            self._config: Config | None = Config()
        except AllrailError:
            self._config = None  # Start-up raises the error again and reports it to other ranks.
        is_explicit = self._config and self._config.is_explicit("timeout")
        self.timeout = self._config.timeout if self._config and is_explicit else timeout

        self._lazy_groups: dict[str, LazyGroup] = {}
        if parent:
            self.root_group: Group = parent.root_group
            self._members = self._ranks
            self.unconnected: set[Connections] = parent.unconnected
        else:
            self.root_group = Group.from_store(store, rank, self.size, config=self._make_config())
            self._members = tuple(range(self.size))
            self.unconnected = set()  # The root and its subgroups that other ranks may yet connect.
            self._publish_group(self.root_group, device_type="cpu")
            _ROOTS.add(self)
        service = self.root_group.subgroup_service
        if self.size > 1:
            service.start_dispatcher()
        self.unconnected.add(self)
        self._keys: list[str] = []
        for device_type in ("cpu", "cuda") if parent else ("cuda",):
            key = service.make_unique_name(f"{torch_name}/{device_type}", self._members)
            self._keys.append(key)
            self._lazy_groups[device_type] = LazyGroup(
                partial(self._create_group, key),
                partial(self._publish_group, device_type=device_type),
            )
            service.join_handlers[key, self._members] = partial(self._join_group, device_type)

    @property
    def can_be_parent(self) -> bool:
        return self.cpu_group is self.root_group and not self.root_group.is_closed

    def connect_cpu(self) -> Group:
        return self.cpu_group or self._lazy_groups["cpu"].connect(_CPU, requests_join=True)

    def connect_gpu(self, device: torch.device, *, requests_join: bool = False) -> Group:
        """Without `requests_join`, this waits until every member has made a call on its GPU."""
        if not (group := self.gpu_group):
            device = _get_current_gpu() if device.index is None else device
            group = self._lazy_groups["cuda"].connect(device, requests_join=requests_join)
        if device.index is not None and group.device != str(device):
            raise ArgumentError(
                f"process group {self.name} is connected on {group.device}, not {device}. Use one"
                " GPU for each rank, and name it with device_id= in init_process_group"
            )
        return group

    def set_name(self, name: str) -> None:
        self.name = name
        for group in self.get_groups():
            registry.rename_group(group, name)

    def get_groups(self) -> list[Group]:
        return [group for group in (self.cpu_group, self.gpu_group) if group]

    def wait_for_peers(self) -> None:
        """Before the root closes: let other ranks connect the groups that need this rank."""
        is_failing = sys.exception() is not None or hasattr(sys, "last_exc")
        if not self.can_be_parent or is_failing:
            return
        service = self.root_group.subgroup_service
        # A pair has no use for a connection after one of its members has left.
        if any(each.size > 2 and each.is_unconnected() for each in self.unconnected.copy()) or (
            service.needs_relay and dist.get_pg_count() > 1
        ):
            service.wait_for_peers_to_exit()

    def close(self, reason: str) -> None:
        for lazy_group in self._lazy_groups.values():
            lazy_group.close(reason)
        if not self.is_unconnected():
            self.unconnected.discard(self)
            for key in self._keys:
                self.root_group.subgroup_service.join_handlers.pop((key, self._members), None)
        for group in reversed(self.get_groups()):
            registry.remove_group(group)
            group.close()

    def is_unconnected(self) -> bool:
        return any(
            not lazy_group.has_started and (device_type == "cpu" or torch.cuda.is_initialized())
            for device_type, lazy_group in self._lazy_groups.items()
        )

    def _make_config(self) -> Config | None:
        return self._config and self._config.with_timeout(self.timeout)

    def _create_group(self, key: str, device: torch.device, requests_join: bool) -> Group:
        service = self.root_group.subgroup_service
        service.join_handlers.pop((key, self._members), None)
        with service.rendezvous(
            key, self._members, self.timeout, requests_join=requests_join
        ) as exchange:
            return Group(self.rank, self.size, exchange, config=self._make_config(), device=device)

    def _publish_group(self, group: Group, device_type: str) -> None:
        _core.defer_signals(group)
        if group.config.timeout != self.timeout:  # It was changed during start-up.
            _core.set_timeout(group, self.timeout)
        if device_type == "cpu":
            self.cpu_group = group
        else:
            self.gpu_group = group
        registry.add_group(registry.ConnectedGroup(self.name, self._ranks, group))

    def _join_group(self, device_type: str, requests_join: bool) -> None:
        """Called while another member waits to connect. This rank has made no call yet."""
        lazy_group = self._lazy_groups[device_type]
        if lazy_group.is_closed:
            # Other members may still send to each other. They then see that this rank has closed.
            lazy_group.start(_CPU, requests_join=False)
        elif requests_join and (device := _CPU if device_type == "cpu" else self._find_gpu()):
            lazy_group.start(device, requests_join=False)

    def _find_gpu(self) -> torch.device | None:
        """Return this rank's GPU, if known. The current device is local to the calling thread."""
        if self._bound_device and self._bound_device.type == "cuda":
            return self._bound_device
        for entry in registry.get_connected_groups():
            if entry.group.device != "cpu":
                return torch.device(entry.group.device)
        indices = list(range(torch.cuda.device_count()))
        if len(indices) > 1:
            indices = list(filter(torch._C._cuda_hasPrimaryContext, indices))  # noqa: SLF001
        if len(indices) == 1:
            return torch.device("cuda", indices[0])
        if not self._initial_device and not self._has_warned:
            self._has_warned = True
            make_log(self._config).warning(
                f"a member of process group {self.name} waits to send or receive on a GPU until"
                f" rank {self.rank} selects its own. Call torch.cuda.set_device on every rank, or"
                " pass device_id= to init_process_group"
            )
        return self._initial_device


def _get_current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _wait_for_peers_at_exit() -> None:
    for root in list(_ROOTS):
        root.wait_for_peers()


# Start-up needs new threads and executors, which the atexit module's handlers can no longer have.
threading._register_atexit(_wait_for_peers_at_exit)  # type: ignore[attr-defined]  # noqa: SLF001
