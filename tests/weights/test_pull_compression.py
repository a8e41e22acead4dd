"""Lossless compression of pulls, directories and KV blocks."""

from contextlib import contextmanager
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import allrail
from allrail import Blocks, Config, Node, PullError, Shard
from allrail.transfer.net import cores
from harness.weights import IDENTITY, MIB, TOKEN, compute_digest, make_model

KV = allrail.Identity("org/model", kind="kv")
LOSSLESS = Config(compression="lossless")


def make_weights(shape=(1000, 1024), dtype=ml_dtypes.bfloat16):
    """Normally distributed, with a NaN payload, an infinity and a subnormal."""
    weights = (np.random.default_rng(0).standard_normal(shape, np.float32) * 0.02).astype(dtype)
    weights.reshape(-1).view(np.uint16)[[7, 5001, -1]] = 0xFFA5, 0x7F80, 1
    return weights


def pull_weights(node, address):
    """Returns the fraction of the bytes that was transferred."""
    expected = make_weights()
    report = node.pull(IDENTITY, target := {"w": np.zeros_like(expected)}, [address])
    assert target["w"].tobytes() == expected.tobytes()
    return report.bytes / expected.nbytes


@contextmanager
def publish_weights(config=None, **options):
    with Node("127.0.0.1:0", config=config) as node:
        node.publish(IDENTITY, {"w": make_weights()}, **options)
        yield node


@pytest.mark.parametrize(
    ("source_mode", "reader_mode", "is_compressed"),
    [
        ("auto", "auto", False),
        ("int8", "int6", False),
        ("lossless", "auto", True),
        ("int8", "lossless", True),
        ("none", "lossless", False),
        ("lossless", "none", False),
    ],
)
def test_the_settings_of_both_ends_apply(source_mode, reader_mode, is_compressed):
    with (
        publish_weights(Config(compression=source_mode)) as source,
        Node(config=Config(compression=reader_mode)) as reader,
    ):
        fraction = pull_weights(reader, source.address)
        assert 0.6 < fraction < 0.74 if is_compressed else fraction == 1
        (stats,) = source.stats()["publications"]
        assert stats["bytes_sent"] / stats["bytes"] == fraction


def test_a_rate_limit_counts_compressed_bytes():
    with publish_weights(max_rate=20e6) as node:
        assert pull_weights(node, node.address) < 0.74


def test_slow_rails_compress_by_default(network):
    def check_rank(ctx):
        ctx.node = Node(f"198.18.0.{ctx.rank + 1}:0", config=Config(token=TOKEN, transport="tcp"))
        ctx.node.publish(IDENTITY, {"w": make_weights()})
        address = ctx.exchange(ctx.node.address)[1]
        return ctx.rank or pull_weights(ctx.node, address)

    network.add_rails(1).limit_rate("rail0", 200)
    assert network.spawn_ranks().run(check_rank)[0] < 0.74


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("free_core_count", [0, 3])
@pytest.mark.parametrize("prefix_size", [1, 2, 3])
def test_tensors_compress_at_any_offset(monkeypatch, transport, free_core_count, prefix_size):
    monkeypatch.setattr(cores, "count_free_cores", lambda: free_core_count)
    source = {
        "a": np.ones(prefix_size, bool),
        "b": make_weights((2001, 1001)),
        "c": make_weights((300, 1001), np.float32),
    }
    target = {name: np.zeros_like(value) for name, value in source.items()}
    with Node("127.0.0.1:0", config=Config(compression="lossless", transport=transport)) as node:
        node.publish(IDENTITY, source)
        report = node.pull(IDENTITY, target, [node.address])
    assert all(target[name].tobytes() == value.tobytes() for name, value in source.items())
    assert report.bytes < 0.75 * source["b"].nbytes + 0.9 * source["c"].nbytes


def test_incompressible_chunks_are_sent_raw_and_without_a_copy():
    source, target = make_model(), make_model(seed=0)
    with Node("127.0.0.1:0", config=Config(compression="lossless", transport="tcp")) as node:
        publication = node.publish(IDENTITY, source)
        assert node.pull(IDENTITY, target, [node.address]).bytes == 3 * MIB
        assert publication.stats()["zero_copy_bytes"] > 2 * MIB
    assert compute_digest(target) == compute_digest(source)


def test_a_decoded_chunk_is_verified_before_it_is_written():
    source, target = {"w": make_weights((100, 1024))}, {"w": make_weights((100, 1024))}
    target["w"][:] = 0
    with Node("127.0.0.1:0", config=LOSSLESS) as node:
        node.publish(IDENTITY, source)
        source["w"][50, 0] = 1
        with pytest.raises(PullError, match="does not match its digest"):
            node.pull(IDENTITY, target, [node.address])
    assert not target["w"].view(np.uint8).any()


def test_slices_of_a_served_directory_are_compressed(tmp_path):
    weights = make_weights()
    safetensors.numpy.save_file({"w": weights}, tmp_path / "model.safetensors")
    identity = replace(IDENTITY, kind="checkpoint", rank=1, size=2)
    target = {"w": np.zeros((1000, 512), weights.dtype)}
    with Node("127.0.0.1:0", config=LOSSLESS) as node:
        node.serve(tmp_path, IDENTITY.model, IDENTITY.revision)
        report = node.pull(identity, target, [node.address], boxes={"w": Shard(1, 1, 2)})
    assert target["w"].tobytes() == weights[:, 512:].tobytes()
    assert report.bytes < 0.74 * target["w"].nbytes


def test_kv_blocks_are_compressed():
    cache = make_weights((2, 300, 1001))
    target = np.zeros_like(cache)
    with Node("127.0.0.1:0", config=LOSSLESS) as node:
        node.publish_blocks(KV, {"kv": cache}, dim=1).offer("request", range(299, -1, -1))
        reader = node.block_reader(KV, {"kv": target}, dim=1)
        reader.fetch("request", Blocks(node.address, range(300)))
        assert reader.poll(30)[0].ok
        assert node.stats()["publications"][0]["bytes_sent"] < 0.74 * cache.nbytes
    assert target.tobytes() == cache[:, ::-1].tobytes()
