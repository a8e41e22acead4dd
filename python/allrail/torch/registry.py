"""The groups that the backend has connected in this process."""

from collections.abc import Callable, Container
from typing import NamedTuple

from allrail.config import make_log
from allrail.errors import AllrailError
from allrail.group import Group


class ConnectedGroup(NamedTuple):
    name: str
    ranks: tuple[int, ...]  # The members' ranks in the default process group.
    group: Group


_entries_by_group: dict[Group, ConnectedGroup] = {}
_connect_callbacks: list[Callable[[ConnectedGroup], None]] = []


def add_group(entry: ConnectedGroup) -> None:
    _entries_by_group[entry.group] = entry
    for callback in _connect_callbacks.copy():
        try:
            callback(entry)
        except Exception as error:  # The peers are connected, so this rank must stay so too.
            make_log(entry.group.config).error(f"the connect callback {callback} raised {error!r}")


def rename_group(group: Group, name: str) -> None:
    if entry := _entries_by_group.get(group):
        _entries_by_group[group] = entry._replace(name=name)


def remove_group(group: Group) -> None:
    _entries_by_group.pop(group, None)


def add_connect_callback(callback: Callable[[ConnectedGroup], None]) -> None:
    """Call `callback` after each later connection. It may run on any thread, and must not block."""
    _connect_callbacks.append(callback)


def get_connected_groups() -> list[ConnectedGroup]:
    """Return the connected groups of all process groups that exist. Thread-safe."""
    return list(_entries_by_group.copy().values())


def check_groups(exclude: Container[str] = ()) -> None:
    """Call `Group.check` on every connected group whose name is not in `exclude`. Never blocks."""
    for entry in get_connected_groups():
        if entry.name in exclude:
            continue
        try:
            entry.group.check()
        except AllrailError:
            if entry.group in _entries_by_group:  # Otherwise it has just been destroyed.
                raise
