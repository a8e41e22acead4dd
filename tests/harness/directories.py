"""Helpers for the tests of `allrail serve` and `allrail pull`."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from allrail.cli import main

ALLRAIL = [sys.executable, "-m", "allrail"]


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


@contextmanager
def start_server(*arguments, prefix=(), **options):
    """Yield the process and its address. `prefix` is a command such as `ip netns exec`."""
    command = [*prefix, *ALLRAIL, "serve", "--listen", "127.0.0.1:0", "--json", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server:
        try:
            yield server, json.loads(server.stdout.readline())["address"]
        finally:
            server.terminate()


def run_cli(*arguments):
    previous_handler = signal.getsignal(signal.SIGTERM)
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    signal.signal(signal.SIGTERM, previous_handler)
    return result


def pull_json(*arguments):
    result = run_cli("pull", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
