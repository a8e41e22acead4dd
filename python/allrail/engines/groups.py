"""An engine's process groups, on the torch backend."""

import functools
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from allrail.errors import ConfigError
from allrail.group import Group
from allrail.log import Log
from allrail.torch import (
    ConnectedGroup,
    add_connect_callback,
    check_groups,
    connect,
    get_connected_groups,
    set_group_name,
)

BACKEND_NAME = "allrail"
_REDUCIBLE_DTYPES = (
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
)
_external_group_names: set[str] = set()


def check_hook_points(engine: str, hook_points: Mapping[str, Sequence[str]]) -> None:
    """Raise unless each function in `hook_points` exists and has the given leading parameters.

    If the engine has changed one of these functions, collectives could silently bypass allrail.
    """
    for name, expected in hook_points.items():
        try:
            parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except (ImportError, AttributeError) as error:
            problem = f"cannot be found ({error})"
        else:
            if parameters[: len(expected)] == list(expected):
                continue
            problem = f"takes {parameters}, not {list(expected)}"
        raise ConfigError(
            f"ALLRAIL_ENABLE is set, but this version of {engine} has changed: {name} {problem}."
            " Use a version that allrail's docs list, or unset ALLRAIL_ENABLE"
        )


def connect_group(name: str, process_group: Any, device: Any) -> Group:
    """Connect now, so that the links are verified before the engine captures graphs or serves."""
    start_logging_connections()
    set_group_name(process_group, name)
    return connect(process_group, device)


@functools.cache
def start_logging_connections() -> None:
    for entry in get_connected_groups():
        _log_connection(entry)
    add_connect_callback(_log_connection)


def _log_connection(entry: ConnectedGroup) -> None:
    """Logged regardless of ALLRAIL_LOG, because this line shows that the plug-in is in use."""
    group = entry.group
    links = "; ".join(
        "to rank {peer} over {transport} on {rail}".format(**link)
        + " (standby)" * (link["state"] == "standby")
        for link in group.stats()["links"]
        if link["state"] != "down" and link["peer"] < group.size  # Other peers only relay.
    )
    detail = f"Rank {group.rank} verified its links: {links}" if links else "It has one rank"
    Log("info").info(f"carries {entry.name} on {group.device}. {detail}")


def log_nvlink_group(name: str, ranks: Sequence[int]) -> None:
    Log("info").info(
        f"does not carry {name}: the GPUs of ranks {list(ranks)} share NVLink, so it stays on the"
        " engine's own kernels and NCCL"
    )


def exclude_from_health_checks(name: str, process_group: Any) -> None:
    """For a group with processes outside the engine, such as a trainer, which may exit."""
    set_group_name(process_group, name)
    _external_group_names.add(name)


def check_all_groups() -> None:
    check_groups(exclude=_external_group_names)


def can_reduce(tensor: Any) -> bool:
    """Depends only on the dtype, so that all ranks select the same backend."""
    return str(tensor.dtype).removeprefix("torch.") in _REDUCIBLE_DTYPES
