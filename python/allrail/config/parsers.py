"""Parsers of setting values. Each raises a ValueError that says what it expected."""

import re
from collections.abc import Callable

from allrail.name_filter import NameFilter

TRANSPORTS = ("shm", "verbs", "tcp")  # In order of preference.
COMPRESSIONS = ("auto", "none", "lossless", "int8", "int6")
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def normalize_value(value: object) -> str:
    """Strip the spaces and quotes that Compose and .env files leave around a value."""
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return "" if value is None else str(value).strip().strip("'\"").strip()


def parse_transport(text: str) -> str:
    names = {normalize_value(name).lower() for name in text.split(",")} - {""}
    if names == {"auto"}:
        return "auto"
    if not names or not names <= set(TRANSPORTS):
        raise ValueError("expected auto, or a list of verbs, tcp and shm")
    return ",".join(name for name in TRANSPORTS if name in names)


def parse_name_filter(text: str) -> str:
    NameFilter.parse(text, strict=True)
    return text


def make_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            value = int(text, 16 if text.lower().startswith("0x") else 10)
        except ValueError:
            value = minimum - 1
        if not minimum <= value <= maximum:
            raise ValueError(f"expected an integer from {minimum} to {maximum}")
        return value

    return parse


def parse_port_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})(?:\s*(?:[-\u2013:,\s]|\.\.)\s*([0-9]{1,5}))?", text)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= first <= last <= 65535:
        raise ValueError("expected first-last with ports from 1 to 65535, such as 50000-50099")
    return first, last


def parse_ib_disable(text: str) -> str | None:
    """Return the transports that remain enabled, or None if NCCL_IB_DISABLE is false."""
    is_disabled = int(text) != 0 if re.fullmatch(r"[+-]?[0-9]+", text) else parse_bool(text)
    return "shm,tcp" if is_disabled else None


def parse_seconds(text: str) -> float:
    try:
        value = float(text.removesuffix("s"))
    except ValueError:
        value = 0
    if not 0.05 <= value <= 1e9:
        raise ValueError("expected a number of seconds from 0.05 to 1e9")
    return value


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmg])i?)?b?(?:/s)?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 256, 8K or 64M")
    return int(float(match[1]) * (1 << 10 * " kmg".index(match[2] or " ")))


def parse_rate(text: str) -> int:
    """Returns bytes per second. Prefixes are binary for bytes, and decimal for bits."""
    match = re.fullmatch(
        r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgKMG])(i)?)?(B|b|(?i:bits?))?(/s|ps)?", text.strip()
    )
    if not match:
        raise ValueError(f"{text!r} is not a rate such as 500M, 2GB/s or 5Gb/s")
    number, prefix, binary, unit, suffix = match.groups("")
    if unit == "b" and prefix in ("m", "g") and suffix != "ps":
        raise ValueError(
            f"{text!r} is ambiguous. Write {number}{prefix.upper()}B/s for bytes, or"
            f" {number}{prefix.upper()}b/s for bits"
        )
    is_bits = unit not in ("", "B")
    base = 1000 if is_bits and not binary else 1024
    rate = int(float(number) * base ** " kmg".index(prefix.lower() or " ") / (8 if is_bits else 1))
    if not rate:
        raise ValueError(f"{text!r} is less than one byte per second")
    return rate


def parse_bool(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected 1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def parse_gpudirect(text: str) -> str:
    if (mode := text.lower()) in ("auto", "always", "never"):
        return mode
    try:
        return "always" if parse_bool(text) else "never"
    except ValueError:
        raise ValueError("expected auto, always or never") from None


def parse_compression(text: str) -> str:
    if (mode := text.lower()) in COMPRESSIONS:
        return mode
    try:
        return "auto" if parse_bool(text) else "none"
    except ValueError:
        raise ValueError("expected auto, none, lossless, int8 or int6") from None


def parse_log_level(text: str) -> str:
    level = {"warn": "warning"}.get(text.lower(), text.lower())
    if level not in _LOG_LEVELS:
        raise ValueError(f"expected one of {', '.join(_LOG_LEVELS)}")
    return level
