"""All-gather rounds among some ranks of a group, over that group's control paths.

Control messages can be lost, so a rank repeats its message to each rank whose own it lacks, and
that rank responds. A rank is never more than one round ahead of another, so each keeps the
messages of its last two rounds.
"""

import itertools
import math
import operator
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import msgspec

from allrail import _core
from allrail.config import make_log
from allrail.errors import ArgumentError, PeerError, StartupError
from allrail.mesh import Mesh
from allrail.plan.topology import format_ranks, mask_to_ranks
from allrail.rendezvous import MIN_ROUND_TIMEOUT
from allrail.subgroup.messages import SubgroupId, SubgroupMessage

_MIN_RESEND_INTERVAL, _MAX_RESEND_INTERVAL = 0.05, 0.5
_MAX_ERROR_LENGTH = 4000
_FRAGMENT_SIZE = 32 << 10  # Below ControlMessage::kMaxPayload.


class RankLostError(PeerError):
    """`peer`, a rank of the parent group, has exited or cannot be reached."""


def get_open_parent(reference: "weakref.ref[Mesh]") -> Mesh:
    if (parent := reference()) is None or parent.is_closed:
        raise ArgumentError("the parent group is closed, so no subgroup of it can start")
    return parent


class MessageDispatcher:
    """Passes each received message to its exchange, or to `handle_request` if there is none."""

    def __init__(self, parent: Mesh, handle_request: Callable[[SubgroupMessage], None]) -> None:
        self.rank = parent.rank
        self.log = make_log(parent.config)
        # Guards `exchanges` and their messages. Notified when a message arrives.
        self.condition = threading.Condition()
        # A finished exchange remains, to respond to a rank that lost its last message.
        self.exchanges: dict[SubgroupId, SubgroupExchange] = {}
        self._size = parent.size
        self._parent = weakref.ref(parent)  # An unreferenced group is closed.
        self._handle_request = handle_request
        self._queue = _core.get_subgroup_messages(parent)
        self._thread = threading.Thread(
            target=self._run_thread, name="allrail-subgroup", daemon=True
        )
        self._thread.start()

    def get_parent(self) -> Mesh:
        return get_open_parent(self._parent)

    def get_live_ranks(self) -> set[int]:
        return set(mask_to_ranks(_core.get_live_ranks(self.get_parent())))

    def get_closed_ranks(self) -> set[int]:
        return set(mask_to_ranks(_core.get_closed_ranks(self.get_parent())))

    def send_message(self, ranks: Iterable[int], message: SubgroupMessage) -> None:
        encoded = msgspec.msgpack.encode(message)
        if parent := self._parent():
            for rank in set(ranks) - {self.rank}:
                _core.send_subgroup_message(parent, rank, encoded)

    def dispatch_messages(self) -> None:
        with self.condition:
            for sender, encoded in iter(self._queue.try_pop, None):
                try:
                    message = msgspec.msgpack.decode(encoded, type=SubgroupMessage)
                except msgspec.DecodeError:
                    continue
                if not {sender, self.rank} <= set(message.subgroup.ranks) <= set(range(self._size)):
                    continue
                if exchange := self.exchanges.get(message.subgroup):
                    exchange.handle_message(sender, message)
                    self.condition.notify_all()
                elif message.needs_response:
                    self._handle_request(message)

    def stop(self, timeout: float) -> None:
        """First wait for start-ups that are past their first round, for at most `timeout`."""
        with self.condition:
            self.condition.wait_for(
                lambda: not any(each.is_starting for each in self.exchanges.values()), timeout
            )
        self._queue.stop()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run_thread(self) -> None:
        while self._queue.wait_for_item():
            self.dispatch_messages()


class SubgroupExchange:
    """An `Exchange` among the ranks of `subgroup`. Leaving it with an error fails the other ranks.

    `timeout` limits the first round, which waits for the other ranks to arrive.
    """

    def __init__(
        self,
        dispatcher: MessageDispatcher,
        subgroup: SubgroupId,
        timeout: float,
        *,
        requests_join: bool = False,
    ) -> None:
        self.dispatcher = dispatcher
        self.subgroup = subgroup
        self.rank = subgroup.ranks.index(dispatcher.rank)  # In the subgroup.
        self.is_starting = False  # From the end of the first round to the end of start-up.
        self._timeout = timeout
        self._requests_join = requests_join
        self._round_index = 0
        self._sent_by_round: dict[int, SubgroupMessage] = {}
        self._received_by_round: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self._errors_by_rank: dict[int, str] = {}
        self._error_message: SubgroupMessage | None = None
        with dispatcher.condition:
            dispatcher.exchanges[subgroup] = self

    def __call__(self, payload: bytes) -> list[bytes]:
        """Runs one round for each fragment of the longest payload. A short fragment is the last."""
        payloads = [b""] * len(self.subgroup.ranks)
        for offset in itertools.count(0, _FRAGMENT_SIZE):
            fragments = self._run_round(payload[offset : offset + _FRAGMENT_SIZE])
            payloads = list(map(operator.add, payloads, fragments))
            if max(map(len, fragments)) < _FRAGMENT_SIZE:
                break
        return payloads

    def _run_round(self, payload: bytes) -> list[bytes]:
        timeout = max(self._timeout, MIN_ROUND_TIMEOUT) if self._round_index else self._timeout
        next_warning = 10.0 if math.isfinite(timeout) else math.inf
        for elapsed, missing_ranks, lost_ranks in self.poll_round(payload):
            name = self.subgroup.name
            self._raise_on_peer_failure(missing_ranks, lost_ranks)
            description = f"{format_ranks(missing_ranks)} of its parent group"
            if elapsed >= timeout:
                raise StartupError(
                    f"subgroup {name} timed out after {timeout:g} s waiting for {description}."
                    " Check that every member creates and uses it, or raise the timeout if one"
                    " is only slow"
                )
            if elapsed >= next_warning:
                self.dispatcher.log.warning(
                    f"subgroup {name} has waited {elapsed:.0f} s for {description}"
                )
                next_warning *= 2
        with self.dispatcher.condition:
            payloads = self._received_by_round.pop(self._round_index)
            self._sent_by_round.pop(self._round_index - 1, None)  # Every rank has received it.
            self._round_index += 1
            self.is_starting = True
        return [payloads[rank] for rank in self.subgroup.ranks]

    def _raise_on_peer_failure(self, missing_ranks: list[int], lost_ranks: list[int]) -> None:
        """A failed rank takes precedence: the others report an error or close in response to it."""
        with self.dispatcher.condition:
            errors = self._errors_by_rank.copy()
        failed_ranks = set(lost_ranks) - errors.keys() - self.dispatcher.get_closed_ranks()
        for rank in missing_ranks:
            if rank in errors and not failed_ranks:
                raise StartupError(f"rank {rank} of the parent group reports: {errors[rank]}")
        if causes := sorted(failed_ranks or lost_ranks):
            raise RankLostError(
                f"subgroup {self.subgroup.name} cannot start: {format_ranks(causes)} of its parent"
                " group closed that group, died or cannot be reached. See that rank's log",
                peer=causes[0],
            )

    def poll_round(self, payload: bytes) -> Iterator[tuple[float, list[int], list[int]]]:
        """Send `payload`. Until the round is complete, yield the elapsed seconds, the ranks whose
        message is missing, and those of them that are not alive."""
        dispatcher = self.dispatcher
        message = SubgroupMessage(self.subgroup, self._round_index, payload)
        request = msgspec.structs.replace(
            message, needs_response=True, requests_join=self._requests_join
        )
        with dispatcher.condition:
            self._sent_by_round[self._round_index] = message
            received = self._received_by_round[self._round_index]
            received[dispatcher.rank] = payload
            dispatcher.send_message(set(received), message)
        start_time = next_send_time = time.monotonic()
        while True:
            with dispatcher.condition:
                # Read before the messages, because a rank sends its last message and then closes.
                live_ranks = dispatcher.get_live_ranks()
                dispatcher.dispatch_messages()
                if not (missing_ranks := sorted(set(self.subgroup.ranks) - received.keys())):
                    return
                elapsed = (now := time.monotonic()) - start_time
                if now >= next_send_time:
                    dispatcher.send_message(missing_ranks, request)
                    next_send_time = now + min(
                        _MIN_RESEND_INTERVAL + elapsed / 4, _MAX_RESEND_INTERVAL
                    )
            yield elapsed, missing_ranks, sorted(set(missing_ranks) - live_ranks)
            with dispatcher.condition:
                if len(received) < len(self.subgroup.ranks):
                    dispatcher.condition.wait(next_send_time - time.monotonic())

    def handle_message(self, sender: int, message: SubgroupMessage) -> None:
        """Requires the dispatcher's lock."""
        if message.error:
            self._errors_by_rank[sender] = message.error
        elif message.round_index - self._round_index in (0, 1):
            self._received_by_round[message.round_index][sender] = message.payload
        response = self._sent_by_round.get(message.round_index, self._error_message)
        if message.needs_response and response:
            self.dispatcher.send_message([sender], response)

    def abandon(self, error: BaseException) -> None:
        text = str(error)[:_MAX_ERROR_LENGTH] or type(error).__name__
        self._error_message = SubgroupMessage(self.subgroup, self._round_index, b"", error=text)
        self.dispatcher.send_message(self.subgroup.ranks, self._error_message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.abandon(error)
        with self.dispatcher.condition:
            self.is_starting = False
            self.dispatcher.condition.notify_all()
