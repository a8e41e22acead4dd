"""Loads a version into one worker's model, in step with the engine's other workers."""

import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from msgspec import Struct

from allrail.engines.replica import withdraw_all_replicas
from allrail.engines.updates.deferred import DeferredLoad, get_storage_address
from allrail.engines.updates.index import VersionIndex
from allrail.engines.updates.reader import VersionReader
from allrail.engines.updates.remote_tensor import RemoteTensor
from allrail.engines.updates.request import describe_error
from allrail.errors import AllrailError
from allrail.log import Log
from allrail.transfer.node import Node

_LOG = Log("info")


class Outcome(Struct):
    """The result of an update. It is the same on all workers that gathered it."""

    error: str = ""
    is_modified: bool = False  # Whether this update changed any worker's model.


class ModelUpdate:
    """The engine-specific steps of an update."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.model = model
        self.device = device
        self.begin_modifies_model = False
        self.requires_all_parameters = True  # False for a draft model, which shares some.

    def gather_objects(self, value: Any) -> list[Any]:
        """Returns `value` of every worker that computes the same requests as this one."""
        return [value]

    def begin_loading(self) -> None:
        """Restores the layout that the model's loaders expect."""

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.model.load_weights(weights)

    def finish_loading(self) -> None:
        """Post-processes the loaded weights."""

    def cancel_loading(self) -> None:
        """Called after any failure that follows `begin_loading`."""


def update_model(update: ModelUpdate, index: VersionIndex, frozen: list[str]) -> Outcome:
    """The workers agree after each step, so that none starts a write that another cannot do."""
    start_time = time.monotonic()
    if len(set(update.gather_objects(index.revision))) > 1:
        return Outcome("the engine's workers found different versions. Request one by number")
    with Node() as node:
        reader = VersionReader(node, index)
        steps = _UpdateSteps(update, reader, frozen)
        for step in (steps.check_sources, steps.run_loaders, steps.finish_update):
            if (outcome := steps.run_on_all_workers(step)).error:
                if steps.has_begun:
                    update.cancel_loading()
                return outcome
    _LOG.info(
        f"loaded version {index.version}: transferred {reader.transferred_bytes:,} bytes in"
        f" {time.monotonic() - start_time:.2f} s"
    )
    return outcome


def _describe_parameters(model: torch.nn.Module) -> dict[str, tuple[Any, ...]]:
    return {
        name: (get_storage_address(each), each.dtype, each.shape, each.stride())
        for name, each in model.named_parameters()
    }


def _is_checkpoint_parameter(name: str, parameter: torch.Tensor) -> bool:
    """False for those that an engine may derive, such as scales and kernel workspaces."""
    is_weight = name.endswith("weight") or parameter.ndim >= 2
    has_memory = parameter.numel() > 1 and get_storage_address(parameter) != 0
    return is_weight and has_memory and parameter.is_floating_point() and "scale" not in name


class _UpdateSteps:
    def __init__(self, update: ModelUpdate, reader: VersionReader, frozen: list[str]) -> None:
        self.has_begun = False
        self._update = update
        self._load = DeferredLoad(reader, update.device)
        self._reader = reader
        self._write_copies: Callable[[], None] | None = None
        self._is_modified = False
        self._original_parameters = _describe_parameters(update.model)
        # The storage address of each parameter that has not been written yet.
        self._unwritten = {
            name: get_storage_address(each)
            for name, each in update.model.named_parameters()
            if update.requires_all_parameters
            and _is_checkpoint_parameter(name, each)
            and not any(fnmatchcase(name, pattern) for pattern in frozen)
        }

    def run_on_all_workers(self, step: Callable[[], None]) -> Outcome:
        message = ""
        try:
            step()
        except Exception as error:
            message = describe_error(error)
        is_modified = (
            self._is_modified
            or self._load.is_model_modified
            or _describe_parameters(self._update.model) != self._original_parameters
        )
        messages, flags = zip(*self._update.gather_objects((message, is_modified)), strict=True)
        return Outcome(next(filter(None, messages), ""), any(flags))

    def check_sources(self) -> None:
        """Otherwise the first pull does this, which saves a connection to each source."""
        if self._update.begin_modifies_model:
            self._reader.probe_sources()

    def run_loaders(self) -> None:
        update, load = self._update, self._load
        withdraw_all_replicas()
        self._add_model_storages()
        self.has_begun, self._is_modified = True, update.begin_modifies_model
        with load.track_operators():
            update.begin_loading()
        self._add_model_storages()
        with load.track_operators():
            update.load_weights(load.list_weights())
        self._replace_retained_tensors()
        self._check_parameters(is_finished=False)
        if targets := load.take_copies():
            self._write_copies = self._reader.prepare_boxes(targets)

    def finish_update(self) -> None:
        if self._write_copies:
            self._write_copies()
        self._is_modified = True
        if self._unwritten:
            with self._load.track_operators():
                self._update.finish_loading()
            self._check_parameters(is_finished=True)
        else:
            self._update.finish_loading()
        if self._update.device.type != "cpu":
            torch.accelerator.synchronize()

    def _add_model_storages(self) -> None:
        tensors = (*self._update.model.parameters(), *self._update.model.buffers())
        self._load.model_storages |= set(map(get_storage_address, tensors)) - {0}

    def _replace_retained_tensors(self) -> None:
        """A loader may store a checkpoint tensor on a module instead of copying it."""
        for module in self._update.model.modules():
            for members in (vars(module), module._buffers, module._parameters):  # noqa: SLF001
                for name, value in members.items():
                    if isinstance(value, RemoteTensor):
                        values = value.fetch_values()
                        if isinstance(value, torch.nn.Parameter):
                            values = torch.nn.Parameter(values, requires_grad=False)
                        members[name] = values
                        self._load.written_storages.add(get_storage_address(values))

    def _check_parameters(self, *, is_finished: bool) -> None:
        """Loaders skip unknown names, which would leave part of the previous version in place."""
        load, parameters = self._load, dict(self._update.model.named_parameters())
        written = load.written_storages - {0}
        self._unwritten = {
            name: address
            for name, address in self._unwritten.items()
            if not load.has_untracked_thread
            and name in parameters
            and written.isdisjoint((address, get_storage_address(parameters[name])))
        }
        # vLLM's layerwise reload keeps a layer on the meta device until it is post-processed.
        if missing := [
            name for name in self._unwritten if is_finished or not parameters[name].is_meta
        ]:
            first_name = self._reader.index.tensors[0].name
            raise AllrailError(
                f"the trainer has no values for {len(missing)} of the engine's parameters, such as"
                f" {missing[0]!r}. Its first tensor is {first_name!r}. Publish the whole"
                " model under its checkpoint names, or list the omitted parameters in frozen"
            )
