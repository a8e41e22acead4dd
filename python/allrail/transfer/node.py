"""The public entry point for publishing and pulling."""

import atexit
import os
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from allrail.config import Config, make_log
from allrail.errors import AllrailError, ArgumentError, PullError, clear_error_frames
from allrail.transfer.blocks.cache import BlockCache
from allrail.transfer.blocks.reader import BlockReader
from allrail.transfer.blocks.source import BlockSource
from allrail.transfer.client.selector import SourceSelector
from allrail.transfer.client.target import Target
from allrail.transfer.lifecycle import (
    DEFAULT_DRAIN_TIMEOUT,
    Drainable,
    closing_method,
    make_lock,
    validate_duration,
)
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.model.collect import SkipPredicate
from allrail.transfer.net.addresses import parse_sources
from allrail.transfer.net.listener import Listener
from allrail.transfer.net.registry import is_torch_store
from allrail.transfer.server.publication import Publication, Publishable
from allrail.transfer.server.service import PublicationService, register_publication
from allrail.transfer.weights.directory.publication import (
    FilePublication,
    publish_directory,
    serve_file_reader,
)
from allrail.transfer.weights.fallback import bind_fallback, run_fallback
from allrail.transfer.weights.plan import Plan, ProgressCallback
from allrail.transfer.weights.report import Report
from allrail.transfer.weights.tensors import BoxDeclarations, ModelTensors

DEFAULT_TIMEOUT = 30.0
_LIVE_NODES: "weakref.WeakSet[Node]" = weakref.WeakSet()


class Node(Drainable):
    """Publishes models and pulls them. A node that only pulls need not listen.

    `address` is the "host:port" to give to readers, and `addresses` has all of them.
    """

    def __init__(self, listen: str | None = None, *, config: Config | None = None) -> None:
        super().__init__()
        self.config = config or Config()
        self._lock = make_lock()
        self._service = PublicationService(self.config, serve_file_reader)
        self._plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._readers: list[BlockReader] = []
        self._is_closed = False
        self._listener = (
            None if listen is None else Listener(listen, self.config, self._service.handle_client)
        )
        self.addresses = self._listener.addresses if self._listener else []
        self._service.node_addresses = self.addresses
        self.address = self.addresses[0] if self.addresses else None
        _LIVE_NODES.add(self)

    @clear_error_frames
    def publish(
        self,
        identity: Identity,
        model: Any,
        *,
        max_rate: float | None = None,
        directory: Any = None,
        skip: SkipPredicate | None = None,
        boxes: BoxDeclarations | None = None,
    ) -> Publication:
        """Serves a torch Module or a mapping without copying it. Modify it only in `update`.

        `max_rate` limits the total bytes per second to all readers. `directory` is a torch store in
        which to register this node. `skip(name, value)` excludes a value and its members. `boxes`
        gives the tensors' positions in global tensors, which enables sliced pulls.
        """

        def load_content(identity: Identity) -> ModelTensors:
            return ModelTensors(identity, model, skip, boxes, writable=False)

        return self.publish_content(identity, load_content, max_rate, directory)

    def serve(
        self,
        folder: str | os.PathLike[str],
        model: str | None = None,
        revision: str = "",
        *,
        max_rate: float | None = None,
        variant: str | None = None,
    ) -> FilePublication:
        """Publishes a directory, or a hub name from the local cache, as `allrail serve` does.

        `variant`, such as "fp16", selects the files for slices, as it does in `from_pretrained`.
        """
        self._check_can_publish()
        return self._add_publication(publish_directory(folder, model, revision, variant, max_rate))

    @clear_error_frames
    def publish_blocks(
        self, identity: Identity, cache: Any, *, dim: int = 0, max_rate: float | None = None
    ) -> BlockSource:
        """Serves blocks of `cache`, a mapping of names to tensors whose blocks lie along `dim`."""
        block_cache = BlockCache(identity, cache, dim, writable=False)
        return BlockSource(
            block_cache, self.publish_content(identity, lambda _: block_cache, max_rate)
        )

    @clear_error_frames
    def block_reader(
        self, identity: Identity, into: Any, *, dim: int = 0, timeout: float = DEFAULT_TIMEOUT
    ) -> BlockReader:
        """Creates a reader for the cache `into`. A source fails after `timeout` idle seconds."""
        timeout = validate_duration("timeout", timeout)
        return self.add_block_reader(BlockCache(identity, into, dim, writable=True), timeout)

    def add_block_reader(self, cache: BlockCache, timeout: float) -> BlockReader:
        """For allrail's plug-ins. The reader closes with this node."""
        reader = BlockReader(cache, self.config, timeout)
        with self._lock:
            self._check_open()
            self._readers.append(reader)
            self._readers = [each for each in self._readers if not each.is_closed]
        return reader

    @clear_error_frames
    def prepare(
        self,
        identity: Identity,
        into: Any,
        sources: Any,
        *,
        verify: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        skip: SkipPredicate | None = None,
        boxes: BoxDeclarations | None = None,
    ) -> Plan:
        """Checks the sources and holds their leases. Nothing is written before `start`."""
        target = ModelTensors(identity, into, skip, boxes, writable=True)

        def check_target() -> None:
            current = ModelTensors(identity, into, skip, boxes, writable=True)
            if (current.addresses, current.views) != (target.addresses, target.views):
                raise ArgumentError(
                    "the target's tensors were replaced after prepare(). Prepare again"
                )

        return self.prepare_target(target, sources, check_target, verify=verify, timeout=timeout)

    @clear_error_frames
    def pull(
        self,
        identity: Identity,
        into: Any,
        sources: Any,
        fallback: Callable[..., object] | None = None,
        progress: ProgressCallback | None = None,
        *,
        verify: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        skip: SkipPredicate | None = None,
        boxes: BoxDeclarations | None = None,
    ) -> Report:
        """Fills `into` from `sources`, or else calls `fallback`, which must fill the same memory.

        `progress(bytes, total)` is called on this thread. A source fails after `timeout` idle
        seconds.
        """
        start_time, job = time.monotonic(), None
        bound_fallback = bind_fallback(fallback, into) if fallback else None
        target = ModelTensors(identity, into, skip, boxes, writable=True)
        try:
            plan = self.prepare_target(target, sources, verify=verify, timeout=timeout)
            try:
                return replace(plan.run(progress), seconds=time.monotonic() - start_time)
            finally:
                job = plan.job
        except PullError as error:
            if not bound_fallback or self._is_closed:
                raise
            make_log(self.config).warning(f"falling back: {error}")
            rejected = error.rejected
        del target  # A fallback that replaces tensors must be able to free the old ones.
        run_fallback(bound_fallback, rejected)
        report = job.report if job else Report(0, [], rejected)
        return replace(report, seconds=time.monotonic() - start_time, root=None, fell_back=True)

    def stats(self) -> dict[str, Any]:
        return {
            "addresses": self.addresses,
            "publications": [each.stats() for each in self._service.list_publications()],
        }

    @closing_method
    def close(self, *, drain: float = DEFAULT_DRAIN_TIMEOUT) -> None:
        """Cancels pulls and closes publications, whose readers get `drain` seconds to finish."""
        with self._lock:
            self._is_closed = True
            transfers: list[Plan | BlockReader] = [*self._plans, *self._readers]
            publications, self._readers = self._service.list_publications(), []
            listener, self._listener = self._listener, None
        deadline = time.monotonic() + drain
        with ExitStack() as cleanup:  # An interrupt ends the drain, and everything still closes.
            if listener:
                cleanup.callback(listener.close)
            for publication in publications:
                cleanup.callback(publication.close, drain=0)
            for transfer in transfers:
                cleanup.callback(transfer.close)
            for transfer in transfers:
                transfer.close()
            for publication in publications:
                publication.close(drain=deadline - time.monotonic())

    def publish_content(
        self,
        identity: Identity,
        load_content: Callable[[Identity], Publishable],
        max_rate: float | None,
        store: Any = None,
    ) -> Publication:
        """For allrail's plug-ins. `load_content` is called now and after each update."""
        self._check_can_publish()
        if store is not None and not is_torch_store(store):
            raise ArgumentError("directory must be a torch store")
        publication = self._add_publication(Publication(identity, load_content, max_rate))
        if store is not None:
            register_publication(publication, store, self.addresses)
        return publication

    def prepare_target(
        self,
        target: Target,
        sources: Any,
        check_target: Callable[[], None] | None = None,
        *,
        verify: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        any_model: bool = False,
    ) -> Plan:
        """For allrail's commands and plug-ins. `Plan.start` calls `check_target` first."""
        self._check_open()
        timeout = validate_duration("timeout", timeout)
        try:
            names = parse_sources(sources, target.identity)
        except RuntimeError as error:
            raise PullError(f"cannot read the store given as sources=: {error}") from None
        selector = SourceSelector(target, names, self.config, any_model=any_model)
        plan = Plan(selector, check_target, verify=verify, timeout=timeout)
        with self._lock:
            self._check_open()
            self._plans.add(plan)
        plan.acquire_sources(selector)
        return plan

    def reset_after_fork(self) -> None:
        """For the fork handler. Drops the parent's transfers without interrupting them."""
        if self._listener:
            self._listener.close_after_fork()
        self._lock, self._is_closed, self._listener = make_lock(), True, None
        self._service = PublicationService(self.config, serve_file_reader)
        self._plans.clear()
        self._readers.clear()

    def _check_can_publish(self) -> None:
        self._check_open()
        if not self.addresses:
            raise ArgumentError("a node must listen in order to publish. Pass listen='host:port'")

    def _add_publication[P: Publication](self, publication: P) -> P:
        try:
            with self._lock:
                self._check_open()
                self._service.add_publication(publication)
        except AllrailError:
            publication.close(drain=0)
            raise
        return publication

    def _check_open(self) -> None:
        if self._is_closed:
            raise AllrailError("the node is closed, or belongs to the parent of this process")


@atexit.register
def _close_all_nodes() -> None:
    for node in list(_LIVE_NODES):
        node.close(drain=0)


def _reset_all_nodes() -> None:
    for node in list(_LIVE_NODES):
        node.reset_after_fork()


os.register_at_fork(after_in_child=_reset_all_nodes)
