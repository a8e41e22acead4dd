"""Sliced pulls and incremental pulls."""

import json
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import allrail
from allrail import ArgumentError, Box, PullError, Shard, _core
from harness import cuda
from harness.ranks import spawn_local_ranks
from harness.weights import (
    IDENTITY,
    MIB,
    compute_digest,
    extend_grace_period,
    is_all_zero,
    make_model,
    wait_until,
)

CHECKPOINT = replace(IDENTITY, kind="checkpoint")
QKV = {"q": 480, "k": 120, "v": 120}
RANDOM = np.random.default_rng(3)
GLOBAL_TENSORS = {
    name: RANDOM.random(shape, np.float32)
    for name, shape in {
        "q": (480, 300),
        "k": (120, 300),
        "v": (120, 300),
        "gate_up": (240, 50),
        "down": (1200, 480),
        "norm": (300,),
        "scale": (),
    }.items()
}


def make_shard(rank, size, identity=IDENTITY):
    """One rank's identity, tensors and boxes, split with NumPy."""

    def split_shard(array, dim=0):
        return np.split(array, size, dim)[rank].copy()

    tensors = {
        "qkv": np.concatenate([split_shard(GLOBAL_TENSORS[name]) for name in QKV]),
        "gate_up": np.concatenate(
            [split_shard(half) for half in np.split(GLOBAL_TENSORS["gate_up"], 2)]
        ),
        "down": split_shard(GLOBAL_TENSORS["down"], 1),
        "norm": GLOBAL_TENSORS["norm"].copy(),
        "scale": np.array(GLOBAL_TENSORS["scale"]),
    }
    boxes = {
        "qkv": Shard(0, rank, size, QKV),
        "gate_up": Shard(0, rank, size, [120, 120]),
        "down": Shard(-1, rank, size),
    }
    return replace(identity, rank=rank, size=size), tensors, boxes


def publish_shard(node, rank, size, **options):
    identity, tensors, boxes = make_shard(rank, size)
    return node.publish(identity, tensors, boxes=boxes, **options)


def pull_shard(node, rank, size, sources, identity=IDENTITY):
    identity, expected, boxes = make_shard(rank, size, identity)
    target = {name: np.zeros_like(each) for name, each in expected.items()}
    report = node.pull(identity, target, sources, boxes=boxes)
    assert all(np.array_equal(target[name], expected[name]) for name in target)
    return report, sum(each.nbytes for each in target.values())


@pytest.fixture
def directory(tmp_path):
    tensors = {name: np.asarray(each) for name, each in GLOBAL_TENSORS.items()}
    for index, names in enumerate((list(tensors)[:3], list(tensors)[3:])):
        part = {name: tensors[name] for name in names}
        safetensors.numpy.save_file(part, tmp_path / f"model-{index}.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({}))
    return tmp_path


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_rank_transfers_only_its_shard_of_a_checkpoint(node, directory, size):
    publication = node.serve(directory, IDENTITY.model, IDENTITY.revision)
    for rank in range(size):
        report, shard_bytes = pull_shard(node, rank, size, [node.address], CHECKPOINT)
        assert (report.bytes, report.rejected) == (shard_bytes, {})
    assert publication.stats()["bytes_sent"] == size * shard_bytes


@pytest.mark.parametrize(
    ("source_size", "target_size"), [(2, 4), (2, 1), (1, 2), (3, 2), (8, 1), (2, 2)]
)
def test_a_shard_is_pulled_from_replicas_of_another_size(
    node, source_size, target_size, caplog, monkeypatch
):
    extend_grace_period(monkeypatch)
    nodes = [allrail.Node("127.0.0.1:0") for _ in range(source_size)]
    for rank, each in enumerate(nodes):
        publish_shard(each, rank, source_size)
    for rank in range(target_size):
        report, shard_bytes = pull_shard(node, rank, target_size, [each.address for each in nodes])
        assert report.bytes == shard_bytes
        assert (report.root is None) == (source_size != target_size)
    assert not caplog.records
    for each in nodes:
        each.close()


def test_tensors_without_boxes_are_global_and_one_node_can_publish_many_shards(node):
    with node.publish(IDENTITY, {name: np.asarray(each) for name, each in GLOBAL_TENSORS.items()}):
        pull_shard(node, 1, 2, [node.address])
    for rank in range(2):
        publish_shard(node, rank, 2)
    target = {name: np.zeros_like(each) for name, each in GLOBAL_TENSORS.items()}
    node.pull(IDENTITY, target, [node.address])
    assert all(np.array_equal(target[name], GLOBAL_TENSORS[name]) for name in GLOBAL_TENSORS)


def test_a_missing_shard_is_named_before_anything_is_written(node):
    publish_shard(node, 0, 2)
    identity, tensors, boxes = make_shard(0, 1)
    target = {name: np.zeros_like(each) for name, each in tensors.items()}
    with pytest.raises(PullError, match=r"no source has 'down'\[0:1200, 240:480]") as raised:
        node.pull(identity, target, [node.address], boxes=boxes)
    assert not raised.value.dirty
    assert is_all_zero(target)


def test_replicas_share_the_load_and_replace_a_killed_source(node, monkeypatch):
    extend_grace_period(monkeypatch)

    def serve_shard(ctx):
        ctx.node = allrail.Node("127.0.0.1:0")
        ctx.publication = publish_shard(
            ctx.node, ctx.rank % 2, 2, max_rate=1e5 if ctx.rank == 0 else None
        )
        return ctx.node.address

    identity, expected, boxes = make_shard(0, 1)
    target = {name: np.zeros_like(each) for name, each in expected.items()}
    with spawn_local_ranks(4) as ranks:
        addresses = ranks.run(serve_shard)
        with node.prepare(identity, target, addresses, boxes=boxes) as plan:
            job = plan.start()
            ranks.run(lambda ctx: wait_until(lambda: ctx.publication.stats()["bytes_sent"]), on=[0])
            os.kill(ranks.processes[0].pid, signal.SIGKILL)
            report = job.wait()
    assert compute_digest(target) == compute_digest(expected)
    assert "failed during the pull" in report.rejected[addresses[0]]
    assert set(addresses[1:]) <= set(report.sources)


@pytest.mark.parametrize(
    ("dtype", "fields", "message"),
    [
        (np.int32, {"kind": "checkpoint"}, "packed values"),
        (np.uint8, {"kind": "checkpoint"}, "packed values"),
        (np.int8, {}, "laid out for their own shard"),
        (np.float16, {"quantization": "marlin"}, "laid out for their own shard"),
        (np.int8, {"kind": "checkpoint"}, None),
    ],
)
def test_layouts_that_cannot_be_sliced_are_rejected(node, dtype, fields, message):
    identity = replace(IDENTITY, **fields)
    node.publish(identity, {"w": np.ones((4, 4), dtype)})
    target = {"w": np.zeros((2, 4), dtype)}
    try:
        node.pull(replace(identity, size=2), target, [node.address], boxes={"w": Shard(0, 0, 2)})
    except PullError as error:
        assert message in str(error)
    assert is_all_zero(target) == bool(message)


def test_different_dtypes_shapes_and_revisions_are_rejected(node, directory):
    node.serve(directory, IDENTITY.model, IDENTITY.revision)
    for identity, array, message in (
        (CHECKPOINT, np.zeros(300, np.float16), "has dtype float32 at the source and float16"),
        (CHECKPOINT, np.zeros(150, np.float32), r"has shape \(300,\) at the source"),
        (replace(CHECKPOINT, revision="new"), np.zeros(300, np.float32), "revision='9f2c41'"),
        (IDENTITY, np.zeros(300, np.float32), "kind='checkpoint', not 'weights'"),
    ):
        with pytest.raises(PullError, match=message):
            node.pull(identity, {"norm": array}, [node.address])


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ({"v": Shard(0, 0, 2)}, "not a tensor of the model"),
        ({"w": Shard(2, 0, 2)}, "no shard 0 of 2 along dim 2"),
        ({"w": Shard(0, 0, 2, [3, 5])}, "do not divide"),
        ({"w": Shard(0, 0, 2, [2, 2])}, "do not cover the tensor"),
        ({"w": Box((6, 4), (3, 0))}, "does not fit"),
        ({"w": [Box((8, 4), (0, 0))] * 2}, "they overlap"),
        ({"w": 3}, "boxes of 'w'"),
    ],
)
def test_invalid_boxes_raise_argument_error(node, boxes, message):
    with pytest.raises(ArgumentError, match=message):
        node.publish(IDENTITY, {"w": np.zeros((4, 4))}, boxes=boxes)


@settings(max_examples=25)
@given(st.data())
def test_a_random_box_is_filled_from_a_random_grid_of_strided_shards(data):
    shape = data.draw(st.lists(st.integers(2, 9), min_size=1, max_size=3))
    global_tensor = np.arange(1, np.prod(shape) + 1).reshape(shape)
    split_points = [data.draw(st.integers(1, extent - 1)) for extent in shape]
    low = [data.draw(st.integers(0, extent - 1)) for extent in shape]
    high = [
        data.draw(st.integers(start + 1, extent)) for start, extent in zip(low, shape, strict=True)
    ]
    with allrail.Node("127.0.0.1:0") as node:
        for rank, sides in enumerate(np.ndindex(*[2] * len(shape))):
            offset = np.multiply(split_points, sides)
            view = global_tensor[tuple(map(slice, offset, np.where(sides, shape, split_points)))]
            identity = replace(IDENTITY, rank=rank, size=8)
            node.publish(identity, {"w": view}, boxes={"w": Box(shape, offset)})
        expected = global_tensor[tuple(map(slice, low, high))]
        target = {"w": np.zeros(expected.shape[::-1], int).T[::-1]}
        report = node.pull(IDENTITY, target, [node.address], boxes={"w": Box(shape, low)})
    assert np.array_equal(target["w"], expected)
    assert report.bytes == expected.nbytes


def test_boxes_are_derived_from_dtensor_placements(node, tmp_path):
    global_tensor = np.arange(16 * 7, dtype=np.float32).reshape(16, 7)
    node.publish(IDENTITY, dict.fromkeys("abcde", global_tensor))

    def check_pull(ctx, address):
        import torch
        import torch.distributed as dist
        from torch.distributed import tensor as dt
        from torch.distributed.tensor.placement_types import _StridedShard

        import allrail.torch

        dist.init_process_group("allrail", f"file://{tmp_path}/store", rank=ctx.rank, world_size=4)
        mesh = dist.init_device_mesh("cpu", (2, 2))
        placements = {
            "a": [dt.Shard(0), dt.Shard(1)],
            "b": [dt.Shard(1), dt.Shard(1)],
            "c": [dt.Replicate(), dt.Shard(0)],
            "d": [dt.Replicate(), _StridedShard(0, split_factor=2)],
            "e": [_StridedShard(0, split_factor=2), dt.Shard(0)],
        }
        expected = {
            name: dt.distribute_tensor(torch.tensor(global_tensor), mesh, each, src_data_rank=None)
            for name, each in placements.items()
        }
        target = {name: torch.zeros_like(each) for name, each in expected.items()}
        with allrail.Node() as reader:
            reader.pull(replace(IDENTITY, rank=ctx.rank, size=4), target, [address])
        return [torch.equal(target[name].to_local(), expected[name].to_local()) for name in target]

    with spawn_local_ranks(4) as ranks:
        assert ranks.run(check_pull, node.address) == [[True] * 5] * 4


@pytest.mark.parametrize("gpu", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_sliced_and_incremental_pulls_on_a_gpu(gpu):
    def check_pull(ctx):
        cuda.select_runtime(gpu)
        source, target = (
            cuda.Tensor(GLOBAL_TENSORS["down"]),
            cuda.Tensor(np.zeros((1200, 240), np.float32)),
        )
        with allrail.Node("127.0.0.1:0") as node:
            node.publish(IDENTITY, {"w": source})
            identity = replace(IDENTITY, rank=1, size=2)
            node.pull(identity, {"w": target}, [node.address], boxes={"w": Shard(1, 1, 2)})
            target.get()
            assert np.array_equal(target.array, GLOBAL_TENSORS["down"][:, 240:])
            stale = GLOBAL_TENSORS["down"].copy()
            stale[0, 0] = -1
            return node.pull(IDENTITY, {"w": cuda.Tensor(stale)}, [node.address]).bytes

    with spawn_local_ranks(1) as ranks:
        assert ranks.run(check_pull) == [_core.BULK_CHUNK_SIZE]


def test_after_an_update_only_changed_chunks_are_transferred(node):
    source, target = make_model(100 * MIB), make_model(100 * MIB, 0)
    publication = node.publish(IDENTITY, source)
    assert node.pull(IDENTITY, target, [node.address]).bytes == publication.bytes
    with publication.update("next"):
        for index in (0, 5_000_000, 9_000_000, -1):  # 1% of the chunks.
            source["embed"][index] = 1
    progress_calls = []
    identity = replace(IDENTITY, revision="next")
    report = node.pull(
        identity,
        target,
        [node.address],
        progress=lambda *arguments: progress_calls.append(arguments),
    )
    assert compute_digest(target) == compute_digest(source)
    assert report.bytes == 4 * _core.BULK_CHUNK_SIZE < 0.02 * publication.bytes
    assert publication.stats()["bytes_sent"] == publication.bytes + report.bytes
    assert progress_calls[-1] == (publication.bytes, publication.bytes)
    assert node.pull(identity, target, [node.address]).bytes == 0
