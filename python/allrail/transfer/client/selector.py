"""Selects the sources of a transfer, initially and whenever one must be replaced."""

from functools import partial

from allrail import _core
from allrail.config import Config
from allrail.errors import AllrailError
from allrail.transfer.client.candidates import CandidateTable
from allrail.transfer.client.handshake import HandshakeRound
from allrail.transfer.client.source import CANCELLED_MESSAGE, Source
from allrail.transfer.client.target import Target
from allrail.transfer.lifecycle import run_in_threads
from allrail.transfer.net.addresses import Candidate
from allrail.transfer.net.connection import ManifestRequest


class InsufficientSourcesError(AllrailError):
    """The available sources cannot fill the target, or their contents conflict."""


class SourceSelector:
    """Only `cancel` may be called concurrently with the other methods."""

    def __init__(
        self, target: Target, names: list[str], config: Config, *, any_model: bool = False
    ) -> None:
        self.target = target
        self.candidates = CandidateTable(names, config)
        self.rejected = self.candidates.rejected
        self._config = config
        self._request = ManifestRequest(target.identity, any_model, target.has_boxes)
        self._round: HandshakeRound | None = None
        self._confirming: list[Source] = []
        self._is_sliced = False
        self._is_cancelled = False

    def acquire_sources(self, sources: list[Source]) -> None:
        """Appends to `sources` until they can fill the target, or raises InsufficientSourcesError.

        The caller must release `sources` in either case.
        """
        while error := self.target.find_source_error([source.manifest for source in sources]):
            if self.candidates.other_shards:
                self._switch_to_slices()
            if self._is_cancelled or not self.candidates.untried or self._find_conflict():
                break
            sources += self.connect_candidates(list(self.candidates.untried))
        self.candidates.other_shards.clear()
        if error := self._find_conflict() or error:
            raise InsufficientSourcesError(error)

    def acquire_confirmed_sources(self, sources: list[Source], timeout: float) -> None:
        """Like `acquire_sources`, and confirms the lease of each source that it adds."""
        while True:
            confirmed_count = len(sources)
            self.acquire_sources(sources)
            expired = self.confirm_leases(added := sources[confirmed_count:], timeout)
            sources[confirmed_count:] = added
            if not expired:
                return

    def connect_candidates(self, candidates: list[Candidate]) -> list[Source]:
        """Returns the candidates that pass all checks, up to the target's limit."""
        self._round = HandshakeRound(self.target, self.candidates, self._request, self._config)
        try:
            return [] if self._is_cancelled else self._round.run(candidates)
        finally:
            self._round = None

    def confirm_leases(self, sources: list[Source], timeout: float) -> list[Source]:
        """Releases and removes the sources whose leases have ended, and returns them."""
        expired: list[Source] = []

        def confirm_lease(source: Source) -> None:
            try:
                _core.confirm_lease(source.connection, timeout)
            except AllrailError as error:
                source.release()
                self.candidates.contents.pop(source.candidate, None)
                self.rejected[source.candidate.name] = f"the lease has ended: {error}"
                expired.append(source)

        self._confirming = list(sources)
        if self._is_cancelled:
            self.cancel()
        run_in_threads("allrail-confirm", (partial(confirm_lease, source) for source in sources))
        self._confirming = []
        sources[:] = [source for source in sources if source not in expired]
        return expired

    def cancel(self) -> None:
        self._is_cancelled = True
        if active_round := self._round:
            active_round.stop()
        for source in self._confirming:
            source.terminate(CANCELLED_MESSAGE)

    def _find_conflict(self) -> str:
        return self.candidates.find_content_conflict() if self.target.compares_sources else ""

    def _switch_to_slices(self) -> None:
        """No source has the target's own shard, but some have other shards of the same tensors."""
        shards, self.candidates.other_shards = self.candidates.other_shards, []
        if self.candidates.expected_hashes and not self._is_sliced:
            return  # An unsliced pull has started.
        self.target, self._is_sliced = self.target.to_sliced_target(), True
        self.candidates.retry_as_shards(shards)
