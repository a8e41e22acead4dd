"""Pulls and KV block fetches between two nodes of this process, over shared memory."""

import statistics
import time

import torch

import allrail
from benchmarks.gpu.all_reduce import KIB, MIB
from benchmarks.report import format_number, print_table


def make_tensors(device, count, shape):
    return {
        str(index): torch.randint(0, 256, shape, dtype=torch.uint8, device=device)
        for index in range(count)
    }


def measure_rate(transfer, source, target):
    """Return the median GB/s of five transfers into a cleared target."""
    samples = []
    for _ in range(5):
        for tensor in target.values():
            tensor.zero_()
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        transfer()
        samples.append(time.perf_counter() - start_time)
    assert all(torch.equal(source[name], target[name]) for name in source)
    return sum(tensor.nbytes for tensor in source.values()) / statistics.median(samples) / 1e9


def time_pull(device):
    identity = allrail.Identity("benchmark", "1")
    source, target = (make_tensors(device, 128, (4 * MIB,)) for _ in range(2))
    with allrail.Node("127.0.0.1:0") as server, allrail.Node() as client:
        server.publish(identity, source)
        return measure_rate(lambda: client.pull(identity, target, [server.address]), source, target)


def time_block_fetch(device, segment_size):
    """A block has one segment in each of 32 layers. 64 MiB are fetched in a shuffled order."""
    identity, block_count = allrail.Identity("benchmark", "1", kind="kv"), 2 * MIB // segment_size
    source, target = (make_tensors(device, 32, (block_count, segment_size)) for _ in range(2))
    blocks = torch.randperm(block_count).tolist()
    with allrail.Node("127.0.0.1:0") as server, allrail.Node() as client:
        publication = server.publish_blocks(identity, source, dim=0)
        reader = client.block_reader(identity, into=target, dim=0)
        requests = map(str, range(100))

        def fetch_blocks():
            publication.offer(request := next(requests), blocks)
            reader.fetch(request, [allrail.Blocks(server.address, blocks)])
            (fetched,) = reader.poll(20)
            assert fetched.ok, fetched.errors

        return measure_rate(fetch_blocks, source, target)


def time_transfers():
    devices = ("cuda", "cpu")
    rows = [["Pull of 512 MiB", *(format_number(time_pull(device)) for device in devices)]]
    for size in (2 * KIB, 32 * KIB):
        rates = (format_number(time_block_fetch(device, size)) for device in devices)
        rows.append([f"KV blocks in segments of {size // KIB} KiB", *rates])
    print_table(["GB/s", "GPU memory", "Host memory"], rows)
