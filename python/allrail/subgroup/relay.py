"""A rank's part in a subgroup of which it is not a member."""

import os
import sys
import threading
import time

from allrail import _core
from allrail.config import Config
from allrail.errors import AllrailError
from allrail.mesh import Mesh
from allrail.subgroup.exchange import SubgroupExchange

_POLL_INTERVAL = 0.2


class RelayOnlyMesh(Mesh):
    """Its progress thread forwards the members' writes. It closes itself once they have exited."""

    def __init__(self, exchange: SubgroupExchange) -> None:
        self.rank, self.size = exchange.rank, len(exchange.subgroup.members)
        self._member_mask = (1 << self.size) - 1
        self._relaying_pid: int | None = None
        self._closed_event = threading.Event()

    def run(self, exchange: SubgroupExchange, config: Config) -> None:
        try:
            with exchange:
                exchange(b"")
                relay_only_count = len(exchange.subgroup.relay_only_ranks)
                self._connect(exchange, config, relay_only_count=relay_only_count)
        except AllrailError:
            return  # The members raise it.
        self._relaying_pid = os.getpid()
        while not self._closed_event.wait(_POLL_INTERVAL):
            if not self._member_mask & ~_core.get_exited_ranks(self):
                self.close()

    def close(self) -> None:
        self._closed_event.set()
        super().close()

    def _close_at_exit(self) -> None:
        """Wait for the members, which may have no other route, unless an exception ended Python."""
        if self._relaying_pid == os.getpid() and not hasattr(sys, "last_exc"):
            deadline = time.monotonic() + self.config.timeout
            if not self._wait_for_members(self.config.peer_timeout):
                self._log.warning(
                    "this process exits once the subgroups that it relays for have closed, or"
                    f" after {self.config.timeout:g} s (ALLRAIL_TIMEOUT)"
                )
                self._wait_for_members(deadline - time.monotonic())
        self.close()

    def _wait_for_members(self, timeout: float) -> bool:
        """Return whether all members have gone within `timeout`."""
        deadline = time.monotonic() + timeout
        while not self.is_closed and _core.get_live_ranks(self) & self._member_mask:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True
