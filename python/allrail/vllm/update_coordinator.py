"""Keeps vLLM's requests and weight updates apart, in the engine core.

An update waits for its version while the engine serves. It then holds new requests back, lets the
accepted ones finish, clears the prefix cache, loads the version, and releases the held requests.
"""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreRequestType, FinishReason
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.request import RequestStatus

from allrail.engines.patching import wrap_function
from allrail.engines.updates.index import VersionIndex
from allrail.engines.updates.request import (
    UpdateError,
    UpdateRequest,
    describe_error,
    parse_request,
)
from allrail.engines.updates.state import STARTED_REQUESTS_MESSAGE, WeightState
from allrail.engines.updates.versions import VersionWatcher
from allrail.engines.updates.worker import Outcome
from allrail.errors import AllrailError
from allrail.vllm.weight_transfer import AllrailTransferEngine, update_worker

_CORE = "vllm.v1.engine.core:EngineCore"
HOOK_POINTS = {
    f"{_CORE}.collective_rpc": ["self", "method", "timeout", "args", "kwargs"],
    f"{_CORE}.add_request": ["self", "request"],
    f"{_CORE}._reset_caches": ["self", "reset_running_requests", "reset_connector"],
    f"{_CORE}Proc._handle_client_request": ["self", "request_type", "request"],
    f"{_CORE}Proc._send_finish_outputs_to_client": ["self", "req_ids", "client_index"],
    f"{_CORE}Proc.pause_scheduler": ["self", "mode", "clear_cache"],
}
_SESSION_ROLES = {
    "start_weight_update": "target",
    "start_draft_weight_update": "draft",
    "finish_weight_update": "target",
}
_CALLBACK = object()  # An input type whose payload is a function to run between two steps.
_POLL_INTERVAL = 0.02


def install_hooks() -> None:
    WeightTransferEngineFactory.register_engine("allrail", AllrailTransferEngine)
    wrap_function(f"{_CORE}.collective_rpc", _route_rpc)
    wrap_function(f"{_CORE}.add_request", _add_unless_rejected)
    wrap_function(f"{_CORE}Proc._handle_client_request", _handle_unless_held)


def _route_rpc(
    original: Callable[..., Any],
    core: Any,
    method: Any,
    timeout: Any = None,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    coordinator = _get_coordinator(core)
    if coordinator and method in _SESSION_ROLES:
        coordinator.role = _SESSION_ROLES[method]
        return []
    if coordinator and method == "update_weights":
        return coordinator.start_update(args[0] if args else kwargs["update_info"])
    return original(core, method, timeout, args, kwargs)


def _add_unless_rejected(
    original: Callable[..., None], core: Any, request: Any, *arguments: Any, **keywords: Any
) -> None:
    coordinator = _get_coordinator(core)
    if not (coordinator and coordinator.reject_if_not_intact(request)):
        original(core, request, *arguments, **keywords)


def _handle_unless_held(
    original: Callable[..., None], core: Any, request_type: Any, request: Any
) -> None:
    coordinator = _get_coordinator(core)
    if request_type is _CALLBACK:
        request()
    elif not (coordinator and coordinator.hold_input(request_type, request)):
        original(core, request_type, request)


def _get_coordinator(core: Any) -> "_Coordinator | None":
    """Returns None unless allrail is the engine's weight transfer backend."""
    if not hasattr(core, "allrail_coordinator"):
        backend = getattr(core.vllm_config.weight_transfer_config, "backend", None)
        core.allrail_coordinator = _Coordinator(core) if backend == "allrail" else None
    coordinator: _Coordinator | None = core.allrail_coordinator
    return coordinator


def _complete_future(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        result = function()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)


class _Coordinator:
    """Only `_run_update` and its waits run on another thread than the core's."""

    def __init__(self, core: Any) -> None:
        self.role = "target"  # The model of the open session.
        self._core = core
        self._has_loop = isinstance(core, EngineCoreProc)  # Otherwise the caller steps the core.
        self._state = WeightState()
        self._held_inputs: list[tuple[Any, Any]] | None = None
        self._update_lock = threading.Lock()

    def hold_input(self, request_type: Any, payload: Any) -> bool:
        """An abort is handled now and again later, when it may apply to a held request."""
        if self._held_inputs is None:
            return False
        is_new_request = request_type == EngineCoreRequestType.ADD and not (
            self._core.scheduler.has_request(payload[0].request_id)
        )
        if is_new_request or request_type == EngineCoreRequestType.ABORT:
            self._held_inputs.append((request_type, payload))
        return bool(is_new_request)

    def reject_if_not_intact(self, request: Any) -> bool:
        if not (message := self._state.get_rejection_message()) or request.abort_immediately:
            return False
        if not self._has_loop:
            raise AllrailError(message)
        error = RequestError(code="engine_paused", message=message, retryable=True)
        self._core._send_finish_outputs_to_client(  # noqa: SLF001
            [request.request_id], request.client_index, FinishReason.ERROR, error
        )
        return True

    def start_update(self, update_info: object) -> Any:
        run_update = functools.partial(self._run_update, update_info, self.role)
        if not self._has_loop:
            return run_update()
        future: Future[Any] = Future()
        threading.Thread(
            target=_complete_future, args=(future, run_update), name="allrail-update", daemon=True
        ).start()
        return future

    def _run_on_core[T](self, function: Callable[[], T]) -> T:
        if not self._has_loop:
            return function()
        future: Future[T] = Future()
        callback = functools.partial(_complete_future, future, function)
        self._core.input_queue.put_nowait((_CALLBACK, callback))
        return future.result()

    def _run_update(self, update_info: object, role: str) -> list[None]:
        try:
            request = parse_request(update_info)
            watcher = VersionWatcher(request, self._state.revisions.get(role))
            watcher.wait_for_version()
            with self._update_lock:
                self._update_when_idle(request, watcher, role)
        except UpdateError:
            raise
        except Exception as error:
            raise self._state.make_error(error) from None
        return []

    def _update_when_idle(self, request: UpdateRequest, watcher: VersionWatcher, role: str) -> None:
        core, deadline = self._core, time.monotonic() + request.timeout
        self._run_on_core(lambda: setattr(self, "_held_inputs", []))
        has_paused = False
        try:
            while self._run_on_core(self._has_requests_to_drain):
                if time.monotonic() > deadline:
                    raise AllrailError(f"requests still ran after timeout={request.timeout:g} s")
                time.sleep(_POLL_INTERVAL)
            # The pause also waits for the batches in flight, and for the other data-parallel ranks.
            has_paused = self._has_loop and not self._run_on_core(core.is_scheduler_paused)
            if has_paused and (
                pause := self._run_on_core(lambda: core.pause_scheduler("wait", False))
            ):
                pause.result(request.timeout)
            with watcher.lease_version() as index:
                self._run_on_core(lambda: self._load_version(request, index, role))
        finally:
            self._run_on_core(lambda: self._release_inputs(resumes=has_paused))

    def _list_unfinished_requests(self) -> list[Any]:
        return [each for each in self._core.scheduler.requests.values() if not each.is_finished()]

    def _has_requests_to_drain(self) -> bool:
        return self._has_loop and bool(self._core.scheduler.has_unfinished_requests())

    def _load_version(self, request: UpdateRequest, index: VersionIndex, role: str) -> None:
        core, unfinished = self._core, self._list_unfinished_requests()
        if any(each.num_computed_tokens or each.num_output_tokens for each in unfinished):
            raise AllrailError(STARTED_REQUESTS_MESSAGE)
        if "weights" in core.model_executor.sleeping_tags:
            raise AllrailError("the engine's weights are asleep. Call wake_up(['weights']) first")
        core._reset_caches(reset_running_requests=False, reset_mm_cache=False)  # noqa: SLF001
        update_info = msgspec.to_builtins(msgspec.structs.replace(request, index=index))
        try:
            arguments = update_info, role == "draft"
            outcomes = core.model_executor.collective_rpc(update_worker, args=arguments)
        except Exception as error:
            outcomes = [Outcome(describe_error(error), is_modified=True)]
        try:
            self._state.record_outcomes(role, index, outcomes)
        finally:
            for queued in [each for each in unfinished if self._state.get_rejection_message()]:
                core.scheduler.finish_requests(queued.request_id, RequestStatus.FINISHED_ABORTED)
                self.reject_if_not_intact(queued)
        if role == "target":
            core.set_weight_version(str(index.version))

    def _release_inputs(self, *, resumes: bool) -> None:
        held_inputs, self._held_inputs = self._held_inputs or [], None
        try:
            if resumes:
                self._core.resume_scheduler()
        finally:
            for request_type, payload in held_inputs:
                self._core._handle_client_request(request_type, payload)  # noqa: SLF001
