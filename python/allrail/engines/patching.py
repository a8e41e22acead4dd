"""Replaces functions and attributes of an engine, where it has no hook."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


def wrap_function(target: str, wrapper: Callable[..., Any]) -> None:
    """Redirect calls of `target`, as in "module:Class.method", to `wrapper(original, ...)`.

    Modules that have already imported the function by name get the replacement too.
    """
    module_name, _, path = target.partition(":")
    class_name, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module_name}:{class_name}")
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_wrapper(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, call_wrapper)
    for module in () if class_name else list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, call_wrapper)


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    previous = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)
