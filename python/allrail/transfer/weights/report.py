"""The result of a pull."""

from dataclasses import dataclass, field
from typing import Any

from allrail.errors import PullError


@dataclass(frozen=True)
class Report:
    # Transferred, after compression. Excludes what the target already had or a fallback wrote.
    bytes: int
    sources: list[str]  # The addresses that sent data.
    rejected: dict[str, str]  # The reason, by address.
    seconds: float = 0.0
    root: str | None = None  # The content hash. None after a fallback or a sliced pull.
    fell_back: bool = False
    bytes_by_source: dict[str, int] = field(default_factory=dict)
    links: list[dict[str, Any]] = field(default_factory=list)  # As in `Group.stats`, plus "source".
    changed_floats: list[str] = field(default_factory=list)  # Their names.


def make_pull_error(cause: str, rejected: dict[str, str], *, dirty: bool = False) -> PullError:
    reasons = "".join(f". {address}: {reason}" for address, reason in rejected.items())
    return PullError(f"{cause}{reasons}", dirty=dirty, rejected=rejected)
