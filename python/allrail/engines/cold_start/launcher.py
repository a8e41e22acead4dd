"""Runs before an engine reads its configuration: serves a local model, or mirrors a remote one."""

import functools
import os
import re
import time
from contextlib import closing, suppress
from pathlib import Path

from allrail.config import Config
from allrail.engines.cold_start.mirror import create_mirror, find_mirror
from allrail.engines.nodes import add_port_offset, get_listening_node, list_sources
from allrail.errors import AllrailError, ArgumentError, ConfigError
from allrail.log import Log
from allrail.transfer.net.addresses import get_default_listen_address
from allrail.transfer.weights.checkpoint import is_metadata_file
from allrail.transfer.weights.directory import hub
from allrail.transfer.weights.directory.session import (
    SourceSession,
    make_file_request,
    open_sessions,
)

# The launcher serves at the base port plus this offset, above the ports of its workers.
FILE_PORT_OFFSET = 99
# Seconds for which a node waits for its source, whose engine may start later.
_REQUIRED_SOURCE_TIMEOUT = 120.0
_OPTIONAL_SOURCE_TIMEOUT = 60.0  # The engine can download the model instead.
_RETRY_INTERVAL = 0.5
_LOG = Log("info")


def find_local_model(name: str, revision: str | None, cache: str | None = None) -> Path | None:
    """Returns the path of `name` if this host has weights for it."""
    for cache_path in dict.fromkeys([Path(cache) if cache else None, None]):
        with suppress(ArgumentError):
            path = hub.resolve_model_path(name, revision or "", cache_path)
            files = (each for each in path.rglob("[!.]*") if each.is_file())
            if path.is_file() or any(
                not is_metadata_file(each.name) and ".cache" not in each.relative_to(path).parts
                for each in files
            ):
                return path
    return None


def serve_model(name: str, revision: str | None, cache: str | None = None) -> None:
    """Serves the files of `name` to the other hosts until this process exits, if it has them."""
    path = find_local_model(name, revision, cache)
    if path and path.is_dir() and not find_mirror(path):
        _serve_model(path, name, revision or "")


def locate_model(
    name: str,
    revision: str | None,
    *,
    cache: str | None = None,
    is_multi_node: bool = False,
    can_stream: bool = True,
) -> str:
    """Returns `name`, or the path of its mirror if only a source has its weights.

    `cache` is the engine's download directory. `can_stream` is whether its load format reads
    tensors through the iterators that the plug-in hooks.
    """
    # A colon marks an object store's URL, or one GGUF file on the hub.
    if re.search(r"://|^[^/.][^/]*/[^/]+:", name) or find_local_model(name, revision, cache):
        return name
    return _locate_remote_model(name, revision or "", is_multi_node, can_stream)


@functools.cache
def _serve_model(path: Path, name: str, revision: str) -> None:
    config = Config()
    listen = config.listen or get_default_listen_address(config.token)
    try:
        node = get_listening_node(add_port_offset(listen, FILE_PORT_OFFSET))
        model = None if hub.find_snapshot(path) else os.path.normpath(name)
        node.serve(path, model, revision, max_rate=config.max_rate)
    except (AllrailError, OSError) as error:
        _LOG.warning(f"not serving the files of {name}: {error}")
    else:
        _LOG.info(f"serving the files of {name} on {node.address}")


@functools.cache
def _locate_remote_model(name: str, revision: str, is_multi_node: bool, can_stream: bool) -> str:
    """Returns a mirror of `name`, or `name` itself if no source has it but the engine might."""
    config = Config()
    if not (sources := list_sources(config, 0) + list_sources(config, FILE_PORT_OFFSET)):
        return name
    is_required = not (hub.is_hub_name(name) or Path(name).exists())
    timeout = _REQUIRED_SOURCE_TIMEOUT if is_required else _OPTIONAL_SOURCE_TIMEOUT * is_multi_node
    deadline, logged_reasons = time.monotonic() + timeout, ""
    while not isinstance(result := _find_source(name, revision, sources, config), SourceSession):
        if time.monotonic() >= deadline:
            message = f"{name} has no weights on this host, and no source serves it. {result}"
            if is_required:
                raise ConfigError(message)
            _LOG.warning(message)
            return name
        if result != logged_reasons:
            _LOG.warning(f"waiting up to {timeout:g} s for a source of {name}. {result}")
            logged_reasons = result
        time.sleep(_RETRY_INTERVAL)
    with closing(result):
        directory = create_mirror(result, config, can_stream=can_stream)
    _LOG.info(f"loading {name} from {result.name}, through {directory}")
    return str(directory)


def _find_source(
    name: str, revision: str, sources: list[str], config: Config
) -> SourceSession | str:
    """Returns the first source that serves `name`, or else the reason for each."""
    models = [(os.path.normpath(name), revision)]
    if snapshot := hub.find_snapshot(Path(name)):
        models = [(snapshot.model, snapshot.commit)]
    elif not hub.is_hub_name(name) and Path(name).name:
        models.append((Path(name).name, revision))  # The default name of `allrail serve`.
    reasons: dict[str, object] = {}
    for model in models:
        sessions, errors = open_sessions(sources, make_file_request(*model), config)
        for session in sessions[1:]:
            session.close()
        if sessions:
            return sessions[0]
        reasons = errors | reasons
    return ". ".join(f"{address}: {reason}" for address, reason in sorted(reasons.items()))
