"""The "allrail" handler of SGLang's /plugin_weight_update.

The tokenizer manager waits for the version and for the running requests. Each scheduler then runs
a whole update session within that one request.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import msgspec
import torch

from allrail.config import Config
from allrail.engines.updates.request import UpdateError, UpdateRequest, parse_request
from allrail.engines.updates.state import STARTED_REQUESTS_MESSAGE, WeightState
from allrail.engines.updates.versions import VersionWatcher
from allrail.engines.updates.worker import ModelUpdate, Outcome, update_model
from allrail.errors import AllrailError
from allrail.sglang.hooks import Hook
from allrail.sglang.updates import UPDATER

_HANDLER = "allrail"
_CONTROL = "managers.tokenizer_control_mixin.TokenizerControlMixin"
_TOKENIZER_MANAGER = "managers.tokenizer_manager.TokenizerManager"
# With overlap scheduling, a batch can outlive its last request for a moment.
_IDLE_TIMEOUT = 2.0
_POLL_INTERVAL = 0.05
_STATE = WeightState()  # Used in the tokenizer manager's process.


class _SglangUpdate(ModelUpdate):
    def __init__(self, updater: Any, role: str, runner: Any) -> None:
        super().__init__(runner.model, next(runner.model.parameters()).device)
        self._group = updater.tp_cpu_group
        self._weight_updater = runner.weight_updater
        # In a session that the caller opened, its `end_weight_update` post-processes the weights.
        self._owns_session = updater._session is None  # noqa: SLF001
        self.begin_modifies_model = bool(runner.model_config.quantization)
        self.requires_all_parameters = role == "target"

    def gather_objects(self, value: Any) -> list[Any]:
        return _gather_objects(self._group, value)

    def begin_loading(self) -> None:
        if self._owns_session:
            self._weight_updater.begin_weight_update()

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        with self._weight_updater.weight_scope():
            super().load_weights(weights)

    def finish_loading(self) -> None:
        if self._owns_session and (
            error := self._weight_updater.end_weight_update(run_post_load=False)
        ):
            raise AllrailError(error)


def _gather_objects(group: Any, value: Any) -> list[Any]:
    values = [value] * group.size()
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, group)
    return values


def _update_schedulers(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    """The reply's message is an Outcome in JSON."""
    if recv_req.handler != _HANDLER:
        return original(updater, recv_req)
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

    with updater._observe_weight_load(_HANDLER):  # noqa: SLF001
        outcome = _update_runners(updater, recv_req)
    message = msgspec.json.encode(outcome).decode()
    return PluginWeightUpdateReqOutput(success=not outcome.error, message=message)


def _find_refusal(updater: Any, selector: str) -> str:
    scheduler = updater.scheduler
    if error := updater._weight_update_error("plugin_weight_update", selector):  # noqa: SLF001
        return str(error)
    if "weights" in updater.offload_tags:
        return "the engine's weights are released. Call resume_memory_occupation first"
    is_idle = updater.is_fully_idle(ignore_waiting=scheduler.pause_state.paused)
    if not is_idle or any(request.output_ids for request in scheduler.waiting_queue):
        return STARTED_REQUESTS_MESSAGE
    return "" if updater.flush_cache(empty_cache=False) else STARTED_REQUESTS_MESSAGE


def _update_runners(updater: Any, recv_req: Any) -> Outcome:
    request = parse_request(recv_req.payload)
    assert request.index
    updater.scheduler.wait_for_launched_forward()
    refusals = _gather_objects(updater.tp_cpu_group, _find_refusal(updater, recv_req.selector))
    if refusal := next(filter(None, refusals), ""):
        return Outcome(refusal)
    is_modified = False
    for role, runner in updater._select_runners(recv_req.selector):  # noqa: SLF001
        outcome = update_model(_SglangUpdate(updater, role, runner), request.index, request.frozen)
        is_modified |= outcome.is_modified
        if outcome.is_modified:  # An error makes a forward pass raise, if a request gets that far.
            runner.model._weights_invalid_error = outcome.error or None  # noqa: SLF001
        if outcome.error:
            return Outcome(outcome.error, is_modified)
    if session := updater._session:  # noqa: SLF001
        updater._session = msgspec.structs.replace(session, loaded_weights=True)  # noqa: SLF001
    updater.record_weight_version_after_update(recv_req.weight_version)
    return Outcome(is_modified=True)


async def _update_engine(
    original: Callable[..., Any], manager: Any, obj: Any, *arguments: Any, **keywords: Any
) -> Any:
    if obj.handler != _HANDLER:
        return await original(manager, obj, *arguments, **keywords)
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

    try:
        await _update_when_idle(manager, obj)
    except Exception as error:
        failure = error if isinstance(error, UpdateError) else _STATE.make_error(error)
        return PluginWeightUpdateReqOutput(success=False, message=str(failure))
    return PluginWeightUpdateReqOutput(success=True, message="Success")


def _get_role(obj: Any) -> str:
    return "draft" if obj.selector == "draft" else "target"


async def _update_when_idle(manager: Any, obj: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    if (pp_size := get_parallel().pp_size) > 1:
        raise AllrailError(f"pp_size={pp_size}: SGLang reports the outcome of only one stage")
    request = parse_request(obj.payload)
    watcher = VersionWatcher(request, _STATE.revisions.get(_get_role(obj)))
    manager.auto_create_handle_loop()
    await asyncio.to_thread(watcher.wait_for_version)
    if obj.abort_all_requests:
        manager.abort_request(abort_all=True)
    async with manager.is_pause_cond:
        if manager.is_pause:  # Frozen requests hold the reader lock.
            await _load_version(manager, obj, request, watcher)
            return
    lock = manager.model_update_lock
    try:
        await asyncio.wait_for(lock.acquire_writer(), request.timeout)
    except TimeoutError:
        async with lock._cond:  # noqa: SLF001
            lock._cond.notify_all()  # A cancelled writer does not wake the readers.  # noqa: SLF001
        raise AllrailError(f"requests still ran after timeout={request.timeout:g} s") from None
    try:
        await _load_version(manager, obj, request, watcher)
    finally:
        await lock.release_writer()


async def _load_version(
    manager: Any, obj: Any, request: UpdateRequest, watcher: VersionWatcher
) -> None:
    with ExitStack() as lease:
        index = await asyncio.to_thread(lease.enter_context, watcher.lease_version())
        obj.payload = msgspec.to_builtins(msgspec.structs.replace(request, index=index))
        obj.weight_version = obj.weight_version or str(index.version)
        deadline = time.monotonic() + _IDLE_TIMEOUT
        while True:
            replies = await manager.plugin_weight_update_communicator(obj)
            outcomes = [msgspec.json.decode(each.message, type=Outcome) for each in replies]
            is_busy = any(each.error == STARTED_REQUESTS_MESSAGE for each in outcomes)
            if not is_busy or manager.is_pause or time.monotonic() > deadline:
                break
            await asyncio.sleep(_POLL_INTERVAL)
    _STATE.record_outcomes(_get_role(obj), index, outcomes)
    if manager.mm_processor is not None:
        manager.mm_processor.clear_preprocess_cache()
    manager._update_weight_version_if_provided(obj.weight_version)  # noqa: SLF001


async def _reject_unless_intact(original: Callable[..., Any], manager: Any, obj: Any) -> Any:
    """The hooked method is the first that a request calls once it holds the reader lock."""
    if message := _STATE.get_rejection_message():
        from fastapi import HTTPException  # type: ignore[import-not-found]

        raise HTTPException(503, message)
    return await original(manager, obj)


def get_hooks(config: Config) -> list[Hook]:
    return [
        Hook(f"{UPDATER}.plugin_weight_update", _update_schedulers, ["self", "recv_req"]),
        Hook(f"{_CONTROL}.plugin_weight_update", _update_engine, ["self", "obj"]),
        Hook(
            f"{_TOKENIZER_MANAGER}._validate_and_resolve_lora",
            _reject_unless_intact,
            ["self", "obj"],
        ),
    ]
