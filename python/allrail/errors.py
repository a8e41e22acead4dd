"""The exceptions that allrail raises."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a peer's or a user's text cannot forge a log line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@dataclass(frozen=True)
class Diagnosis:
    """A message in two parts, which `allrail doctor` reports separately."""

    problem: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.problem}. {self.fix}" if self.fix else self.problem


class AllrailError(Exception):
    """The base class of all errors. A field that does not apply is None."""

    def __init__(
        self,
        message: str | Diagnosis,
        *,
        rank: int | None = None,
        peer: int | None = None,
        rail: str | None = None,
        operation: str | None = None,
        sequence: int | None = None,
    ) -> None:
        parts = message if isinstance(message, Diagnosis) else Diagnosis(message)
        self.diagnosis = Diagnosis(escape_unprintable(parts.problem), escape_unprintable(parts.fix))
        super().__init__(str(self.diagnosis))
        self.rank = rank
        self.peer = peer
        self.rail = rail
        self.operation = operation
        self.sequence = sequence


class ConfigError(AllrailError):
    """A setting has an invalid value."""


class StartupError(AllrailError):
    """The group could not be formed or verified. Every rank raises it."""


class ArgumentError(AllrailError, ValueError, TypeError):
    """A call was rejected before anything was sent. The group stays usable."""


class MismatchError(AllrailError):
    """Ranks made calls that do not match. The group has ended."""


class PeerError(AllrailError):
    """A peer exited, closed its group, timed out or is unreachable. The group has ended."""


class PullError(AllrailError):
    """`dirty` is true if the target was modified. `rejected` maps each source to its error."""

    def __init__(
        self, cause: str, *, dirty: bool = False, rejected: dict[str, str] | None = None
    ) -> None:
        state = "The target was modified and must be reloaded" if dirty else "Nothing was written"
        super().__init__(f"{cause}. {state}", operation="pull")
        self.cause = escape_unprintable(cause)
        self.dirty = dirty
        self.rejected = dict(rejected or {})

    def __reduce__(self) -> Any:
        return functools.partial(PullError, self.cause, dirty=self.dirty), (), vars(self)


def clear_error_frames[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorator that clears an AllrailError's traceback, whose frames may reference tensors."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except AllrailError as error:
            del args, kwargs
            error.__context__ = None
            error.__traceback__ = None
            raise

    return wrapper


def check_positive_number(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 1e-3 <= float(value) < float("inf"):
        raise ArgumentError(f"{name}={value!r}: expected a finite number of at least 0.001")
    return float(value)
