"""Decides which of a model's Python values a pull transfers, compares or ignores."""

import enum
import hashlib
import re
import sys
import types
from functools import lru_cache
from typing import Any

import numpy as np

from allrail.errors import ArgumentError
from allrail.transfer.model.introspect import (
    Kind,
    cache_by_class,
    classify,
    get_attributes,
    get_class_attribute,
    get_class_module,
    get_class_name,
    list_items,
)

_MAX_TEXT_LENGTH = 80
# These select a mode of use, and are expected to differ between a trainer and a server.
_LOCAL_SETTING = re.compile(
    r".*(dropout|pdrop|layerdrop|drop_path)(_(p|prob|rate|ratio))?|(.*_)?drop_(p|prob|rate|ratio)"
    r"|training|inplace|gradient_checkpointing"
)
# In a transformers configuration, these record its origin or select the format of the output.
_CONFIG_METADATA = re.compile(
    r"_.*|output_.*|.*_token_id|use_cache|return_dict|dtype|architectures|id2label|label2id"
    r"|problem_type"
)
_LABEL = re.compile(r"_?name|(.*_)?(path|dir|directory|file|id|uuid|hash|version|host)")


@cache_by_class
def is_from_transformers(cls: type) -> bool:
    return any(get_class_module(base).startswith("transformers.") for base in cls.__mro__)


@lru_cache(maxsize=1 << 14)
def is_ignored(holder_class: type, key: str, kind: Kind) -> bool:
    """Whether the member `key` keeps its value in the target, whatever the source has."""
    if kind is Kind.TENSOR or kind is Kind.MODULE:
        return False
    if kind is Kind.OBJECT:
        return key == "generation_config"
    is_local = _LOCAL_SETTING.fullmatch(key) or (key == "p" and _is_dropout(holder_class))
    if is_local and kind in (Kind.FLOAT, Kind.SCALAR):
        return True
    is_config = classify(holder_class) is Kind.OBJECT and is_from_transformers(holder_class)
    return is_config and bool(_CONFIG_METADATA.fullmatch(key))


def _is_dropout(cls: type) -> bool:
    return any("Dropout" in base.__name__ for base in cls.__mro__)


@cache_by_class
def get_forward_names(cls: type) -> frozenset[str]:
    """The names that the class's `forward` or `__call__` mentions, also through its methods."""
    methods = {
        name: member
        for base in reversed(cls.__mro__)
        if not get_class_module(base).startswith(("torch.", "transformers."))
        for name, member in vars(base).items()
    }
    names, pending = set(), ["forward", "__call__"]
    for name in pending:
        method = methods.pop(name, None)
        function = method.fget if type(method) is property else method
        if type(function) is types.FunctionType:
            code = function.__code__
            mentioned = [*code.co_names, *(each for each in code.co_consts if type(each) is str)]
            names.update(mentioned)
            pending += mentioned
    return frozenset(names)


@lru_cache(maxsize=1 << 14)
def is_label(holder_class: type, key: str) -> bool:
    """Whether a string under `key` names or locates the model, and does not affect its results."""
    if key.endswith("device"):
        return True
    return bool(_LABEL.fullmatch(key)) and key not in get_forward_names(holder_class)


def is_unused_private(holder_class: type, key: str) -> bool:
    """Libraries add private attributes of their own, often to only one of the two models."""
    return key.startswith("_") and key not in get_forward_names(holder_class)


@lru_cache(maxsize=1 << 14)
def is_setting(holder_class: type, key: str) -> bool:
    """Whether the float `key` was chosen by the user, as `eps` is, rather than derived."""
    if classify(holder_class) is not Kind.MODULE:
        return is_from_transformers(holder_class)
    return not key.endswith("scale") and any(
        key in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for base in holder_class.__mro__
        if type(constructor := vars(base).get("__init__")) is types.FunctionType
        for code in [constructor.__code__]
    )


@cache_by_class
def describe_module_class(cls: type) -> str:
    """Names the class by its `forward`, so that a subclass which inherits it is equivalent."""
    forward = get_class_attribute(cls, "forward")
    return forward.__qualname__ if type(forward) is types.FunctionType else ""


def describe_function(function: Any) -> str:
    cls = type(function)
    is_named = cls in (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
    return str(function.__name__ if is_named else cls.__name__)


def describe_lambda(function: Any) -> str | None:
    """Lambdas all have one name, so they are compared by their bytecode."""
    if type(function) is not types.FunctionType or function.__name__ != "<lambda>":
        return None
    code = function.__code__
    literals = [each for each in code.co_consts if isinstance(each, int | float | str)]
    digest = hashlib.sha256(code.co_code + repr((code.co_names, literals)).encode())
    return f"code with the digest {digest.hexdigest()[:32]}"


def describe_scalar(value: Any) -> str:
    cls = type(value)
    if cls is int or cls is bool or cls is str or value is None:
        return repr(value)
    if issubclass(cls, type):
        return get_class_name(value)
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{get_attributes(value).get('_name_')}"
    if issubclass(cls, np.generic):
        return repr(value.item())
    base: Any = next((base for base in (int, str, complex) if issubclass(cls, base)), cls)
    return str(base.__repr__(value))


def describe_scalars(container: Any, kind: Kind) -> str | None:
    """Returns None unless every item of `container` is a scalar."""
    texts = []
    for key, value, _ in list_items(container):
        if classify(type(value)) is not Kind.SCALAR:
            return None
        is_keyed = kind is Kind.DICT and classify(type(key)) is Kind.SCALAR
        texts.append(f"{describe_scalar(key)}: " if is_keyed else "")
        texts[-1] += describe_scalar(value)
    return f"[{', '.join(texts if kind is Kind.SEQUENCE else sorted(texts))}]"


def describe_buffer(buffer: Any) -> str:
    return f"bytes with the digest {hashlib.sha256(buffer).hexdigest()[:32]}"


def describe_script_object(value: Any, name: str) -> str:
    """Digests the state that a C++ class of torch, such as packed weights, would serialize."""
    if not value._has_method("__getstate__"):  # noqa: SLF001
        raise ArgumentError(
            f"{name!r} is a TorchScript object whose state cannot be read. Exclude it with skip="
        )
    torch, digest, pending = sys.modules["torch"], hashlib.sha256(), [value.__getstate__()]
    for state in pending:
        if isinstance(state, list | tuple):
            pending.extend(state)
        elif isinstance(state, torch.Tensor):
            dense = state.dequantize() if state.is_quantized else state.detach()
            digest.update(dense.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        else:
            digest.update(repr(state).encode())
    return f"packed state with the digest {digest.hexdigest()[:32]}"


def abbreviate_text(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return f"{text[:40]}... ({hashlib.sha256(text.encode()).hexdigest()[:32]})"
