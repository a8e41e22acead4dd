"""Logging through the `allrail` logger, with a separate level for each group."""

import copy
import logging
import threading
from collections.abc import Callable
from typing import Self

from allrail import _core
from allrail.errors import escape_unprintable

_LOGGER = logging.getLogger("allrail")
# Every record has these attributes, so that a formatter can use them unconditionally.
_FIELD_NAMES = ("event", "rank", "peer", "rail", "cause", "operation", "sequence")


class Log:
    def __init__(self, level: str | None) -> None:
        """If `level` is None, the effective level of the logger applies."""
        self._level = logging.getLevelNamesMapping()[level.upper()] if level else None
        self._fields: dict[str, object] = dict.fromkeys(_FIELD_NAMES)

    def with_fields(self, **fields: object) -> Self:
        """Return a log whose records have `fields` as attributes."""
        log = copy.copy(self)
        log._fields = self._fields | fields
        return log

    def info(self, message: str) -> None:
        self._emit_record(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._emit_record(logging.WARNING, message)

    def error(self, message: str) -> None:
        self._emit_record(logging.ERROR, message)

    def _emit_record(self, level: int, message: str) -> None:
        if level < (self._level or _LOGGER.getEffectiveLevel()):
            return
        text = f"allrail: {escape_unprintable(message)}"
        record = _LOGGER.makeRecord(_LOGGER.name, level, __file__, 0, text, (), None)
        # `extra=` would raise if the application's record factory has set one of them.
        for name, value in self._fields.items():
            vars(record).setdefault(name, value)
        # `logging.lastResort` would drop records below WARNING.
        (_LOGGER if _LOGGER.hasHandlers() else logging.StreamHandler()).handle(record)


class LogForwarder:
    """A thread that logs the native core's warnings, also while no call is in progress.

    `find_cause(rail, message)` returns the name and the description of a rail's fault, if known.
    """

    def __init__(
        self,
        events: _core.LogQueue,
        log: Log,
        find_cause: Callable[[str, str], tuple[str, str] | None],
    ) -> None:
        self._events = events
        self._find_cause = find_cause
        self._thread = threading.Thread(
            target=self._forward_events, args=(log,), name="allrail-log", daemon=True
        )
        self._thread.start()

    def _forward_events(self, log: Log) -> None:
        for message, event, peer, rail in iter(self._events.pop, None):
            is_fault = event in ("rail_down", "rail_degraded")
            cause, description = (is_fault and self._find_cause(rail, message)) or (None, "")
            log.with_fields(
                event=event or None,
                peer=peer if peer >= 0 else None,
                rail=rail or None,
                cause=cause,
            ).warning(f"{message}. Cause: {description}" if description else message)

    def stop(self) -> None:
        self._events.stop()
        if self._thread is not threading.current_thread():  # A log handler may close the group.
            self._thread.join()
