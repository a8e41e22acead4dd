"""Importing this package registers the torch.distributed backend "allrail" for CPU and CUDA
tensors, and makes the collectives of `allrail.Group` traceable by torch.compile."""

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allrail.errors import ArgumentError, ConfigError
from allrail.group import Group
from allrail.torch.backend import HAS_PYTHON_BACKENDS, AllrailBackend, clamp_timeout
from allrail.torch.connections import Connections
from allrail.torch.import_hook import import_after
from allrail.torch.legacy_process_group import LegacyProcessGroup
from allrail.torch.process_group import ProcessGroupAllrail
from allrail.torch.registry import (
    ConnectedGroup,
    add_connect_callback,
    check_groups,
    get_connected_groups,
)

__all__ = [
    "AllrailBackend",
    "ConnectedGroup",
    "ProcessGroupAllrail",
    "add_connect_callback",
    "check_groups",
    "connect",
    "create_process_group",
    "get_connected_groups",
    "register",
    "set_group_name",
    "uses_allrail",
]

_DEVICE_TYPES = ("cpu", "cuda")
_ProcessGroup = ProcessGroupAllrail if HAS_PYTHON_BACKENDS else LegacyProcessGroup


def connect(process_group: Any = None, device: Any = "cpu") -> Group:
    """Return the verified Group that carries the calls of `process_group` on `device`.

    The first call connects it. For a GPU, every member must make that call. The process group owns
    the result, and closes it when it is destroyed.
    """
    device = torch.device(device)
    connections = _get_connections(process_group, device.type)
    return connections.connect_gpu(device) if device.type == "cuda" else connections.connect_cpu()


def uses_allrail(process_group: Any = None, device: Any = "cpu") -> bool:
    """Whether allrail is the backend of `process_group` for the type of `device`."""
    return _find_connections(process_group, torch.device(device).type) is not None


def set_group_name(process_group: Any, name: str) -> None:
    """Set the name under which `get_connected_groups` lists the groups of `process_group`."""
    _get_connections(process_group, *_DEVICE_TYPES).set_name(name)


def create_process_group(
    store: Any, rank: int, size: int, timeout: timedelta, *, name: str = "stateless"
) -> ProcessGroupAllrail:
    """Return a process group that needs no default process group. End it with `shutdown()`."""
    connections = Connections(store, rank, range(size), clamp_timeout(timeout), name=name)
    return _ProcessGroup(store, AllrailBackend(connections), _DEVICE_TYPES)


def _find_connections(process_group: Any, *device_types: str) -> Connections | None:
    process_group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(process_group, dist.ProcessGroup):
        return None
    for device in process_group._device_types:  # noqa: SLF001
        if device.type in device_types:
            backend = process_group._get_backend(device)  # noqa: SLF001
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend of a mixed backend string.
            if isinstance(backend := getattr(backend, "wrapped_pg", backend), AllrailBackend):
                return backend.connections
    return None


def _get_connections(process_group: Any, *device_types: str) -> Connections:
    if connections := _find_connections(process_group, *device_types):
        return connections
    raise ArgumentError(
        f"process_group={process_group!r}: expected a process group that includes this rank, with"
        f" the backend 'allrail' for {' or '.join(device_types)}"
    )


def _create_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a ProcessGroup, or only a Backend if another device type uses another backend.

    A returned ProcessGroup replaces the one that torch created, which holds the other backends.
    """
    # torch passes neither the backend string nor `device_id`, so read them from its frame.
    caller_variables = sys._getframe(1).f_locals  # noqa: SLF001
    backend_by_device = caller_variables["backend_config"].get_device_backend_map()
    device = caller_variables["device_id"]
    is_only_backend = set(backend_by_device.values()) == {"allrail"}
    if not is_only_backend and not HAS_PYTHON_BACKENDS:
        raise ConfigError(
            f"backend={caller_variables['backend']!r}: combining allrail with another backend needs"
            " torch 2.14 or later. Use backend='allrail', which supports CPU and CUDA"
        )
    # Only new_group lists ranks. Other callers make a group that is unrelated to the default one.
    ranks = caller_variables["global_ranks_in_group"]
    world = _find_connections(None, *_DEVICE_TYPES) if ranks else None
    parent = world if world and world.can_be_parent else None
    torch_name, description = caller_variables["group_name"], caller_variables["group_desc"]
    name = torch_name if description == "undefined" else description
    connections = Connections(
        store,
        rank,
        ranks or range(size),
        clamp_timeout(timeout),
        name=name if dist.is_initialized() else "world",
        torch_name=torch_name,
        parent=parent,
        bound_device=device,
    )
    if (
        not parent
        and device
        and device.type == "cuda"
        and backend_by_device.get("cuda") == "allrail"
    ):
        connections.connect_gpu(device)
    backend = AllrailBackend(connections)
    if not is_only_backend:
        return backend
    process_group = _ProcessGroup(store, backend, list(backend_by_device))
    if device is not None:
        process_group.bound_device_id = device
    return process_group


def register() -> None:
    """Register the backend. torch 2.14.1 and later call this function through an entry point."""
    dist.Backend.register_backend("allrail", _create_backend, devices=list(_DEVICE_TYPES))


register()
# Importing torch._dynamo takes over a second, so tracing is set up only if the program imports it.
import_after("torch._dynamo", "allrail.torch.tracing")
