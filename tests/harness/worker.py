"""The worker process that runs a test's functions. As a program, it runs inside a lab VM."""

import importlib
import logging
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection

import cloudpickle

import allrail
from harness import cuda
from harness.shell import run_command

# Imported once, before workers are forked, because each import takes seconds under QEMU.
PRELOADED_MODULES = [
    "allrail.cli",
    "click.testing",
    "concurrent.futures.thread",
    "ctypes",
    "harness.churn",
    "harness.lab",
    "harness.load",
    "harness.reference",
    "harness.weights",
    "ml_dtypes",
    "numpy.random",
    "numpy.testing",
    "pytest",
]


class RankContext(logging.Handler):
    """The first argument of every function run on a rank. Its attributes persist between calls."""

    def __init__(self, connection):
        super().__init__()
        self.connection = connection
        self.rank = self.size = self.group = None
        self.log_messages = []

    def emit(self, record):
        self.log_messages.append(record.getMessage())

    def exchange(self, payload):
        """All-gather `payload` through the test process."""
        self.connection.send(("exchange", payload))
        if (replies := self.connection.recv()) is None:
            raise EOFError("another rank returned or exited without joining the exchange")
        return replies

    def barrier(self):
        """A barrier that does not use the group."""
        self.exchange(None)

    def start_group(self, gpu=None, **settings):
        """Start `self.group` and return it.

        `gpu` is "emulated" or "real". The group then copies NumPy arrays to the GPU for each call.
        """
        self.group = allrail.Group(
            self.rank,
            self.size,
            self.exchange,
            config=allrail.Config(**settings),
            device=gpu and cuda.select_runtime(gpu),
        )
        if gpu:
            self.group = cuda.NumpyGpuGroup(self.group)
        return self.group

    def wait_until(self, predicate, timeout=30):
        deadline = time.monotonic() + timeout
        while not predicate():
            assert time.monotonic() < deadline, (
                f"condition not met within {timeout} s",
                self.log_messages,
                self.group and self.group.stats()["links"],
            )
            time.sleep(0.01)

    def get_link_field(self, field):
        """Return `field` of each link's statistics, keyed by device or interface name."""
        return {link["rail"]: link[field] for link in self.group.stats()["links"]}

    @staticmethod
    def run_shell(script):
        return run_command(["bash", "-ec", script])


def find_setting_variables():
    """Return the names of the environment variables that could change allrail's settings."""
    return [name for name in os.environ if name.startswith(("ALLRAIL_", "NCCL_", "B12X_"))]


def serve_calls(connection):
    for name in find_setting_variables():
        del os.environ[name]
    ctx = RankContext(connection)
    logging.getLogger("allrail").addHandler(ctx)
    while request := connection.recv():
        ctx.rank, ctx.size, timeout, pickled_call = request
        signal.alarm(timeout)  # SIGALRM kills a hung worker, which fails the test.
        try:
            function, arguments = cloudpickle.loads(pickled_call)
            reply = ("result", function(ctx, *arguments))
        except BaseException as error:
            error.add_note(f"On rank {ctx.rank}:\n{traceback.format_exc()}")
            reply = ("result", error.with_traceback(None))
        signal.alarm(0)
        connection.send(reply)
    if ctx.group:
        ctx.group.close()


def serve_serial_port(path, preloaded_modules):
    """Fork one worker after another, each serving calls on the VM's serial port at `path`."""
    for module in preloaded_modules:
        importlib.import_module(module)
    connection = Connection(os.open(path, os.O_RDWR))
    while True:
        if (pid := os.fork()) == 0:
            try:
                serve_calls(connection)
            finally:
                os._exit(0)
        connection.send(("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


if __name__ == "__main__":
    serve_serial_port(sys.argv[-1], sys.argv[1:-1])
