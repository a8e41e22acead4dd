"""The layout of the Hugging Face cache: `models--org--name/{refs/NAME,snapshots/COMMIT/}`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from allrail.errors import ArgumentError
from allrail.transfer.weights.checkpoint import find_name_error
from allrail.transfer.weights.directory.digests import get_cache_home

_NAME_PART = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_NAME = re.compile(rf"(?!.*(?:--|\.\.))(?:{_NAME_PART}/)?{_NAME_PART}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PREFIX = "models--"


class Snapshot(NamedTuple):
    model: str
    commit: str
    refs: list[str]


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name))


def is_commit(revision: str) -> bool:
    return bool(_COMMIT.fullmatch(revision))


def get_hub_cache() -> Path:
    """Applies the variables of huggingface_hub, which allrail does not depend on."""
    home = os.environ.get("HF_HOME") or get_cache_home() / "huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expandvars(os.path.expanduser(cache or Path(home, "hub"))))  # noqa: PTH111


def get_repository_path(model: str, cache: Path | None = None) -> Path:
    if not is_hub_name(model):
        raise ArgumentError(f"the model name {model!r} is not a hub name, such as org/name")
    return (cache or get_hub_cache()) / (_PREFIX + model.replace("/", "--"))


def _read_refs(repository: Path) -> dict[str, str]:
    directory = repository / "refs"
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return {
        path.relative_to(directory).as_posix(): path.read_text(errors="replace").strip()
        for path in paths
    }


def resolve_model_path(
    name: str | os.PathLike[str], revision: str = "", cache: Path | None = None
) -> Path:
    """Returns `name` if it exists, and otherwise the cached snapshot of that hub name."""
    if (path := Path(name).expanduser()).exists():
        return path
    if not is_hub_name(model := os.fspath(name)):
        raise ArgumentError(f"{path} does not exist")
    refs = _read_refs(repository := get_repository_path(model, cache))
    snapshots = sorted(path.name for path in repository.glob("snapshots/*"))
    commit = refs.get(revision or "main", revision)
    if not commit and len(snapshots) == 1:  # A download by commit writes no ref.
        commit = snapshots[0]
    if commit in snapshots:
        return repository / "snapshots" / commit
    if not snapshots:
        raise ArgumentError(f"{model} is neither a directory nor a model in {repository.parent}")
    raise ArgumentError(
        f"{repository.parent} has no revision {revision or 'main'!r} of {model}. It has"
        f" {', '.join([*refs, *snapshots])}"
    )


def find_snapshot(directory: Path) -> Snapshot | None:
    path = directory.resolve()
    repository = path.parent.parent
    if not (
        is_commit(path.name)
        and path.parent.name == "snapshots"
        and repository.name.startswith(_PREFIX)
    ):
        return None
    refs = [name for name, commit in _read_refs(repository).items() if commit == path.name]
    return Snapshot(repository.name.removeprefix(_PREFIX).replace("--", "/"), path.name, refs)


def write_refs(repository: Path, commit: str, names: Iterable[str]) -> None:
    """Also writes `main` if it is missing, so that the model loads without a revision."""
    for name in {*names, *({"main"} - _read_refs(repository).keys())}:
        if not find_name_error(name):
            (path := repository / "refs" / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary := repository / f".allrail-ref-{os.getpid()}").write_text(commit)
            temporary.replace(path)
