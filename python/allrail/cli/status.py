"""`allrail status`: what each rank of the running jobs is doing, and what delays them."""

import sys
import time
from collections.abc import Iterator

import click
import msgspec
from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from allrail.cli.table import print_table
from allrail.config import read_token
from allrail.errors import escape_unprintable
from allrail.status.client import take_snapshots
from allrail.status.summary import GroupStatus, summarize_group


@click.command()
@click.argument("group", default="")
@click.option("--json", "as_json", is_flag=True, help="Print each report as one line of JSON.")
@click.option("--watch", is_flag=True, help="Print a report after each interval, until Ctrl-C.")
@click.option("--calls", "shows_calls", is_flag=True, help="List each rank's latest calls.")
@click.option(
    "--interval",
    type=click.FloatRange(0.01, 3600),
    default=1.0,
    show_default=True,
    help="Seconds over which rates and waits are measured.",
)
def status(group: str, as_json: bool, watch: bool, shows_calls: bool, interval: float) -> None:
    """Show every rank of the groups that have a rank on this host.

    GROUP selects the groups whose id starts with it. The exit status is 1 if there is a finding,
    or if there is no group.
    """
    console = Console(width=None if sys.stdout.isatty() else 200)
    try:
        for groups in _poll_groups(group, interval, watch):
            if as_json:
                click.echo(msgspec.json.encode({"groups": groups}))
            else:
                if watch:
                    console.clear()
                _print_groups(console, groups, shows_calls)
            if not watch:
                sys.exit(not groups or any(each.findings for each in groups))
    except KeyboardInterrupt:
        if not watch:
            raise


def _poll_groups(group_prefix: str, interval: float, watch: bool) -> Iterator[list[GroupStatus]]:
    current = take_snapshots(read_token(), group_prefix)
    while True:
        if current or watch:
            time.sleep(interval)
        previous, current = current, take_snapshots(read_token(), group_prefix)
        yield [summarize_group(name, previous.get(name), each) for name, each in current.items()]


def _format_rate(bytes_per_second: int | None) -> str:
    return f"{decimal(bytes_per_second)}/s" if bytes_per_second else ""


def _print_groups(console: Console, groups: list[GroupStatus], shows_calls: bool) -> None:
    if not groups:
        console.print("No running group was found in this network namespace.")
    for group in groups:
        details = f": {group.program}, on {group.device}" if group.device else ""
        console.print(Text(escape_unprintable(f"Group {group.group}{details}"), "bold"))
        for finding in group.findings:
            console.print(Text(escape_unprintable(finding.message), "yellow"), soft_wrap=True)
        if not group.findings:
            console.print(Text("No rank or rail delays this group.", "green"))
        console.print()
        _print_ranks(console, group)
        print_table(
            console,
            ["Rank", "Peer", "Rail", "State", "Rate", "Sending", "Failovers"],
            (
                [
                    *(rank.rank, link.peer, link.rail, link.state),
                    *map(_format_rate, (link.bytes_per_second, link.sent_bytes_per_second)),
                    link.failovers,
                ]
                for rank in group.ranks
                for link in rank.links
            ),
        )
        print_table(
            console,
            ["Rank", "Sequence", "Call"],
            (
                [rank.rank, call.sequence, call.description]
                for rank in (group.ranks if shows_calls else ())
                for call in rank.recent_calls
            ),
        )


def _print_ranks(console: Console, group: GroupStatus) -> None:
    waits = [rank.straggler_wait_seconds for rank in group.ranks if rank.straggler_wait_seconds]
    print_table(
        console,
        ["Rank", "Host", "PID", "State", "Sequence", "Pending call", "Waits for", "Delayed peers"],
        (
            [
                *(rank.rank, rank.host, rank.pid, rank.state, rank.sequence),
                "; ".join(call.description for call in rank.pending_calls),
                ", ".join(map(str, rank.waits_for))
                + (f" ({rank.pending_seconds:.3f} s)" if rank.pending_seconds else ""),
                f"{max(row[rank.rank] for row in waits):.3f} s" if waits else "",
            ]
            for rank in group.ranks
        ),
    )
