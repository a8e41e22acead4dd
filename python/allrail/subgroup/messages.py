"""The messages of a subgroup's start-up, which travel on the parent group's control paths."""

from msgspec import Struct


class SubgroupId(Struct, frozen=True, array_like=True):
    """Identifies one attempt to start a subgroup. Its ranks are those of the parent group."""

    name: str
    members: tuple[int, ...]
    relay_only_ranks: tuple[int, ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.members + self.relay_only_ranks


class SubgroupMessage(Struct, array_like=True):
    subgroup: SubgroupId
    round_index: int
    payload: bytes
    needs_response: bool = False  # The sender lacks the receiver's message of this round.
    requests_join: bool = False  # Members are to join even if their application makes no call.
    error: str = ""  # If set, the sender has abandoned the start-up, and there is no payload.
