"""Pulls weights with allrail, NIXL and Mooncake, and measures lower bounds.

allrail is timed over a whole `pull` on a new Node, including connection set-up, source selection
and verification. The other libraries are timed over the transfer alone, on a warm connection.
"""

import json
import os
import signal
import socket
import statistics
import subprocess
import tempfile
import threading
import time

import numpy as np

import allrail
from benchmarks.report import RECORD, ROOT, print_table
from harness.network import Network
from harness.weights import IDENTITY, TOKEN

GIB = 1 << 30
TRIAL_COUNT = 9
PEER_PYTHON = "3.14"  # The newest for which both NIXL and Mooncake have wheels.
PEER_PACKAGES = ("nixl-cu12", "mooncake-transfer-engine-non-cuda")
_RUN_COMPARISON = """
import json, pathlib, pkgutil, sys
from benchmarks.report import RECORD
pkgutil.resolve_name(sys.argv[1])()
pathlib.Path(sys.argv[2]).write_text(json.dumps(RECORD["tables"]))
"""


def run_in_peer_environment(function):
    """Run `function`, including allrail, on the Python that NIXL and Mooncake support."""
    python = ROOT / "build/transfer-peers/bin/python"
    subprocess.run([ROOT / "scripts/make-environment", "transfer-peers", PEER_PYTHON], check=True)
    # The transfer engines need none of their declared dependencies, which include torch.
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", *PEER_PACKAGES], check=True)
    name = f"{function.__module__}:{function.__name__}"
    with tempfile.NamedTemporaryFile() as tables:
        subprocess.run([python, "-c", _RUN_COMPARISON, name, tables.name], check=True)
        RECORD.setdefault("tables", []).extend(json.load(tables))


def allocate_tensors(ctx, size, tensor_count):
    """Rank 0 reads and rank 1 is the source. Sizes are uneven, as a model's are."""
    relative_sizes = np.resize([40, 1, 13, 13, 0.01, 27], tensor_count)
    lengths = np.maximum(relative_sizes / relative_sizes.sum() * size // 8, 1).astype(int)
    ctx.tensors = {
        f"layers.{index}.weight": np.ones(length, np.uint64) for index, length in enumerate(lengths)
    }
    ctx.regions = ctx.segments = [(x.ctypes.data, x.nbytes) for x in ctx.tensors.values()]
    for index, x in enumerate(ctx.tensors.values() if ctx.rank else ()):
        x[:] = make_pattern(index, x.size)


def make_pattern(index, length):
    return np.arange(length, dtype=np.uint64) + np.uint64(index << 32)


def prepare_allrail(ctx, transport, listen="127.0.0.1:0", **settings):
    config = allrail.Config(transport=transport, token=TOKEN, **settings)
    if ctx.rank:
        ctx.node = allrail.Node(listen, config=config)
        ctx.node.publish(IDENTITY, ctx.tensors)
    address = ctx.exchange(ctx.rank and ctx.node.address)[1]

    def pull():
        with allrail.Node(config=config) as node:
            node.pull(IDENTITY, ctx.tensors, [address])

    ctx.pull = pull


def prepare_nixl(ctx, transport):
    os.environ.update(UCX_TLS="tcp" if transport == "tcp" else "sm,self", UCX_NET_DEVICES="lo")
    os.environ.update(NIXL_LOG_LEVEL="ERROR", UCX_LOG_LEVEL="error")
    from nixl_cu12._api import nixl_agent, nixl_agent_config

    ctx.agent = agent = nixl_agent(str(ctx.rank), nixl_agent_config(ctx.rank == 1, backends=[]))
    agent.create_backend("UCX", {} if transport == "tcp" else {"ucx_error_handling_mode": "none"})
    agent.register_memory([(*region, 0, "") for region in ctx.regions], "DRAM")
    rank_metadata = ctx.exchange((agent.get_agent_metadata(), ctx.segments))
    if ctx.rank == 0:
        source = agent.add_remote_agent(rank_metadata[1][0])
        descriptor_lists = [
            agent.get_xfer_descs([(*segment, 0) for segment in segments], "DRAM")
            for _, segments in rank_metadata
        ]

    def pull():
        state = agent.transfer(handle := agent.initialize_xfer("READ", *descriptor_lists, source))
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        handle.release()

    ctx.pull = pull


def prepare_mooncake(ctx, transport):
    os.environ.update(MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1", MC_LOG_LEVEL="ERROR")
    os.environ.update(GLOG_minloglevel="2", MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER="16384")
    os.environ.update(MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER="16384")
    from mooncake.engine import TransferEngine

    ctx.engine = engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    addresses, lengths = map(list, zip(*ctx.segments, strict=True))
    assert engine.batch_register_memory(*map(list, zip(*ctx.regions, strict=True))) == 0
    port, remote_addresses = ctx.exchange((engine.get_rpc_port(), addresses))[1]
    ctx.pull = lambda: engine.batch_transfer_sync_read(
        f"127.0.0.1:{port}", addresses, remote_addresses, lengths
    )


def prepare_socket(ctx, transport):
    def serve_requests():
        with server.accept()[0] as reader:
            while reader.recv(1):
                for x in ctx.tensors.values():
                    reader.sendall(x)

    def pull():
        source.send(b"?")
        for x in ctx.tensors.values():
            source.recv_into(x, x.nbytes, socket.MSG_WAITALL)

    server = socket.create_server(("127.0.0.1", 0))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    address = ctx.exchange(server.getsockname())[1]
    if ctx.rank:
        threading.Thread(target=serve_requests, daemon=True).start()
    else:
        source, ctx.pull = socket.create_connection(address), pull


def prepare_memcpy(ctx, transport):
    originals = [make_pattern(index, x.size) for index, x in enumerate(ctx.tensors.values())]
    ctx.pull = lambda: list(map(np.copyto, ctx.tensors.values(), originals))


def time_pull(ctx):
    for x in ctx.tensors.values():
        x[:] = 1
    start_time = time.perf_counter()
    ctx.pull()
    seconds = time.perf_counter() - start_time
    assert all(
        np.array_equal(x, make_pattern(index, x.size))
        for index, x in enumerate(ctx.tensors.values())
    )
    return seconds


def compare_backends(
    network,
    backends,
    transport,
    size=GIB,
    tensor_count=300,
    trial_count=TRIAL_COUNT,
    workload=(allocate_tensors, time_pull),
):
    """Return each backend's median seconds. Idle backends get SIGSTOP, because some busy-wait."""

    def send_signal(ranks, signal_number):
        for process in ranks.processes:
            os.kill(process.pid, signal_number)

    allocate, time_transfer = workload
    rank_pairs, times = [], [[] for _ in backends]
    for prepare in backends:
        rank_pairs.append(ranks := network.spawn_ranks([0, 0]))
        ranks.run(allocate, size, tensor_count)
        ranks.run(prepare, transport)
        ranks.run(time_transfer, on=[0])
        send_signal(ranks, signal.SIGSTOP)
    for _ in range(trial_count):
        for ranks, backend_times in zip(rank_pairs, times, strict=True):
            send_signal(ranks, signal.SIGCONT)
            backend_times.extend(ranks.run(time_transfer, on=[0]))
            send_signal(ranks, signal.SIGSTOP)
    for ranks in rank_pairs:
        ranks.close()
    return [statistics.median(samples) for samples in times]


def compare_with_peers():
    labels = {
        prepare_nixl: "NIXL",
        prepare_mooncake: "Mooncake",
        prepare_socket: "Lower bound: one socket",
        prepare_memcpy: "Lower bound: memcpy",
    }
    rows = []
    for transport, baselines in (
        ("tcp", [prepare_mooncake, prepare_nixl, prepare_socket]),
        ("shm", [prepare_nixl, prepare_memcpy]),
    ):
        with Network() as network:
            allrail_seconds, *baseline_seconds = compare_backends(
                network, [prepare_allrail, *baselines], transport
            )
        rows.append([f"{transport}: allrail", f"{GIB / allrail_seconds / 1e9:.2f}", ""])
        for baseline, seconds in zip(baselines, baseline_seconds, strict=True):
            rows.append(
                [
                    f"{transport}: {labels[baseline]}",
                    f"{GIB / seconds / 1e9:.2f}",
                    f"{seconds / allrail_seconds:.2f}",
                ]
            )
    print_table(["1 GiB in 300 tensors", "GB/s", "allrail is this many times as fast"], rows)


def measure_scaling(network):
    rows = []
    for size, tensor_count in (
        (1 << 20, 300),
        (GIB, 300),
        (10 * GIB, 300),
        (640_000, 10_000),
        (6_400_000, 100_000),
    ):
        (seconds,) = compare_backends(network, [prepare_allrail], "shm", size, tensor_count, 3)
        rows.append(
            [
                f"{size:,} B in {tensor_count:,}",
                f"{seconds:.3f}",
                f"{size / seconds / 1e9:.2f}",
                f"{seconds / tensor_count * 1e6:,.1f}",
            ]
        )
    print_table(["Tensors, on shared memory", "Seconds", "GB/s", "us a tensor"], rows)


def measure_striping(network):
    network.add_rails(2, mtu=9000)
    for rail in ("rail0", "rail1"):
        network.limit_rate(rail, 2000)
    ranks, times = network.spawn_ranks(), {}
    ranks.run(allocate_tensors, GIB, 300)
    for ifname in ("rail0", "rail") * 3:
        ranks.run(
            lambda ctx, ifname=ifname: prepare_allrail(ctx, "tcp", "198.18.0.2:0", ifname=ifname)
        )
        times.setdefault(ifname, []).extend(ranks.run(time_pull, on=[0]))
    one_rail, two_rails = map(statistics.median, times.values())
    print_table(
        ["1 GiB on rails of 2000 Mb/s", "One", "Two", "Ratio"],
        [["Seconds", f"{one_rail:.2f}", f"{two_rails:.2f}", f"{one_rail / two_rails:.2f}"]],
    )


def main():
    run_in_peer_environment(compare_with_peers)


def measure_sizes_and_rails():
    for measure in (measure_scaling, measure_striping):
        with Network() as network:
            measure(network)
