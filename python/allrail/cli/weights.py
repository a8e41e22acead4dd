"""`allrail serve`, `allrail pull` and `allrail token`."""

import json
import logging
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import rich.progress
from rich.console import Console
from rich.filesize import decimal

from allrail.cli.options import add_setting_flags, parse_duration, parse_max_rate
from allrail.config import Config
from allrail.errors import AllrailError, PullError, escape_unprintable
from allrail.transfer.manifest.listing import FileEntry, Listing
from allrail.transfer.net.addresses import DEFAULT_PORT, get_default_listen_address, parse_sources
from allrail.transfer.net.auth import generate_token
from allrail.transfer.node import Node
from allrail.transfer.weights.directory.destination import Destination, HubDestination
from allrail.transfer.weights.directory.publication import FilePublication
from allrail.transfer.weights.directory.pull import (
    DEFAULT_RESTART_TIMEOUT,
    DirectoryPull,
    matches_patterns,
)
from allrail.transfer.weights.directory.session import make_file_request, reword_mesh_message

_DEFAULT_START_TIMEOUT = 3.0


class _TransferLogHandler(logging.Handler):
    """Prints to standard error. Records about single rails need `--log info`."""

    def __init__(self, shows_rails: bool) -> None:
        super().__init__()
        self._shows_rails = shows_rails

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if getattr(record, "rank", None) is not None:
            if record.levelno < logging.WARNING and not self._shows_rails:
                return
            text = reword_mesh_message(text)
        click.echo(text, err=True)


@contextmanager
def _command_context(settings: dict[str, Any], log_level: int) -> Iterator[Config]:
    """Converts errors to click messages, handles SIGTERM as Ctrl-C, and raises the file limit."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    logger, handler = logging.getLogger("allrail"), None
    previous_level = logger.level
    try:
        config = Config(**settings)
        logger.addHandler(handler := _TransferLogHandler(config.is_explicit("log")))
        logger.setLevel(log_level)
        yield config
    # Files are renamed only when complete, so `dirty` does not apply.
    except PullError as error:
        raise click.ClickException(error.cause) from None
    except (AllrailError, OSError) as error:
        raise click.ClickException(escape_unprintable(str(error))) from None
    finally:
        logger.setLevel(previous_level)
        if handler:
            logger.removeHandler(handler)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="print one JSON object")
def token(as_json: bool) -> None:
    """Print a new random secret for ALLRAIL_TOKEN."""
    secret = generate_token()
    click.echo(json.dumps({"token": secret}) if as_json else secret)


@click.command()
@click.argument("names", metavar="FOLDER_OR_HUB_NAME...", nargs=-1, required=True)
@click.option(
    "--listen",
    help=(
        f"host:port  [default: port {DEFAULT_PORT}; on every address if there is a token, else on"
        " loopback]"
    ),
)
@click.option("--model", help="the name that readers request  [default: the folder's or hub's]")
@click.option("--revision", default="", help="the revision; for a hub name, a branch or commit")
@click.option("--variant", help="the weight files that slices come from, such as fp16")
@click.option(
    "--max-rate",
    callback=parse_max_rate,
    help="per model, for all its readers, such as 2GB/s or 5Gb/s",
)
@click.option("--json", "as_json", is_flag=True, help="print one JSON object once ready")
@add_setting_flags
def serve(
    names: tuple[str, ...],
    listen: str | None,
    model: str | None,
    revision: str,
    variant: str | None,
    max_rate: int | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Serve directories of weights, or models in the hub's cache, to `allrail pull` until stopped.

    Other hosts need ALLRAIL_TOKEN to be set to the same output of `allrail token` on both sides.
    """
    if model and len(names) > 1:
        raise click.UsageError("--model names one model, but several were given")
    with (
        _command_context(settings, logging.INFO) as config,
        Node(listen or get_default_listen_address(config.token), config=config) as node,
    ):
        publications = [
            node.serve(name, model, revision, max_rate=max_rate, variant=variant) for name in names
        ]
        with suppress(KeyboardInterrupt):
            click.echo((_format_json if as_json else _format_banner)(node, publications))
            # Not signal.pause(), which sleeps on if another thread receives the signal.
            while True:
                time.sleep(0.1)
        node.close(drain=0)


def _format_json(node: Node, publications: list[FilePublication]) -> str:
    models = [each.stats() | {"files": len(each.source.listing.files)} for each in publications]
    addresses = {"address": node.address, "addresses": node.addresses}
    return json.dumps(addresses | models[0] | {"models": models})


def _format_banner(node: Node, publications: list[FilePublication]) -> str:
    note = ", for this user on this host (set ALLRAIL_TOKEN for others)"
    lines = [
        f"Serving {escape_unprintable(each.identity.model)}, {len(each.source.listing.files)} files"
        f" of {decimal(each.bytes)}, on {', '.join(node.addresses)}{note * (not node.config.token)}"
        for each in publications
    ]
    model_flag = " --model NAME" * (len(publications) > 1)
    return "\n".join([*lines, f"Pull it with: allrail pull {node.address} FOLDER{model_flag}"])


def _parse_wait(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    return 0.0 if text and text.strip() in ("0", "0s") else parse_duration(context, option, text)


@click.command()
@click.argument("arguments", metavar="SOURCES... FOLDER", nargs=-1, required=True)
@click.option("--model", help="accept only this model  [default: what all the sources serve]")
@click.option("--revision", default="", help="the revision of --model")
@click.option("--include", multiple=True, metavar="GLOB", help="only these files; repeatable")
@click.option("--exclude", multiple=True, metavar="GLOB", help="not these files; repeatable")
@click.option("--hub-cache", is_flag=True, help="pull into the hub's cache, and take no FOLDER")
@click.option(
    "--wait",
    callback=_parse_wait,
    help=f"seconds to wait for a source  [default: {_DEFAULT_START_TIMEOUT:g} at the start,"
    f" {DEFAULT_RESTART_TIMEOUT:g} for a restart]",
)
@click.option("--force", is_flag=True, help="update existing files, and delete old weight files")
@click.option("--json", "as_json", is_flag=True, help="print one JSON object")
@add_setting_flags
def pull(
    arguments: tuple[str, ...],
    model: str | None,
    revision: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    hub_cache: bool,
    wait: float | None,
    force: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Copy a model directory from one or more `allrail serve`, over every rail, into FOLDER.

    An interrupted pull resumes. With --force, only the changes since an earlier pull are sent.
    """

    def make_destination(listing: Listing) -> Destination:
        if hub_cache:
            return HubDestination(listing, force=force)
        return Destination(Path(arguments[-1]).expanduser(), listing, force=force)

    def is_selected(entry: FileEntry) -> bool:
        is_included = not include or matches_patterns(entry.name, include)
        return is_included and not matches_patterns(entry.name, exclude)

    if revision and not model:
        raise click.UsageError("--revision needs --model")
    if not (sources := arguments if hub_cache else arguments[:-1]):
        raise click.UsageError("give a source and a FOLDER, or a source and --hub-cache")
    progress_bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(),
        console=(console := Console(stderr=True)),
        transient=True,
        disable=as_json or not console.is_terminal,
    )
    task = progress_bar.add_task("", total=None)
    with _command_context(settings, logging.WARNING) as config, progress_bar:
        directory_pull = DirectoryPull(
            parse_sources(sources, make_file_request(model, revision).identity),
            make_destination,
            config,
            model=model,
            revision=revision,
            is_selected=is_selected,
            report_progress=lambda completed, total: progress_bar.update(
                task, completed=completed, total=total
            ),
        )
        timeouts = (
            (_DEFAULT_START_TIMEOUT, DEFAULT_RESTART_TIMEOUT) if wait is None else (wait, wait)
        )
        report = directory_pull.run(*timeouts)
    name, file_count = directory_pull.listing.model, directory_pull.file_count
    if as_json:
        summary = {"model": name, "files": file_count, "directory": str(directory_pull.directory)}
        click.echo(json.dumps(summary | asdict(report)))
        return
    if report.sources:
        rails = dict.fromkeys(link["rail"] for link in report.links if link["bytes_sent"])
        text = (
            f"Pulled {name}, {file_count} files of {decimal(directory_pull.byte_count)}, in"
            f" {report.seconds:.1f} s. Transferred {decimal(report.bytes)} from"
            f" {', '.join(report.sources)} over {', '.join(rails)}"
        )
    else:
        text = f"{directory_pull.directory} has {name} already"
    click.echo(escape_unprintable(text))
