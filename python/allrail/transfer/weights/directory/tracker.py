"""Arranges the concurrent readers of a directory into chains.

Each reader serves at most one other while it pulls, so every link carries the content once.
"""

import threading
from dataclasses import dataclass

from allrail.discovery.interfaces import read_interfaces
from allrail.transfer.manifest.listing import PeerRequest

_MAX_SUBNET_COUNT = 256


def list_subnets() -> list[str]:
    """Two hosts that share more subnets have more rails between them."""
    networks = {
        address.network
        for interface in read_interfaces()
        for address in interface.addresses
        if interface.is_running and not (address.version == 6 and address.is_link_local)
    }
    return sorted(map(str, networks))[:_MAX_SUBNET_COUNT]


@dataclass(eq=False)
class _Reader:
    address: str
    subnets: set[str]
    file_indices: set[int]
    parent: "_Reader | None" = None  # None if it reads from the source.


class PeerTracker:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subnets = set(list_subnets())
        self._readers: dict[object, _Reader] = {}  # By session, in order of arrival.

    def assign_peer(self, session: object, request: PeerRequest) -> str:
        """Returns the address that `session` should pull from, or "" for the source."""
        with self._lock:
            reader = self._readers.setdefault(
                session, _Reader(request.address, {*request.subnets}, {*request.file_indices})
            )
            reader.parent = None
            readers = list(self._readers.values())
            # A reader that has failed may not have been removed yet.
            parents = {x.parent for x in readers if x.address not in request.failed_addresses}
            # An earlier reader replaces the source at equal width, and a later one if it is wider.
            best_parent, best_score = None, (len(reader.subnets & self._subnets), False)
            for index, each in enumerate(readers):
                if (
                    each.address not in ("", *request.failed_addresses)
                    and each not in parents
                    and each.file_indices >= reader.file_indices
                    and (width := self._get_chain_width(reader, each)) is not None
                    and (score := (width, index < readers.index(reader))) > best_score
                ):
                    best_parent, best_score = each, score
            reader.parent = best_parent
            return best_parent.address if best_parent else ""

    def remove_reader(self, session: object) -> None:
        with self._lock:
            if removed := self._readers.pop(session, None):
                for each in self._readers.values():
                    each.parent = None if each.parent is removed else each.parent

    def _get_chain_width(self, reader: _Reader, parent: _Reader) -> int | None:
        """The fewest shared subnets on any hop to the source, or None for a cycle."""
        widths, child = [], reader
        ancestor: _Reader | None = parent
        while ancestor:
            if ancestor is reader:
                return None
            widths.append(len(child.subnets & ancestor.subnets))
            child, ancestor = ancestor, ancestor.parent
        return min([*widths, len(child.subnets & self._subnets)])
