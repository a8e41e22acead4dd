"""A model directory to one node and to seven, beside rsync, on two rate-limited rails.

Each time is from the start of the commands until all have exited with their files on disk.
"""

import filecmp
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from allrail.transfer.net.auth import generate_token
from benchmarks.report import OUTPUT_DIRECTORY, format_number, format_size, print_table
from harness.directories import ALLRAIL, start_server
from harness.network import Network

SIZE = 256 << 20
SHARD_COUNT = 4
RATE_MBPS = 300  # Per rail. Low enough that two cores can run eight nodes.
READER_COUNTS = (1, 7)


def write_model(directory):
    """Normally distributed bf16 values compress about as well as trained weights."""
    directory.mkdir()
    generator = np.random.default_rng(0)
    for index in range(SHARD_COUNT):
        values = generator.standard_normal(SIZE // SHARD_COUNT // 2, np.float32) * 0.02
        name = f"model-{index + 1:05}-of-{SHARD_COUNT:05}.safetensors"
        save_file({f"layers.{index}.weight": values.astype(ml_dtypes.bfloat16)}, directory / name)
    (directory / "config.json").write_text("{}")


def get_prefix(network, host):
    return ["ip", "netns", "exec", network.ensure_namespace(host)]


def measure_seconds(network, model, reader_count, build_command, environment=None):
    targets = {host: model.with_name(f"copy{host}") for host in range(1, reader_count + 1)}
    commands = [[*get_prefix(network, x), *build_command(x, path)] for x, path in targets.items()]
    start_time = time.perf_counter()
    readers = [subprocess.Popen(x, env=environment, stdout=subprocess.DEVNULL) for x in commands]
    assert not any([reader.wait() for reader in readers])  # noqa: C419
    seconds = time.perf_counter() - start_time
    names = [path.name for path in model.iterdir()]
    for target in targets.values():
        assert filecmp.cmpfiles(model, target, names, shallow=False)[0] == names
        shutil.rmtree(target)
    return seconds


@contextmanager
def start_rsync_daemon(network, model):
    (config := model.with_name("rsyncd.conf")).write_text(
        f"reverse lookup = no\nuid = root\nlog file = /dev/null\n[model]\npath = {model}\n"
    )
    command = [*get_prefix(network, 0), "rsync", "--daemon", "--no-detach", f"--config={config}"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as daemon:
        try:
            while not network.run_shell(0, "ss -Hltn 'sport = :873'"):
                assert daemon.poll() is None
                time.sleep(0.05)
            yield
        finally:
            daemon.terminate()


def measure_row(network, model, reader_count):
    def build_pull_command(host, target):
        return [*ALLRAIL, "pull", "198.18.0.1", target]

    def measure_rsync(*flags):
        def build_command(host, target):  # The readers alternate between the source's rails.
            return ["rsync", "-a", "--fsync", *flags, f"rsync://198.18.{host % 2}.1/model/", target]

        return measure_seconds(network, model, reader_count, build_command)

    environment = os.environ | {"ALLRAIL_TOKEN": generate_token(), "ALLRAIL_TRANSPORT": "tcp"}
    with start_server(model, "--listen=:7400", prefix=get_prefix(network, 0), env=environment):
        allrail = measure_seconds(network, model, reader_count, build_pull_command, environment)
    with start_rsync_daemon(network, model):
        rsync = measure_rsync(), measure_rsync("--compress-choice=zstd", "--compress-level=1")
    speedups = " / ".join(f"{seconds / allrail:.2f}" for seconds in rsync)
    return [reader_count, *map(format_number, (allrail, *rsync)), speedups]


def main():
    host_count = max(READER_COUNTS) + 1
    with Network() as network, tempfile.TemporaryDirectory(dir=OUTPUT_DIRECTORY) as root:
        write_model(model := Path(root, "model"))
        network.add_rails(2, host_count, mtu=9000)
        for rail in range(2):
            network.limit_rate(f"rail{rail}", RATE_MBPS, host_count)
        rows = [measure_row(network, model, count) for count in READER_COUNTS]
    first_column = f"Nodes; {format_size(SIZE)} over 2 x {RATE_MBPS} Mb/s"
    columns = ["allrail pull, s", "rsync, s", "rsync with zstd, s", "Speed-up over each"]
    print_table([first_column, *columns], rows)
