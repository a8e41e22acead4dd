"""Test ranks that are forked from the process that has imported SGLang."""

import sys
import tempfile
from multiprocessing.connection import Client, Listener
from pathlib import Path

from harness import worker
from harness.fork_server import kill_process_group
from harness.ranks import Ranks


class SglangRanks(Ranks):
    """`size` ranks on one host of `network`."""

    def __init__(self, network, size):
        from harness.sglang_server import SglangServer  # Slow, and the ranks do not need it.

        self._log_file = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._fork_server = SglangServer._get_fork_server()
        self.pids, connections = [], []
        with Listener(family="AF_UNIX") as listener:
            for _ in range(size):
                arguments = [__name__, listener.address, *sys.path]
                namespace, log_path = network.ensure_namespace(0), Path(self._log_file.name)
                self.pids.append(
                    self._fork_server.start_program(arguments, {}, namespace, log_path, False)
                )
                connections.append(listener.accept())
        super().__init__(connections)

    def wait_for_exit(self, rank):
        return self._fork_server.get_exit_code(self.pids[rank])

    def close(self):
        for pid, connection in zip(self.pids, self.connections, strict=True):
            kill_process_group(pid)
            connection.close()
        with self._log_file:
            print(self._log_file.read())


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]  # The ranks import the test's module.
    worker.serve_calls(Client(sys.argv[1]))
