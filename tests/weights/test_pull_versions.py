"""A pull writes one version of one model, regardless of the order and speed of its sources."""

import itertools
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from allrail import Identity, Node, PullError, Shard
from allrail.transfer.net import listener
from harness.weights import IDENTITY, MIB, extend_grace_period, is_all_zero, wait_until


@pytest.fixture
def make_node():
    with ExitStack() as nodes:
        yield lambda: nodes.enter_context(Node("127.0.0.1:0"))


@pytest.mark.parametrize("different_index", [0, 5])
def test_sources_with_different_content_are_rejected_in_any_order(
    node, make_node, different_index, monkeypatch
):
    """Six sources exceed `Target.max_active_sources`."""
    extend_grace_period(monkeypatch)
    sources = [make_node() for _ in range(6)]
    for index, source in enumerate(sources):
        source.publish(IDENTITY, {"w": np.full(4, 1.0 + (index == different_index))})
    with pytest.raises(PullError, match=r"different content hash from .* under the same identity"):
        node.pull(IDENTITY, target := {"w": np.zeros(4)}, [each.address for each in sources])
    assert is_all_zero(target)


def test_without_a_revision_a_slow_source_is_compared_too(node, make_node, monkeypatch):
    def authenticate_slowly(channel, *arguments):
        if channel.raw_socket.getsockname()[1] == int(slow.address.split(":")[1]):
            time.sleep(0.6)
        return authenticate_reader(channel, *arguments)

    authenticate_reader, fast, slow = listener.authenticate_reader, make_node(), make_node()
    monkeypatch.setattr(listener, "authenticate_reader", authenticate_slowly)
    fast.publish(Identity("m"), {"w": np.full(4, 1.0)})
    slow.publish(Identity("m"), {"w": np.full(4, 2.0)})
    with pytest.raises(PullError, match="different content hash"):
        node.pull(Identity("m"), {"w": np.zeros(4)}, [fast.address, slow.address])


def publish_shard(node, rank, size, value=1.0, length=8, max_rate=None, **unboxed):
    tensors = {"w": np.full(length // size, value)} | unboxed
    identity, boxes = replace(IDENTITY, rank=rank, size=size), {"w": Shard(0, rank, size)}
    return tensors, node.publish(identity, tensors, boxes=boxes, max_rate=max_rate)


def pull_quarter(node, sources, **unboxed):
    target = {"w": np.zeros(2)} | unboxed
    node.pull(replace(IDENTITY, size=4), target, sources, boxes={"w": Shard(0, 0, 4)})
    return target


def test_a_tensor_without_a_box_must_be_equal_on_all_ranks(node, make_node):
    sources = [make_node(), make_node()]
    for rank, source in enumerate(sources):
        publish_shard(source, rank, 2, norm=np.ones(3), expert=np.full(3, rank + 1.0))
    for addresses in itertools.permutations(each.address for each in sources):
        with pytest.raises(PullError, match="'expert' differs between source ranks 0 and 1"):
            pull_quarter(node, addresses, expert=np.zeros(3))
        assert pull_quarter(node, addresses, norm=np.zeros(3))["norm"].all()
    with pytest.raises(PullError, match="'expert' has no box, and without source rank 1 of 2"):
        pull_quarter(node, sources[0].address, expert=np.zeros(3))
    assert pull_quarter(node, sources[0].address)["w"].all()


def test_shards_are_combined_only_after_the_same_updates(node):
    def update_shard(rank):
        tensors, publication = shards[rank]
        with publication.update():
            tensors["w"] += 1

    shards, target = [publish_shard(node, rank, 2) for rank in range(2)], {"w": np.zeros(8)}
    update_shard(0)
    with pytest.raises(PullError, match="the shards are at different versions"):
        node.pull(IDENTITY, target, node.address)
    assert is_all_zero(target)
    update_shard(1)
    node.pull(IDENTITY, target, node.address)
    assert target["w"].tolist() == [2] * 8


def test_shards_of_different_sizes_are_not_combined(node):
    publish_shard(node, 0, 2)
    for rank in (2, 3):
        publish_shard(node, rank, 4, value=2.0)
    with pytest.raises(PullError, match=r"no source has 'w'\[4:8]"):
        node.pull(IDENTITY, {"w": np.zeros(8)}, node.address)


def test_a_pull_restarts_on_another_size_when_a_shard_is_lost(node, make_node, monkeypatch):
    extend_grace_period(monkeypatch)
    halves, quarters = make_node(), make_node()
    publish_shard(halves, 0, 2, length=MIB)
    _, slow = publish_shard(halves, 1, 2, length=MIB, max_rate=MIB)
    for rank in range(4):
        publish_shard(quarters, rank, 4, value=2.0, length=MIB)
    target = {"w": np.zeros(MIB)}
    job = node.prepare(IDENTITY, target, [quarters.address, halves.address]).start()
    wait_until(lambda: target["w"][MIB // 2] == 1)
    slow.close(drain=0)
    job.wait()
    assert (target["w"] == 2).all()


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_change_outside_update_fails_a_sliced_pull(node, step):
    node.publish(IDENTITY, {"first": np.ones(MIB // 8), "w": (source := np.ones(8 * step)[::step])})
    source[1] = 2
    with pytest.raises(PullError, match="changed outside update"):
        pull_quarter(node, node.address)
