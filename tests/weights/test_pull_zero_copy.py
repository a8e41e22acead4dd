"""Pulls from registered memory, helper threads, and successive pulls on one connection."""

import itertools
import os
import resource
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from allrail import Blocks, Config, Identity, Node, PullError, Shard, _core
from allrail.transfer.net import cores
from harness import weights
from harness.weights import IDENTITY, MIB, TOKEN, compute_digest, make_model, wait_until


def count_helper_threads():
    count = 0
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            count += path.read_text() == "allrail-worker\n"
    return count


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_helper_threads_verify_every_chunk_and_exit(monkeypatch, transport):
    monkeypatch.setattr(cores, "count_free_cores", lambda: 6)
    source, target = make_model(32 * MIB), make_model(32 * MIB, 0)
    with Node("127.0.0.1:0", config=Config(transport=transport)) as node:
        node.publish(IDENTITY, source)
        assert node.pull(IDENTITY, target, [node.address]).bytes == 32 * MIB
        assert compute_digest(target) == compute_digest(source)
        source["embed"].view(np.uint8)[9 * MIB] ^= 1
        target = make_model(32 * MIB, 0)
        with pytest.raises(PullError, match="does not match its digest"):
            node.pull(IDENTITY, target, [node.address])
        assert not target["embed"].view(np.uint8)[9 * MIB : 9 * MIB + 1000].any()
    wait_until(lambda: count_helper_threads() == 0)


def test_helpers_are_limited_to_the_free_cores(node, monkeypatch):
    monkeypatch.setattr(cores, "count_free_cores", lambda: 2)
    kv = Identity("org/model", kind="kv")
    cache, target = np.arange(4 * MIB).reshape(32, -1), np.zeros((32, MIB // 8), int)
    source, reader = node.publish_blocks(kv, {"kv": cache}), node.block_reader(kv, {"kv": target})
    requests = map(str, itertools.count())

    def fetch_and_count_helpers():
        source.offer(request := next(requests), range(32))
        reader.fetch(request, Blocks(node.address, range(32)))
        assert reader.poll(30)[0].ok
        return count_helper_threads()

    wait_until(lambda: fetch_and_count_helpers() >= 2)
    assert fetch_and_count_helpers() == 2
    assert np.array_equal(target, cache)


@pytest.mark.parametrize(
    ("allowed_count", "quota", "running_count", "expected"),
    [
        (2, "max", 1, 0),
        (20, "max", 1, 18),
        (20, "max", 15, 4),
        (20, "max", 40, 0),
        (8, "max", 3, 6),
        (20, "350000", 1, 1),
    ],
)
def test_free_cores_follow_affinity_quota_and_load(
    monkeypatch, allowed_count, quota, running_count, expected
):
    files = {"cpu.max": f"{quota} 100000\n", "loadavg": f"0.1 0.1 0.1 {running_count}/900 77\n"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: range(allowed_count))
        patch.setattr(os, "cpu_count", lambda: 20)
        patch.setattr(Path, "read_text", lambda path: files[path.name])
        free_count = cores.count_free_cores()
    assert free_count == expected


def test_successive_gathers_share_a_connection(node):
    values = np.random.default_rng(0).integers(128, size=8 * MIB, dtype=np.int8)
    node.publish(replace(IDENTITY, kind="checkpoint"), {"w": values})
    identity = replace(IDENTITY, kind="checkpoint", size=2)
    boxes = {"w": Shard(0, 0, 2)}
    with node.prepare(
        identity, {"w": np.zeros(4 * MIB, np.int8)}, [node.address], boxes=boxes
    ) as plan:
        for ranges in ([(MIB, 3 * MIB)], [(5, 1), (900_001, 700_000), (0, 77)], [(0, 4 * MIB)]):
            expected = np.concatenate([values[offset:][:size] for offset, size in ranges])
            target, content = np.zeros_like(expected), _core.SegmentList(None)
            content.add_memory(target.ctypes.data, target.nbytes, (), False, 0)
            pull = _core.Pull.create_gather(content, ranges, 30.0)
            pull.fetch_chunks(plan._sources[0].connection, _core.Counter())
            assert np.array_equal(target, expected)


def test_on_verbs_the_nic_reads_the_published_memory(lab):
    size, settings = 4 * MIB, {"token": TOKEN, "transport": "verbs", "peer_timeout": 30}
    settings["compression"] = "none"

    def pull_model(seed):
        """Returns the bytes that this pull's source sent without a copy."""

        def get_zero_copy_bytes():
            return ranks.run(lambda ctx: ctx.publication.stats()["zero_copy_bytes"], on=[1])[0]

        previous_bytes = get_zero_copy_bytes()
        ranks.run(weights.start_pull, ["198.18.9.2"], size, settings, on=[0])
        ranks.run(weights.finish_pull, size, seed, on=[0])
        ranks.run(lambda ctx: ctx.node.close(), on=[0])
        return get_zero_copy_bytes() - previous_bytes

    def drop_publication_in_child(ctx):
        if (pid := os.fork()) == 0:
            ctx.publication._server = None
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0

    def replace_weights(ctx):
        with ctx.publication.update(drain=0):
            assert f" mrlen {size // 2} " not in ctx.run_shell("rdma resource show mr")
            ctx.model.update(make_model(size, 2))

    with lab.spawn_ranks() as ranks:
        ranks.run(lambda ctx: resource.setrlimit(resource.RLIMIT_MEMLOCK, (-1, -1)))
        ranks.run(weights.start_source, "198.18.9.2:7400", size, 1, 2 * MIB, settings, on=[1])
        assert pull_model(1) > 0
        ranks.run(drop_publication_in_child, on=[1])
        (regions,) = ranks.run(lambda ctx: ctx.run_shell("rdma resource show mr"), on=[1])
        assert regions.count(f" mrlen {size // 2} ") == 2  # The first tensor, on each device.
        ranks.run(replace_weights, on=[1])
        assert pull_model(2) > 0
        ranks.run(lambda ctx: ctx.node.close(), on=[1])
        assert "pid" not in str(ranks.run(lambda ctx: ctx.run_shell("rdma resource show mr")))
