"""Records a rank's log messages, link events and port counters during a soak test."""

import logging
import time
from contextlib import suppress

import click
import msgspec

from allrail.doctor.inventory import read_rdma_counters
from allrail.doctor.soak_report import LinkEvent, LinkStatus, LogEntry, RankStatus
from allrail.errors import escape_unprintable
from allrail.group import Group

_MAX_ENTRIES = 200


def print_progress(text: str) -> None:
    with suppress(OSError):  # The test outlives a closed terminal or pipe.
        click.echo(escape_unprintable(text), err=True)


def _append_bounded[T](entries: list[T], entry: T) -> None:
    """Keep the earliest and the latest entries, so that a flapping rail cannot fill the report."""
    entries.append(entry)
    if len(entries) > _MAX_ENTRIES:
        del entries[_MAX_ENTRIES // 2]


class Monitor(logging.Handler):
    """A handler for the `allrail` logger. `emit` also runs on the group's log thread."""

    def __init__(self, status: RankStatus) -> None:
        super().__init__()
        self._status = status
        self._start_time: float | None = None
        self._initial_counters = read_rdma_counters()

    def start_clock(self) -> None:
        self._start_time = time.monotonic()

    def get_elapsed_seconds(self) -> float:
        return 0 if self._start_time is None else round(time.monotonic() - self._start_time, 3)

    def emit(self, record: logging.LogRecord) -> None:
        _append_bounded(self._status.log, LogEntry(self.get_elapsed_seconds(), record.getMessage()))
        if self._start_time is not None:  # Start-up's warnings are reported as findings.
            print_progress(record.getMessage())

    def record_links(self, group: Group) -> None:
        stats, status = group.stats(), self._status
        status.seconds, status.lost_ranks = self.get_elapsed_seconds(), stats["lost"]
        previous_links = {_get_link_key(link): link for link in status.links}
        status.links = msgspec.convert(stats["links"], list[LinkStatus])
        for link in status.links:
            previous = previous_links.get(_get_link_key(link))
            link.events = previous.events if previous else []
            if not previous or (previous.state, previous.failovers) != (link.state, link.failovers):
                event = LinkEvent(status.seconds, link.state, link.failovers, link.bytes_sent)
                _append_bounded(link.events, event)

    def record_counters(self) -> None:
        self._status.rdma_counters = {
            name: increment
            for name, value in read_rdma_counters().items()
            if (increment := value - self._initial_counters.get(name, 0))
        }


def _get_link_key(link: LinkStatus) -> tuple[object, ...]:
    return link.peer, link.transport, link.rail, link.peer_rail
