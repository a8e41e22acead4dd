"""Reads from the source of a mirror, across restarts of that source."""

import time
from collections.abc import Callable

from allrail.config import Config, make_log
from allrail.engines.cold_start.mirror import MirrorRecord
from allrail.errors import AllrailError
from allrail.transfer.manifest.listing import StridedRange
from allrail.transfer.net.framing import RejectedError
from allrail.transfer.weights.directory.pull import DEFAULT_RESTART_TIMEOUT
from allrail.transfer.weights.directory.session import (
    ModifiedError,
    SourceSession,
    make_file_request,
    open_sessions,
)

_RETRY_INTERVAL = 0.5


class RemoteFiles:
    """Not thread-safe. `extra_ranges` are appended to the content, as in `ConnectRequest`."""

    def __init__(self, record: MirrorRecord, extra_ranges: list[StridedRange]) -> None:
        self._record, self._extra_ranges = record, extra_ranges
        self._config = Config()
        self._session: SourceSession | None = None

    def call_source[T](self, function: Callable[[SourceSession], T]) -> T:
        """Calls `function` again if the source fails and returns with the same files."""
        deadline = None
        while True:
            try:
                return function(self._session or self._open_session())
            except RejectedError as error:
                self.close()
                message = (
                    f"cannot read {self._record.listing.model} from {self._record.source}: {error}"
                )
                if isinstance(error, ModifiedError) or (deadline and time.monotonic() > deadline):
                    raise AllrailError(message) from None
                if not deadline:
                    deadline = time.monotonic() + DEFAULT_RESTART_TIMEOUT
                    make_log(self._config).warning(
                        f"{message}. Retrying for {DEFAULT_RESTART_TIMEOUT:g} s"
                    )
                time.sleep(_RETRY_INTERVAL)

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()

    def _open_session(self) -> SourceSession:
        expected = self._record.listing
        request = make_file_request(expected.model, expected.revision)
        sessions, errors = open_sessions([self._record.source], request, self._config)
        if not sessions:
            raise next(iter(errors.values()))
        self._session = sessions[0]
        if self._session.listing.version != expected.version:
            raise ModifiedError("its files have changed since this engine started")
        self._session.extra_ranges = self._extra_ranges
        return self._session
