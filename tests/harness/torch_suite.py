"""Runs torch's own distributed_test from the installed wheel, and prints the outcomes as JSON.

Usage: python -m harness.torch_suite BACKEND [TEST...]

The suite is imported for gloo, so its decorators select the tests that run on gloo. Ranks are
forked from this process, because importing torch for each would take an hour in all.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import unittest
from multiprocessing.connection import wait

WORLD_SIZE = 4
TIMEOUT_SECONDS = 120

os.environ.update(
    BACKEND="gloo",
    WORLD_SIZE=str(WORLD_SIZE),
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
)

from torch.testing._internal import common_distributed  # noqa: E402

# These tests are reserved for 8 ranks, but only use a subgroup of ranks 1 and 2.
common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test  # noqa: E402

import allrail.torch  # noqa: E402, F401

SKIP_EXIT_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


class BackendName(str):
    """Also equals "gloo", because some tests only have branches for the built-in backends."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def run_rank(rank, name, store_path, error_pipe):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.alarm(TIMEOUT_SECONDS)
    Suite._run(rank, name, store_path, error_pipe)


def run_test(name):
    """Return "passed", "skipped", or a description of the failure."""
    test = getattr(Suite, name)
    if getattr(test, "__unittest_skip__", False) or getattr(test, "_skipped_reason", None):
        return "skipped"
    context = multiprocessing.get_context("fork")
    common_distributed.initialize_temp_directories()
    error_reader, error_writer = context.Pipe()
    with tempfile.TemporaryDirectory() as directory, error_reader, error_writer:
        processes = [
            context.Process(target=run_rank, args=(rank, name, f"{directory}/store", error_writer))
            for rank in range(WORLD_SIZE)
        ]
        for process in processes:
            process.start()
        exit_code, running = 0, {process.sentinel: process for process in processes}
        while running and not exit_code:
            process = running.pop(wait(running)[0])
            process.join()
            exit_code = process.exitcode
        for process in running.values():
            process.kill()
            process.join()
        error = error_reader.recv() if error_reader.poll() else f"exit code {exit_code}"
    common_distributed.cleanup_temp_dir()
    if exit_code == 0:
        return "passed"
    return "skipped" if exit_code in SKIP_EXIT_CODES else error


if __name__ == "__main__":
    distributed_test.BACKEND = BackendName(sys.argv[1])
    names = sys.argv[2:] or unittest.defaultTestLoader.getTestCaseNames(Suite)
    print(json.dumps({name: run_test(name) for name in names}))
