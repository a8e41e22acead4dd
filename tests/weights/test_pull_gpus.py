"""Pulls and KV blocks between GPUs."""

from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import allrail
from allrail import Blocks, Config, Node, Shard
from allrail._core import BULK_CHUNK_SIZE
from allrail.transfer.net import cores
from allrail.transfer.net.connection import Connection
from harness import cuda
from harness.ranks import spawn_local_ranks
from harness.weights import IDENTITY, wait_until

KV = allrail.Identity("org/model", kind="kv")


def make_values(shape=(600, 2002)):
    return np.random.default_rng(0).standard_normal(shape).astype(ml_dtypes.bfloat16)


def make_zeros(values):
    return cuda.Tensor(np.zeros_like(values))


def maps_exported_memory():
    """The emulator backs exported GPU memory with a memfd of this name."""
    return "cuda-ipc" in Path("/proc/self/maps").read_text()


def fetch_reversed_blocks(reader, address, block_count):
    reader.fetch("request", Blocks(address, range(block_count - 1, -1, -1)))
    (result,) = reader.poll(30)
    assert result.ok, result.errors


def test_two_processes_on_one_host_copy_on_the_device(gpu):
    def publish_values(ctx):
        ctx.tensor, ctx.node = cuda.Tensor(make_values()), Node("127.0.0.1:0")
        ctx.node.publish(IDENTITY, {"w": ctx.tensor})
        ctx.node.publish_blocks(KV, {"kv": ctx.tensor}).offer("request", range(600))
        return ctx.node.address

    def pull_values(ctx, address, size):
        expected = np.split(make_values(), size, 1)[-1]
        target = make_zeros(expected)
        with Node() as node:
            report = node.pull(
                replace(IDENTITY, rank=size - 1, size=size),
                {"w": target},
                [address],
                boxes={"w": Shard(1, size - 1, size)} if size > 1 else None,
            )
        assert target.get().tobytes() == expected.tobytes()
        assert report.bytes == expected.nbytes
        assert not maps_exported_memory()

    def fetch_blocks(ctx, address):
        target = make_zeros(expected := make_values()[::-1])
        with Node() as node:
            fetch_reversed_blocks(node.block_reader(KV, {"kv": target}), address, 600)
            assert gpu == "real" or maps_exported_memory()
        assert target.get().tobytes() == expected.tobytes()

    def record_link_bytes(ctx):
        """Records the bytes that each of the source's connections sends through host memory."""
        ctx.link_bytes, close = [], Connection.close

        def record_and_close(connection):
            ctx.link_bytes.append(sum(link["bytes_sent"] for link in connection.stats()["links"]))
            close(connection)

        Connection.close = record_and_close

    def modify_outside_update(ctx):
        ctx.tensor.array[300, -1] += 1
        ctx.tensor.buffer.upload()

    with spawn_local_ranks(2) as ranks:
        ranks.run(lambda ctx: cuda.select_runtime(gpu))
        ranks.run(record_link_bytes, on=[1])
        (address,) = ranks.run(publish_values, on=[1])
        for size in (1, 2):
            ranks.run(pull_values, address, size, on=[0])
        ranks.run(fetch_blocks, address, on=[0])
        ranks.run(lambda ctx: wait_until(lambda: len(ctx.link_bytes) == 3), on=[1])
        assert max(ranks.run(lambda ctx: ctx.link_bytes, on=[1])[0]) < 4096
        ranks.run(modify_outside_update, on=[1])
        for size in (1, 2):
            (error,) = ranks.try_run(pull_values, address, size, on=[0])
            assert "does not match its digest" in str(error)


@pytest.mark.parametrize("compression", ["none", "lossless"])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_compressed_chunks_and_changes_reach_a_gpu(gpu, compression, transport):
    def check_rank(ctx):
        cores.count_free_cores = lambda: 6
        cuda.select_runtime(gpu)
        source = cuda.Tensor(values := make_values())
        weights, cache = make_zeros(values), make_zeros(values)
        with Node(
            "127.0.0.1:0", config=Config(compression=compression, transport=transport)
        ) as node:
            publication = node.publish(IDENTITY, {"w": source})
            full_bytes = node.pull(IDENTITY, {"w": weights}, [node.address]).bytes
            assert (full_bytes < 0.75 * values.nbytes) == (compression == "lossless")
            with publication.update(track_changes=True):
                values[::7, ::31] += 1
                source.buffer.upload()
            assert 0 < node.pull(IDENTITY, {"w": weights}, [node.address]).bytes < 0.02 * full_bytes
            node.publish_blocks(KV, {"kv": source}).offer("request", range(600))
            fetch_reversed_blocks(node.block_reader(KV, {"kv": cache}), node.address, 600)
        assert weights.get().tobytes() == cache.get()[::-1].tobytes() == values.tobytes()

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_rank)


@pytest.mark.parametrize(
    ("block_count", "segment_bytes"), [(500, 256), (500, 251), (6, 70_000), (30_000, 2)]
)
def test_one_kernel_gathers_and_one_scatters_each_batch(block_count, segment_bytes):
    def count_kernels(ctx):
        cuda.select_runtime("emulated")
        values = np.random.default_rng(0).integers(
            256, size=(2, block_count, segment_bytes), dtype=np.uint8
        )
        target = make_zeros(values)
        with Node("127.0.0.1:0", config=Config(transport="tcp")) as node:
            source = node.publish_blocks(KV, {"kv": cuda.Tensor(values)}, dim=1)
            source.offer("request", range(block_count))
            reader = node.block_reader(KV, {"kv": target}, dim=1)
            fetch_reversed_blocks(reader, node.address, block_count)
        assert np.array_equal(target.get()[:, ::-1], values)
        return cuda.get_emulator_state().kernels

    # A batch has at least one chunk, and a kernel has at most 16384 segments.
    max_launches = max(
        -(-2 * block_count * segment_bytes // BULK_CHUNK_SIZE), -(-2 * block_count // 16384)
    )
    with spawn_local_ranks(1) as ranks:
        assert 2 <= ranks.run(count_kernels)[0] <= 2 * max_launches
