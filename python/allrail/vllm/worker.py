"""Hooks on a vLLM worker's methods, whichever class the worker has."""

from collections.abc import Callable
from typing import Any

from vllm.v1.worker.worker_base import WorkerWrapperBase

from allrail.engines.patching import wrap_function


def wrap_worker_method(name: str, wrapper: Callable[..., Any]) -> None:
    """vLLM calls each method through `WorkerWrapperBase`, which forwards those that it lacks."""

    def forward_call(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(owner.worker, name)(*arguments, **keywords)

    if not hasattr(WorkerWrapperBase, name):
        setattr(WorkerWrapperBase, name, forward_call)
    wrap_function(f"{WorkerWrapperBase.__module__}:WorkerWrapperBase.{name}", wrapper)
