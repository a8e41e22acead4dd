"""A torch collective as a sequence of native calls, which a signal handler cannot interrupt."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Tensors = list[Tensor]


class CallSequence:
    """Built on submission, so a collective's arguments are validated and its lists read then.

    Every call is implemented in C. `run` therefore executes no bytecode between the first call and
    the last, and Python runs signal handlers before or after the whole collective, as on gloo.
    """

    __slots__ = ("_calls", "_remaining", "_results", "_write_backs", "on_failure")

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []
        self._write_backs: list[Callable[[], object]] = []
        self._remaining = iter(self._calls)
        self._results: list[object] = []
        self.on_failure: Callable[[], object] | None = None

    def add(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        self._calls.append(partial(function, *arguments, **keywords))

    def add_write_back(self, destination: Tensor, source: Tensor) -> None:
        self._write_backs.append(partial(destination.copy_, source))

    def flatten_input(self, x: Tensor) -> Tensor:
        """Return a 1-D tensor that holds the values of `x` when the next added call runs."""
        if x.ndim == 1:
            return x
        return x.view(-1) if x.is_contiguous() else self.concatenate([x])

    def flatten_output(self, out: Tensor) -> Tensor:
        """Return a 1-D view of `out`, or a buffer that is copied to `out` after the last call."""
        if out.ndim == 1:
            return out
        return out.view(-1) if out.is_contiguous() else self.allocate_output_buffer([out])

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        buffer, views = _allocate_buffer(parts)
        for view, part in zip(views, parts, strict=True):
            self.add(view.copy_, part)
        return buffer

    def allocate_output_buffer(self, parts: Sequence[Tensor]) -> Tensor:
        """Return a 1-D buffer that is split and copied into `parts` after the last call."""
        buffer, views = _allocate_buffer(parts)
        for view, part in zip(views, parts, strict=True):
            self.add_write_back(part, view)
        return buffer

    def finalize(self) -> None:
        self._calls += self._write_backs

    def run(self) -> None:
        """Run the remaining calls. After they have all completed, `run` does nothing."""
        calls = map(operator.call, self._remaining)
        try:
            if len(self._calls) == 1:  # A single call is always a Group method.
                self._results.extend(calls)
            else:
                # Inference mode allows writes to inference tensors and leaves that require grad.
                with torch._C._InferenceMode(True):  # noqa: SLF001
                    self._results.extend(calls)
        except Exception:
            if self.on_failure and self.has_failed():
                self.on_failure()
            raise

    def has_failed(self) -> bool:
        """Whether a call raised. An exception from `run` may also come from a signal handler."""
        return len(self._results) + operator.length_hint(self._remaining) < len(self._calls)


def _allocate_buffer(parts: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
    """Return a 1-D buffer, and consecutive views of it with the shapes of `parts`."""
    counts = [part.numel() for part in parts]
    buffer = parts[0].new_empty(sum(counts))
    return buffer, [
        view if part.ndim == 1 else view.view(part.shape)
        for view, part in zip(buffer.split_with_sizes(counts), parts, strict=True)
    ]
