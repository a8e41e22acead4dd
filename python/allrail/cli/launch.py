"""The flags with which `doctor` and `bench` are started manually on each host."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import click
from click.core import ParameterSource

from allrail import _core
from allrail.cli.rendezvous import open_rendezvous
from allrail.config import Config
from allrail.group import Group
from allrail.rendezvous.tcp_store import DEFAULT_PORT
from allrail.transfer.net.addresses import split_address

_OPTIONS = (
    click.option("--rank", type=click.IntRange(0), help="this host's rank, from 0"),
    click.option(
        "--size",
        type=click.IntRange(2, _core.MAX_RANKS),
        default=2,
        show_default=True,
        help="how many hosts run the command",
    ),
    click.option("--address", help=f"rank 0's host, or host:port  [port: {DEFAULT_PORT}]"),
    click.option(
        "--wait",
        "wait_timeout",
        type=click.FloatRange(0.1, 86400),
        default=120,
        show_default=True,
        help="seconds to wait for the other hosts",
    ),
)


def add_launch_flags[Command: Callable[..., Any]](command: Command) -> Command:
    """Add the flags whose values `ManualLaunch.from_flags` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def reject_flags(parameter_names: tuple[str, ...], reason: str) -> None:
    """Raise a UsageError if one of the current command's `parameter_names` was given."""
    context = click.get_current_context()
    for parameter in context.command.params:
        if (name := parameter.name) in parameter_names and (
            context.get_parameter_source(name) != ParameterSource.DEFAULT
        ):
            raise click.UsageError(f"{parameter.opts[0]} {reason}")


@dataclass(frozen=True)
class ManualLaunch:
    """`host` and `port` are rank 0's."""

    rank: int
    size: int
    host: str
    port: int
    timeout: float

    @classmethod
    def from_flags(
        cls, rank: int | None, size: int, address: str | None, wait_timeout: float
    ) -> Self | None:
        """Return None if neither `rank` nor `address` was given."""
        if rank is None and address is None:
            return None
        if rank is None or not address or rank >= size:
            raise click.UsageError("give both --rank and --address, with a rank below --size")
        try:
            return cls(rank, size, *split_address(address, DEFAULT_PORT), wait_timeout)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--address") from None

    def start_group(self, cleanup: ExitStack, *, config: Config, device: str) -> Group:
        """`cleanup` closes the rendezvous connections. The caller closes the group."""
        exchange = cleanup.enter_context(
            open_rendezvous(self.rank, self.size, self.host, self.port, self.timeout, config.token)
        )
        return Group(self.rank, self.size, exchange, config=config, device=device)
