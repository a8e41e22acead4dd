"""The request for a weight update, and its error."""

import functools
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from allrail.engines.updates.index import VersionIndex
from allrail.errors import AllrailError, ArgumentError, escape_unprintable

DEFAULT_TIMEOUT = 300.0
STATE_MESSAGES = {
    True: "The model is intact",
    False: "The model is not intact, and the engine rejects requests until an update succeeds",
    None: "The state of the model is unknown",
}

type Version = int | Literal["latest", "next"]


class UpdateError(AllrailError):
    """`intact` is whether the engine still has its previous weights, or None if unknown."""

    def __init__(self, cause: str, *, intact: bool | None) -> None:
        super().__init__(f"{cause}. {STATE_MESSAGES[intact]}", operation="update")
        self.cause = escape_unprintable(cause)
        self.intact = intact

    def __reduce__(self) -> Any:
        return functools.partial(UpdateError, self.cause, intact=self.intact), ()


class UpdateRequest(Struct, forbid_unknown_fields=True):
    source: str | list[str]  # The addresses of the trainer's rank 0.
    version: Version = "latest"
    # Seconds to wait for the version, and again for running requests.
    timeout: Annotated[float, Meta(gt=0, le=1e6)] = DEFAULT_TIMEOUT
    frozen: list[str] = []  # Patterns of the engine's parameters that the trainer may omit.
    index: VersionIndex | None = None  # Set by the engine process that leased the version.


def parse_request(fields: object) -> UpdateRequest:
    try:
        return msgspec.convert(fields, UpdateRequest, strict=False)
    except msgspec.ValidationError as error:
        raise ArgumentError(
            f"invalid update request: {error}. Expected source, and optionally version (an"
            " integer, 'latest' or 'next'), timeout and frozen"
        ) from None


def describe_error(error: BaseException) -> str:
    """Omits the state of the target from a PullError's or an UpdateError's message."""
    if isinstance(error, AllrailError):
        return str(getattr(error, "cause", error))
    return f"{type(error).__name__}: {error}"
