"""Lists the members of any object without running its code.

Only the descriptors and methods of built-in types are called, so properties, `__getattr__`, lazy
imports and overridden container methods never run.
"""

import array
import enum
import functools
import gc
import mmap
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

type Setter = Callable[[Any, Any, Any], None]  # Takes the holder, the key and the new value.
type Member = tuple[Any, Any, Setter | None]  # Key, value and setter.

BUFFER_TYPES = (bytes, bytearray, memoryview, array.array, mmap.mmap)
_SCALAR_TYPES = (
    type,
    int,
    str,
    complex,
    types.NoneType,
    enum.Enum,
    np.generic,
    np.dtype,
    range,
    slice,
)
_CALLABLE_TYPES = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    functools.partial,
)
_NATIVE_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Loggers, locks, process groups and the like are not model state. These modules are exceptions.
_RUNTIME_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "allrail"}
_STATE_MODULES = ("argparse", "collections", "torch.nn.", "torch.ao.", "torch.distributions.")
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


class Kind(enum.IntEnum):
    MODULE = enum.auto()
    TENSOR = enum.auto()
    BUFFER = enum.auto()
    FLOAT = enum.auto()
    SCALAR = enum.auto()
    DICT = enum.auto()
    SEQUENCE = enum.auto()
    SET = enum.auto()
    CALLABLE = enum.auto()
    OBJECT = enum.auto()
    SCRIPT_OBJECT = enum.auto()  # A C++ class of torch, such as packed quantized weights.
    SCRIPT_MODULE = enum.auto()  # The C++ side of a scripted or traced Module.
    IGNORED = enum.auto()


# By class name, since torch is removing TorchScript.
_SCRIPT_KINDS = {"ScriptModule": Kind.SCRIPT_MODULE, "ScriptObject": Kind.SCRIPT_OBJECT}


def get_class_attribute(cls: type, name: str) -> Any:
    """Returns None if there is none. Unlike `getattr`, it does not consult the metaclass."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def get_class_module(cls: type) -> str:
    module = vars(type)["__module__"].__get__(cls)
    return module if type(module) is str else ""


def get_class_name(cls: type) -> str:
    return str(vars(type)["__name__"].__get__(cls))


def _classify(cls: type) -> Kind:
    if torch := sys.modules.get("torch"):
        if issubclass(cls, torch.nn.Module):
            return Kind.MODULE
        if issubclass(cls, torch.dtype):
            return Kind.SCALAR
    if get_class_module(cls) == "torch" and cls.__name__ in _SCRIPT_KINDS:
        return _SCRIPT_KINDS[cls.__name__]
    for bases, kind in (
        ((float, np.floating), Kind.FLOAT),
        (_SCALAR_TYPES, Kind.SCALAR),
        (BUFFER_TYPES, Kind.BUFFER),
        ((dict, types.MappingProxyType), Kind.DICT),
        ((list, tuple, deque), Kind.SEQUENCE),
        ((set, frozenset), Kind.SET),
        (_CALLABLE_TYPES, Kind.CALLABLE),
        (types.ModuleType, Kind.IGNORED),
        (types.SimpleNamespace, Kind.OBJECT),
    ):
        if issubclass(cls, bases):
            return kind
    if any(get_class_attribute(cls, name) for name in ("__dlpack__", "__dlpack_c_exchange_api__")):
        return Kind.TENSOR
    module = get_class_module(cls)
    is_runtime = module.partition(".")[0] in _RUNTIME_PACKAGES
    return Kind.IGNORED if is_runtime and not module.startswith(_STATE_MODULES) else Kind.OBJECT


def cache_by_class[T](function: Callable[[type], T]) -> Callable[[type], T]:
    """Bounded, because torch creates a class for each parametrized or traced module."""
    return functools.lru_cache(maxsize=4096)(function)


classify = cache_by_class(_classify)


@cache_by_class
def _get_descriptors(cls: type) -> tuple[Any, dict[str, Any]]:
    """Returns the descriptor of `__dict__`, or None, and the descriptor of each slot."""
    descriptors = {
        name: descriptor
        for base in reversed(cls.__mro__)
        for name, descriptor in vars(base).items()
        if type(descriptor) in _NATIVE_DESCRIPTORS
    }
    return descriptors.get("__dict__"), {
        name: descriptor
        for name, descriptor in descriptors.items()
        if type(descriptor) is types.MemberDescriptorType and not name.startswith("__")
    }


def get_instance_dict(instance: Any) -> dict[str, Any]:
    descriptor, _ = _get_descriptors(type(instance))
    return descriptor.__get__(instance) if descriptor else {}


def get_attributes(instance: Any, *, with_slots: bool = True) -> dict[str, Any]:
    attributes, (_, slots) = dict(get_instance_dict(instance)), _get_descriptors(type(instance))
    for name, descriptor in slots.items() if with_slots else ():
        with suppress(AttributeError):  # The slot is unset.
            attributes[name] = descriptor.__get__(instance)
    return attributes


def _set_attribute(instance: Any, name: str, value: Any) -> None:
    _, slots = _get_descriptors(type(instance))
    if name in slots:
        slots[name].__set__(instance, value)
    else:
        get_instance_dict(instance)[name] = value


def list_attributes(instance: Any) -> list[Member]:
    return [(name, value, _set_attribute) for name, value in get_attributes(instance).items()]


def list_items(container: Any) -> list[Member]:
    """For a dict, list, tuple, deque, set or mapping proxy, or a subclass of one."""
    cls = type(container)
    if cls is types.MappingProxyType:
        (mapping,) = gc.get_referents(container)
        return [(key, value, None) for key, value, _ in list_members(mapping)]
    base: Any = next(
        base
        for base in (OrderedDict, dict, list, tuple, deque, set, frozenset)
        if issubclass(cls, base)
    )
    items = base.items(container) if issubclass(base, dict) else enumerate(base.__iter__(container))
    setter = getattr(base, "__setitem__", None)
    return [(key, value, setter) for key, value in list(items)]


def _list_captures(function: Any) -> Iterable[tuple[str, Any]]:
    cls = type(function)
    if issubclass(cls, functools.partial):
        yield from get_attributes(function).items()
    elif cls is types.FunctionType:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The variable is unbound.
                yield name, cell.cell_contents
        if function.__defaults__ or function.__kwdefaults__:
            yield "__defaults__", (function.__defaults__, function.__kwdefaults__)
        yield from ((key, value) for key, value in vars(function).items() if key != "__wrapped__")
    elif cls is not types.MethodDescriptorType:
        yield "__self__", function.__self__
        if cls is types.MethodType:
            yield "__func__", function.__func__


@functools.cache
def _get_module_internals() -> frozenset[str]:
    return frozenset({*vars(sys.modules["torch"].nn.Module()), "_compiled_call_impl"})


def list_registered(module: Any) -> list[Member]:
    """The parameters, buffers and submodules of a torch Module."""
    attributes = get_instance_dict(module)
    return [
        (name, value, None)
        for registry in ("_parameters", "_buffers", "_modules")
        for name, value in attributes[registry].items()
    ]


def _list_unregistered(module: Any) -> list[Member]:
    attributes, internals = get_attributes(module), _get_module_internals()
    members: list[Member] = [
        (name, value, _set_attribute) for name, value in attributes.items() if name not in internals
    ]
    # The keys of hooks differ between processes, so hooks are named by position.
    return members + [
        (name, tuple(attributes[name].values()), None)
        for name in _FORWARD_HOOKS
        if attributes.get(name)
    ]


def _list_script_state(module: Any) -> list[Member]:
    """TorchScript compiles values into the code, so the code is compared like a constant."""
    jit = sys.modules["torch"]._C  # noqa: SLF001
    state = dict(jit._jit_debug_module_iterators(module)["named_attributes"])  # noqa: SLF001
    if module._has_method("forward"):  # noqa: SLF001
        code, constants = module._get_method("forward").code_with_constants  # noqa: SLF001
        state |= {"code": code, "constants": constants}
    return [(name, value, None) for name, value in state.items()]


def list_members(holder: Any) -> list[Member]:
    """For a torch Module, only the members that `list_registered` omits."""
    kind = classify(type(holder))
    if kind is Kind.MODULE:
        return _list_unregistered(holder)
    if kind is Kind.SCRIPT_MODULE:
        return _list_script_state(holder)
    if kind is Kind.CALLABLE:
        return [(name, value, None) for name, value in _list_captures(holder)]
    if kind is Kind.DICT or kind is Kind.SEQUENCE:
        items = list_items(holder)
        keys = {key for key, _, _ in items if type(key) is str}
        return items + [member for member in list_attributes(holder) if member[0] not in keys]
    return list_attributes(holder)
