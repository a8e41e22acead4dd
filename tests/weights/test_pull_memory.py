"""Tensors that get new memory while allrail has their addresses."""

import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from allrail import AllrailError, ArgumentError, Blocks, Identity, PullError, Shard
from allrail.transfer.weights.tensors import ModelTensors
from harness.weights import IDENTITY, MIB, publish_and_pull, wait_until

KV = Identity("org/model", kind="kv")
SHAPE = (40, MIB // 4)  # Large enough that free() unmaps it, so a stale access faults.


def offload(tensor):
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    unrelated = torch.full(SHAPE, 7.0)
    storage.resize_(size)
    return unrelated


def replace_data(tensor):
    tensor.data = torch.empty(SHAPE)


@pytest.fixture(
    params=[offload, replace_data, torch.Tensor.share_memory_, lambda x: x.resize_(80, MIB // 4)],
    ids=["offload", "data", "share_memory", "resize"],
)
def reallocate(request):
    """Gives a tensor new memory, and returns tensors that are likely to reuse the old."""

    def reallocate_tensor(tensor):
        address = tensor.data_ptr()
        result = request.param(tensor)
        assert tensor.data_ptr() != address
        return [torch.full(SHAPE, 7.0), *[result] * (request.param is offload)]

    return reallocate_tensor


def test_a_publication_serves_the_published_values_after_reallocation(node, reallocate):
    node.publish(IDENTITY, {"w": (source := torch.ones(SHAPE))})
    _unrelated = reallocate(source)
    node.pull(IDENTITY, {"w": (whole := torch.zeros(SHAPE))}, node.address)
    half = torch.zeros(SHAPE[0] // 2, SHAPE[1])
    identity = replace(IDENTITY, rank=1, size=2)
    node.pull(identity, {"w": half}, node.address, boxes={"w": Shard(0, 1, 2)})
    assert (whole == 1).all()
    assert (half == 1).all()


def test_reallocating_the_target_during_a_pull_fails_and_corrupts_nothing(
    node, reallocate, monkeypatch
):
    def commit_after_reallocation(self, manifest):
        assert reallocated.wait(60)
        return commit(self, manifest)

    commit, reallocated = ModelTensors.commit, threading.Event()
    monkeypatch.setattr(ModelTensors, "commit", commit_after_reallocation)
    node.publish(IDENTITY, {"w": torch.ones(SHAPE)}, max_rate=100 * MIB)
    job = node.prepare(IDENTITY, {"w": (target := torch.zeros(SHAPE))}, node.address).start()
    wait_until(lambda: job.bytes)
    unrelated = reallocate(target)
    assert not job.done()
    reallocated.set()
    with pytest.raises(PullError, match="'w' was given new memory during the pull"):
        job.wait()
    assert all((each == 7).all() for each in unrelated)


def test_a_reallocated_cache_is_reported_on_both_sides(node, reallocate):
    source_cache, reader_cache = torch.ones(SHAPE), torch.zeros(SHAPE)
    source = node.publish_blocks(KV, {"kv": source_cache}, max_rate=100 * MIB)
    reader = node.block_reader(KV, {"kv": reader_cache})
    source.offer("in flight", range(40))
    reader.fetch("in flight", Blocks(node.address, range(40)))
    unrelated = reallocate(reader_cache) + reallocate(source_cache)
    (fetched,) = reader.poll(30)
    assert "'kv' was given new memory" in fetched.errors[node.address]
    assert all((each == 7).all() for each in unrelated)
    with pytest.raises(AllrailError, match="'kv' was given new memory"):
        source.offer("later", [0])
    with pytest.raises(AllrailError, match="'kv' was given new memory"):
        reader.fetch("later", Blocks(node.address, [0]))


def test_closing_restores_the_storage_and_frees_the_old_memory(node):
    old_memory = weakref.ref(array := np.ones(8))
    kept, moved = torch.ones(8), torch.from_numpy(array)
    del array
    shared = torch.ones(8).share_memory_()
    with node.publish(IDENTITY, {"kept": kept, "moved": moved, "shared": shared}):
        with node.publish(replace(IDENTITY, revision="other"), {"kept": kept}):
            assert shared.is_shared()
        with pytest.raises(RuntimeError):  # torch clones lazily only what its allocator owns.
            torch._lazy_clone(kept)
        moved.share_memory_()
        assert old_memory() is not None
    assert old_memory() is None
    assert torch._lazy_clone(kept).tolist() == [1] * 8


def make_producer(get_array):
    class Producer:
        def __dlpack__(self, **options):
            return get_array().__dlpack__(max_version=options.get("max_version"))

    return Producer()


def test_a_dlpack_producer_that_copies_is_rejected(node):
    copying = {"w": make_producer(lambda: np.ones(64))}
    with pytest.raises(ArgumentError, match="'w' exports a new copy"):
        node.publish(IDENTITY, copying)
    with pytest.raises(ArgumentError, match="'w' exports a new copy"):
        node.pull(IDENTITY, copying, node.address)


def test_a_dlpack_export_outlives_its_producers_reference(node):
    arrays = [np.ones(64)]
    reference = weakref.ref(arrays[0])
    node.publish(IDENTITY, {"w": make_producer(lambda: arrays[0])})
    arrays.clear()
    assert reference() is not None
    node.pull(IDENTITY, {"w": (target := np.zeros(64))}, node.address)
    assert target.tolist() == [1] * 64


@pytest.mark.parametrize("size", [1, 2], ids=["whole", "sliced"])
def test_backward_through_a_pulled_weight_raises(node, size):
    target = torch.nn.Linear(2, 2 // size, bias=False)
    loss = target(torch.ones(2, requires_grad=True)).sum()
    node.publish(IDENTITY, torch.nn.Linear(2, 2, bias=False))
    boxes = {"weight": Shard(0, 0, 2)} if size == 2 else None
    node.pull(replace(IDENTITY, size=size), target, node.address, boxes=boxes)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_pulled(node):
    with torch.inference_mode():
        target = {"w": torch.zeros(3)}
    publish_and_pull(node, {"w": torch.ones(3)}, target)
    assert target["w"].tolist() == [1] * 3
