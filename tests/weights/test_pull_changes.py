"""Updates with `track_changes`, after which readers get only the changed bytes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import allrail
from allrail import PullError, Shard
from allrail.transfer.net import cores
from harness.weights import IDENTITY, MIB, compute_digest, make_model

NEXT = replace(IDENTITY, revision="2")
SHAPES = {"embed": (1001, 384), "flags": (3,), "up": (1536, 384), "down": (384, 1536)}
SHARD_DIMS = {"up": 0, "down": 1}


class Trainer:
    """fp32 parameters under AdamW, and the bf16 copy of them that is published.

    A step changes about 1% of the bf16 elements.
    """

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.parameters = {name: self.sample(shape) * 0.1 for name, shape in SHAPES.items()}
        self.optimizer = torch.optim.AdamW(self.parameters.values(), lr=1e-6)
        self.weights = {name: value.bfloat16() for name, value in self.parameters.items()}
        self.weights["flags"] = torch.ones(3, dtype=torch.bool)  # It misaligns the next tensor.

    def sample(self, shape):
        return torch.randn(shape, generator=self.generator)

    def run_step(self):
        for parameter in self.parameters.values():
            parameter.grad = self.sample(parameter.shape)
        self.optimizer.step()
        for name, parameter in self.parameters.items():
            self.weights[name].copy_(parameter)

    def get_shard(self, rank, size):
        return {
            name: value.chunk(size, SHARD_DIMS[name])[rank] if name in SHARD_DIMS else value
            for name, value in self.weights.items()
        }


def assert_same_tensors(actual, expected):
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def flip_bytes(model, stride=1000):
    for tensor in model.values():
        tensor.view(np.uint8)[::stride] ^= 1


@pytest.mark.parametrize(("transport", "size"), [("shm", 1), ("tcp", 1), ("shm", 2), ("tcp", 4)])
def test_each_adamw_step_transfers_under_three_percent(transport, size):
    trainer, rank = Trainer(), size - 1
    boxes = {name: Shard(dim, rank, size) for name, dim in SHARD_DIMS.items() if size > 1}
    target = {name: value.clone() for name, value in trainer.get_shard(rank, size).items()}
    if size == 4:
        target["up"] = target["up"].T.contiguous().T
    total_bytes = sum(tensor.nbytes for tensor in target.values())
    with allrail.Node("127.0.0.1:0", config=allrail.Config(transport=transport)) as node:
        publication = node.publish(IDENTITY, trainer.weights)
        for revision in "234":
            with publication.update(revision=revision, track_changes=True):
                trainer.run_step()
            sent_before = publication.stats()["bytes_sent"]
            identity = replace(IDENTITY, revision=revision, rank=rank, size=size)
            report = node.pull(identity, target, [node.address], boxes=boxes)
            assert_same_tensors(target, trainer.get_shard(rank, size))
            assert 0 < report.bytes < 0.03 * total_bytes
            assert publication.stats()["bytes_sent"] - sent_before == report.bytes


def test_changes_are_combined_from_the_shards_of_a_trainer(node):
    trainer = Trainer()
    target = {name: value.clone() for name, value in trainer.weights.items()}
    shards = [{k: v.clone() for k, v in trainer.get_shard(rank, 2).items()} for rank in range(2)]
    trainer.run_step()
    for rank, shard in enumerate(shards):
        boxes = {name: Shard(dim, rank, 2) for name, dim in SHARD_DIMS.items()}
        publication = node.publish(replace(IDENTITY, rank=rank, size=2), shard, boxes=boxes)
        with publication.update(revision="2", track_changes=True):
            shard.update({k: v.clone() for k, v in trainer.get_shard(rank, 2).items()})
    report = node.pull(NEXT, target, [node.address])
    assert_same_tensors(target, trainer.weights)
    assert 0 < report.bytes < 0.03 * sum(tensor.nbytes for tensor in target.values())


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("free_core_count", [0, 3])
def test_only_chunks_that_were_not_the_previous_revision_are_transferred_whole(
    node, monkeypatch, verify, free_core_count
):
    monkeypatch.setattr(cores, "count_free_cores", lambda: free_core_count)
    source, damaged, empty = (make_model(16 * MIB, seed) for seed in (1, 1, 0))
    damaged["embed"].view(np.uint8)[[1, 5 * MIB + 1]] ^= 1
    with node.publish(IDENTITY, source).update(revision="2", track_changes=True):
        flip_bytes(source)
    for target, min_bytes, max_bytes in ((damaged, 0.49, 1), (empty, 16, 16.02)):
        report = node.pull(NEXT, target, [node.address], verify=verify)
        assert compute_digest(target) == compute_digest(source)
        assert min_bytes * MIB < report.bytes < max_bytes * MIB


def test_a_reader_that_skipped_a_revision_gets_the_right_bytes(node):
    source, target = make_model(), make_model()
    publication = node.publish(IDENTITY, source)
    for stride in (999, 1000):
        with publication.update(revision="2", track_changes=True):
            flip_bytes(source, stride)
    assert node.pull(NEXT, target, [node.address]).bytes >= 3 * MIB
    assert compute_digest(target) == compute_digest(source)


@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_modification_outside_an_update_fails_the_pull(node, is_sliced):
    source, target = {"w": np.ones(1000, np.float32)}, {"w": np.ones(1000, np.float32)}
    with node.publish(IDENTITY, source).update(revision="2", track_changes=True):
        source["w"][0] = 2
    source["w"][0] = 3
    identity, boxes = NEXT, None
    if is_sliced:
        target["w"] = target["w"][:500]
        identity, boxes = replace(NEXT, size=2), {"w": Shard(0, 0, 2)}
    with pytest.raises(PullError, match="does not match its digest") as error:
        node.pull(identity, target, [node.address], boxes=boxes)
    assert not error.value.dirty
    assert (target["w"] == 1).all()


def test_an_update_may_resize_the_model(node):
    source, target = make_model(MIB), make_model(2 * MIB, 0)
    with node.publish(IDENTITY, source).update(revision="2", track_changes=True):
        source.update(make_model(2 * MIB))
    assert node.pull(NEXT, target, [node.address]).bytes == 2 * MIB
    assert compute_digest(target) == compute_digest(source)


@settings(max_examples=25)
@given(
    st.tuples(st.sampled_from([1, 2, 600]), st.sampled_from([2, 6, 130, 1002])),
    st.sampled_from([0, 1e-5, 0.004, 0.3, 1]),
    st.sampled_from(["whole", "sliced", "strided source"]),
)
def test_any_pattern_of_changes_is_reproduced(shape, density, layout):
    random = np.random.default_rng(0)
    values = random.integers(-128, 128, shape, np.int8)
    source = np.repeat(values, 2, 1)[:, ::2] if layout == "strided source" else values
    size = 1 if layout == "whole" else 2
    target = np.split(source, size, 1)[-1].copy()
    identity = replace(IDENTITY, kind="checkpoint")
    with allrail.Node("127.0.0.1:0") as node:
        with node.publish(identity, {"w": source}).update(track_changes=True):
            source ^= random.random(shape) < density
            source[-1, -1] += 1
        node.pull(
            replace(identity, rank=size - 1, size=size),
            {"w": target},
            [node.address],
            boxes={"w": Shard(1, size - 1, size)} if size > 1 else None,
        )
    assert np.array_equal(target, np.split(source, size, 1)[-1])
