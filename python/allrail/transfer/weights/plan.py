"""A prepared pull, which holds leases on its sources until it starts."""

import time
from collections.abc import Callable

from allrail.errors import ArgumentError, clear_error_frames
from allrail.transfer.client.selector import InsufficientSourcesError, SourceSelector
from allrail.transfer.client.source import (
    CANCELLED_MESSAGE,
    Source,
    get_content_hash,
    release_sources,
)
from allrail.transfer.lifecycle import Closeable, closing_method, make_lock
from allrail.transfer.manifest.schema import Manifest
from allrail.transfer.weights.job import NO_SOURCE_MESSAGE, Job
from allrail.transfer.weights.report import Report, make_pull_error

ProgressCallback = Callable[[int, int], object]
_PROGRESS_INTERVAL = 0.1


class Plan(Closeable):
    """Checked and leased sources. `bytes` is the size of their content and `root` is its hash."""

    def __init__(
        self,
        selector: SourceSelector,
        check_target: Callable[[], None] | None,
        *,
        verify: bool,
        timeout: float,
    ) -> None:
        super().__init__()
        self.rejected = selector.rejected
        self.job: Job | None = None  # Set by `start`.
        self._start_time = time.monotonic()
        self._check_target = check_target
        self._verify = verify
        self._timeout = timeout
        self._lock = make_lock()  # Never held during a wait, so that `close` can interrupt one.
        self._sources: list[Source] = []
        self._selector: SourceSelector | None = selector
        self._is_started = False

    @property
    def manifest(self) -> Manifest:
        """The first source's manifest. Available until `start` or `close`."""
        return self._sources[0].manifest

    def acquire_sources(self, selector: SourceSelector) -> None:
        """For `Node`, which first registers the plan so that closing it interrupts this call."""
        sources: list[Source] = []
        try:
            selector.acquire_sources(sources)
            self.sources = list(dict.fromkeys(source.candidate.name for source in sources))
            self.bytes = selector.target.compute_total_bytes([each.manifest for each in sources])
            self.root = get_content_hash(sources)
            with self._lock:
                self._check_not_closed()
                self._sources, sources = sources, []
        except InsufficientSourcesError as error:
            cause = str(error)
            if not sources:
                cause = "no source passed" if self.rejected else "there is no source"
            model = selector.target.identity.model
            raise make_pull_error(f"{cause} for {model}", self.rejected) from None
        finally:
            release_sources(sources)

    @clear_error_frames
    def start(self) -> Job:
        """A source whose lease has ended since `prepare` is checked and leased again."""
        self.check_process()
        with self._lock:
            selector, check_target = self._selector, self._check_target
            if not selector or self._is_started:
                raise ArgumentError("the plan has been started or closed already")
            self._is_started, sources = True, self._sources
        try:
            if check_target:
                check_target()
            self._renew_leases(selector, sources)
            job = Job(
                selector,
                sources,
                verify=self._verify,
                timeout=self._timeout,
                start_time=self._start_time,
            )
            with self._lock:
                self._check_not_closed()
                self.job = job
                job.start_thread(self)
            return job
        except BaseException:
            if self.job:
                self.job.cancel()
            release_sources(sources)
            raise
        finally:
            self._selector, self._check_target, self._sources = None, None, []

    def run(self, progress: ProgressCallback | None = None) -> Report:
        """Starts the job, waits for its result, and closes the plan."""
        with self:
            job = self.start()
            while progress and not job.wait_until_done(_PROGRESS_INTERVAL):
                progress(job.bytes, job.total)
            report = job.wait()
        if progress:
            progress(job.bytes, job.total)
        return report

    @closing_method
    def close(self) -> None:
        """Releases the leases, and cancels the job if it is running."""
        with self._lock:
            selector, self._selector, self._check_target = self._selector, None, None
            sources, self._sources, is_started = list(self._sources), [], self._is_started
        if selector:
            selector.cancel()
            for source in sources:
                source.terminate(CANCELLED_MESSAGE)
        if not is_started:  # Otherwise `start` or the job releases them.
            release_sources(sources)
        if self.job:
            self.job.cancel()

    def __exit__(self, exception_type: object, *details: object) -> None:
        """Waits for a job whose result the caller has not received. An exception cancels it."""
        try:
            if (
                exception_type is None
                and self.job
                and not (self.job.is_observed or self.is_inherited())
            ):
                self.job.wait()
        finally:
            self.close()

    def _check_not_closed(self) -> None:
        if not self._selector:
            raise make_pull_error(CANCELLED_MESSAGE, self.rejected)

    def _renew_leases(self, selector: SourceSelector, sources: list[Source]) -> None:
        expired = selector.confirm_leases(sources, self._timeout)
        self._check_not_closed()
        if expired:
            renewed = selector.connect_candidates([source.candidate for source in expired])
            try:
                selector.confirm_leases(renewed, self._timeout)
            finally:
                sources += renewed
            if any(source.candidate.name in selector.candidates.incompatible for source in expired):
                raise make_pull_error("a source changed after the pull was prepared", self.rejected)
        try:
            selector.acquire_confirmed_sources(sources, self._timeout)
        except InsufficientSourcesError as error:
            cause = str(error) if sources else NO_SOURCE_MESSAGE
            raise make_pull_error(cause, self.rejected) from None
