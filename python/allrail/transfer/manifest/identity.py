"""The identity of a publication, and the rules for compatibility between identities."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from allrail.errors import ArgumentError

KINDS = ("weights", "checkpoint", "lora", "kv")
MAX_SETTINGS_LENGTH = 16 << 10  # Characters. An identity must fit in one handshake frame.
_MAX_FIELD_LENGTH = 1024
_MAX_LISTED_MISMATCH_COUNT = 8


@dataclass(frozen=True)
class Identity:
    """All but `accelerator` must be equal at a source and its reader.

    `accelerator` is a family such as "cuda" or "cpu". None takes it from the tensors, and "" means
    unknown. `layout` holds any other value that must match, such as the engine's version.
    `settings` holds such values as (name, value) pairs, so that a rejection can name them.
    """

    model: str
    revision: str = ""
    rank: int = 0
    size: int = 1
    kind: str = "weights"
    quantization: str | None = None
    accelerator: str | None = None
    layout: str = ""
    settings: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for name in ("model", "revision", "kind", "quantization", "accelerator", "layout"):
            value = getattr(self, name)
            if value is None and name == "accelerator":
                continue
            if not isinstance(value, str | None) or len(value or "") > _MAX_FIELD_LENGTH:
                raise ArgumentError(
                    f"{name} must be a string of at most {_MAX_FIELD_LENGTH} characters"
                )
            text: str | None = (value or "").strip().encode(errors="replace").decode()
            if text and name in ("kind", "quantization", "accelerator"):
                text = text.lower()
            if name == "quantization" and text in ("", "none"):
                text = None
            object.__setattr__(self, name, text)
        object.__setattr__(self, "settings", _normalize_settings(self.settings))
        if not self.model:
            raise ArgumentError("model must not be empty")
        if self.kind not in KINDS:
            raise ArgumentError(f"kind={self.kind!r}: expected one of {', '.join(KINDS)}")
        with suppress(TypeError):
            if 0 <= operator.index(self.rank) < operator.index(self.size) < 1 << 31:
                object.__setattr__(self, "rank", int(self.rank))
                object.__setattr__(self, "size", int(self.size))
                return
        raise ArgumentError(
            f"rank={self.rank!r}, size={self.size!r}: expected integers with"
            " 0 <= rank < size < 2**31"
        )


def _normalize_settings(settings: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    with suppress(TypeError, ValueError):
        pairs = dict(settings).items()
        if sum(len(str.__add__(*pair)) for pair in pairs) <= MAX_SETTINGS_LENGTH:
            return tuple(sorted((str(name), str(value)) for name, value in pairs))
    raise ArgumentError(
        f"settings must map strings to strings, with at most {MAX_SETTINGS_LENGTH} characters"
    )


class FieldMismatch(NamedTuple):
    field: str
    remote: object
    local: object


def list_mismatches(remote: Identity, local: Identity) -> list[FieldMismatch]:
    """Ignores `accelerator`, which `find_accelerator_mismatch` checks."""
    mismatches = [
        FieldMismatch(name, getattr(remote, name), getattr(local, name))
        for name in (each.name for each in fields(Identity))
        if name not in ("accelerator", "settings") and getattr(remote, name) != getattr(local, name)
    ]
    remote_settings, local_settings = dict(remote.settings), dict(local.settings)
    return mismatches + [
        FieldMismatch(f"the setting {name}", remote_settings.get(name), local_settings.get(name))
        for name in sorted({name for name, _ in {*remote.settings} ^ {*local.settings}})
    ]


def format_mismatches(mismatches: list[FieldMismatch]) -> str:
    texts = [f"{each.field}={each.remote!r}, not {each.local!r}" for each in mismatches]
    if (omitted_count := len(texts) - _MAX_LISTED_MISMATCH_COUNT) > 0:
        texts[-omitted_count:] = [f"and {omitted_count} more"]
    return "; ".join(texts)


def get_rank_and_size(identity: Identity) -> tuple[int, int]:
    return identity.rank, identity.size


def make_directory_identity(model: str, revision: str) -> Identity:
    return Identity(model, revision, kind="checkpoint", accelerator="", layout="files")


def is_directory(identity: Identity) -> bool:
    return (identity.kind, identity.layout) == ("checkpoint", "files")


def is_shard_of(remote: Identity, local: Identity) -> bool:
    """Whether they differ only in how the same tensors are sharded or stored."""
    ignored_fields = {"rank", "size"}
    if is_directory(remote):
        ignored_fields |= {"layout", "quantization"}
    return all(each.field in ignored_fields for each in list_mismatches(remote, local))


def is_packed(dtype: str, ndim: int) -> bool:
    """Whether an element may hold several values, in a kernel-specific order."""
    return is_quantized(dtype, ndim) and not dtype.startswith(("float8", "int8"))


def is_quantized(dtype: str, ndim: int) -> bool:
    """True for types of up to 8 bits, and for integer matrices that may pack such types."""
    if dtype in ("int16", "uint16", "int32", "uint32"):
        return ndim >= 2
    wide_dtypes = ("bfloat16", "float16", "float32", "float64", "int64", "uint64", "bool")
    return dtype not in wide_dtypes and not dtype.startswith("complex")


def find_accelerator_mismatch(
    source: Identity, target: Identity, quantized_names: Iterable[str]
) -> str:
    """Returns why the source's layout may not suit the target's accelerator, or an empty string."""
    if source.kind == "checkpoint" or (
        source.accelerator and source.accelerator == target.accelerator
    ):
        return ""
    if source.kind != "weights":
        description = f"{source.kind} tensors"
    elif source.quantization:
        description = f"weights quantized with {source.quantization}"
    elif name := next(iter(quantized_names), None):
        description = f"quantized weights, such as {name!r},"
    else:
        return ""
    return (
        f"the source's {description} are laid out for accelerator"
        f" {source.accelerator or 'unknown'}, and the target's is"
        f" {target.accelerator or 'unknown'}. Pull from a peer of the same family, or pull the"
        " checkpoint"
    )
