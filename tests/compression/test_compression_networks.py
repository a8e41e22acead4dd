"""The decision to encode, graphs, failover, relaying and corruption, on real connections."""

import ctypes
import struct
from pathlib import Path

import numpy as np
import pytest

from allrail import PeerError
from harness import compression, cuda
from harness.compression import count_bytes_sent, make_compressible
from harness.gpu_ranks import start_gpu_cpu_pair
from harness.ranks import spawn_local_ranks
from harness.reference import assert_bitwise_equal, reduce_arrays


def measure_ratio(ctx, count=300_000, seed=0):
    """Check an all-reduce on two ranks, and return its size divided by the bytes sent."""
    inputs = [make_compressible("bfloat16", count, [seed, rank]) for rank in range(ctx.size)]
    before = count_bytes_sent(ctx.group)
    result = ctx.group.all_reduce(inputs[ctx.rank].copy())
    assert_bitwise_equal(result, reduce_arrays(inputs, "sum"))
    return result.nbytes / (count_bytes_sent(ctx.group) - before)


@pytest.mark.parametrize("device", [None, "emulated"], ids=["cpu", "gpu"])
def test_a_slow_rail_is_compressed_by_default(network, device):
    network.add_rails(1).limit_rate("rail0", 50)
    ranks = network.spawn_ranks()
    ranks.start_group({0: {"gpu": device}})
    assert min(ranks.run(measure_ratio)) > 1.38
    assert max(ranks.run(measure_ratio, 30_000)) < 1
    if device is None:
        ranks.run(lambda ctx: ctx.group.close())
        ranks.start_group({1: {"compression": "none"}})
        assert max(ranks.run(measure_ratio)) < 1


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_one_host_is_not_compressed_by_default(transport):
    with spawn_local_ranks(2) as ranks:
        ranks.start_group(transport=transport)
        assert max(ranks.run(measure_ratio)) < 1


@pytest.mark.parametrize("device", [None, "emulated"], ids=["cpu", "gpu"])
def test_encoded_chunks_are_resent_after_a_failover(network, device):
    ranks = network.add_rails(2).spawn_ranks()
    ranks.start_group({0: {"gpu": device}}, compression="lossless")
    network.drop_packets(1, "rail0")
    for seed in range(20):
        ranks.run(measure_ratio, 600_000, seed)
        if all(ranks.run(lambda ctx: ctx.get_link_field("failovers")["rail0"])):
            break
    else:
        raise AssertionError("rail0 did not fail over")
    assert network.stop_dropping(1, "rail0") > 0
    assert min(ranks.run(measure_ratio)) > 1.38


def test_encoded_chunks_are_relayed(network):
    def check_rank(ctx):
        inputs = [make_compressible("bfloat16", 600_000, rank) for rank in range(3)]
        x = inputs[ctx.rank]
        assert_bitwise_equal(ctx.group.all_reduce(x.copy()), reduce_arrays(inputs, "sum"))
        ctx.group.barrier()
        relayed = [link["bytes_sent"] for link in ctx.group.stats()["links"] if link.get("via")]
        result = ctx.group.all_reduce(x.copy(), compression="int8")
        assert_bitwise_equal(result, compression.all_reduce_two_shot(inputs, "int8"))
        return x.nbytes * 2 / 3 / sum(relayed) if ctx.rank != 1 else None

    ranks = network.add_ring(3, closed=False).spawn_ranks((0, 1, 2))
    ranks.start_group(compression="lossless")
    first_ratio, _, last_ratio = ranks.run(check_rank)
    assert min(first_ratio, last_ratio) > 1.35


@pytest.mark.parametrize("mode", ["lossless", "int8"])
def test_graph_replays_encode_new_inputs(gpu, mode):
    def check_rank(ctx):
        if ctx.rank == 0:
            x = cuda.Tensor(make_compressible("bfloat16", 300_000, 0))
            replay = cuda.capture_graph(lambda: ctx.group.native.all_reduce(x, compression=mode))
        for seed in range(3):
            inputs = [make_compressible("bfloat16", 300_000, [seed, rank]) for rank in range(2)]
            if seed == 1:  # Incompressible.
                inputs[0].view(np.uint16)[:] = np.random.default_rng(0).integers(
                    0, 1 << 16, 300_000
                )
            if ctx.rank == 0:
                x.set(inputs[0])
                replay()
                result = x.get()
            else:
                result = ctx.group.all_reduce(inputs[1].copy(), compression=mode)
            expected = (
                compression.all_reduce_one_shot(inputs, mode)
                if mode == "int8"
                else reduce_arrays(inputs, "sum")
            )
            assert_bitwise_equal(result, expected)
        assert count_bytes_sent(ctx.group) < 2.5 * result.nbytes

    with start_gpu_cpu_pair(gpu) as ranks:
        ranks.run(check_rank)


def find_received_chunk(header, raw_size):
    """Return the address of the payload after the call header `header`, in this rank's arena."""
    signature = struct.pack("2I", raw_size, 0)
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if line.split()[1].startswith("rw") and end - start > 8 << 20:
            memory = np.frombuffer((ctypes.c_char * (end - start)).from_address(start), np.uint64)
            for index in np.flatnonzero(memory[::8] == np.frombuffer(signature, np.uint64)):
                if header in ctypes.string_at(start + 64 * int(index - 1), 64):
                    return start + 64 * int(index)
    return None


@pytest.mark.parametrize("device", [None, "emulated"], ids=["cpu", "gpu"])
def test_a_corrupt_chunk_is_an_error(device):
    """Rank 1 is late, and flips a bit of the chunk that waits in its receive buffer."""

    def check_rank(ctx):
        x = make_compressible("bfloat16", 12_000, ctx.rank)
        if ctx.rank == 0:
            return ctx.group.all_reduce(x)
        ctx.wait_until(lambda: find_received_chunk(b"bfloat16", x.nbytes))
        ctypes.c_uint8.from_address(find_received_chunk(b"bfloat16", x.nbytes) + 200).value ^= 4
        with pytest.raises(PeerError, match="a compressed chunk from rank 0 is corrupt"):
            ctx.group.all_reduce(x)
        return x

    with spawn_local_ranks(2) as ranks:
        ranks.start_group({1: {"gpu": device}}, transport="tcp", compression="lossless")
        result = ranks.try_run(check_rank)[1]
    assert isinstance(result, np.ndarray), result
    assert device is None or (result.view(np.uint8) == 0xFF).all()
