"""The hidden directory that holds the incomplete files of a pull, and its resume state.

The state only names the staged files. Their content is compared with the source's digests before
it is reused, so neither a crash nor damage to a staged file can produce a wrong result.
"""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from allrail.errors import PullError
from allrail.log import Log
from allrail.transfer.manifest.listing import FileEntry
from allrail.transfer.weights.directory.files import OpenFile

STAGING_NAME = ".allrail-partial"
_STATE_NAME = "state.json"
_BLOCK_SIZE = 512  # The unit of st_blocks.


class _ResumeState(msgspec.Struct):
    version: Literal[1]
    files: list[str]


class Staging:
    """The caller must hold the lock on `parent`."""

    def __init__(self, parent: Path, log: Log) -> None:
        self._path = parent / STAGING_NAME
        self._names: set[str] = set()
        if os.path.lexists(self._path):
            try:
                state = json.loads((self._path / _STATE_NAME).read_bytes())
                self._names = {*msgspec.convert(state, _ResumeState).files}
            except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
                log.warning(f"starting afresh, as the resume state is unusable: {error}")
            if not self._names or self._path.is_symlink():
                self.remove()

    def get_path(self, name: str) -> Path:
        """The names are flat, so no part of the source's path is created or followed."""
        return self._path / hashlib.sha256(name.encode()).hexdigest()[:32]

    def get_staged_bytes(self, name: str) -> int:
        """Staged files are sparse, so this counts roughly what an earlier pull wrote."""
        path = self.get_path(name)
        if name not in self._names or path.is_symlink() or not path.is_file():
            return 0
        return path.stat().st_blocks * _BLOCK_SIZE

    def prepare_files(self, entries: list[FileEntry]) -> None:
        """Keeps the earlier content of `entries`, and deletes all other staged files."""
        self._path.mkdir(exist_ok=True)
        staged = {entry.name: self.get_staged_bytes(entry.name) for entry in entries}
        kept = {self.get_path(name) for name, size in staged.items() if size}
        for path in {*self._path.iterdir()} - kept - {self._path / _STATE_NAME}:
            _remove_path(path)
        required = sum(max(entry.size - staged[entry.name], 0) for entry in entries)
        if (free_bytes := shutil.disk_usage(self._path).free) < required:
            raise PullError(
                f"{self._path.parent} has {free_bytes:,} bytes free, and needs {required:,}"
            )
        self._names = {*staged}
        temporary = self._path / f"{_STATE_NAME}.new"
        with temporary.open("wb") as file:
            file.write(msgspec.json.encode(_ResumeState(1, sorted(staged))))
            file.flush()
            os.fsync(file)
        temporary.replace(self._path / _STATE_NAME)

    def open_file(self, entry: FileEntry) -> OpenFile:
        (path := self.get_path(entry.name)).touch()
        os.truncate(path, entry.size)
        return OpenFile(path, "r+b")

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            if not any(map(self.get_staged_bytes, self._names)):
                self.remove()

    def remove(self) -> None:
        self._names = set()
        if os.path.lexists(self._path):
            _remove_path(self._path)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
