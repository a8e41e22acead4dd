"""The report of `allrail doctor --soak`. These fields are the allow-list of what it contains."""

import secrets
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Self

from msgspec import Struct

from allrail.doctor import Finding
from allrail.doctor.fabric import RailReport
from allrail.doctor.host import HostReport

ATTACH_ADVICE = "Attach the report to a bug"


class SoakOptions(Struct):
    """Every rank uses rank 0's."""

    start_time: datetime
    duration_seconds: float
    max_size: int
    seed: int
    nccl: bool
    strict: bool

    @classmethod
    def create(
        cls, duration_seconds: float, max_size: int, seed: int | None, *, nccl: bool, strict: bool
    ) -> Self:
        seed = secrets.randbits(32) if seed is None else seed
        return cls(datetime.now(UTC), duration_seconds, max_size, seed, nccl, strict)


class WrongCall(Struct):
    call_index: int
    seconds: float
    collective: str
    size: int
    dtype: str
    op: str | None
    root: int | None
    in_place: bool
    graph: bool
    element_count: int
    wrong_count: int
    first_index: int
    last_index: int
    expected: list[str]  # The bits of the elements from `first_index`, in hexadecimal.
    actual: list[str]


class LinkEvent(Struct):
    seconds: float
    state: str
    failovers: int
    bytes_sent: int


class LinkStatus(Struct):
    """An entry of `Group.stats()["links"]`, with its changes of state."""

    peer: int
    rail: str
    transport: str
    state: str
    bytes_sent: int
    failovers: int
    address: str | None
    gid_index: int | None
    mtu: int | None
    peer_rail: str | None
    peer_address: str | None
    via: list[int] | None
    events: list[LinkEvent] = []


class LogEntry(Struct):
    seconds: float
    message: str


class RankStatus(Struct):
    """Times are in seconds since the traffic started, and 0 during start-up."""

    rank: int = 0
    device: str = "cpu"
    seconds: float = 0  # When the status was recorded.
    call_counts: dict[str, int] = {}  # Checked calls, by collective.
    graph_call_count: int = 0
    checked_bytes: int = 0
    wrong_call: WrongCall | None = None
    error: str | None = None
    lost_ranks: list[int] = []
    links: list[LinkStatus] = []
    rdma_counters: dict[str, int] = {}  # Increments of the kernel's port counters.
    log: list[LogEntry] = []


class Timing(Struct):
    collective: str
    size: int
    dtype: str
    graph: bool
    allrail_us: float
    wrong_count: int
    nccl_us: float | None = None


class SoakReport(Struct):
    result: str  # "passed", "failed", "interrupted", or "incomplete" while the test runs.
    findings: list[Finding]
    options: SoakOptions
    traffic_seconds: float
    written_by: int | None  # None if the group did not start.
    ranks: list[RankStatus]  # After an error, other ranks' entries are from the last checkpoint.
    timings: list[Timing]
    nccl_skip_reason: str | None
    rails: list[RailReport]
    hosts: list[HostReport]

    def format_progress(self) -> str:
        elapsed, duration = (
            timedelta(seconds=round(seconds))
            for seconds in (self.traffic_seconds, self.options.duration_seconds)
        )
        call_count = max((sum(status.call_counts.values()) for status in self.ranks), default=0)
        gigabytes = sum(status.checked_bytes for status in self.ranks) / 1e9
        failovers = sum(link.failovers for status in self.ranks for link in status.links)
        return (
            f"{elapsed} of {duration}, {call_count:,} calls, {gigabytes:,.2f} GB checked,"
            f" failovers: {failovers}"
        )


def collect_findings(ranks: list[RankStatus], timings: list[Timing]) -> Iterator[Finding]:
    for status in ranks:
        if call := status.wrong_call:
            problem = (
                f"rank {status.rank}: call {call.call_index}, {call.collective} of {call.size:,}"
                f" bytes of {call.dtype}, returned wrong values: {call.wrong_count:,} of"
                f" {call.element_count:,}, from index {call.first_index} to {call.last_index}"
            )
            yield Finding("error", problem, ATTACH_ADVICE)
        if status.error:
            fix = "See the other hosts' output, and attach each host's report to a bug"
            yield Finding("error", f"rank {status.rank}: {status.error}", fix)
    for timing in timings:
        if timing.wrong_count:
            problem = (
                f"the timed {timing.collective} of {timing.size:,} bytes returned wrong values:"
                f" {timing.wrong_count:,}"
            )
            yield Finding("error", problem, ATTACH_ADVICE)
    for status in ranks:
        for link in status.links:
            if link.failovers and link.peer not in status.lost_ranks:
                problem = (
                    f"rank {status.rank} lost {link.rail} to rank {link.peer} during the test"
                    f" (failovers: {link.failovers}, last state: {link.state})"
                )
                fix = "Check the cable and the switch port. The report's log has the cause"
                yield Finding("error", problem, fix)
