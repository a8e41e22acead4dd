"""Test models, and helpers for tests of pulls."""

import hashlib
import os
import signal
import time
from pathlib import Path

import numpy as np

import allrail
from allrail.transfer.client import handshake

IDENTITY = allrail.Identity("org/model", "9f2c41")
TOKEN = "a secret that only the tests know"
MIB = 1 << 20


def make_model(size=3 * MIB, seed=1):
    """Three tensors of uneven sizes. Seed 0 gives zeros."""
    element_counts = {"embed": size // 8, "layers.0.weight": size // 8 - 77, "norm": 77}
    return {
        name: np.zeros(element_count, np.float32)
        if seed == 0
        else (
            np.arange(element_count, dtype=np.uint32) * np.uint32(2654435761)
            + np.uint32(seed + element_count)
        ).view(np.float32)
        for name, element_count in element_counts.items()
    }


def compute_digest(tensors):
    return hashlib.sha256(
        b"".join(hashlib.sha256(each).digest() for each in tensors.values())
    ).hexdigest()


def is_all_zero(tensors):
    return not any(np.asarray(each).any() for each in tensors.values())


def publish_and_pull(node, source, target, identity=IDENTITY, **options):
    with node.publish(identity, source, **options):
        return node.pull(identity, target, [node.address], **options)


def wait_until(predicate, timeout=30):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the predicate is still false after {timeout} s"
        time.sleep(0.005)


def extend_grace_period(monkeypatch):
    """Prevents a pull from skipping a source that responds late on a loaded machine."""
    monkeypatch.setattr(handshake, "_GRACE_PERIOD", 30.0)


def suspend_process(pid):
    """Returns when SIGSTOP has stopped every thread."""
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")
    wait_until(lambda: all("State:\tT" in each.read_text() for each in threads.glob("*/status")))


def start_source(ctx, listen="127.0.0.1:0", size=3 * MIB, seed=1, max_rate=None, settings=None):
    ctx.node = allrail.Node(listen, config=allrail.Config(**settings or {}))
    ctx.model = make_model(size, seed)
    ctx.publication = ctx.node.publish(IDENTITY, ctx.model, max_rate=max_rate)
    return ctx.node.address


def start_pull(ctx, sources, size=3 * MIB, settings=None):
    """Returns after the first bytes have been written."""
    ctx.node = allrail.Node(config=allrail.Config(**settings or {}))
    ctx.model = make_model(size, 0)
    ctx.job = ctx.node.prepare(IDENTITY, ctx.model, sources).start()
    wait_until(lambda: ctx.job.bytes)


def finish_pull(ctx, size=3 * MIB, seed=1):
    report = ctx.job.wait()
    assert compute_digest(ctx.model) == compute_digest(make_model(size, seed))
    return report
