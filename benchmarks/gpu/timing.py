"""Times work on the GPU's own clock, with one stream for each rank."""

import ctypes
import functools
import statistics

import torch

from harness.cuda import BUILD_DIRECTORY

kernels = ctypes.CDLL(BUILD_DIRECTORY / "libgpu_benchmark.so")
SAMPLE_COUNT = 7


def launch_kernel(name, *arguments):
    """Launch a kernel of kernels.cu on the current stream. Every argument is 64 bits wide."""
    words = [
        argument.data_ptr() if torch.is_tensor(argument) else argument for argument in arguments
    ]
    stream = torch.cuda.get_current_stream().cuda_stream
    assert getattr(kernels, name)(*map(ctypes.c_int64, [*words, stream])) == 0


@functools.cache
def get_stream(rank):
    return torch.cuda.Stream()


def run_on_ranks(calls):
    for rank, call in enumerate(calls):
        with torch.cuda.stream(get_stream(rank)):
            call()


def capture_graphs(calls, call_count):
    """Return each rank's replay function for a graph of `call_count` calls."""

    def capture(graph, call):
        graph.capture_begin(capture_error_mode="relaxed")
        for _ in range(call_count):
            call()
        graph.capture_end()

    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    torch.cuda.synchronize()
    run_on_ranks([functools.partial(capture, *pair) for pair in zip(graphs, calls, strict=True)])
    return [graph.replay for graph in graphs]


def time_once(calls, repeat_count):
    """Return the microseconds per call on the slowest rank.

    The calls queue up behind a delay, so that the launch overhead of this thread is not
    measured. One untimed call synchronizes the ranks and wakes the proxies.
    """
    starts, ends = ([torch.cuda.Event(enable_timing=True) for _ in calls] for _ in range(2))
    delay_ns = 30_000 * (repeat_count + 2) * len(calls)
    run_on_ranks([lambda: launch_kernel("launch_delay", delay_ns)] * len(calls))
    run_on_ranks(calls)
    run_on_ranks([event.record for event in starts])
    for _ in range(repeat_count):
        run_on_ranks(calls)
    run_on_ranks([event.record for event in ends])
    torch.cuda.synchronize()
    return max(map(torch.cuda.Event.elapsed_time, starts, ends)) * 1e3 / repeat_count


def time_interleaved(backend_calls, repeat_count):
    """Return each backend's median. Backends alternate, so that drift affects all alike."""
    samples = [
        [time_once(calls, repeat_count) for calls in backend_calls] for _ in range(SAMPLE_COUNT)
    ]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def time_replayed(backend_calls, size):
    """Return the microseconds per call of `size` bytes, in a graph of up to 100 calls."""
    call_count = min(max((16 << 20) // size, 2), 100)
    replays = [capture_graphs(calls, call_count) for calls in backend_calls]
    return [time / call_count for time in time_interleaved(replays, 1 if size > 1 << 20 else 2)]
