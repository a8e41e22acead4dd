"""A revision for a model directory, computed from every byte of its weight files."""

import hashlib
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec

from allrail.engines.cold_start.mirror import find_mirror
from allrail.engines.cold_start.remote_files import RemoteFiles
from allrail.transfer.manifest.listing import ChunkDigests
from allrail.transfer.weights.directory.digests import get_file_digests
from allrail.transfer.weights.directory.files import OpenFile

# In the engines' order of preference.
_WEIGHT_SUFFIXES = ((".safetensors",), (".bin", ".pt", ".pth", ".gguf"))


def compute_revision(model_path: Path) -> str:
    """Equal for a directory, its copies and its mirrors. The digests are cached on disk."""
    if model_path.is_file():
        return _hash_files([""], lambda _: _digest_local_file(model_path))
    if not (mirror := find_mirror(model_path)):
        paths = (
            Path(directory, name).relative_to(model_path)
            for directory, _, names in os.walk(model_path)
            for name in names
        )
        names = _select_weight_names([path.as_posix() for path in paths])
        return _hash_files(names, lambda name: _digest_local_file(model_path / name))
    indices = {entry.name: index for index, entry in enumerate(mirror[1].listing.files)}
    with closing(RemoteFiles(mirror[1], [])) as remote:
        return _hash_files(
            _select_weight_names(list(indices)),
            lambda name: remote.call_source(lambda session: session.get_digests(indices[name])),
        )


def _select_weight_names(names: list[str]) -> list[str]:
    """Omits the formats that an engine would not load, so a copy without them is the same model."""
    visible = [name for name in names if "/." not in f"/{name}"]
    for suffixes in _WEIGHT_SUFFIXES:
        selected = [name for name in visible if name.endswith(suffixes)]
        indexes = [
            name
            for name in visible
            if name.removesuffix(".index.json").endswith(suffixes) and name not in selected
        ]
        if top_level := [name for name in selected if "/" not in name]:
            return sorted(top_level + [name for name in indexes if "/" not in name])
        if selected and indexes:  # The index lists shards in a subdirectory.
            return sorted(selected + indexes)
    return sorted(name for name in visible if name.endswith(sum(_WEIGHT_SUFFIXES, ())))


def _digest_local_file(path: Path) -> ChunkDigests:
    with closing(OpenFile(path)) as file:
        return get_file_digests(file)


def _hash_files(names: list[str], get_digests: Callable[[str], ChunkDigests]) -> str:
    digest = hashlib.sha256()
    for name in names:
        digest.update(msgspec.msgpack.encode((os.fsencode(name), get_digests(name))))
    return f"files-{digest.hexdigest()[:32]}"
