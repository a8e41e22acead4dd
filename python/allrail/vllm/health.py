"""Makes a failed group fail the current step, the worker and therefore the engine."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput

from allrail.engines.groups import check_all_groups
from allrail.engines.patching import wrap_function
from allrail.vllm.worker import wrap_worker_method

_EXECUTE_RPC = "vllm.v1.executor.multiproc_executor:WorkerProc._execute_worker_rpc"
HOOK_POINTS = {
    "vllm.v1.worker.worker_base:WorkerWrapperBase.execute_model": ["self"],
    "vllm.v1.worker.worker_base:WorkerBase.sample_tokens": ["self"],
    "vllm.v1.outputs:AsyncModelRunnerOutput.get_output": ["self"],
    _EXECUTE_RPC: ["self", "rpc_request"],
}


def install_hooks() -> None:
    for name in ("execute_model", "sample_tokens", "execute_dummy_batch", "check_health"):
        wrap_worker_method(name, _call_and_check)
    # vLLM only logs an error on a rank that sends no RPC reply, such as an early pipeline stage.
    # An exception from this wrapper terminates the worker, and vLLM then stops the engine.
    wrap_function(_EXECUTE_RPC, _call_and_check)


def _call_and_check(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A kernel cannot raise, so check the groups once the step's output is on the host."""
    output = original(*arguments, **keywords)
    check_all_groups()
    if isinstance(output, AsyncModelRunnerOutput):
        output.__class__ = _make_checking_subclass(output.__class__)
    return output


@functools.cache
def _make_checking_subclass(cls: Any) -> type:
    def get_output(output: Any) -> Any:
        return _call_and_check(cls.get_output, output)

    return type(cls.__name__, (cls,), {"get_output": get_output, "__slots__": ()})
