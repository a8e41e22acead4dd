"""The checks behind `allrail doctor`. Field names of the reports are its JSON output."""

from msgspec import Struct


class Finding(Struct, frozen=True):
    severity: str  # "error" if a group would fail or lose a rail, else "warning".
    problem: str
    fix: str


def has_failure(findings: list[Finding], *, strict: bool) -> bool:
    """Whether there is an error or, with `strict`, a warning."""
    return any(strict or finding.severity == "error" for finding in findings)
