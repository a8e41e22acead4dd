"""Fetches one request's scattered KV blocks over warm connections: allrail, NIXL and Mooncake.

allrail is timed from `fetch` until `poll` returns, including leases and verification. The other
libraries' descriptor lists are built beforehand, and they verify nothing.
"""

import itertools
import time

import numpy as np

import allrail
from benchmarks.pull import (
    compare_backends,
    prepare_mooncake,
    prepare_nixl,
    run_in_peer_environment,
)
from benchmarks.report import format_number, print_table
from harness.network import Network
from harness.weights import TOKEN

KV_IDENTITY = allrail.Identity("org/model", kind="kv")
BLOCK_BYTES, CACHE_BLOCK_COUNT, TRIAL_COUNT = 16 << 10, 16384, 21


def choose_blocks(rank, block_count):
    return np.random.default_rng(rank).permutation(CACHE_BLOCK_COUNT)[:block_count]


def allocate_cache(ctx, block_bytes, block_count):
    """Rank 0 reads and rank 1 is the source."""
    ctx.cache = np.arange(CACHE_BLOCK_COUNT * block_bytes // 8).reshape(CACHE_BLOCK_COUNT, -1)
    ctx.blocks = choose_blocks(ctx.rank, block_count)
    ctx.regions = [(ctx.cache.ctypes.data, ctx.cache.nbytes)]
    ctx.segments = [
        (ctx.cache.ctypes.data + block * block_bytes, block_bytes) for block in ctx.blocks.tolist()
    ]
    ctx.expected = ctx.cache[choose_blocks(1, block_count)]


def prepare_allrail(ctx, transport):
    ctx.node = allrail.Node("127.0.0.1:0", config=allrail.Config(transport=transport, token=TOKEN))
    address, request_ids = ctx.exchange(ctx.node.address)[1], map(str, itertools.count())
    if ctx.rank:
        ctx.source = ctx.node.publish_blocks(KV_IDENTITY, {"kv": ctx.cache})
        for request_id in itertools.islice(request_ids, TRIAL_COUNT + 1):
            ctx.source.offer(request_id, ctx.blocks, lease=3600)
    reader, blocks = ctx.node.block_reader(KV_IDENTITY, {"kv": ctx.cache}), ctx.blocks.tolist()

    def fetch_blocks():
        reader.fetch(next(request_ids), allrail.Blocks(address, blocks))
        assert reader.poll(60)[0].ok

    ctx.pull = fetch_blocks


def time_fetch(ctx):
    ctx.cache[ctx.blocks] = -1
    start_time = time.perf_counter()
    ctx.pull()
    seconds = time.perf_counter() - start_time
    assert np.array_equal(ctx.cache[ctx.blocks], ctx.expected)
    return seconds


def compare_with_peers():
    rows = []
    for transport, block_count in (("tcp", 4096), ("tcp", 64), ("shm", 4096)):
        backends = [prepare_allrail, prepare_nixl, *[prepare_mooncake] * (transport == "tcp")]
        with Network() as network:
            times = compare_backends(
                network,
                backends,
                transport,
                BLOCK_BYTES,
                block_count,
                TRIAL_COUNT,
                (allocate_cache, time_fetch),
            )
        cells = [format_number(seconds * 1e3) for seconds in times] + [""] * (3 - len(times))
        rows.append([f"{block_count:,} on {transport}", *cells, f"{min(times[1:]) / times[0]:.2f}"])
    print_table(
        ["Blocks of 16 KiB", "allrail, ms", "NIXL", "Mooncake", "Ratio to the faster"], rows
    )


def main():
    run_in_peer_environment(compare_with_peers)
