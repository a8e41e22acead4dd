"""Options that commands share."""

import re
from collections.abc import Callable
from typing import Any

import click

from allrail.config import SETTINGS, get_variable_name
from allrail.config.parsers import parse_bytes, parse_rate

_UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def add_setting_flags[Command: Callable[..., Any]](command: Command) -> Command:
    """Add one flag per setting, passed to `command` under the name of its Config field."""
    for name, setting in reversed(SETTINGS.items()):
        if not (setting.is_secret or setting.is_engine_only):
            flag = f"--{name.replace('_', '-')}"
            command = click.option(
                flag, help=f"{setting.description}  [{get_variable_name(name)}]"
            )(command)
    return command


def _make_callback[T](
    parse: Callable[[str], T],
) -> Callable[[click.Context, click.Parameter, str | None], T | None]:
    def callback(context: click.Context, option: click.Parameter, text: str | None) -> T | None:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _parse_duration_text(text: str) -> float:
    """Return the seconds in `text`, such as 90, 10m, 1.5h or 1h30m."""
    term = r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]*)\s*"
    normalized = text.strip().lower()
    terms = re.findall(term, normalized)
    # A number without a unit is valid only alone: the 30 of 1h30 would be read as seconds.
    units = [unit or ("s" if len(terms) == 1 else "") for _, unit in terms]
    if not re.sub(term, "", normalized) and all(unit in _UNIT_SECONDS for unit in units):
        seconds = sum(
            float(number) * _UNIT_SECONDS[unit]
            for (number, _), unit in zip(terms, units, strict=True)
        )
        if 0 < seconds <= 365 * _UNIT_SECONDS["d"]:
            return seconds
    raise ValueError(f"{text!r} is not a duration such as 90, 10m or 1.5h, above 0 and up to 365d")


parse_duration = _make_callback(_parse_duration_text)
parse_size = _make_callback(parse_bytes)
parse_max_rate = _make_callback(parse_rate)
