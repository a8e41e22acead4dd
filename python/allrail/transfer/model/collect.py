"""Collects the state that a model's results depend on: its tensors, floats and constants.

Engines keep derived values on plain attributes, in containers, in helper objects and in closures,
where `state_dict` does not look. A pull that missed them would leave them stale.
"""

import sys
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from operator import setitem
from typing import Any

import numpy as np

from allrail.errors import ArgumentError
from allrail.transfer.manifest.schema import CLASS_KEY, Constant
from allrail.transfer.model import attributes
from allrail.transfer.model.introspect import (
    Kind,
    Member,
    cache_by_class,
    classify,
    get_attributes,
    get_class_attribute,
    get_class_name,
    get_instance_dict,
    list_items,
    list_members,
    list_registered,
)
from allrail.transfer.model.pins import is_torch_tensor

SkipPredicate = Callable[[str, Any], bool]


@dataclass
class CollectedState:
    tensors: dict[str, Any] = field(default_factory=dict)  # Each has memory of its own.
    floats: dict[str, Any] = field(default_factory=dict)
    setters: dict[str, Callable[[Any], None]] = field(default_factory=dict)  # Of derived floats.
    constants: dict[str, Constant] = field(default_factory=dict)
    dtensors: dict[str, Any] = field(default_factory=dict)
    wrappers: dict[str, Any] = field(default_factory=dict)  # Subclasses that wrap other tensors.
    transient_names: set[str] = field(default_factory=set)  # Of non-persistent buffers.


def collect_state(model: Any, skip: SkipPredicate | None) -> CollectedState:
    return _StateCollector(model, skip).run()


@cache_by_class
def _overrides_dispatch(cls: type) -> bool:
    torch, name = sys.modules.get("torch"), "__torch_dispatch__"
    return bool(
        torch
        and issubclass(cls, torch.Tensor)
        and get_class_attribute(cls, name) is not get_class_attribute(torch.Tensor, name)
    )


def _has_memory(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    try:
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            return bool(torch.Tensor.untyped_storage(tensor).data_ptr())
    except RuntimeError:  # torch raises this for the storage of a wrapper.
        return False


@cache_by_class
def _has_finalizer(cls: type) -> bool:
    return classify(cls) is Kind.OBJECT and get_class_attribute(cls, "__del__") is not None


def _check_not_handle(name: str, tensor: Any) -> None:
    """Kernel libraries such as oneDNN keep packed weights behind a pointer in a scalar tensor."""
    if (
        is_torch_tensor(tensor)
        and tensor.shape == ()
        and tensor.dtype is sys.modules["torch"].int64
    ):
        raise ArgumentError(
            f"{name!r} is a pointer to the state of a native library, which a pull cannot transfer"
        )


class _StateCollector:
    """A breadth-first traversal. An object with several references is named by the first."""

    def __init__(self, model: Any, skip: SkipPredicate | None) -> None:
        self._model = model
        self._skip = skip
        self._state = CollectedState()
        self._visited = {id(model): model}
        # Prefix, holder, and whether the holder's constants must exist in both models.
        self._holders: deque[tuple[str, Any, bool]] = deque()
        self._modules: deque[tuple[str, Any, bool]] = deque()
        self._set_items: list[tuple[str, Any]] = []

    def run(self) -> CollectedState:
        model = self._model
        if classify(type(model)) is Kind.MODULE:
            self._modules.append(("", model, True))
        elif isinstance(model, Mapping):
            setter = setitem if isinstance(model, MutableMapping) else None
            self._visit_members(
                "", model, [(key, value, setter) for key, value in model.items()], True
            )
        else:
            raise ArgumentError(
                "expected a torch Module or a mapping of names to tensors, not a"
                f" {type(model).__name__}"
            )
        # Registered submodules come first, so that an alias in a list does not rename them.
        while self._modules or self._holders:
            if self._modules:
                self._visit_module(*self._modules.popleft())
            else:
                prefix, holder, is_required = self._holders.popleft()
                self._visit_members(prefix, holder, list_members(holder), is_required)
        self._check_complete()
        return self._state

    def _visit_module(self, prefix: str, module: Any, is_required: bool) -> None:
        text = attributes.describe_module_class(type(module))
        self._state.constants[prefix + CLASS_KEY] = Constant(text, is_required, True)
        self._visit_members(prefix, module, list_registered(module), is_required)
        for name in get_instance_dict(module).get("_non_persistent_buffers_set", ()):
            self._state.transient_names.add(prefix + name)
        self._holders.append((prefix, module, is_required))

    def _visit_members(
        self, prefix: str, holder: Any, members: list[Member], are_required: bool
    ) -> None:
        holder_class: type = type(holder)
        skip, has_finalizer = self._skip, _has_finalizer(holder_class)
        is_root_mapping = holder is self._model and classify(holder_class) is not Kind.MODULE
        for index, (key, value, setter) in enumerate(members):
            label = key if type(key) is str else _format_key(key, index)
            name, kind = prefix + label, classify(type(value))
            if skip and skip(name, value):
                continue
            if kind is Kind.TENSOR:
                if has_finalizer:
                    _check_not_handle(name, value)
                self._add_tensor(name, value)
            elif kind is Kind.MODULE:
                self._enqueue(name, value, are_required)
            elif is_root_mapping and kind is Kind.BUFFER:
                self._add_tensor(name, memoryview(value))
            elif is_root_mapping and kind in (Kind.SCALAR, Kind.IGNORED) and value is not None:
                raise ArgumentError(
                    f"{name!r} is a {type(value).__name__}, not a tensor or a float"
                )
            elif kind is Kind.IGNORED or attributes.is_ignored(holder_class, label, kind):
                continue
            elif kind is Kind.FLOAT:
                self._check_unique(name)
                self._state.floats[name] = value
                if setter and not attributes.is_setting(holder_class, label):
                    self._state.setters[name] = partial(setter, holder, key)
            elif (value is None or type(value) is str) and attributes.is_label(holder_class, label):
                continue
            else:
                is_required = are_required and not attributes.is_unused_private(holder_class, label)
                self._add_other(name, value, kind, is_required)

    def _add_other(self, name: str, value: Any, kind: Kind, is_required: bool) -> None:
        text, is_per_shard = None, True
        if kind is Kind.SCALAR:
            text, is_per_shard = attributes.describe_scalar(value), type(value) not in (bool, str)
            is_required &= value is not None
        elif kind is Kind.SCRIPT_OBJECT:
            text, is_per_shard = attributes.describe_script_object(value, name), False
        elif kind is Kind.BUFFER:
            if not memoryview(value).readonly:
                return self._add_tensor(name, memoryview(value))
            text, is_per_shard = attributes.describe_buffer(value), False
        elif kind is Kind.CALLABLE:
            text, is_required = attributes.describe_function(value), False
            if code := attributes.describe_lambda(value):
                # Bytecode is comparable only within one version of Python.
                key = f"{name} ({sys.implementation.cache_tag})"
                self._state.constants[key] = Constant(code, False, True)
        elif kind is Kind.OBJECT:
            is_required &= not attributes.is_from_transformers(type(value))
            class_name = get_class_name(type(value))
            self._state.constants[f"{name}.{CLASS_KEY}"] = Constant(class_name, False, True)
        elif kind in (Kind.DICT, Kind.SEQUENCE, Kind.SET):
            text = attributes.describe_scalars(value, kind)
            is_required &= text != "[]"
        if text is not None:
            self._state.constants[name] = Constant(
                attributes.abbreviate_text(text), is_required, is_per_shard
            )
        if kind is Kind.SET:
            self._set_items += [(name, item) for _, item, _ in list_items(value)]
        elif text is None or kind is Kind.CALLABLE:
            self._enqueue(name, value, is_required)
        return None

    def _enqueue(self, name: str, value: Any, is_required: bool) -> None:
        if id(value) not in self._visited:
            self._visited[id(value)] = value
            queue = self._modules if classify(type(value)) is Kind.MODULE else self._holders
            queue.append((f"{name}.", value, is_required))

    def _add_tensor(self, name: str, tensor: Any) -> None:
        self._check_unique(name)
        if type(tensor) is np.ndarray:  # It has no attributes, and a model may have very many.
            self._state.tensors[name] = tensor
            return None
        # The slots of another library's array are its implementation, whereas a torch tensor's
        # slots may hold the tensors that it wraps.
        members = get_attributes(tensor, with_slots=is_torch_tensor(tensor))
        if not _overrides_dispatch(type(tensor)) or _has_memory(tensor):
            self._state.tensors[name] = tensor
        elif "_local_tensor" in members:
            self._state.dtensors[name] = tensor
            return self._add_tensor(name, members["_local_tensor"])
        elif id(tensor) not in self._visited:
            self._state.wrappers[name] = tensor
        if members:
            self._enqueue(name, tensor, name in self._state.wrappers)
        return None

    def _check_unique(self, name: str) -> None:
        if name in self._state.tensors or name in self._state.floats:
            raise ArgumentError(f"two values are both named {name!r}")

    def _check_complete(self) -> None:
        state = self._state
        if state.wrappers:
            parents = {
                name[:index]
                for name in state.tensors
                for index, character in enumerate(name)
                if character == "."
            }
            if empty := state.wrappers.keys() - parents:
                raise ArgumentError(
                    f"{min(empty)!r} is a tensor subclass with no memory and no inner tensors."
                    " Exclude it with skip="
                )
        if self._set_items:
            known = self._visited.keys() | map(id, state.tensors.values())
            for name, item in self._set_items:
                if classify(type(item)) in (Kind.TENSOR, Kind.MODULE) and id(item) not in known:
                    raise ArgumentError(
                        f"{name!r} is a set of tensors or modules, whose order differs between"
                        " processes. Use a list, or exclude it with skip="
                    )


def _format_key(key: Any, index: int) -> str:
    """A key such as a tensor has no text that is equal across processes, so `index` is used."""
    kind = classify(type(key))
    if kind is Kind.SCALAR:
        return attributes.describe_scalar(key)
    text = attributes.describe_scalars(key, kind) if kind is Kind.SEQUENCE else None
    return text or f"<item {index}>"
