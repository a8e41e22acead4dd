"""Whole engines as HTTP servers on the hosts of a `Network`. Subclass `Server` for each engine."""

import functools
import json
import os
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from harness.fork_server import ForkServer, enter_namespace, kill_process_group
from harness.network import Network
from harness.worker import find_setting_variables

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, " * 4]
STARTUP_TIMEOUT = 280  # Seconds.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get_management_address(host):
    return f"198.18.100.{host + 1}"


def add_management_network(network, host_count=2):
    """Connect the hosts through the interface `mgmt`, for the engine's own sockets."""
    endpoints = [(host, "mgmt", f"{get_management_address(host)}/24") for host in range(host_count)]
    network.add_switch("management", endpoints)
    return network


class Server:
    """One engine command on one host. The constructor does not wait for it to start.

    With `use_exec`, every process starts in a new interpreter, as it does for users. Otherwise
    they are forked after the imports, so `environment` cannot affect import-time settings.
    """

    base_environment = {}  # noqa: RUF012
    preloaded_modules = ()
    ready_message = None

    def __init__(self, network, model, *flags, host=0, port=8000, environment=None, use_exec=False):
        self.network, self.model, self.host, self.port = network, str(model), host, port
        self.namespace = network.ensure_namespace(host)
        self._directory = tempfile.TemporaryDirectory(prefix="allrail-")
        self.log_path = Path(self._directory.name, "server.log")
        self.log_path.touch()
        self.pid = self._get_fork_server().start_program(
            [str(argument) for argument in self.build_arguments(flags)],
            self._build_environment() | self.get_host_environment() | (environment or {}),
            self.namespace,
            self.log_path,
            use_exec,
        )

    def build_arguments(self, flags):
        """Return the arguments of `python -m`."""
        raise NotImplementedError

    def get_host_environment(self):
        """Return the variables that depend on this server's host."""
        return {"GLOO_SOCKET_IFNAME": "lo" if self.get_address() == "127.0.0.1" else "mgmt"}

    def get_address(self):
        """Return the host's address on the management network if it has one, or the loopback's."""
        has_interface = "mgmt" in self.network.run_shell(self.host, "ip -brief link")
        return get_management_address(self.host) if has_interface else "127.0.0.1"

    @classmethod
    def _build_environment(cls):
        excluded = {*find_setting_variables(), "PYTHONDONTWRITEBYTECODE"}
        return {name: value for name, value in os.environ.items() if name not in excluded} | {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "PYTHONUNBUFFERED": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TRITON_INTERPRET": "1",
            **cls.base_environment,
        }

    @classmethod
    @functools.cache
    def _get_fork_server(cls):
        return ForkServer(cls.preloaded_modules, cls._build_environment())

    @classmethod
    @functools.cache
    def get_stock_tokens(cls, model, *flags):
        """Return `generate_tokens()` of this engine without allrail. Runs once per session."""
        with Network() as network, cls(network, model, *flags) as server:
            return server.wait_until_ready().generate_tokens()

    def read_log(self):
        return self.log_path.read_text(errors="replace")

    def get_exit_code(self):
        """Return None while the command is running."""
        return self._get_fork_server().get_exit_code(self.pid)

    def wait_until(self, predicate, timeout=STARTUP_TIMEOUT):
        """Return the first true `predicate()`. Fail on a timeout or if the command exits."""
        deadline = time.monotonic() + timeout
        while True:
            exit_code = self.get_exit_code()
            if result := predicate():
                return result
            assert exit_code is None, f"the server exited with code {exit_code}"
            assert time.monotonic() < deadline, f"condition not met within {timeout} s"
            time.sleep(0.1)

    def wait_for_log(self, substring, timeout=STARTUP_TIMEOUT):
        self.wait_until(lambda: substring in self.read_log(), timeout)

    def wait_until_ready(self):
        self.wait_for_log(self.ready_message)
        return self

    def wait_for_exit(self, timeout=STARTUP_TIMEOUT):
        self.wait_until(lambda: self.get_exit_code() is not None, timeout)
        return self.get_exit_code()

    def open_request(self, path, body=None, timeout=120):
        """GET `path`, or POST `body` as JSON. Return the response, whatever its status."""
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with ThreadPoolExecutor(1, "request", enter_namespace, [self.namespace]) as executor:
            try:
                return executor.submit(_OPENER.open, request, timeout=timeout).result()
            except urllib.error.HTTPError as response:
                return response

    def request_text(self, path, body=None):
        with self.open_request(path, body) as response:
            text = response.read().decode()
        assert response.status == 200, f"{path} returned {response.status}: {text}"
        return text

    def request_json(self, path, body=None):
        return json.loads(self.request_text(path, body) or "null")

    def get_status(self, path="/health", body=None):
        """Return the HTTP status, or None if the connection is refused or reset."""
        try:
            with self.open_request(path, body) as response:
                return response.status
        except OSError as error:
            if isinstance(getattr(error, "reason", error), ConnectionError):
                return None
            raise

    def get_metrics(self):
        """Return the samples of /metrics. Each has `name`, `labels` and `value`."""
        families = text_string_to_metric_families(self.request_text("/metrics"))
        return [sample for family in families for sample in family.samples]

    def build_completion(self, prompt, max_tokens=16, **fields):
        """Return the body of a greedy request to /v1/completions."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        return body | {"ignore_eos": True, "return_token_ids": True} | fields

    def generate_tokens(self, prompts=PROMPTS, max_tokens=16, **fields):
        """Return the greedy token ids for each of `prompts`."""
        body = self.build_completion(prompts, max_tokens, **fields)
        choices = self.request_json("/v1/completions", body)["choices"]
        return [choice["token_ids"] for choice in choices]

    def stream_completion(self, prompt, max_tokens=16, **fields):
        """Yield each server-sent event of a completion as it arrives."""
        body = self.build_completion(prompt, max_tokens, stream=True, **fields)
        with self.open_request("/v1/completions", body) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def find_processes(self, title=""):
        """Return the command's descendants whose command line contains `title`."""
        descendants = psutil.Process(self.pid).children(recursive=True)
        return [process for process in descendants if title in " ".join(process.cmdline())]

    def stop(self):
        """Kill the command's process group."""
        kill_process_group(self.pid)
        self.wait_for_exit()

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        self.stop()
        if exception_type:
            print(f"Log of {type(self).__name__} on host {self.host}:\n{self.read_log()[-20_000:]}")
        self._directory.cleanup()
