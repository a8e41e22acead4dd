"""Starts the subgroups of one parent group, and joins those that other ranks start."""

import math
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from allrail import _core
from allrail.errors import AllrailError
from allrail.mesh import Mesh
from allrail.subgroup.exchange import (
    MessageDispatcher,
    RankLostError,
    SubgroupExchange,
    get_open_parent,
)
from allrail.subgroup.messages import SubgroupId, SubgroupMessage
from allrail.subgroup.relay import RelayOnlyMesh

# Takes the request's `requests_join`. It must not block, and is called until this rank has joined.
JoinHandler = Callable[[bool], None]


class MemberExchange(SubgroupExchange):
    """A member's exchange. The subgroup starts its own subgroups through the same `service`."""

    service: "SubgroupService"


class SubgroupService:
    """Every method takes ranks of the parent group. Thread-safe."""

    def __init__(self, parent: Mesh) -> None:
        self._parent = weakref.ref(parent)
        self._config = parent.config
        self._plan = parent.startup_result.plan
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._dispatcher: MessageDispatcher | None = None
        self._name_counts: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self.join_handlers: dict[tuple[str, tuple[int, ...]], JoinHandler] = {}

    @cached_property
    def needs_relay(self) -> bool:
        return self._plan.needs_relay()

    def start_dispatcher(self) -> MessageDispatcher:
        """From the first call on, this rank responds to requests from other ranks."""
        with self._lock:
            if self._dispatcher is None:
                parent = get_open_parent(self._parent)
                self._dispatcher = MessageDispatcher(parent, self._handle_request)
            return self._dispatcher

    def make_unique_name(self, name: str, members: Sequence[int]) -> str:
        """The result is equal on all `members`, if they all make the same calls."""
        with self._lock:
            self._name_counts[key := (name, tuple(members))] += 1
            return f"{name}#{self._name_counts[key]}"

    def rendezvous(
        self, name: str, members: Sequence[int], timeout: float, *, requests_join: bool = False
    ) -> MemberExchange:
        """Wait for the other members and the relay-only ranks. Return the exchange for start-up."""
        dispatcher = self.start_dispatcher()
        hosts = [self._plan.hosts[rank] for rank in members]
        is_relayed = self.needs_relay and not all(map(hosts[0].shares_network, hosts))
        relay_only_ranks = dispatcher.get_live_ranks() - set(members) if is_relayed else set()
        while True:
            subgroup = SubgroupId(name, tuple(members), tuple(sorted(relay_only_ranks)))
            exchange = MemberExchange(dispatcher, subgroup, timeout, requests_join=requests_join)
            exchange.service = self
            try:
                exchange(b"")
                return exchange
            except BaseException as error:
                if not (isinstance(error, RankLostError) and error.peer in relay_only_ranks):
                    exchange.abandon(error)
                    raise
                relay_only_ranks -= {error.peer}

    def wait_for_peers_to_exit(self) -> None:
        """Stay available to new subgroups until each peer has called this method or has closed.

        Waits for at most the peer timeout, and not at all if the parent group has failed.
        """
        if os.getpid() != self._pid:
            return
        with suppress(AllrailError):
            dispatcher = self.start_dispatcher()
            subgroup = SubgroupId("exit", tuple(range(self._plan.member_count)), ())
            exchange = SubgroupExchange(dispatcher, subgroup, math.inf)
            for elapsed, missing_ranks, lost_ranks in exchange.poll_round(b""):
                if (
                    missing_ranks == lost_ranks
                    or elapsed >= self._config.peer_timeout
                    or _core.get_failure(dispatcher.get_parent())
                ):
                    return

    def stop(self) -> None:
        """Running subgroups, and the relaying for them, continue."""
        if self._dispatcher and os.getpid() == self._pid:
            self._dispatcher.stop(self._config.peer_timeout)

    def _handle_request(self, request: SubgroupMessage) -> None:
        subgroup = request.subgroup
        assert self._dispatcher
        if self._dispatcher.rank in subgroup.relay_only_ranks:
            # It needs no timeout, since a member that times out reports that.
            exchange = SubgroupExchange(self._dispatcher, subgroup, math.inf)
            threading.Thread(
                target=RelayOnlyMesh(exchange).run,
                args=(exchange, self._config),
                name="allrail-relay",
                daemon=True,
            ).start()
        elif handler := self.join_handlers.get((subgroup.name, subgroup.members)):
            handler(request.requests_join)
