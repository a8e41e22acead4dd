"""Makes Dynamo trace a Python function in place of a native method of `Group`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import UserDefinedObjectVariable, UserFunctionVariable

from allrail import _core

# Before 2.16, torch accepts a substitute for a method of a C type but never uses it.
_HAS_METHOD_SUBSTITUTION = torch.__version__ >= "2.16"
_SUBSTITUTES: dict[str, Callable[..., Any]] = {}
_call_method = UserDefinedObjectVariable.call_method


def substitute_native_method(function: Callable[..., Any]) -> None:
    """Register `function`, which has the name and signature of the method that it replaces."""
    if _HAS_METHOD_SUBSTITUTION:
        method = getattr(_core.NativeGroup, function.__name__)
        torch.compiler.substitute_in_graph(method, skip_signature_check=True)(function)
    else:
        _SUBSTITUTES[function.__name__] = function
        UserDefinedObjectVariable.call_method = _call_method_or_substitute


def _call_method_or_substitute(
    self: Any, tx: Any, name: str, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    function = _SUBSTITUTES.get(name)
    if function and getattr(type(self.value), name, None) is getattr(_core.NativeGroup, name):
        return UserFunctionVariable(function).call_function(tx, [self, *args], kwargs)
    return _call_method(self, tx, name, args, kwargs)
