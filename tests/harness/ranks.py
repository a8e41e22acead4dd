"""Runs functions on the worker process of each rank, and relays exchanges between ranks."""

import ctypes
import multiprocessing
import os
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

import cloudpickle

from harness import worker

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(worker.PRELOADED_MODULES)


@dataclass
class WorkerExit(Exception):
    code: int | None = None


def _run_worker(connection, namespace):
    if namespace:
        descriptor = os.open(f"/run/netns/{namespace}", os.O_RDONLY)
        assert ctypes.CDLL(None).setns(descriptor, 0) == 0
        os.close(descriptor)
    worker.serve_calls(connection)


class Ranks:
    call_timeout = 120  # Seconds.

    def __init__(self, connections):
        self.connections = connections
        self.size = len(connections)
        self.exited = {}

    def try_run(self, function, *arguments, on=None):
        """Call `function(ctx, *arguments)` on the ranks in `on`, by default all that are alive.

        Return each rank's result, or the exception that it raised.
        """
        ranks = [rank for rank in range(self.size) if rank not in self.exited] if on is None else on
        pickled_call = cloudpickle.dumps((function, arguments))
        for rank in ranks:
            self.connections[rank].send((rank, self.size, self.call_timeout, pickled_call))
        results, payloads = {}, {}
        while len(results) < len(ranks):
            pending = {self.connections[rank]: rank for rank in ranks if rank not in results}
            ready = wait(pending, self.call_timeout + 60)
            assert ready, f"ranks {list(pending.values())} did not respond"
            for connection in ready:
                rank = pending[connection]
                kind, value = self._receive_message(rank)
                (payloads if kind == "exchange" else results)[rank] = value
            if payloads and len(payloads.keys() | results.keys()) == len(ranks):
                for rank in payloads.keys() - results.keys():
                    self.connections[rank].send(
                        None if results else [payloads[sender] for sender in ranks]
                    )
                payloads.clear()
        return [results[rank] for rank in ranks]

    def _receive_message(self, rank):
        try:
            kind, value = self.connections[rank].recv()
        except (EOFError, ConnectionError):
            kind, value = "exit", self.wait_for_exit(rank)
        if kind == "exit":
            value = self.exited[rank] = WorkerExit(value)
        return kind, value

    def respawn_worker(self, rank):
        """Replace a worker that has exited. A lab VM forks the new one by itself."""
        del self.exited[rank]

    def wait_for_exit(self, rank):
        raise AssertionError(f"the VM of rank {rank} has stopped")

    def run(self, function, *arguments, on=None):
        """Like `try_run`, but raise the first rank's exception instead of returning it."""
        results = self.try_run(function, *arguments, on=on)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    def start_group(self, overrides=None, **settings):
        """Start a group and return each rank's stats. `overrides` maps ranks to extra settings."""
        return self.run(_start_group, settings, overrides or {})

    def expect_startup_errors(self, overrides=None, **settings):
        """Like `start_group`, but expect a StartupError on every rank and return the errors."""
        errors = self.try_run(_start_group, settings, overrides or {})
        assert [type(error).__name__ for error in errors] == ["StartupError"] * self.size, errors
        return errors

    def get_stats(self):
        return self.run(lambda ctx: ctx.group.stats())

    def get_logs(self, substring="", on=None):
        """Return each rank's log messages, after waiting until they contain `substring`."""
        self.run(lambda ctx: ctx.wait_until(lambda: substring in str(ctx.log_messages)), on=on)
        return self.run(lambda ctx: ctx.log_messages, on=on)

    def close(self):
        """Stop the workers."""
        alive = [rank for rank in range(self.size) if rank not in self.exited]
        for rank in alive:
            with suppress(ConnectionError):
                self.connections[rank].send(None)
        for rank in alive:
            while self._receive_message(rank)[0] != "exit":
                pass

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def _start_group(ctx, settings, overrides):
    return ctx.start_group(**settings | overrides.get(ctx.rank, {})).stats()


class LocalRanks(Ranks):
    """One process for each entry of `namespaces`: a network namespace's name, or None."""

    def __init__(self, namespaces):
        super().__init__([None] * len(namespaces))
        self._namespaces = namespaces
        self.processes = [None] * self.size
        for rank in range(self.size):
            self._spawn_worker(rank)

    def _spawn_worker(self, rank):
        self.connections[rank], worker_end = _CONTEXT.Pipe()
        arguments = worker_end, self._namespaces[rank]
        self.processes[rank] = _CONTEXT.Process(target=_run_worker, args=arguments, daemon=True)
        self.processes[rank].start()
        worker_end.close()

    def respawn_worker(self, rank):
        super().respawn_worker(rank)
        self.connections[rank].close()
        self._spawn_worker(rank)

    def wait_for_exit(self, rank):
        self.processes[rank].join()
        return self.processes[rank].exitcode

    def close(self):
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.kill()
            process.join()
            connection.close()


def spawn_local_ranks(size):
    return LocalRanks([None] * size)
