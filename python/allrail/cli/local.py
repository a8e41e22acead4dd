"""Runs the ranks of a group on this host, without torch."""

import multiprocessing
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from allrail.startup.bootstrap import Exchange

RankFunction = Callable[[int, int, Exchange], int]


def _run_rank_process(run: RankFunction, rank: int, size: int, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports Ctrl-C.

    def exchange(payload: bytes) -> list[bytes]:
        parent.send_bytes(payload)
        return [parent.recv_bytes() for _ in range(size)]

    raise SystemExit(run(rank, size, exchange))


def run_threads(size: int, run: RankFunction) -> int:
    """Like `run_processes`, for ranks that share a GPU, which time-slices between processes."""
    barrier = threading.Barrier(size)
    payloads, exit_codes = [b""] * size, [1] * size

    def run_rank_thread(rank: int) -> None:
        def exchange(payload: bytes) -> list[bytes]:
            barrier.wait()  # All ranks have read the previous round.
            payloads[rank] = payload
            barrier.wait()
            return list(payloads)

        try:
            exit_codes[rank] = run(rank, size, exchange)
        finally:
            # After a success, other ranks may still be returning from the last exchange.
            if exit_codes[rank]:
                barrier.abort()

    threads = [
        threading.Thread(target=run_rank_thread, args=(rank,), daemon=True) for rank in range(size)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return int(any(exit_codes))


def run_processes(size: int, run: RankFunction) -> int:
    """Call run(rank, size, exchange) in `size` processes. Return 0 if all return 0."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for rank in range(size):
        parent_end, child_end = context.Pipe()
        process = context.Process(
            target=_run_rank_process, args=(run, rank, size, child_end), daemon=True
        )
        process.start()
        child_end.close()
        pipes.append(parent_end)
        processes.append(process)
    try:
        while True:
            payloads = [pipe.recv_bytes() for pipe in pipes]
            for pipe in pipes:
                for payload in payloads:
                    pipe.send_bytes(payload)
    except (EOFError, ConnectionError):
        # A rank has exited. Closing the pipes unblocks ranks that wait in an exchange.
        for pipe in pipes:
            pipe.close()
    for process in processes:
        process.join()
    return int(any(process.exitcode for process in processes))
