"""The output directory of a pull: its lock, the checks that protect its files, and the commit."""

import fcntl
import os
import shutil
from pathlib import Path

from allrail.errors import PullError
from allrail.transfer.manifest.listing import Listing
from allrail.transfer.weights.checkpoint import get_loader_family
from allrail.transfer.weights.directory import hub


class Destination:
    """Without `force` it never replaces or deletes a file."""

    def __init__(self, directory: Path, listing: Listing, *, force: bool) -> None:
        self.directory = directory.resolve()
        self.root = self.directory  # Is locked, and holds the staging directory.
        self._listing = listing
        self._force = force

    def lock(self) -> int:
        """Excludes other pulls until the returned descriptor is closed."""
        self.root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise PullError(f"another pull is writing to {self.root}") from None
        return descriptor

    def find_previous_file(self, name: str) -> Path | None:
        """Returns a local file that may have the same content as the source's `name`."""
        return path if (path := self.directory / name).is_file() else None

    def list_stale_weights(self, names: list[str]) -> list[Path]:
        """Weight files of an earlier model, which a loader could prefer to `names`."""
        listed = {entry.name for entry in self._listing.files}
        families = set(map(get_loader_family, names)) - {None}
        parents = {(self.directory / name).parent for name in names if get_loader_family(name)}
        return sorted(
            path
            for parent in parents
            for path in parent.glob("*")
            if (name := path.relative_to(self.directory).as_posix()) not in listed
            and get_loader_family(name) in families
            and not path.is_dir()
        )

    def check_stale_weights(self, names: list[str]) -> None:
        if not self._force and (stale := self.list_stale_weights(names)):
            raise PullError(
                f"{stale[0]} holds other weights, which a loader could use instead. Pass --force to"
                " delete it, or use another directory"
            )

    def check_writable(self, name: str) -> None:
        path = self.directory / name
        if not path.parent.resolve().is_relative_to(self.directory):
            raise PullError(f"{path.parent} is a symbolic link to a path outside {self.directory}")
        if path.is_dir() or any(each.exists() and not each.is_dir() for each in path.parents):
            raise PullError(f"{path} cannot be created: it is a directory, or a parent is a file")
        if os.path.lexists(path) and not self._force:
            raise PullError(f"{path} exists. Pass --force to replace it, or use another directory")

    def commit(self, new_paths: dict[str, Path], names: list[str]) -> None:
        """Renames each of `new_paths` to its key. `names` also has the unchanged files."""
        for name in new_paths:  # Files may have been created during the transfer.
            self.check_writable(name)
        self.check_stale_weights(names)
        # A loader looks for the JSON files first, so they come last.
        for name in sorted(new_paths, key=lambda name: name.endswith(".json")):
            (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            if not self._force:
                _link_exclusively(new_paths[name], path)
            new_paths[name].replace(path)
            new_paths[name].unlink(missing_ok=True)  # A rename between hard links keeps both.
        for path in self.list_stale_weights(names):
            path.unlink()


class HubDestination(Destination):
    """A snapshot in the hub's cache. Other snapshots are read, but never modified."""

    def __init__(self, listing: Listing, *, force: bool) -> None:
        repository = hub.get_repository_path(listing.model).resolve()
        is_pinned = hub.is_commit(listing.revision)
        self._commit = listing.commit or (listing.revision if is_pinned else listing.version)
        self._refs = listing.refs if listing.commit or is_pinned else [listing.revision or "main"]
        super().__init__(repository / "snapshots" / self._commit, listing, force=force)
        self.root = repository

    def find_previous_file(self, name: str) -> Path | None:
        paths = (snapshot / name for snapshot in self.root.glob("snapshots/*"))
        return super().find_previous_file(name) or max(
            filter(Path.is_file, paths), key=lambda path: path.lstat().st_ctime_ns, default=None
        )

    def commit(self, new_paths: dict[str, Path], names: list[str]) -> None:
        super().commit(new_paths, names)
        hub.write_refs(self.root, self._commit, self._refs)


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, destination)


def _link_exclusively(source: Path, destination: Path) -> None:
    """Unlike a rename, fails if `destination` exists."""
    try:
        destination.hardlink_to(source)
    except FileExistsError:
        raise
    except OSError:  # The file system has no hard links.
        destination.touch(exist_ok=False)
