"""Loads a worker's weights from a running replica, and then publishes them for other replicas.

Worker r adds r to the port of ALLRAIL_LISTEN, and to the port of each address in ALLRAIL_SOURCES.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from allrail.config import Config
from allrail.engines.identity import identify as identify
from allrail.engines.layer_outputs import find_different_layer, run_layers
from allrail.engines.model_state import ModelState, ReplicaMetadata
from allrail.engines.nodes import add_port_offset, get_listening_node, list_sources
from allrail.errors import AllrailError, PullError
from allrail.log import Log
from allrail.transfer.client.target import Target
from allrail.transfer.lifecycle import DEFAULT_DRAIN_TIMEOUT
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.manifest.schema import Manifest
from allrail.transfer.net.addresses import get_default_listen_address
from allrail.transfer.net.framing import decode_message
from allrail.transfer.node import DEFAULT_TIMEOUT, Node
from allrail.transfer.server.publication import Publication

_LOG = Log("info")
_PUBLICATIONS: dict[Identity, Publication] = {}
_REPLICAS: "weakref.WeakSet[Replica]" = weakref.WeakSet()  # Main and draft models.


class _SourceProbe(Target):
    """A target without tensors, which accepts the same files under any revision."""

    def __init__(self, identity: Identity, get_file_revision: Callable[[], str]) -> None:
        self.identity = identity
        self._get_file_revision = get_file_revision

    def find_rejection_reason(self, manifest: Manifest) -> str:
        remote = manifest.identity
        if reason := manifest.find_incompatibility(
            replace(self.identity, revision=remote.revision)
        ):
            return reason
        remote_files = decode_message(manifest.metadata, ReplicaMetadata).file_revision
        if remote_files and (local_files := self._get_file_revision()):
            return "" if remote_files == local_files else "the source loaded other weight files"
        return manifest.find_incompatibility(self.identity)


class Replica:
    """One worker's shard of one model."""

    def __init__(
        self,
        identity: Identity,
        worker_index: int,
        flag_names: Sequence[str] = (),
        compute_file_revision: Callable[[], str] = str,
    ) -> None:
        """`worker_index` counts all workers of the engine, which may run several replicas.

        `flag_names` are the boolean attributes of the model that loading a checkpoint sets.
        `compute_file_revision` returns a digest of the weight files, or "" if there are none.
        """
        self.identity = self._source_identity = identity
        self._compute_file_revision = functools.cache(compute_file_revision)
        self._config = config = Config()
        self._sources = list_sources(config, identity.rank)
        listen = config.listen or get_default_listen_address(config.token)
        self._listen_address = add_port_offset(listen, worker_index)
        self._device = torch.device(identity.accelerator or "cpu")
        self._flag_names = flag_names
        self._source_root: str | None = None
        self._source_metadata = ReplicaMetadata()
        self._unloaded_modules: list[str] = []  # Hold dummy values until the engine replaces them.
        self._parameters: dict[str, weakref.ref[Any]] = {}
        self._state: ModelState | None = None  # Kept while the engine is in sleep mode.
        self._published_root: str | None = None
        self._publication: Publication | None = None
        _REPLICAS.add(self)

    def find_source(self) -> bool:
        """Return whether a compatible source is reachable, and store its root and metadata.

        Call before building the model, so that the first replica uses the engine's normal loader.
        """
        if not self._sources:
            return False
        target = _SourceProbe(self.identity, self._get_file_revision)
        try:
            with (
                Node(config=self._config) as node,
                node.prepare_target(target, self._sources, any_model=True) as plan,
            ):
                self._source_metadata = decode_message(plan.manifest.metadata, ReplicaMetadata)
                self._source_root, self._source_identity = plan.root, plan.manifest.identity
        except AllrailError as error:
            _LOG.warning(
                f"loading from disk: {error.cause if isinstance(error, PullError) else error}"
            )
            return False
        return True

    def pull(self, model: torch.nn.Module) -> bool:
        """Fill the post-processed `model`. Return False if it must be loaded from disk instead."""
        if not self.find_source():  # The sources may have changed while the model was built.
            return False
        metadata = self._source_metadata
        excluded = {*self._flag_names, *metadata.replaced_modules}
        try:
            identity = replace(self.identity, revision=self._source_identity.revision)
            target = ModelState(identity, model, excluded, writable=True)
            with Node(config=self._config) as node:
                plan = node.prepare_target(
                    target, self._sources, None, verify=True, timeout=DEFAULT_TIMEOUT
                )
                if plan.root != self._source_root:
                    raise AllrailError(
                        f"the sources' root changed from {self._source_root} to {plan.root}"
                    )
                report = plan.run()
            outputs = run_layers(model, self._device, excluded)
            if layer := find_different_layer(metadata.layer_outputs, outputs):
                raise AllrailError(f"after the pull, {layer!r} output differs from the source's")
        except AllrailError as error:
            _LOG.warning(f"loading from disk: {error}")
            return False
        for name in metadata.flags.keys() & self._flag_names:
            setattr(model, name, metadata.flags[name])
        self._unloaded_modules = metadata.replaced_modules
        self._compute_file_revision = functools.cache(lambda: metadata.file_revision)
        _LOG.info(
            f"pulled {report.bytes:,} bytes of {self.identity.model} from"
            f" {', '.join(report.sources)} in {report.seconds:.1f} s"
        )
        return True

    def publish(self, model: torch.nn.Module) -> None:
        """Publish `model` until it is freed. A failure is only logged, so inference continues."""
        self._model = weakref.ref(model)
        self._parameters = {name: weakref.ref(each) for name, each in model.named_parameters()}
        # The finalizer can run on any thread, including one that `withdraw` would wait for.
        withdraw_thread = threading.Thread(target=self.withdraw, kwargs={"drain": 0}, daemon=True)
        weakref.finalize(model, withdraw_thread.start).atexit = False
        self._publish_model(model, self._unloaded_modules)

    def release_replaced_modules(self) -> None:
        """Call after loading, to republish without the modules that the engine has replaced.

        vLLM replaces a draft model's LM head and embedding with those of the target model.
        """
        if not self._parameters or (model := self._model()) is None:
            return
        live_ids = {id(each) for each in model.parameters()}
        parameters, self._parameters = self._parameters, {}
        dropped = (
            name for name, reference in parameters.items() if id(reference()) not in live_ids
        )
        replaced = sorted({name.rpartition(".")[0] or name for name in dropped})
        if unloaded := set(self._unloaded_modules).difference(replaced):
            raise AllrailError(
                f"{min(unloaded)!r} of {self.identity.model} has no weights: the source replaced it"
                " after loading, and this engine did not. Start both with the same settings"
            )
        if self._state and replaced != self._unloaded_modules:
            self.withdraw(drain=0)
            self._publish_model(model, replaced)

    def _get_file_revision(self) -> str:
        try:
            return self._compute_file_revision()
        except (AllrailError, OSError) as error:
            _LOG.warning(f"cannot compute the digest of the weight files: {error}")
            return ""

    def _publish_model(self, model: torch.nn.Module, replaced: list[str]) -> None:
        excluded = {*self._flag_names, *replaced}
        try:
            self._state = ModelState(self.identity, model, excluded, writable=False)
        except AllrailError as error:
            _LOG.warning(f"not publishing {self.identity.model}: {error}")
            return
        # has_own_lm_head must be false if lm_head was replaced, since a reader does not get it.
        flags = {
            name: bool(getattr(model, name))
            and not any(each.endswith(name.removeprefix("has_own_")) for each in replaced)
            for name in self._flag_names
            if hasattr(model, name)
        }
        self._state.metadata = ReplicaMetadata(
            flags, replaced, run_layers(model, self._device, excluded), self._get_file_revision()
        )
        self._published_root = None
        self.resume()

    def resume(self) -> None:
        """Publish the weights, unless they were withdrawn or have changed since `suspend`."""
        if self._publication or not (state := self._state):
            return

        def get_unchanged_state(identity: Identity) -> ModelState:
            if (
                self._published_root
                and state.build_manifest().compute_content_hash() != self._published_root
            ):
                raise AllrailError("its weights have changed since they were loaded")
            return state

        try:
            node = get_listening_node(self._listen_address)
            if previous_publication := _PUBLICATIONS.get(self.identity):
                previous_publication.close(drain=0)
            self._publication = node.publish_content(
                self.identity, get_unchanged_state, self._config.max_rate
            )
        except AllrailError as error:
            self._state = None
            _LOG.warning(f"not publishing {self.identity.model}: {error}")
            return
        _PUBLICATIONS[self.identity] = self._publication
        self._published_root = self._publication.root
        _LOG.info(f"publishing {self.identity.model}, rank {self.identity.rank}, on {node.address}")

    def suspend(self, *, drain: float = DEFAULT_DRAIN_TIMEOUT) -> None:
        """Stop publishing until `resume`. On return, no reader accesses the weights."""
        publication, self._publication = self._publication, None
        if publication:
            publication.close(drain=drain)

    def withdraw(self, *, drain: float = DEFAULT_DRAIN_TIMEOUT) -> None:
        """Stop publishing permanently, because the weights will change or be freed."""
        self._state = None
        self.suspend(drain=drain)


def list_replicas() -> list[Replica]:
    return list(_REPLICAS)


def withdraw_all_replicas() -> None:
    for replica in list_replicas():
        replica.withdraw()
