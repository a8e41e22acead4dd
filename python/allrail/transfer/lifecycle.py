"""Locking and closing of transfers that is safe in signal handlers and forked children."""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Self

from allrail.errors import AllrailError, check_positive_number

DEFAULT_DRAIN_TIMEOUT = 10.0
_MAX_DURATION = 1e9  # Seconds. Native clocks count nanoseconds in 64 bits.
_LOCKS: set[weakref.ref[Any]] = set()


def validate_duration(name: str, seconds: object) -> float:
    return min(check_positive_number(name, seconds), _MAX_DURATION)


def make_lock() -> "threading.RLock":
    """Every lock that a public method takes must come from here. See `closing_method`."""
    lock = threading.RLock()
    _LOCKS.add(weakref.ref(lock, _LOCKS.discard))
    return lock


def _holds_any_lock() -> bool:
    return any((lock := reference()) and lock._is_owned() for reference in tuple(_LOCKS))  # noqa: SLF001


class ProcessLocal:
    """An object whose threads and connections belong to the process that created it."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def check_process(self) -> None:
        if self.is_inherited():
            raise AllrailError(f"this {type(self).__name__} belongs to the parent process")


class Closeable(ProcessLocal):
    """A context manager that calls `close` on exit."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        self.close()


class Drainable(Closeable):
    """Waits for active readers on exit, except after Ctrl-C."""

    def close(self, *, drain: float = DEFAULT_DRAIN_TIMEOUT) -> None:
        raise NotImplementedError

    def __exit__(self, exception_type: object, *details: object) -> None:
        self.close(drain=0.0 if exception_type is KeyboardInterrupt else DEFAULT_DRAIN_TIMEOUT)


def closing_method[Owner: ProcessLocal, **P](
    method: Callable[Concatenate[Owner, P], None],
) -> Callable[Concatenate[Owner, P], None]:
    """Does nothing in a forked child, which has none of the threads that `method` waits for.

    A signal handler can run while its thread holds a lock that those threads need. `method` then
    runs on a new thread, which proceeds as soon as the handler returns.
    """

    @functools.wraps(method)
    def call(self: Owner, /, *arguments: P.args, **keywords: P.kwargs) -> None:
        if self.is_inherited():
            return
        bound = functools.partial(method, self, *arguments, **keywords)
        if _holds_any_lock():
            threading.Thread(target=bound, name="allrail-close", daemon=False).start()
        else:
            bound()

    return call


def append_result[A, R](
    results: list[R] | deque[R], function: Callable[[A], R], argument: A
) -> None:
    """Calls a native `function`. No signal handler can run before its result is in `results`."""
    results.extend(map(function, [argument]))


def run_in_threads(name: str, functions: Iterable[Callable[[], object]]) -> None:
    """Waits for all. A signal handler can interrupt this wait, unlike a native blocking call."""
    threads = [threading.Thread(target=each, name=name, daemon=True) for each in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@contextmanager
def running_thread(name: str, run: Callable[[threading.Event], None]) -> Iterator[None]:
    """Calls run(stop_event) on a thread. Leaving the block sets the event and joins the thread."""
    stop_event = threading.Event()
    thread = threading.Thread(target=run, args=[stop_event], name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
