"""Directory pulls that are interrupted, and pulls that serve each other."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest

from allrail import Config, Node
from allrail.transfer.manifest.listing import PeerRequest
from allrail.transfer.weights.directory import tracker
from harness.directories import (
    ALLRAIL,
    cache_home,  # noqa: F401
    pull_json,
    read_files,
    run_cli,
    start_server,
)
from harness.weights import MIB, TOKEN, suspend_process, wait_until

SIZE = 8 * MIB


def write_model(directory, seed=0, size=SIZE):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text("{}")
    (directory / "model.gguf").write_bytes(random.Random(seed).randbytes(size))
    return directory


def wait_for_staged_data(target, byte_count=MIB):
    paths = target / ".allrail-partial"
    wait_until(lambda: any(x.stat().st_blocks * 512 >= byte_count for x in paths.glob("[0-9a-f]*")))


@pytest.fixture(scope="module")
def killed_pull(tmp_path_factory):
    """A model, and the output directory of a pull that was killed."""
    root = tmp_path_factory.mktemp("killed")
    directory, target = write_model(root / "model"), root / "copy"
    with Node("127.0.0.1:0", config=Config(token=None)) as node:
        node.serve(directory, max_rate=2 * MIB)
        with subprocess.Popen([*ALLRAIL, "pull", node.address, target]) as reader:
            wait_for_staged_data(target)
            suspend_process(reader.pid)
            assert "another pull is writing" in run_cli("pull", node.address, target).output
            reader.kill()
    assert os.listdir(target) == [".allrail-partial"]  # noqa: PTH208
    return directory, target


def copy_sparse(source, destination):
    subprocess.run(["cp", "-r", "--sparse=always", source, destination], check=True)
    return destination


def corrupt_staged_data(staging):
    with max(staging.iterdir(), key=lambda path: path.stat().st_size).open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 5)


def write_old_layout(staging):
    """The first release staged the files under their own names, without a state."""
    shutil.rmtree(staging)
    staging.mkdir()
    (staging / "model.gguf").write_bytes(b"partial")


def replace_state(transform):
    return lambda path: (path / "state.json").write_bytes(
        transform((path / "state.json").read_bytes())
    )


@pytest.mark.parametrize(
    ("modify_staging", "is_resumed"),
    [
        (lambda staging: None, True),
        (corrupt_staged_data, True),
        (replace_state(lambda state: b"\xef\xbb\xbf" + state + b"\r\n"), True),
        (replace_state(lambda state: state[:-5]), False),
        (replace_state(lambda state: b"\xff" * 9), False),
        (replace_state(lambda state: state.replace(b'"version":1', b'"version":2')), False),
        (write_old_layout, False),
    ],
)
def test_a_killed_pull_resumes_unless_its_state_is_unusable(
    node, killed_pull, tmp_path, modify_staging, is_resumed
):
    directory, target = killed_pull[0], copy_sparse(killed_pull[1], tmp_path / "copy")
    modify_staging(target / ".allrail-partial")
    node.serve(directory)
    result = run_cli("pull", node.address, target, "--json")
    assert (json.loads(result.stdout)["bytes"] < SIZE - MIB // 2) == is_resumed
    assert ("starting afresh" in result.stderr) != is_resumed
    assert read_files(target) == read_files(directory)
    assert sorted(os.listdir(target)) == ["config.json", "model.gguf"]  # noqa: PTH208


def test_a_pull_that_was_killed_during_its_renames_finishes_without_force(
    node, killed_pull, tmp_path
):
    directory, target = killed_pull[0], copy_sparse(killed_pull[1], tmp_path / "copy")
    shutil.copy(directory / "model.gguf", target)
    node.serve(directory)
    assert pull_json(node.address, target)["bytes"] <= 2
    assert read_files(target) == read_files(directory)


@pytest.mark.parametrize("outcome", ["same files", "other files", "no restart", "SIGTERM"])
def test_a_pull_waits_for_its_source_to_restart(network, tmp_path, outcome):
    directory, target = write_model(tmp_path / "model"), tmp_path / "copy"
    prefix = ["ip", "netns", "exec", network.ensure_namespace(0)]  # Keeps the port reserved.
    with ExitStack() as stack:
        server, address = stack.enter_context(
            start_server(directory, "--max-rate=2M", prefix=prefix)
        )
        flags = ["--wait=0.5", "--json"] if outcome == "no restart" else ["--json"]
        command = [*prefix, *ALLRAIL, "pull", address, target, *flags]
        reader = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        stack.callback(reader.kill)
        wait_for_staged_data(target)
        server.kill()
        assert "for a source to restart" in (
            log := next(x for x in reader.stderr if "waiting" in x)
        )
        if outcome == "SIGTERM":
            reader.send_signal(signal.SIGTERM)
        elif outcome != "no restart":
            write_model(directory, seed=int(outcome == "other files"))
            stack.enter_context(start_server(directory, f"--listen={address}", prefix=prefix))
        output, errors = reader.communicate(timeout=120)
    assert not re.search(r"\b(rank|group|collective)", log + errors)
    if outcome in ("no restart", "SIGTERM"):
        assert (reader.returncode, os.listdir(target)) == (1, [".allrail-partial"])  # noqa: PTH208
    else:
        assert read_files(target) == read_files(directory)
        assert (json.loads(output)["bytes"] < SIZE) == (outcome == "same files")


def test_concurrent_readers_form_a_chain_that_survives_the_loss_of_one(network, tmp_path):
    """The source is so slow that the readers overlap, until its rate limit is raised."""

    def start_reader(host):
        command = [
            "ip",
            "netns",
            "exec",
            network.ensure_namespace(host),
            *ALLRAIL,
            "pull",
            "--json",
        ]
        reader = subprocess.Popen(
            [*command, "198.18.0.1", tmp_path / f"copy{host}"],
            stdout=subprocess.PIPE,
            env=environment,
        )
        stack.callback(reader.kill)
        wait_for_staged_data(tmp_path / f"copy{host}")
        return reader

    directory = write_model(tmp_path / "model", size=200 * MIB)
    network.add_rails(1, host_count=4)
    network.limit_rate("rail0", 30, host_count=1)
    environment = os.environ | {"ALLRAIL_TOKEN": TOKEN, "ALLRAIL_TRANSPORT": "tcp"}
    prefix = ["ip", "netns", "exec", network.ensure_namespace(0)]
    with ExitStack() as stack:
        stack.enter_context(
            start_server(directory, "--listen=198.18.0.1:7400", prefix=prefix, env=environment)
        )
        readers = [start_reader(host) for host in (1, 2, 3)]
        readers[1].kill()
        staged_paths = tmp_path.glob("copy3/.allrail-partial/*")
        staged_bytes = max(path.stat().st_blocks * 512 for path in staged_paths)
        wait_for_staged_data(tmp_path / "copy3", staged_bytes + 5 * MIB)  # More than one batch.
        network.run_shell(
            0, "tc qdisc change dev rail0 root tbf rate 1gbit burst 128k latency 50ms"
        )
        first, last = (json.loads(readers[index].communicate(timeout=120)[0]) for index in (0, 2))
    assert first["sources"] == ["198.18.0.1"]
    assert "198.18.0.2" in [address.split(":")[0] for address in last["sources"]]
    for host in (1, 3):
        assert read_files(tmp_path / f"copy{host}") == read_files(directory)


def test_a_pull_continues_when_the_rail_of_its_address_fails(network, tmp_path):
    directory, target = write_model(tmp_path / "model"), tmp_path / "copy"
    network.add_rails(2)
    environment = os.environ | {"ALLRAIL_TOKEN": TOKEN, "ALLRAIL_TRANSPORT": "tcp"}
    source_prefix, prefix = (["ip", "netns", "exec", network.ensure_namespace(x)] for x in (0, 1))
    flags = ["--listen=:7400", "--max-rate=4M"]
    with start_server(directory, *flags, prefix=source_prefix, env=environment):
        command = [*prefix, *ALLRAIL, "pull", "198.18.0.1", target, "--wait=0", "--peer-timeout=3"]
        with subprocess.Popen(command, env=environment) as reader:
            wait_for_staged_data(target, MIB // 4)
            network.drop_packets(0, "rail0")
    assert (reader.returncode, network.stop_dropping(0, "rail0") > 0) == (0, True)
    assert read_files(target) == read_files(directory)


def test_on_a_ring_the_chains_follow_the_cables(monkeypatch):
    """Host 0 is the source. Host 2 shares only the management network with it."""

    def list_subnets(host):
        return ["management", f"cable{host}", f"cable{(host - 1) % 4}"]

    def assign_peer(host, file_indices=(0, 1)):
        request = PeerRequest(f"host{host}", list_subnets(host), list(file_indices), [])
        return peers.assign_peer(host, request)

    monkeypatch.setattr(tracker, "list_subnets", lambda: list_subnets(0))
    peers = tracker.PeerTracker()
    assert [assign_peer(2), assign_peer(1, [0]), assign_peer(3)] == ["", "", ""]
    assert [assign_peer(2), assign_peer(3)] == ["host3", ""]
    peers.remove_reader(3)
    assert assign_peer(2) == ""
