"""A model directory: its files, and the tensors that transformers would load from them."""

import json
import math
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import safetensors

from allrail.errors import ArgumentError
from allrail.transfer.manifest.listing import MAX_FILE_COUNT
from allrail.transfer.manifest.schema import Part

_MAX_HEADER_SIZE = 100_000_000  # The limit of the safetensors format.
_INCOMPLETE_HINT = "Is the download complete?"
_WEIGHTS_NAME = re.compile(
    r"(?P<stem>(?:.*/)?[^/.]+?)(?:\.(?P<variant>[^/]+?))??"
    r"(?:-(?P<shard>\d+)-of-(?P<shard_count>\d+)(?:\.(?P<late_variant>[^/.]+))?)?\.safetensors"
)
_INDEX_NAME = re.compile(r"(?P<stem>.+)\.safetensors\.index(?:\.(?P<variant>[^/]+))?\.json")
# transformers prefers model.safetensors to these, and llama.cpp loads the GGUF shards in sequence.
_PICKLE_NAME = re.compile(
    r"(?P<parent>(?:.*/)?)pytorch_model(?:\.(?P<variant>[^/.]+?))??(?:-\d+-of-\d+)?\.bin"
    r"(?:\.index\.json)?"
)
_OTHER_SHARD_NAME = re.compile(
    r"(?P<stem>.+)-\d{5}-of-(?P<shard_count>\d{5})\.(?P<suffix>bin|gguf)"
)
_METADATA_SUFFIXES = (
    ".json",
    ".jinja",
    ".md",
    ".model",
    ".py",
    ".tiktoken",
    ".txt",
    ".yaml",
    ".yml",
)
_DTYPE_PREFIXES = {"BF": "bfloat", "F": "float", "I": "int", "U": "uint", "C": "complex"}
_DTYPE_NAMES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fnx2",
}


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _Config(msgspec.Struct):
    transformers_weights: str | None = None


class TensorEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Checkpoint(NamedTuple):
    file_names: list[str]  # Sorted paths, relative to the directory.
    weight_files: list[str]  # Those that hold the model's tensors, in loading order.
    is_named: bool  # Whether a standard name or an index selected `weight_files`.


def find_name_error(name: str) -> str:
    """Returns why `name` is not a visible relative path, or an empty string."""
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        return "has a control character or is not UTF-8"
    if any(not part or part[0] == "." or len(part.encode()) > 255 for part in name.split("/")):
        return "is hidden or outside the directory"
    return ""


def get_weight_family(name: str) -> tuple[str, str | None] | None:
    """The stem and variant that a single file, its shards and their index have in common."""
    if match := _INDEX_NAME.fullmatch(name):
        return match["stem"], match["variant"]
    if match := _WEIGHTS_NAME.fullmatch(name):
        variant = match["variant"] or match["late_variant"]
        # Some publishers name their shards model.safetensors-00001-of-00002.safetensors.
        return match["stem"], None if variant == "safetensors" else variant
    return None


def get_loader_family(name: str) -> tuple[str, str | None] | None:
    """Equal for files among which a loader chooses, whatever their format."""
    if match := _PICKLE_NAME.fullmatch(name):
        return f"{match['parent']}model", match["variant"]
    return get_weight_family(name)


def is_metadata_file(name: str) -> bool:
    """Whether `name` is a configuration, a tokenizer, code or documentation."""
    return name.lower().endswith(_METADATA_SUFFIXES) or "." not in posixpath.basename(name)


def _walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields all but hidden files, and follows symbolic links."""
    if (resolved := directory.resolve()) in ancestors:
        raise ArgumentError(f"{directory} is a symbolic link to {resolved}, which contains it")
    for path in directory.iterdir():
        if not path.name.startswith("."):
            yield from _walk_files(path, (*ancestors, resolved)) if path.is_dir() else [path]


def _list_files(directory: Path) -> list[str]:
    names = []
    for path in _walk_files(directory):
        names.append(name := path.relative_to(directory).as_posix())
        if len(names) > MAX_FILE_COUNT:
            raise ArgumentError(f"{directory} has more files than the limit of {MAX_FILE_COUNT}")
        if error := find_name_error(name):
            raise ArgumentError(f"the file name {name!r} in {directory} {error}. Rename it")
        if not path.exists():
            raise ArgumentError(f"{path} is a symbolic link to a missing file. {_INCOMPLETE_HINT}")
        if not path.is_file():
            raise ArgumentError(f"{path} is not a regular file")
        if name.endswith(".safetensors"):
            try:
                safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as cause:
                raise ArgumentError(f"{path}: {cause}. {_INCOMPLETE_HINT}") from None
    return sorted(names)


def _read_json[T](path: Path, schema: type[T]) -> T:
    try:
        # Unlike msgspec, json accepts the NaN and Infinity that transformers writes.
        return msgspec.convert(json.loads(path.read_bytes()), schema)
    except (ValueError, msgspec.ValidationError) as error:
        raise ArgumentError(f"{path}: {error}. {_INCOMPLETE_HINT}") from None


def _list_shards(directory: Path, index_name: str) -> list[str]:
    shards = set(_read_json(directory / index_name, _ShardIndex).weight_map.values())
    parent = posixpath.dirname(index_name)
    return [posixpath.normpath(posixpath.join(parent, shard)) for shard in sorted(shards)]


def _check_complete(directory: Path, names: list[str], selected_name: str | None) -> None:
    """Leftovers that a loader would not open, such as another variant's index, are allowed."""
    present = set(names)
    entry_families = {get_weight_family(name) for name in names if _INDEX_NAME.fullmatch(name)}
    single_families, shard_counts = set(), Counter[tuple[Any, int]]()
    for match in filter(None, map(_WEIGHTS_NAME.fullmatch, names)):
        if match["shard"]:
            shard_counts[get_weight_family(match[0]), int(match["shard_count"])] += 1
        else:
            single_families.add(get_weight_family(match[0]))
    for match in filter(None, map(_INDEX_NAME.fullmatch, names)):
        name = match[0]
        if name != selected_name and get_weight_family(name) in single_families:
            continue
        shards = _list_shards(directory, name)
        missing = [shard for shard in shards if shard not in present]
        is_unused = name != selected_name and missing == shards
        if missing and not (
            is_unused and (match["variant"] or _is_sibling_of_selected(name, selected_name))
        ):
            raise ArgumentError(
                f"{directory / name} lists {missing[0]!r}, which is missing. {_INCOMPLETE_HINT}"
            )
    for (family, expected_count), count in shard_counts.items():
        if count < expected_count and family not in entry_families | single_families:
            raise ArgumentError(
                f"{directory} has {count} of the {expected_count} shards of {family[0]!r}."
                f" {_INCOMPLETE_HINT}"
            )


def _check_other_shards(directory: Path, names: list[str]) -> None:
    matches = filter(None, map(_OTHER_SHARD_NAME.fullmatch, names))
    for (stem, expected_count, _), count in Counter(match.groups() for match in matches).items():
        if count < int(expected_count):
            raise ArgumentError(
                f"{directory} has {count} of the {int(expected_count)} shards of {stem!r}."
                f" {_INCOMPLETE_HINT}"
            )


def _is_pickle_shard(name: str) -> bool:
    return name.endswith(".bin") and bool(_PICKLE_NAME.fullmatch(name))


def _is_sibling_of_selected(name: str, selected_name: str | None) -> bool:
    return selected_name is not None and "/" not in name


def _select_entry_file(directory: Path, names: list[str], variant: str | None) -> str | None:
    """Applies the order of `from_pretrained`: the configured file, a single file, an index."""
    config = _read_json(directory / "config.json", _Config) if "config.json" in names else _Config()
    infix = f".{variant}" if variant else ""
    candidates = [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
    if config.transformers_weights:
        candidates = [posixpath.normpath(config.transformers_weights)]
    selected = next((name for name in candidates if name in names), None)
    if not selected and (variant or config.transformers_weights):
        raise ArgumentError(f"{directory} has no {' or '.join(candidates)}")
    return selected


def read_checkpoint(directory: Path, variant: str | None = None) -> Checkpoint:
    """Raises ArgumentError unless `directory` has weights, and none of its shards is missing."""
    try:
        names = _list_files(directory)
        if all(map(is_metadata_file, names)):
            raise ArgumentError(f"{directory} has no weight file. {_INCOMPLETE_HINT}")
        if not any(name.endswith(".safetensors") for name in names):
            _check_other_shards(directory, names)
            if "model.safetensors.index.json" in names and not any(map(_is_pickle_shard, names)):
                _check_complete(directory, names, "model.safetensors.index.json")
            return Checkpoint(names, [], False)
        selected = _select_entry_file(directory, names, variant)
        _check_complete(directory, names, selected)
        if selected:
            is_index = selected.endswith(".json")
            return Checkpoint(
                names, _list_shards(directory, selected) if is_index else [selected], True
            )
    except OSError as error:
        raise ArgumentError(f"cannot read the model directory: {error}") from None
    top_level = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return Checkpoint(names, top_level, False)


def _get_dtype_name(code: str) -> str:
    """Converts a safetensors code, such as BF16 or F8_E5M2, to the name that DLPack gives."""
    name = re.sub(r"^(BF|[FIUC])(?=\d)", lambda match: _DTYPE_PREFIXES[match[1]], code)
    return _DTYPE_NAMES.get(code, name.lower())


def read_header_size(descriptor: int) -> int:
    """Returns the offset of the first tensor of a safetensors file."""
    return 8 + int.from_bytes(os.pread(descriptor, 8, 0), "little")


def read_header(descriptor: int) -> tuple[int, dict[str, TensorEntry]]:
    """Returns `read_header_size`, and the tensors by name."""
    if (size := read_header_size(descriptor)) > _MAX_HEADER_SIZE:
        raise ArgumentError(f"the safetensors header has an invalid size of {size} bytes")
    try:
        header = msgspec.json.decode(os.pread(descriptor, size - 8, 8), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        return size, {
            key: msgspec.json.decode(raw, type=TensorEntry) for key, raw in header.items()
        }
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ArgumentError(f"the safetensors header is invalid: {error}") from None


def get_dtype_and_shape(entry: TensorEntry) -> tuple[str, tuple[int, ...]]:
    """Elements narrower than a byte are exposed as the bytes that pack them, as torch does."""
    (start, end), shape, dtype = entry.data_offsets, entry.shape, _get_dtype_name(entry.dtype)
    if end - start >= math.prod(shape):
        return dtype, shape
    row_size, remainder = divmod(end - start, math.prod(shape[:-1]))
    packed_shape = (end - start,) if remainder else (*shape[:-1], row_size)
    return dtype if entry.dtype == "F4" else "uint8", packed_shape


def _read_tensors(descriptor: int, file_index: int) -> Iterator[tuple[Part, int]]:
    """Yields each tensor of a valid safetensors file, with its element size in bytes."""
    header_size, entries = read_header(descriptor)
    for name, entry in entries.items():
        (start, end), (dtype, shape) = entry.data_offsets, get_dtype_and_shape(entry)
        if start == end:
            continue
        element_size = (end - start) // math.prod(shape)
        strides = tuple(element_size * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        origin, offset = (0,) * len(shape), header_size + start
        yield Part(name, dtype, shape, origin, shape, file_index, offset, strides), element_size


def list_tensors(checkpoint: Checkpoint, descriptors: Iterable[int]) -> list[tuple[Part, int]]:
    """`descriptors` are those of `checkpoint.file_names`.

    Of two shards with the same tensor the later wins, as in transformers. If no name selected the
    files, such a tensor is ambiguous and is omitted.
    """
    files = {
        name: (descriptor, index)
        for index, (name, descriptor) in enumerate(
            zip(checkpoint.file_names, descriptors, strict=True)
        )
    }
    tensors = [each for name in checkpoint.weight_files for each in _read_tensors(*files[name])]
    counts = Counter(part.name for part, _ in tensors)
    unambiguous = (each for each in tensors if checkpoint.is_named or counts[each[0].name] == 1)
    return list({each[0].name: each for each in unambiguous}.values())
