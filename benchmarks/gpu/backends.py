"""The backends that are timed. Each is a list of one object per rank, with Group's methods."""

import ctypes
import functools
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import nvidia.nccl
import torch

import allrail
from allrail import _core
from allrail.cli.local import run_threads
from benchmarks.gpu.timing import kernels, launch_kernel


@functools.cache
def start_allrail(transport, size=2):
    """`transport` may also be "nic": the proxies copy into the peer's memory, as an ideal NIC."""
    groups = [None] * size
    config = allrail.Config(transport="shm" if transport == "nic" else transport, timeout=20)

    def start_rank(rank, size, exchange):
        groups[rank] = allrail.Group(rank, size, exchange, config=config, device="cuda:0")
        return 0

    attach_gpu = functools.partial(
        _core.attach_gpu, proxy_all_peers=transport == "nic", share_proxy_thread=False
    )
    with mock.patch.object(_core, "attach_gpu", attach_gpu):
        assert run_threads(size, start_rank) == 0
    return groups


class LowerBound:
    """One of two ranks of an all-reduce with no checks, from kernels.cu."""

    def __init__(self, signal, send_buffer, recv_buffer):
        self.name = f"launch_{signal}_all_reduce"
        self.send_buffer, self.recv_buffer = send_buffer, recv_buffer
        self.sequences = torch.zeros(1024, dtype=torch.int32, device="cuda")

    def all_reduce(self, x, out):
        launch_kernel(
            self.name, x, out, x.nbytes, self.send_buffer, self.recv_buffer, self.sequences
        )


def allocate_buffers():
    """Return a pinned buffer for each of two ranks, filled with 0xFF."""
    size = kernels.get_buffer_size()
    return [torch.full((size,), 0xFF, dtype=torch.uint8, pin_memory=True) for _ in range(2)]


def make_lower_bound(signal):
    """Return a lower-bound backend, which must be used with a single message size."""
    buffers = allocate_buffers()
    return [LowerBound(signal, buffers[1 - rank], buffers[rank]) for rank in range(2)]


@contextmanager
def run_proxied_lower_bound(size):
    """The flag kernel, with a thread for each rank that copies as an ideal NIC would."""
    send_buffers, recv_buffers, stop = allocate_buffers(), allocate_buffers(), ctypes.c_int(0)

    def run_nic(rank):
        arguments = send_buffers[rank].data_ptr(), recv_buffers[1 - rank].data_ptr(), size
        kernels.run_nic_model(*map(ctypes.c_int64, arguments), ctypes.byref(stop))

    threads = [threading.Thread(target=run_nic, args=(rank,)) for rank in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield [
            LowerBound("flag", *buffers) for buffers in zip(send_buffers, recv_buffers, strict=True)
        ]
    finally:
        stop.value = 1
        for thread in threads:
            thread.join()


class Nccl:
    """One rank, in a copy of the library with a unique NCCL_HOSTID.

    NCCL rejects two ranks on one GPU of one host. Ranks on two hosts use its socket transport.
    """

    BFLOAT16, SUM = 9, 0

    class UniqueId(ctypes.Structure):
        _fields_ = [("words", ctypes.c_int64 * 16)]

    def __init__(self, rank):
        self.rank = rank
        self.communicator = ctypes.c_void_p()
        os.environ.update(NCCL_SOCKET_IFNAME="=lo", NCCL_IB_DISABLE="1", NCCL_RUNTIME_CONNECT="0")
        os.environ["NCCL_HOSTID"] = f"host{rank}"
        with tempfile.TemporaryDirectory() as directory:
            path = shutil.copy(Path(nvidia.nccl.__path__[0], "lib/libnccl.so.2"), directory)
            self.library = ctypes.CDLL(path, os.RTLD_DEEPBIND)
        # The first communicator makes the library read NCCL_HOSTID.
        self.call_nccl("CommInitRank", ctypes.byref(self.communicator), 1, self.create_id(), 0)

    def call_nccl(self, name, *arguments):
        assert getattr(self.library, f"nccl{name}")(*arguments) == 0, name

    def create_id(self):
        self.call_nccl("GetUniqueId", ctypes.byref(unique_id := self.UniqueId()))
        return unique_id

    def connect(self, size, unique_id):
        self.call_nccl("CommInitRank", ctypes.byref(self.communicator), size, unique_id, self.rank)

    def enqueue(self, name, tensors, count, *options):
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
        stream = ctypes.c_void_p(torch.cuda.get_current_stream().cuda_stream)
        count = ctypes.c_size_t(count)
        self.call_nccl(name, *pointers, count, self.BFLOAT16, *options, self.communicator, stream)

    def all_reduce(self, x, out):
        self.enqueue("AllReduce", (x, out), x.numel(), self.SUM)

    def all_gather(self, x, out):
        self.enqueue("AllGather", (x, out), x.numel())

    def reduce_scatter(self, x, out):
        self.enqueue("ReduceScatter", (x, out), out.numel(), self.SUM)

    def all_to_all(self, x, out):
        self.enqueue("AlltoAll", (x, out), x.numel() // 2)

    def broadcast(self, x, out):
        self.enqueue("Broadcast", (x, out), x.numel(), 0)

    def send(self, x, peer):
        self.enqueue("Send", (x,), x.numel(), peer)

    def recv(self, x, peer):
        self.enqueue("Recv", (x,), x.numel(), peer)


@functools.cache
def start_nccl(size=2):
    ranks = [Nccl(rank) for rank in range(size)]
    unique_id = ranks[0].create_id()
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(lambda rank: rank.connect(size, unique_id), ranks))
    return ranks
