"""Adapts each library to bind one collective call to given arrays, with no extra Python frame."""

import ctypes
import mmap
import os
import socket
import time
from functools import partial

import numpy as np

import allrail


def record_timestamps(calls):
    """Run `calls` back to back. Return the start time and each call's end time, in nanoseconds."""
    clock, timestamps = time.perf_counter_ns, []
    append_timestamp = timestamps.append
    append_timestamp(clock())
    for call in calls:
        call()
        append_timestamp(clock())
    return timestamps


class Backend:
    """Subclasses define `bind_call(collective, x, out)`. All-reduce and broadcast are in place."""

    dtype = "float32"

    def supports_case(self, case):
        return True

    def time_calls(self, collective, array_pairs):
        calls = [self.bind_call(collective, x, out) for x, out in array_pairs]
        # The library's own barrier synchronizes the ranks and warms up its code path.
        self.barrier()
        self.barrier()
        return record_timestamps(calls)


class Allrail(Backend):
    def __init__(self, world, transport, dtype="float32"):
        self.dtype = dtype
        config = allrail.Config(transport=transport, compression="none")  # The data is artificial.
        self.group = allrail.Group(world.rank, world.size, world.allgather, config=config)
        self.barrier = self.group.barrier

    def supports_case(self, case):
        return self.dtype == "float32" or case.collective == "all_reduce"

    def bind_call(self, collective, x, out):
        method = getattr(self.group, collective)
        return partial(method, x) if out is None else partial(method, x, out=out)


def to_tensor(array):
    import torch

    return torch.from_numpy(array)


class AllrailTensors(Allrail):
    def bind_call(self, collective, x, out):
        return super().bind_call(collective, to_tensor(x), None if out is None else to_tensor(out))


class TorchDistributed(Backend):
    def __init__(self, backend, world, transport):
        import torch
        import torch.distributed as dist

        import allrail.torch  # noqa: F401

        torch.set_num_threads(1)
        os.environ.update(ALLRAIL_TRANSPORT=transport)
        if not dist.is_initialized():
            store = f"file://{os.environ['COMPARISON_DIRECTORY']}/store"
            dist.init_process_group("gloo", store, rank=world.rank, world_size=world.size)
        self.dist, self.group = dist, dist.new_group(backend=backend)
        self.barrier = partial(dist.barrier, self.group)

    def bind_call(self, collective, x, out):
        dist, tensors = self.dist, [to_tensor(array) for array in (out, x) if array is not None]
        function = {
            "all_reduce": dist.all_reduce,
            "all_gather": dist.all_gather_single,
            "reduce_scatter": dist.reduce_scatter_single,
            "all_to_all": dist.all_to_all_single,
            "broadcast": partial(dist.broadcast, src=0),
        }[collective]
        return partial(function, *tensors, group=self.group)


class Mpi(Backend):
    def __init__(self, world, transport):
        self.world, self.barrier = world, world.Barrier

    def bind_call(self, collective, x, out):
        from mpi4py import MPI

        world, x, out = self.world, [x, MPI.FLOAT], [out, MPI.FLOAT]
        return {
            "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, x),
            "all_gather": partial(world.Allgather, x, out),
            "reduce_scatter": partial(world.Reduce_scatter_block, x, out),
            "all_to_all": partial(world.Alltoall, x, out),
            "broadcast": partial(world.Bcast, x),
        }[collective]


class LowerBound(Backend):
    """The all-reduce of lower_bound.c, whose loop and timing are also in C."""

    MAX_BYTES = 64 << 20

    def __init__(self, world, transport):
        directory, self.rank = os.environ["COMPARISON_DIRECTORY"], world.rank
        library = ctypes.CDLL(f"{directory}/lower_bound.so")
        if transport == "shm":
            self.function, self.stride_or_fd = library.all_reduce_over_memory, self.MAX_BYTES + 4096
            descriptor = os.open(f"{directory}/lower_bound", os.O_RDWR | os.O_CREAT)
            os.ftruncate(descriptor, 4 * self.stride_or_fd)
            self.memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        else:
            server = socket.create_server(("127.0.0.1", 0))
            address = world.bcast(server.getsockname())
            self.socket = socket.create_connection(address) if self.rank else server.accept()[0]
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.socket.setblocking(False)
            self.function, self.stride_or_fd = library.all_reduce_over_tcp, self.socket.fileno()
            self.memory = np.ones(self.MAX_BYTES, np.uint8)
        self.function.argtypes = [ctypes.c_size_t] * 7

    def supports_case(self, case):
        return case.collective == "all_reduce" and case.size <= self.MAX_BYTES

    def time_calls(self, collective, array_pairs):
        def bind_arrays(arrays):
            pointers = np.array([x.ctypes.data for x in arrays], np.uint64)
            references.append(pointers)
            common_arguments = (
                self.memory.ctypes.data,
                self.stride_or_fd,
                self.rank,
                pointers.ctypes.data,
            )
            return partial(
                self.function,
                *common_arguments,
                len(arrays),
                arrays[0].nbytes,
                timestamps.ctypes.data,
            )

        references = []  # Keeps the pointer arrays alive.
        timestamps = np.zeros(len(array_pairs) + 2, np.int64)
        barrier_array = np.zeros(1, np.float32)
        run_barriers = bind_arrays([barrier_array, barrier_array])
        run_calls = bind_arrays([x for x, _ in array_pairs])
        run_barriers()
        run_calls()
        return timestamps[:-1]


BACKENDS = {
    "allrail": Allrail,
    "allrail, bfloat16": partial(Allrail, dtype="bfloat16"),
    "allrail, float16": partial(Allrail, dtype="float16"),
    "allrail, tensors": AllrailTensors,
    "allrail, torch.distributed": partial(TorchDistributed, "allrail"),
    "gloo": partial(TorchDistributed, "gloo"),
    "mpi": Mpi,
    "lower_bound": LowerBound,
}
