"""Sending from GPU memory. The emulator's dma-bufs are memfds, which the tests can read."""

import ctypes
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import allrail
from allrail import _core
from allrail.startup import gpu_direct
from harness import cuda, load
from harness.cuda import Tensor
from harness.ranks import spawn_local_ranks
from harness.reference import check_all_reduce

KV = allrail.Identity("model", "1", kind="kv")


def enable_dma_bufs(ctx):
    cuda.select_runtime("emulated")
    cuda.get_emulator_state().supports_dma_buf = 1


def send_from_gpu_over_tcp(ctx):
    """TCP reads the buffer through the CPU's mapping, as it does after a failover."""
    enable_dma_bufs(ctx)
    gpu_direct.create_send_buffer = lambda arena, *_: (
        arena.gpu and _core.GpuSendBuffer(arena.gpu, arena.get_send_buffers())
    )


def is_in_a_dma_buf(values):
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "dma-buf" in path.readlink().name and values.tobytes() in path.read_bytes():
                return True
    return False


def check_collectives(ctx):
    """Return whether a small and a large input were staged on the GPU."""
    check_all_reduce(ctx, 300_001)
    staged = []
    for count in (1000, 100_000):
        inputs = [np.random.default_rng([rank, count]).random(count) for rank in range(ctx.size)]
        assert np.array_equal(ctx.group.all_gather(inputs[ctx.rank]), np.concatenate(inputs))
        staged.append(is_in_a_dma_buf(inputs[ctx.rank][:100]))
    return staged


@pytest.mark.parametrize("direct_ranks", [[0, 1, 2], [1]])
def test_only_large_collectives_are_staged_on_the_gpu(direct_ranks):
    with spawn_local_ranks(3) as ranks:
        ranks.run(send_from_gpu_over_tcp, on=direct_ranks)
        ranks.start_group(gpu="emulated", transport="tcp")
        assert ranks.run(check_collectives) == [[False, rank in direct_ranks] for rank in range(3)]


@pytest.mark.parametrize("block_bytes", [4096, 1003])
def test_pulls_and_blocks_are_staged_on_the_gpu(block_bytes):
    def check_rank(ctx):
        send_from_gpu_over_tcp(ctx)
        values = np.random.default_rng(0).integers(256, size=(600, block_bytes), dtype=np.uint8)
        source, cache = Tensor(values), {"kv": Tensor(np.zeros_like(values))}
        with allrail.Node("127.0.0.1:0", config=allrail.Config(transport="tcp")) as node:
            node.publish_blocks(KV, {"kv": source}).offer("request", range(599, -1, -1))
            reader = node.block_reader(KV, cache)
            reader.fetch("request", allrail.Blocks(node.address, range(600)))
            assert reader.poll(30)[0].ok
            assert np.array_equal(cache["kv"].get(), values[::-1])
            assert is_in_a_dma_buf(values[0])

            target, identity = (
                {"w": Tensor(np.zeros_like(values))},
                allrail.Identity("weights", "1"),
            )
            node.publish(identity, {"w": source})
            node.pull(identity, target, [node.address])
            assert np.array_equal(target["w"].get(), values)
        return cuda.get_emulator_state().dma_bufs

    with spawn_local_ranks(1) as ranks:
        assert ranks.run(check_rank)[0] >= 2


def test_nic_reads_gpu_memory_and_fails_over_to_tcp(lab):
    def load_dma_buf_verbs(ctx):
        enable_dma_bufs(ctx)
        ctypes.CDLL(cuda.EMULATOR_LIBRARY.with_name("libverbs_dma_buf.so"))

    with lab.spawn_ranks() as ranks:
        ranks.run(load_dma_buf_verbs, on=[0])
        ranks.run(enable_dma_bufs, on=[1])  # Soft-RoCE itself refuses to register a dma-buf.
        ranks.start_group(gpu="emulated", gpudirect="always", log="info")
        assert ranks.run(check_collectives) == [[False, True], [False, False]]
        first_log, second_log = ranks.run(lambda ctx: "\n".join(ctx.log_messages))
        assert "verified (GPUDirect): rxe0, rxe1" in first_log
        assert "sent from pinned host memory: [Errno 95] ibv_reg_dmabuf_mr" in second_log

        ranks.run(load.start_replays, (150_001,))
        ranks.run(lambda ctx: ctx.run_shell("ip link set eth0 down; ip link set eth1 down"), on=[1])
        ranks.run(load.wait_for_link_states, {"rxe0": "down", "rxe1": "down", "eth2": "up"})
        ranks.run(load.wait_for_progress)
        ranks.run(load.stop_collectives)


@pytest.mark.parametrize(
    ("nic_path", "expected"),
    [
        ("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:04.0/0000:15:00.0", True),
        ("pci0000:10/0000:10:02.0/0000:16:00.0", False),
        ("pci0000:80/0000:80:01.0/0000:81:00.0", False),
        ("virtual", False),
    ],
)
def test_default_needs_a_shared_pcie_switch(tmp_path, nic_path, expected):
    gpu_path = "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0"
    links = {
        "bus/pci/devices/0000:13:00.0": gpu_path,
        "class/infiniband/mlx5_0": f"{nic_path}/infiniband/mlx5_0",
    }
    for link, target in links.items():
        (tmp_path / link).parent.mkdir(parents=True)
        (tmp_path / link).symlink_to(tmp_path / "devices" / target)
    assert gpu_direct.shares_pcie_switch("0000:13:00.0", "mlx5_0", tmp_path) == expected
