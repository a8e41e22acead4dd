"""The transfer phase of a pull, which runs on a background thread."""

import threading
import time
from functools import partial
from typing import Any

from allrail import _core
from allrail.errors import AllrailError, clear_error_frames
from allrail.transfer.client.selector import InsufficientSourcesError, SourceSelector
from allrail.transfer.client.source import (
    CANCELLED_MESSAGE,
    Source,
    get_content_hash,
    release_sources,
)
from allrail.transfer.lifecycle import ProcessLocal, closing_method, make_lock, run_in_threads
from allrail.transfer.weights.report import Report, make_pull_error

NO_SOURCE_MESSAGE = "no source is left"


class Job(ProcessLocal):
    """A running pull. It finishes once, after its last write. `total` is its size in bytes."""

    report: Report  # Set when the job finishes, even if it fails.

    def __init__(
        self,
        selector: SourceSelector,
        sources: list[Source],
        *,
        verify: bool,
        timeout: float,
        start_time: float,
    ) -> None:
        super().__init__()
        self.total = selector.target.compute_total_bytes([source.manifest for source in sources])
        self.is_observed = False  # Whether the caller has received the result or cancelled the job.
        self._verify = verify
        self._pulls: list[_core.Pull] = []
        self._timeout = timeout
        self._start_time = start_time
        self._selector: SourceSelector | None = selector
        self._is_cancelled = False
        self._owner: object = None
        self._error = ""
        self._bytes_by_source: dict[str, int] = {}
        self._links: list[dict[str, Any]] = []
        self._lock = make_lock()
        self._finished = threading.Condition(self._lock)
        self._is_done = False
        self._thread = threading.Thread(
            target=self._run,
            args=(sources, self._assign_transfers(selector, sources)),
            name="allrail-pull",
            daemon=True,
        )

    def start_thread(self, owner: object) -> None:
        """For `Plan`. Keeps `owner` alive, since its node references it only weakly."""
        self._owner = owner
        self._thread.start()

    @property
    def bytes(self) -> int:
        """The number of bytes of the target that are complete."""
        return min(sum(pull.bytes_done for pull in self._pulls), self.total)

    def done(self) -> bool:
        return self._is_done

    def wait_until_done(self, timeout: float | None) -> bool:
        """Returns false on timeout. Unlike `wait`, it does not raise the pull's error."""
        self.check_process()
        with self._lock:
            return self._finished.wait_for(self.done, timeout)

    @clear_error_frames
    def wait(self, timeout: float | None = None) -> Report:
        """Raises PullError if the pull failed, and TimeoutError if it is still running."""
        if not self.wait_until_done(timeout):
            raise TimeoutError(f"the pull is still running, at {self.bytes} of {self.total} bytes")
        self._thread.join()
        self.is_observed = True
        if self._error:
            dirty = any(pull.dirty for pull in self._pulls)
            raise make_pull_error(self._error, self.report.rejected, dirty=dirty)
        return self.report

    @closing_method
    def cancel(self) -> None:
        """On return the job writes nothing more. A finished job keeps its result."""
        self._is_cancelled = self.is_observed = True
        for pull in self._pulls:
            pull.cancel()
        if selector := self._selector:
            selector.cancel()
        # A thread that has not started yet sees the cancellation before its first write.
        if self._thread.is_alive():
            self._thread.join()

    def _assign_transfers(
        self, selector: SourceSelector, sources: list[Source]
    ) -> list[_core.Pull | None]:
        selector.candidates.expected_hashes |= {each.shard: each.content_hash for each in sources}
        manifests = [source.manifest for source in sources]
        pulls = selector.target.assign_transfers(manifests, self._verify, self._timeout)
        self._pulls = list(dict.fromkeys([*self._pulls, *filter(None, pulls)]))
        for pull in self._pulls if self._is_cancelled else ():
            pull.cancel()
        return pulls

    def _run(self, sources: list[Source], pulls: list[_core.Pull | None]) -> None:
        selector = self._selector
        assert selector
        manifest, content_hash = sources[0].manifest, get_content_hash(sources)
        changed_floats: list[str] = []
        try:
            selector.target.mark_modified()
            self._fetch_from_all(selector, sources, pulls)
            while not selector.target.is_filled():
                sources = []
                if self._error or self._is_cancelled:
                    self._error = self._error or CANCELLED_MESSAGE
                    return
                selector.acquire_confirmed_sources(sources, self._timeout)
                self._fetch_from_all(selector, sources, self._assign_transfers(selector, sources))
            changed_floats = selector.target.commit(manifest)
        except InsufficientSourcesError:
            self._error = CANCELLED_MESSAGE if self._is_cancelled else NO_SOURCE_MESSAGE
        except Exception as error:
            self._error = f"the pull failed: {error}"
        finally:
            release_sources(sources)
            selector.target.mark_modified()
            self.report = self._build_report(selector.rejected, content_hash, changed_floats)
            self._selector = None  # It references the tensors.
            with self._lock:
                self._is_done = True
                self._finished.notify_all()

    def _build_report(
        self, rejected: dict[str, str], content_hash: str | None, changed_floats: list[str]
    ) -> Report:
        byte_count = sum(self._bytes_by_source.values())
        used = {
            name: size for name, size in self._bytes_by_source.items() if size or not byte_count
        }
        return Report(
            bytes=byte_count,
            sources=list(used),
            rejected=dict(rejected),
            seconds=time.monotonic() - self._start_time,
            root=content_hash,
            bytes_by_source=used,
            links=self._links,
            changed_floats=changed_floats,
        )

    def _fetch_from_all(
        self, selector: SourceSelector, sources: list[Source], pulls: list[_core.Pull | None]
    ) -> None:
        pairs = zip(sources, pulls, strict=True)
        run_in_threads(
            "allrail-fetch", (partial(self._fetch_from, selector, *pair) for pair in pairs)
        )
        for source in sources:
            name, byte_count = source.candidate.name, source.bytes_transferred.get()
            self._bytes_by_source[name] = self._bytes_by_source.get(name, 0) + byte_count

    def _fetch_from(
        self, selector: SourceSelector, source: Source, pull: _core.Pull | None
    ) -> None:
        name = source.candidate.name
        try:
            if pull:
                pull.fetch_chunks(source.connection, source.bytes_transferred)
            selector.candidates.untried.append(source.candidate)  # It can replace a failed source.
        except (AllrailError, OSError) as error:
            if pull and pull.write_failed:
                self._error = f"cannot write to the target: {error}"
            else:
                selector.candidates.reject(source.candidate, f"failed during the pull: {error}")
        finally:
            self._links += [link | {"source": name} for link in source.connection.stats()["links"]]
            source.release()
