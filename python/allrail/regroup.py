"""Rendezvous of a group's surviving ranks over its control paths, since a store may be lost too.

Every regroup message carries its sender's member set. A rank that detects the loss of a member, or
receives a set that lacks one, removes that member and restarts. The sets only shrink, so they
converge.

The members continue only with a quorum: they outnumber the ranks that may still be running
elsewhere, or equal them and include the lowest rank. A rank whose exit was observed is on neither
side. Two disjoint sets cannot both have a quorum, even if each observed different exits.
"""

import time

import msgspec

from allrail import _core
from allrail.discovery.table import Host
from allrail.errors import StartupError
from allrail.plan.group_plan import Plan
from allrail.plan.topology import format_ranks, mask_to_ranks

_RESEND_INTERVAL = 0.05


class MembershipChangedError(StartupError):
    """Start-up must restart with the remaining members."""


class _RegroupMessage(msgspec.Struct, array_like=True):
    member_mask: int  # A rank mask, or 0 if the sender regroups through a store.
    exited_mask: int  # The ranks that the sender knows to have exited.
    round_index: int
    payload: bytes


def has_quorum(member_mask: int, unreachable_mask: int) -> bool:
    """Both arguments are rank masks."""
    if member_mask.bit_count() != unreachable_mask.bit_count():
        return member_mask.bit_count() > unreachable_mask.bit_count()
    return mask_to_ranks(member_mask)[0] < mask_to_ranks(unreachable_mask)[0]


def _read_messages(group: _core.NativeGroup, peer: int) -> list[_RegroupMessage]:
    buffers = _core.get_regroup_messages(group, peer)
    return [msgspec.msgpack.decode(buffer, type=_RegroupMessage) for buffer in buffers if buffer]


def has_closed_to_regroup(group: _core.NativeGroup, rank: int, peer: int) -> bool:
    """Whether `peer` has closed the group for a successor that does not exclude `rank`."""
    messages = _read_messages(group, peer) if _core.get_closed_ranks(group) >> peer & 1 else []
    return bool(messages) and all(
        message.member_mask >> rank & 1 or not message.member_mask for message in messages
    )


class RegroupExchange:
    """An `Exchange` among the surviving ranks of a group."""

    def __init__(self, group: _core.NativeGroup, plan: Plan, rank: int, timeout: float) -> None:
        self._group = group
        self._plan = plan
        self._rank = rank
        self._timeout = timeout
        self._member_mask = _core.get_live_ranks(group)
        self._exited_mask = 0
        self._sent_messages: list[_RegroupMessage] = []  # A peer is at most one round behind.

    @property
    def ranks(self) -> list[int]:
        return mask_to_ranks(self._member_mask)

    @property
    def departed_hosts(self) -> list[Host]:
        lost_hosts = (host for host in self._plan.hosts if host.rank not in self.ranks)
        return [*self._plan.departed_hosts, *lost_hosts]

    def __call__(self, payload: bytes) -> list[bytes]:
        round_index = self._sent_messages[-1].round_index + 1 if self._sent_messages else 0
        self._sent_messages = [
            *self._sent_messages[-1:],
            _RegroupMessage(self._member_mask, self._exited_mask, round_index, payload),
        ]
        payloads = {self._rank: payload}
        start_time = next_send_time = time.monotonic()
        while True:
            if (now := time.monotonic()) >= next_send_time:
                next_send_time = now + _RESEND_INTERVAL
                for sent_message in self._sent_messages:
                    self._send_message(sent_message)
            # Read before the messages, because a rank sends its last message and then closes.
            alive_mask = _core.get_live_ranks(self._group)
            for peer in set(self.ranks) - payloads.keys():
                if message := self._find_message(peer, round_index):
                    payloads[peer] = message.payload
                elif not alive_mask >> peer & 1:
                    self._restart_with_members(~(1 << peer))
            if not (missing_ranks := sorted(set(self.ranks) - payloads.keys())):
                return [payloads[rank] for rank in self.ranks]
            if now - start_time >= self._timeout:
                raise StartupError(
                    f"timed out after {self._timeout:g} s (ALLRAIL_TIMEOUT) waiting for rank"
                    f" {missing_ranks[0]}. Every surviving rank must call regroup() or close()",
                    peer=missing_ranks[0],
                )
            time.sleep(min(0.0002 + (now - start_time) / 8, 0.02))

    def check_may_continue(self, min_size: int | None) -> None:
        """Raise unless `ranks` may form the successor. `min_size` replaces the quorum rule."""
        # Read before the messages: a rank that has regrouped sends its message, then closes.
        self._exited_mask |= _core.get_exited_ranks(self._group)
        self.check_not_excluded(uses_store=False)
        if min_size is not None:
            if len(self.ranks) < min_size:
                raise StartupError(
                    f"only ranks {self.ranks} remain, but least={min_size}", rank=self._rank
                )
            return
        unreachable_mask = (
            ((1 << self._plan.member_count) - 1) & ~self._member_mask & ~self._exited_mask
        )
        if not has_quorum(self._member_mask, unreachable_mask):
            raise StartupError(
                f"no quorum for {format_ranks(self.ranks)}:"
                f" {format_ranks(mask_to_ranks(unreachable_mask))} cannot be reached but may still"
                " be running, and may continue as the group. If external fencing guarantees that"
                " only one side continues, call regroup(least=1)",
                rank=self._rank,
            )

    def check_not_excluded(self, *, uses_store: bool) -> None:
        """Raise if a peer has regrouped without this rank, as happens while it is suspended."""
        for peer in set(range(self._plan.member_count)) - {self._rank}:
            for message in _read_messages(self._group, peer):
                self._exited_mask |= message.exited_mask
                if not message.member_mask >> self._rank & 1 and (
                    message.member_mask or not uses_store
                ):
                    raise StartupError(
                        f"rank {peer} has regrouped without this rank", rank=self._rank, peer=peer
                    )

    def announce_successor(self, *, uses_store: bool) -> None:
        """Call before closing the old group, so that its closing is not mistaken for an exit."""
        member_mask = 0 if uses_store else self._member_mask
        # A successor of one rank has had no rounds.
        empty_message = _RegroupMessage(member_mask, self._exited_mask, 0, b"")
        for message in self._sent_messages or [empty_message]:
            self._send_message(message)

    def _send_message(self, message: _RegroupMessage) -> None:
        _core.send_regroup_message(
            self._group, message.round_index % 2 == 1, msgspec.msgpack.encode(message)
        )

    def _find_message(self, peer: int, round_index: int) -> _RegroupMessage | None:
        for message in _read_messages(self._group, peer):
            if self._member_mask & ~message.member_mask:
                self._restart_with_members(message.member_mask | 1 << self._rank)
            if (message.member_mask, message.round_index) == (self._member_mask, round_index):
                return message
        return None

    def _restart_with_members(self, member_mask: int) -> None:
        self._member_mask &= member_mask
        self._sent_messages = []
        raise MembershipChangedError("a rank was lost while regrouping")
