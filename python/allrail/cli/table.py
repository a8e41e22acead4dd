"""Tables for a terminal."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from allrail.errors import escape_unprintable

_COLOURS = {
    **dict.fromkeys(("ok", "active", "up", "passed"), "green"),
    **dict.fromkeys(("slow", "miscabled", "warning", "interrupted"), "yellow"),
    **dict.fromkeys(("dead", "MTU fault", "unusable", "error", "failed"), "red"),
}


def make_text(value: Any) -> Text:
    lines = value if isinstance(value, list) else ["" if value is None else value]
    text = "\n".join(escape_unprintable(str(line)) for line in lines)
    return Text(text, _COLOURS.get(text, ""))


def print_table(console: Console, column_names: list[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in column_names:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(make_text, row))
    if table.rows:
        console.print(table, "")
