"""Calls the user's `fallback` after a failed pull."""

import inspect
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from allrail.errors import ArgumentError, PullError


def bind_fallback(fallback: Callable[..., object], model: Any) -> Callable[[], object]:
    """Passes `model` only if `fallback` requires an argument."""
    for arguments in ((), (model,)):
        with suppress(TypeError, ValueError):
            inspect.signature(fallback).bind(*arguments)
            return partial(fallback, *arguments)
    raise ArgumentError("fallback must be a function that takes no argument, or only the target")


def run_fallback(fallback: Callable[[], object], rejected: dict[str, str]) -> None:
    try:
        fallback()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        cause = f"the fallback failed too: {type(error).__name__}: {error}"
        raise PullError(cause, dirty=True, rejected=rejected) from error
