"""The identity of an engine's model, which does not depend on the path of its files."""

import enum
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import torch

from allrail.engines.cold_start.launcher import find_local_model
from allrail.engines.cold_start.mirror import find_mirror
from allrail.engines.revision import compute_revision
from allrail.transfer.manifest.identity import MAX_SETTINGS_LENGTH, Identity
from allrail.transfer.weights.directory.hub import find_snapshot, is_commit

_MAX_VALUE_LENGTH = 80
_MAX_DEPTH = 4
_MAX_MEMBER_COUNT = 256  # A larger mapping, such as `id2label`, is one setting.
_IGNORED_CONFIG_KEYS = ("transformers_version", "name_or_path", "use_cache")


def identify(
    model: str, revision: str | None, config: Any, device: torch.device, **fields: Any
) -> Identity:
    """`config` is the model's transformers configuration, and `fields` are passed to `Identity`.

    The list `layout` and the mapping `settings` have further values that must be equal on all
    replicas. A rejection names the setting that differs.
    """
    values = config.to_dict()
    gpu_generation = torch.cuda.get_device_capability(device) if device.type == "cuda" else "cpu"
    settings = {"config": values, "torch": torch.__version__, "gpu_generation": gpu_generation}
    settings |= fields.pop("settings") or {}
    for depth in range(_MAX_DEPTH, -1, -1):
        pairs = tuple(_flatten_settings("", settings, depth))
        if sum(len(name) + len(text) for name, text in pairs) <= MAX_SETTINGS_LENGTH:
            break
    return Identity(
        next(iter(values.get("architectures") or ()), None) or values.get("model_type") or "model",
        _get_revision(model, revision, config),
        accelerator=device.type,
        layout=" ".join(map(str, fields.pop("layout", ()))),
        settings=pairs,
        **fields,
    )


def compute_file_revision(model: str, revision: str | None) -> str:
    """Returns a digest of the weight files, or an empty string if this host has none."""
    path = find_local_model(model, revision)
    return compute_revision(path) if path else ""


def _get_revision(model: str, revision: str | None, config: Any) -> str:
    mirror, snapshot = find_mirror(model), find_snapshot(Path(model))
    commit = (mirror and mirror[1].listing.commit) or (snapshot and snapshot.commit)
    if commit := commit or getattr(config, "_commit_hash", None):
        return str(commit)
    name = mirror[1].listing.model if mirror else model
    if revision:  # A branch or a label identifies a version only together with the name.
        return revision if is_commit(revision) else f"{name}@{revision}"
    return compute_file_revision(model, None) or f"{name} without weight files"


def _flatten_settings(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping) and depth and len(value) <= _MAX_MEMBER_COUNT:
        for key, member in _remove_ignored_keys(value).items():
            yield from _flatten_settings(f"{name}.{key}" if name else key, member, depth - 1)
    elif value is not None:
        text = value if isinstance(value, str) else _encode_value(value)
        if len(text) > _MAX_VALUE_LENGTH:
            digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
            text = f"{text[: _MAX_VALUE_LENGTH // 2]}... (digest {digest})"
        yield name or "settings", text


def _remove_ignored_keys(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {
        str(key): _remove_ignored_keys(member)
        for key, member in value.items()
        if not str(key).startswith("_") and key not in _IGNORED_CONFIG_KEYS
    }


def _encode_value(value: Any) -> str:
    def encode_object(each: Any) -> Any:
        if isinstance(each, set | frozenset):
            return sorted(map(str, each))
        return each.name if isinstance(each, enum.Enum) else str(each)

    return json.dumps(_remove_ignored_keys(value), sort_keys=True, default=encode_object).strip('"')
