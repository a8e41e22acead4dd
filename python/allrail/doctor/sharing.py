"""Prepares reports to leave this process, for other ranks or for a file."""

import os
import re
from typing import Any

import msgspec
import numpy as np

from allrail.config import normalize_value
from allrail.errors import escape_unprintable
from allrail.group import Group

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|(?:_|API)KEY", re.IGNORECASE)
# Shorter values, such as "1" or "false", also occur in text that does not quote them.
_MIN_SECRET_LENGTH = 8


def _find_secrets() -> list[str]:
    """Return the values of secret variables, longest first because one can contain another."""
    values = (
        escape_unprintable(normalize_value(value))
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name)
    )
    return sorted((text for text in values if len(text) >= _MIN_SECRET_LENGTH), key=len)[::-1]


def _sanitize_value(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            escape_unprintable(key): _sanitize_value(item, secrets) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_sanitize_value(item, secrets) for item in value]
    if isinstance(value, str):
        value = escape_unprintable(value)
        for secret in secrets:
            value = value.replace(secret, "(hidden)")
    return value


def sanitize_report(report: msgspec.Struct | str) -> Any:
    """Return `report` as built-in types, with printable strings that contain no secret.

    No field of a report holds a secret, but an error message or a mistyped setting can quote one.
    """
    return _sanitize_value(msgspec.to_builtins(report), _find_secrets())


def gather_structs[T: msgspec.Struct](group: Group, local_struct: T) -> list[T]:
    """A collective call that returns every rank's sanitized struct."""
    payload = np.frombuffer(msgspec.msgpack.encode(sanitize_report(local_struct)), np.uint8)
    end_offsets = np.cumsum(group.all_gather(np.array([payload.size])))
    gathered = group.all_to_all(np.tile(payload, group.size), [payload.size] * group.size)
    return [
        msgspec.msgpack.decode(encoded.tobytes(), type=type(local_struct))
        for encoded in np.split(gathered, end_offsets[:-1])
    ]
