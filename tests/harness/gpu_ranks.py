"""Starts groups with ranks on a GPU, and generates their inputs and expected sums."""

import os
from contextlib import contextmanager

import numpy as np

import allrail
from allrail.cli.local import run_threads
from harness import cuda, reference
from harness.ranks import spawn_local_ranks


@contextmanager
def start_gpu_cpu_pair(gpu, transport="tcp", **settings):
    """Rank 0 is on the GPU and rank 1 on the CPU."""
    with spawn_local_ranks(2) as ranks:
        ranks.start_group({0: {"gpu": gpu}}, transport=transport, **settings)
        yield ranks


def run_on_one_gpu(gpu, size, work, multiprocessors=64, **settings):
    """Return each rank's `work(group)`. Ranks are threads, so their kernels run concurrently."""

    def run_process(_):
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # A hardware queue for each stream.
        device, results = cuda.select_runtime(gpu), [None] * size
        if gpu == "emulated":
            cuda.get_emulator_state().multiprocessors = multiprocessors
        config = allrail.Config(**{"transport": "shm", "timeout": 30} | settings)

        def run_rank(rank, size, exchange):
            group = allrail.Group(rank, size, exchange, config=config, device=device)
            with cuda.use_stream(cuda.create_stream()):
                try:
                    results[rank] = work(group)
                except BaseException as error:
                    results[rank] = error
            exchange(b"")  # A barrier: no rank closes while a peer still needs it.
            group.close()
            return 0

        run_threads(size, run_rank)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    with spawn_local_ranks(1) as ranks:
        return ranks.run(run_process)[0]


def make_input(rank, seed, count=5120, dtype="bfloat16"):
    return reference.make_array(dtype, count, [seed, rank])


def compute_sum(seed, count=5120, dtype="bfloat16", size=2):
    return reference.reduce_arrays(
        [make_input(rank, seed, count, dtype) for rank in range(size)], "sum"
    )


def is_poisoned(tensor):
    """Return whether every byte is 0xFF, which is what a failed kernel writes to its output."""
    return (tensor.get().view(np.uint8) == 0xFF).all()
