"""Collectives that run on a background thread of a worker while a test injects faults."""

import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from harness import cuda

SIZES = (1, 2048, 77, 15_000, 0, 300_001, 5, 640)
_PF_EXITING = 4  # In the flags of /proc/*/stat. Set before pthread_join returns.


def _read_thread_states():
    """Return the scheduler state of each thread, by id, except those that are exiting."""
    states = {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            state, *fields = (task / "stat").read_text().rpartition(")")[2].split()
            if not int(fields[5]) & _PF_EXITING:
                states[int(task.name)] = state
    return states


def count_resources():
    """Return the counts of file descriptors, threads and arenas (MADV_DONTFORK mappings)."""
    deadline = time.monotonic() + 0.5
    while True:
        states = _read_thread_states()
        del states[threading.get_native_id()]
        # A runnable thread may be a detached one that is about to exit.
        if set(states.values()) <= {"S"} or time.monotonic() > deadline:
            break
        time.sleep(0.002)
    descriptor_count = len(list(Path("/proc/self/fd").iterdir()))
    return descriptor_count, len(states) + 1, Path("/proc/self/smaps").read_text().count(" dc ")


class CollectiveLoad(threading.Thread):
    """Runs and verifies collectives with changing inputs, until any rank sets `stopping`."""

    def __init__(self, group, sizes):
        super().__init__(daemon=True)
        self.group = group
        self.sizes = sizes
        self.stopping = False
        self.call_count = 0
        self.max_call_seconds = 0  # Other threads may reset it.
        self.error = None
        self.start()

    def run(self):
        try:
            self._run_calls()
        except Exception as error:
            self.error = error

    def _time_call(self, call, *arguments):
        start_time = time.perf_counter()
        result = call(*arguments)
        self.max_call_seconds = max(self.max_call_seconds, time.perf_counter() - start_time)
        return result

    def _run_calls(self):
        group, rank, size = self.group, self.group.rank, self.group.size
        pattern = np.arange(max(self.sizes), dtype=np.uint32) * np.uint32(2654435761)
        while not self._time_call(group.all_reduce, np.array(int(self.stopping))):
            for count in self.sizes:
                self.call_count += 1
                base = pattern[:count] + np.uint32(self.call_count)
                x = base * np.uint32(2 * rank + 1)
                if self.call_count % 7 == 0:
                    expected = np.concatenate(
                        [base * np.uint32(2 * sender + 1) for sender in range(size)]
                    )
                    result = self._time_call(group.all_gather, x)
                elif self.call_count % 11 == 0 and rank < 2:
                    expected, result = base, x
                    self._time_call(group.recv if rank else group.send, x, 1 - rank)
                elif self.call_count % 11 == 0:
                    continue
                else:
                    expected = base * np.uint32(size * size)
                    result = self._time_call(group.all_reduce, x)
                assert np.array_equal(result, expected), f"wrong values in call {self.call_count}"


class GraphReplayLoad(CollectiveLoad):
    """Replays one GPU graph of all-reduces with changing inputs."""

    def _run_calls(self):
        group, rank, size = self.group.native, self.group.rank, self.group.size
        tensors = [cuda.Tensor(np.zeros(count, np.float32)) for count in self.sizes]
        replay = cuda.capture_graph(lambda: [group.all_reduce(x) for x in tensors])
        while not group.all_reduce(np.array(int(self.stopping))):
            self.call_count += len(tensors)
            bases = [(np.arange(count) + self.call_count) % 4093 for count in self.sizes]
            for x, base in zip(tensors, bases, strict=True):
                x.set(base * (2 * rank + 1))
            replay()
            for x, base in zip(tensors, bases, strict=True):
                x.get()
                group.check()
                assert np.array_equal(x.array, base * size * size), (
                    f"wrong values in call {self.call_count}"
                )


def start_replays(ctx, sizes=SIZES):
    ctx.load = GraphReplayLoad(ctx.group, sizes)


def start_collectives(ctx, sizes=SIZES):
    ctx.load = CollectiveLoad(ctx.group, sizes)


def wait_for_progress(ctx):
    """Wait until the load has completed one more call of every size."""
    target_count = ctx.load.call_count + len(ctx.load.sizes) + 1
    ctx.wait_until(lambda: ctx.load.call_count >= target_count or ctx.load.error)
    if ctx.load.error:
        raise ctx.load.error


def stop_collectives(ctx):
    """Stop the load and return its call count, or raise its error."""
    ctx.load.stopping = True
    ctx.load.join()
    if ctx.load.error:
        raise ctx.load.error
    return ctx.load.call_count


def wait_for_error(ctx):
    ctx.load.join()
    return ctx.load.error


def wait_for_link_states(ctx, states):
    """Wait until the links have `states`, keyed by rail name, and the load makes progress."""
    ctx.wait_until(lambda: ctx.get_link_field("state").items() >= states.items() or ctx.load.error)
    wait_for_progress(ctx)
