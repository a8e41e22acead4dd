"""A local stand-in for a model directory that another host serves.

A mirror has the configuration and the tokenizer, and only the header of each safetensors file. An
engine therefore builds the same model as on the source, and code that bypasses the streaming
loader fails on a truncated file instead of reading wrong values.
"""

import fcntl
import json
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

import msgspec

from allrail.config import Config
from allrail.errors import AllrailError
from allrail.transfer.manifest.listing import FileEntry, Listing
from allrail.transfer.weights.checkpoint import find_name_error, is_metadata_file
from allrail.transfer.weights.directory.destination import Destination
from allrail.transfer.weights.directory.digests import get_cache_home
from allrail.transfer.weights.directory.files import FileSet, OpenFile
from allrail.transfer.weights.directory.pull import DEFAULT_RESTART_TIMEOUT, DirectoryPull
from allrail.transfer.weights.directory.session import SourceSession

_RECORD_NAME = ".allrail-source.json"
_MAX_AUXILIARY_SIZE = 64 << 20  # Larger files that are not the model's weights are omitted.
# The engines read such checkpoints with their own code, which needs complete files.
_UNSTREAMED_METHODS = ("torchao", "bitsandbytes")


class MirrorRecord(msgspec.Struct):
    version: Literal[1]
    source: str  # The address.
    listing: Listing
    header_only_names: list[str]


def find_mirror(path: str | Path) -> tuple[Path, MirrorRecord] | None:
    """Returns the mirror that is or contains `path`."""
    for directory in (Path(path), *Path(path).parents):
        if os.path.isfile(record_path := directory / _RECORD_NAME):  # noqa: PTH113
            try:
                return directory, msgspec.json.decode(record_path.read_bytes(), type=MirrorRecord)
            except msgspec.DecodeError as error:
                raise AllrailError(f"{record_path} is damaged: {error}. Delete it") from None
    return None


def create_mirror(session: SourceSession, config: Config, *, can_stream: bool) -> Path:
    """Without `can_stream`, or without safetensors files, the weights are copied too."""
    listing = session.listing
    parent = (
        get_cache_home() / "allrail/models" / f"{listing.version}{'' if can_stream else '-full'}"
    )
    # The engines infer some model types from the last part of the path.
    base_name = listing.model.rpartition("/")[2]
    directory = parent / ("model" if find_name_error(base_name) else base_name)
    parent.mkdir(parents=True, exist_ok=True)
    with (parent / ".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        weights = [entry for entry in listing.files if entry.header_size]
        has_safetensors = any(
            "/" not in entry.name
            and entry.name.endswith((".safetensors", ".safetensors.index.json"))
            for entry in listing.files
        ) and bool(weights)
        streamed = [each for each in weights if "/" not in each.name or not _is_auxiliary(each)]
        auxiliary = {*filter(_is_auxiliary, listing.files)} - {*streamed}
        _pull_files(session, directory, auxiliary, config)
        if has_safetensors and can_stream and not _needs_complete_files(directory):
            _write_headers(session, directory, streamed)
        else:
            copied = {*weights} if has_safetensors else {*listing.files}
            _pull_files(session, directory, copied, config)
            streamed = []
        record = MirrorRecord(1, session.name, listing, [entry.name for entry in streamed])
        (temporary := parent / ".record").write_bytes(msgspec.json.encode(record))
        temporary.replace(directory / _RECORD_NAME)
    return directory


def _is_auxiliary(entry: FileEntry) -> bool:
    return entry.size <= _MAX_AUXILIARY_SIZE or is_metadata_file(entry.name)


def _needs_complete_files(directory: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((directory / "config.json").read_bytes())
        return config["quantization_config"]["quant_method"] in _UNSTREAMED_METHODS
    return False


def _pull_files(
    session: SourceSession, directory: Path, entries: set[FileEntry], config: Config
) -> None:
    def make_destination(listing: Listing) -> Destination:
        if listing.version != session.listing.version:
            raise AllrailError(f"the files of {listing.model} changed at {session.name}")
        return Destination(directory, listing, force=True)

    directory.mkdir(exist_ok=True)
    if entries:
        DirectoryPull(
            [session.name],
            make_destination,
            config,
            model=session.listing.model,
            revision=session.listing.revision,
            is_selected=entries.__contains__,
        ).run(DEFAULT_RESTART_TIMEOUT, DEFAULT_RESTART_TIMEOUT)


def _write_headers(session: SourceSession, directory: Path, entries: list[FileEntry]) -> None:
    """Each file is replaced atomically, since another engine may be reading the mirror."""
    indices = {entry: index for index, entry in enumerate(session.listing.files)}
    with ExitStack() as cleanup:
        files = []
        for entry in entries:
            files.append(file := OpenFile(directory.parent / f".header-{indices[entry]}", "w+b"))
            cleanup.callback(file.close)
        targets = FileSet(files, (entry.header_size for entry in entries))
        ranges = [(session.offsets[indices[entry]], entry.header_size) for entry in entries]
        session.read_ranges(ranges, targets.make_content([(0, targets.offsets[-1])]))
        session.check_unmodified(indices[entry] for entry in entries)
    for entry, file in zip(entries, files, strict=True):
        (path := directory / entry.name).parent.mkdir(parents=True, exist_ok=True)
        file.path.replace(path)
