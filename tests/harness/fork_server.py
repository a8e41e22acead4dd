"""Starts programs by forking a process that has imported their modules, which takes seconds."""

import atexit
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from setproctitle import getproctitle

# The program sees the directory that this variable names as empty.
HIDDEN_DIRECTORY_VARIABLE = "HARNESS_HIDDEN_DIRECTORY"


def enter_namespace(namespace):
    """Move the calling thread into the network namespace named `namespace`."""
    descriptor = os.open(f"/run/netns/{namespace}", os.O_RDONLY)
    os.setns(descriptor, os.CLONE_NEWNET)
    os.close(descriptor)


def kill_process_group(pid):
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


class ForkServer:
    """Imports `module_names` under `environment`, without a network.

    When the test process exits, for any reason, the server kills the programs that it started.
    """

    def __init__(self, module_names, environment):
        client, server = socket.socketpair()
        with server:
            self._process = subprocess.Popen(
                ["unshare", "--net", sys.executable, "-m", __name__, *module_names],
                env=environment,
                stdin=server,
                start_new_session=True,
            )
        self._connection = Connection(client.detach())
        self._lock = threading.Lock()
        atexit.register(self.close)

    def start_program(self, arguments, environment, namespace, log_path, use_exec):
        """Run `python -m *arguments` in a new process group, and return its process id.

        With `use_exec`, the program runs in a new interpreter and imports everything itself.
        """
        return self._send_request((arguments, environment, namespace, log_path, use_exec))

    def get_exit_code(self, pid):
        """Return None while the program is running."""
        return self._send_request(pid)

    def close(self):
        self._connection.close()
        self._process.wait()

    def _send_request(self, request):
        with self._lock:
            self._connection.send(request)
            return self._connection.recv()


def serve_requests(connection):
    """Return a start request in each forked child, and None in the server when it should exit."""
    exit_codes = {}
    with suppress(EOFError, ConnectionError):
        while True:
            if isinstance(request := connection.recv(), int):
                if exit_codes[request] is None and (child := os.waitpid(request, os.WNOHANG))[0]:
                    exit_codes[request] = os.waitstatus_to_exitcode(child[1])
                connection.send(exit_codes[request])
            elif pid := os.fork():
                with suppress(PermissionError):  # The child has already called exec.
                    os.setpgid(pid, pid)
                exit_codes[pid] = None
                connection.send(pid)
            else:
                os.setpgid(0, 0)
                return request
    for pid, exit_code in exit_codes.items():
        if exit_code is None:
            kill_process_group(pid)
    return None


def run_program(arguments, environment, namespace, log_path, use_exec):
    enter_namespace(namespace)
    if hidden_directory := environment.get(HIDDEN_DIRECTORY_VARIABLE):
        os.unshare(os.CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "empty", hidden_directory], check=True)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    if use_exec:
        os.execve(sys.executable, [sys.executable, "-m", *arguments], environment)
    os.environ.update(environment)
    sys.argv = list(arguments)
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def main():
    getproctitle()  # The engines can set their titles only if this precedes changes to `environ`.
    with Connection(os.dup(0)) as connection:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        gc.disable()
        for name in sys.argv[1:]:
            importlib.import_module(name)
        gc.freeze()  # Otherwise each collection in a child would copy the shared pages.
        gc.enable()
        request = serve_requests(connection)
    if request is None:
        os._exit(0)
    run_program(*request)


if __name__ == "__main__":
    main()
