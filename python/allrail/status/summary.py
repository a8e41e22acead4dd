"""Compares two snapshots of a group, and names the ranks and rails that delay it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from allrail.plan.topology import format_ranks
from allrail.status.client import Call, RankReport, Snapshot

# A straggler delays its peers by this much for each collective, or by this fraction of the time.
_MIN_STRAGGLER_DELAY = 1e-3
_MIN_STRAGGLER_FRACTION = 0.1
_STATE_DESCRIPTIONS = {
    "stopped": "is frozen: a signal or a debugger has stopped its process",
    "no response": "does not respond: it is frozen, swapping or unreachable",
    "unresponsive": "is frozen or swapping: its host is reachable, but it sends no heartbeats",
    "unreachable": "is unreachable: its host does not respond on any path",
    "dead": "has died",
    "closed": "has closed its group",
    "denied": "belongs to another user. Run as that user, or set ALLRAIL_TOKEN to the job's token",
}


@dataclass
class LinkStatus:
    peer: int
    rail: str
    state: str
    bytes_per_second: int | None  # The rate that the rail can carry now.
    sent_bytes_per_second: int | None  # Between the two snapshots.
    failovers: int


@dataclass
class RankStatus:
    rank: int
    state: str
    host: str | None = None
    pid: int | None = None
    sequence: int | None = None
    error: str | None = None
    pending_calls: list[Call] = field(default_factory=list)
    pending_seconds: float | None = None
    waits_for: list[int] = field(default_factory=list)
    straggler_wait_seconds: list[float] | None = None
    links: list[LinkStatus] = field(default_factory=list)
    recent_calls: list[Call] = field(default_factory=list)


@dataclass
class Finding:
    kind: str
    rank: int
    message: str
    peer: int | None = None
    rail: str | None = None


@dataclass
class GroupStatus:
    group: str
    program: str | None
    device: str | None
    ranks: list[RankStatus]
    findings: list[Finding]


def summarize_group(group_id: str, previous: Snapshot | None, current: Snapshot) -> GroupStatus:
    if not current.report or not current.description:
        ranks = [
            RankStatus(rank, state, pid=pid or None)
            for rank, (state, pid) in current.failed_queries.items()
        ]
        return GroupStatus(group_id, None, None, ranks, list(_find_faulty_ranks(ranks)))
    reports = current.report.ranks
    if not previous or not previous.report or len(previous.report.ranks) != len(reports):
        previous_reports, interval = reports, 0.0
    else:
        previous_reports, interval = previous.report.ranks, current.time - previous.time
    ranks = [
        _make_rank_status(rank, host, previous_reports[rank], reports[rank], interval)
        for rank, host in enumerate(current.description.hosts)
    ]
    for status in ranks:
        if status.state != "running" and (query := current.failed_queries.get(status.rank)):
            status.state, status.pid = query[0], query[1] or None
    findings = list(_find_faulty_ranks(ranks))
    if interval:
        is_stalled = [
            (before.sequence, before.calls) == (after.sequence, after.calls)
            for before, after in zip(previous_reports, reports, strict=True)
        ]
        findings += _find_blocking_ranks(ranks, is_stalled, current.report.first_difference)
    findings += _find_stragglers(previous_reports, reports, interval)
    findings += _find_faulty_rails(ranks)
    description = current.description
    return GroupStatus(group_id, description.program, description.device, ranks, findings)


def _make_rank_status(
    rank: int, host: str, previous: RankReport, report: RankReport, interval: float
) -> RankStatus:
    if not (state := report.state):
        name = "no response" if report.liveness == "alive" else report.liveness
        return RankStatus(rank, name, host, sequence=report.sequence)
    pending_calls = [call for call in report.calls if call.waits_for]
    status = RankStatus(
        rank,
        "failed" if state.error else "running",
        host,
        state.pid,
        report.sequence,
        state.error,
        pending_calls,
        (state.pending_microseconds / 1e6 or None) if pending_calls else None,
        sorted({peer for call in pending_calls for peer in call.waits_for}),
        [wait / 1e6 for wait in state.straggler_wait_microseconds],
        recent_calls=report.calls,
    )
    previous_links = previous.state.links if previous.state and interval else []
    for index, link in enumerate(state.links):
        sent_rate = None
        if index < len(previous_links):
            sent_rate = round(max(link.bytes_sent - previous_links[index].bytes_sent, 0) / interval)
        name = "degraded" if link.degraded and link.state == "up" else link.state
        rate = link.bytes_per_second or None if name != "down" else None
        status.links.append(LinkStatus(link.peer, link.rail, name, rate, sent_rate, link.failovers))
    return status


def _find_faulty_ranks(ranks: list[RankStatus]) -> Iterator[Finding]:
    for status in ranks:
        if description := _STATE_DESCRIPTIONS.get(status.state):
            kind = "denied" if status.state == "denied" else "lost"
            yield Finding(kind, status.rank, f"rank {status.rank} {description}")
    # Every rank repeats the first failure.
    if failed_ranks := [status for status in ranks if status.error]:
        first = min(failed_ranks, key=lambda status: len(status.error or ""))
        yield Finding("failed", first.rank, f"the group has failed: {first.error}")


def _find_blocking_ranks(
    ranks: list[RankStatus], is_stalled: list[bool], first_difference: str
) -> Iterator[Finding]:
    """Find the ranks that stalled calls wait for, and that have not made the matching call."""
    for status in ranks:
        waiting_ranks = [
            other.rank
            for other in ranks
            if other.state == "running"
            and is_stalled[other.rank]
            and any(_is_blocked_by(call, status) for call in other.pending_calls)
        ]
        if status.state != "running" or not is_stalled[status.rank] or not waiting_ranks:
            continue
        calls = " and ".join(call.description for call in status.pending_calls[:3])
        activity = f"is in {calls}" if calls else "is not in any call of this group"
        message = f"rank {status.rank} blocks {format_ranks(waiting_ranks)}: it {activity}"
        if first_difference and status.sequence == min(other.sequence or 0 for other in ranks):
            message += f". {first_difference}"
        yield Finding("blocking", status.rank, message)


def _is_blocked_by(call: Call, peer: RankStatus) -> bool:
    if peer.rank not in call.waits_for:
        return False
    # A peer that itself waits for other ranks is not the cause of a stalled send or receive.
    return not peer.waits_for if call.sequence is None else (peer.sequence or 0) < call.sequence


def _find_stragglers(
    previous_reports: list[RankReport], reports: list[RankReport], interval: float
) -> Iterator[Finding]:
    """Use the waits between the snapshots, or since start-up if no collective ran between them."""
    pairs = {
        rank: (before.state, after.state)
        for rank, (before, after) in enumerate(zip(previous_reports, reports, strict=True))
        if before.state and after.state
    }
    call_count = min((reports[rank].sequence for rank in pairs), default=0)
    recent_count = call_count - min((previous_reports[rank].sequence for rank in pairs), default=0)
    is_recent = recent_count > 0
    waits = {
        rank: [
            (total - earlier * is_recent) / 1e6
            for earlier, total in zip(
                before.straggler_wait_microseconds, after.straggler_wait_microseconds, strict=True
            )
        ]
        for rank, (before, after) in pairs.items()
    }
    call_count = recent_count if is_recent else call_count
    for rank in waits if len(waits) > 1 and call_count else ():
        caused_wait = sum(row[rank] for row in waits.values()) / (len(waits) - 1)
        delay = caused_wait / call_count
        is_significant = delay >= _MIN_STRAGGLER_DELAY or (
            is_recent and caused_wait >= _MIN_STRAGGLER_FRACTION * interval
        )
        if is_significant and caused_wait > 2 * sum(waits[rank]):
            period = f"in the last {interval:.1f} s" if is_recent else "since start-up"
            yield Finding(
                "straggler",
                rank,
                f"rank {rank} is a straggler: its peers waited {delay * 1e3:.3g} ms for it in each"
                f" collective, on average over {call_count} collectives {period}",
            )


def _find_faulty_rails(ranks: list[RankStatus]) -> Iterator[Finding]:
    responding_ranks = {status.rank for status in ranks if status.state == "running"}
    for status in ranks:
        for link in status.links:
            if (
                link.state in ("down", "degraded")
                and link.rail != "relay"  # It is down whenever no other route exists.
                and {status.rank, link.peer} <= responding_ranks
            ):
                message = f"{link.rail} from rank {status.rank} to rank {link.peer} is {link.state}"
                yield Finding(link.state, status.rank, message, link.peer, link.rail)
