"""Defers an import until another module has been imported."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _DeferredImportFinder(importlib.abc.MetaPathFinder):
    def __init__(self, trigger: str, deferred: str) -> None:
        self._trigger = trigger
        self._deferred = deferred
        self._is_searching = False

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname != self._trigger or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        assert spec and spec.loader
        execute_trigger = spec.loader.exec_module

        def execute_trigger_then_deferred(module: ModuleType) -> None:
            execute_trigger(module)
            importlib.import_module(self._deferred)

        spec.loader.exec_module = execute_trigger_then_deferred  # type: ignore[method-assign]
        return spec


def import_after(trigger: str, deferred: str) -> None:
    """Import the module `deferred` as soon as `trigger` has been imported."""
    if trigger in sys.modules:
        importlib.import_module(deferred)
    else:
        sys.meta_path.insert(0, _DeferredImportFinder(trigger, deferred))
