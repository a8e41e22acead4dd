"""Allocates the arrays of checked calls and runs the calls, on the CPU or on a GPU."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import numpy as np

from allrail.errors import ConfigError
from allrail.gpu import open_device

Array = np.ndarray[Any, Any]
Call = Callable[[], object]


class CpuBackend:
    uses_graphs = False  # Whether `make_runner` captures a graph. Only a GPU backend can.

    def allocate_array(self, count: int, dtype: np.dtype[Any]) -> Any:
        return np.zeros(count, dtype)

    def write_array(self, array: Any, values: Array) -> None:
        array[:] = values

    def read_array(self, array: Any, dtype: np.dtype[Any]) -> Array:
        return np.asarray(array)

    def make_runner(self, call: Call, min_count: int) -> tuple[Call, int]:
        """Return a blocking function that runs `call` at least `min_count` times, and the count."""

        def run() -> None:
            for _ in range(min_count):
                call()

        return run, min_count

    def release_runners(self) -> None:
        """Free the resources of the functions that `make_runner` has returned."""


class CudaBackend(CpuBackend):
    """Launches none of torch's kernels: loading one would wait for a rank in another thread."""

    _MAX_CALLS_PER_GRAPH = 100  # About as many as in one decode step.
    # torch's graphs share state, so ranks that are threads create and destroy them one at a time.
    _graph_lock = threading.Lock()

    def __init__(self, device: str, *, graph: bool) -> None:
        import torch

        self._torch = torch
        self._device = device
        self.uses_graphs = graph
        self._graphs: list[Any] = []
        torch.cuda.set_device(device)
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)

    def allocate_array(self, count: int, dtype: np.dtype[Any]) -> Any:
        return self._torch.empty(count, dtype=getattr(self._torch, dtype.name), device=self._device)

    def write_array(self, array: Any, values: Array) -> None:
        array.view(self._torch.uint8).copy_(self._torch.from_numpy(values.view(np.uint8)))

    def read_array(self, array: Any, dtype: np.dtype[Any]) -> Array:
        return np.asarray(array.view(self._torch.uint8).cpu()).view(dtype)

    def make_runner(self, call: Call, min_count: int) -> tuple[Call, int]:
        batch_size = min(min_count, self._MAX_CALLS_PER_GRAPH) if self.uses_graphs else 1
        if self.uses_graphs:
            with self._graph_lock:
                self._graphs.append(self._torch.cuda.CUDAGraph())
                self._graphs[-1].capture_begin(capture_error_mode="thread_local")
                super().make_runner(call, batch_size)[0]()
                self._graphs[-1].capture_end()
            call = partial(self._replay_graph, len(self._graphs) - 1)
        enqueue, batch_count = super().make_runner(call, -(-min_count // batch_size))

        def run() -> None:
            enqueue()
            self._stream.synchronize()

        return run, batch_count * batch_size

    def _replay_graph(self, index: int) -> None:
        self._graphs[index].replay()

    def release_runners(self) -> None:
        with self._graph_lock:
            self._graphs.clear()


def count_gpus(device: str) -> int:
    """Return the number of GPUs that torch can use. Raise a UsageError if there is none."""
    try:
        # Opening a GPU creates a context on it, so that is done only to explain a failure.
        import torch

        if torch.cuda.is_available():
            return int(torch.cuda.device_count())
        open_device(device)
    except ConfigError as error:
        raise click.UsageError(str(error)) from None
    except ImportError:
        raise click.UsageError("--device cuda requires torch. Install it") from None
    raise click.UsageError(f"torch {torch.__version__} cannot use the GPU. Install a CUDA build")
