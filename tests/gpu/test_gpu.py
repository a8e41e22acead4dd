"""GPU-specific behaviour: streams, graphs, timeouts and closing. See also tests/collectives."""

import ctypes
import os
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import allrail
from allrail import AllrailError, ArgumentError, ConfigError, MismatchError, PeerError
from harness import cuda, load, reference
from harness.cuda import Tensor
from harness.gpu_ranks import compute_sum, is_poisoned, make_input, start_gpu_cpu_pair
from harness.ranks import spawn_local_ranks
from harness.reference import assert_bitwise_equal, check_all_reduce, make_array


@pytest.fixture(params=["shm", "tcp"])
def ranks(gpu, request):
    with start_gpu_cpu_pair(gpu, request.param) as ranks:
        yield ranks


def test_every_target_is_built_and_decode_kernels_do_not_spill():
    """The decode kernels are the step-based bf16 and fp16 sums, and the polled ones for 2 ranks."""
    name_pattern = r"allrail_(?:sum\w+?16ELb[01]|polled_sum\w+?16ELb1)"
    log = (cuda.BUILD_DIRECTORY / "allrail_cuda.log").read_text()
    kernels = re.findall(rf"entry function '\w+{name_pattern}\w+' for '(\w+)'\n.*\n(.*)", log)
    targets = ["sm_80", "sm_90", "sm_100", "sm_120", "sm_121"]
    assert sorted(target for target, _ in kernels) == sorted(6 * targets)
    for _, resource_usage in kernels:
        assert resource_usage.endswith(" 0 bytes spill stores, 0 bytes spill loads")


def test_missing_gpu_or_library_raises_config_error(monkeypatch):
    with pytest.raises(ConfigError, match=r"'cuda:99': (no NVIDIA driver|this process sees \d)"):
        allrail.Group(0, 1, None, device=99)
    monkeypatch.setattr(allrail.gpu, "LIBRARY", Path("absent"))
    with pytest.raises(ConfigError, match="built without CUDA"):
        allrail.Group(0, 1, None, device=" 'CUDA' ")


def test_missing_gpu_on_one_rank_fails_startup_on_all():
    def start_group(ctx):
        cuda.select_runtime("emulated")
        allrail.Group(ctx.rank, ctx.size, ctx.exchange, device=f"cuda:{ctx.rank}")

    with spawn_local_ranks(2) as ranks:
        errors = ranks.try_run(start_group)
    assert [type(error).__name__ for error in errors] == ["StartupError", "ConfigError"]
    assert all("'cuda:1': this process sees 1 GPUs" in str(error) for error in errors)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_kernel_layout_mismatch_fails_startup(transport):
    with spawn_local_ranks(2) as ranks:
        ranks.run(lambda ctx: setattr(cuda.get_emulator_state(), "stale_layout", 1), on=[0])
        errors = ranks.expect_startup_errors({0: {"gpu": "emulated"}}, transport=transport)
    assert all("the kernel and the proxy disagree on the layout" in str(error) for error in errors)


def test_tensors_on_the_wrong_device_are_rejected(gpu):
    def check_rank(ctx):
        group, x = ctx.start_group(gpu).native, np.ones(4, np.float32)
        for call, pattern in [
            (lambda: allrail.Group(0, 1, None).all_reduce(Tensor(x)), "runs on the CPU"),
            (
                lambda: group.all_reduce(Tensor(x, device_index=1)),
                "on cuda:1, but this group runs on cuda:0",
            ),
            (lambda: group.all_reduce(Tensor(x), out=x), "x is on the GPU but out is not"),
            (lambda: group.all_gather(x, out=Tensor(x)), "out is on the GPU but x is not"),
            (lambda: group.all_to_all(Tensor(x), [4]), "Pass recv_counts or out"),
        ]:
            with pytest.raises(ArgumentError, match=pattern):
                call()
        check_all_reduce(ctx)
        assert group.stats()["device"] == "cuda:0"

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_rank)


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_every_reduction_matches_the_cpu_bitwise(gpu, dtype):
    def check_rank(ctx):
        for op in reference.OPS:
            inputs = [make_array(dtype, 4096, [7, rank]) for rank in range(ctx.size)]
            if dtype in ("bfloat16", "float16"):
                all_values = np.arange(1 << 16, dtype=np.uint16).view(reference.get_dtype(dtype))
                inputs = [np.roll(all_values, 129 * rank) for rank in range(ctx.size)]
            for count in (4096, None):
                parts = [array[:count].copy() for array in inputs]
                expected = reference.reduce_arrays(parts, op)
                assert_bitwise_equal(ctx.group.all_reduce(parts[ctx.rank], op), expected)

    with spawn_local_ranks(5) as ranks:
        ranks.start_group({3: {"gpu": gpu}})
        ranks.run(check_rank)


@pytest.mark.parametrize(("threads", "multiprocessors"), [(512, 8), (1, 132), (3, 3)])
def test_result_does_not_depend_on_grid_geometry(threads, multiprocessors):
    def check_rank(ctx):
        state = cuda.get_emulator_state()
        state.threads, state.multiprocessors = threads, multiprocessors
        ctx.start_group("emulated" if ctx.rank == 0 else None, transport="tcp")
        for count in (2560, 15_360, 100_003 if threads == 512 else 4_000_000):
            check_all_reduce(ctx, count)

    for size in (2, 3):
        with spawn_local_ranks(size) as ranks:
            ranks.run(check_rank)


def test_call_launches_one_kernel_asynchronously():
    def launch_calls(ctx):
        ctx.x = Tensor(make_input(0, 1))
        state = cuda.get_emulator_state()
        wait_count, kernel_count = state.waits, state.kernels
        ctx.group.native.all_reduce(ctx.x)
        ctx.group.check()
        assert state.waits == wait_count
        return kernel_count

    with start_gpu_cpu_pair("emulated") as ranks:
        (before,) = ranks.run(launch_calls, on=[0])  # The peer has not called yet.
        ranks.run(lambda ctx: ctx.group.all_reduce(make_input(1, 1)), on=[1])
        ranks.run(lambda ctx: assert_bitwise_equal(ctx.x.get(), compute_sum(1)), on=[0])
        assert ranks.run(lambda ctx: cuda.get_emulator_state().kernels, on=[0]) == [before + 1]


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_replay_reads_new_inputs_and_waits_for_a_delayed_peer(gpu, transport, blocking):
    counts = (5120, 30_720, 3, 400_001)

    def run_step(group, buffers, gathered, rank):
        for x in buffers:
            group.all_reduce(x)
        group.all_gather(buffers[0], out=gathered)
        group.all_to_all(gathered, [5120] * 2, [5120] * 2, out=gathered)
        (group.recv if rank else group.send)(buffers[2], 1 - rank)

    def check_rank(ctx):
        buffers = [make_input(ctx.rank, 0, count) for count in counts]
        gathered = np.zeros(2 * counts[0], buffers[0].dtype)
        if ctx.rank == 0:
            tensors, out = [Tensor(x) for x in buffers], Tensor(gathered)
            replay = cuda.capture_graph(lambda: run_step(ctx.group.native, tensors, out, 0))
        for seed in range(12):
            if ctx.rank == 0:
                for tensor, count in zip(tensors, counts, strict=True):
                    tensor.set(make_input(0, seed, count))
                replay()
                for tensor in (*tensors, out):
                    tensor.get()
            else:
                time.sleep(0.03 * (seed % 3))
                buffers = [make_input(1, seed, count) for count in counts]
                run_step(ctx.group, buffers, gathered, 1)
            for x, count in zip(buffers, counts, strict=True):
                assert_bitwise_equal(x, compute_sum(seed, count))
            assert_bitwise_equal(gathered, np.tile(compute_sum(seed), 2))
            check_all_reduce(ctx, 1000, seed)
        return ctx.group.stats()["collectives"]

    with spawn_local_ranks(2) as ranks:
        if blocking:
            ranks.run(lambda ctx: os.environ.update(CUDA_LAUNCH_BLOCKING="1"))
        ranks.start_group({0: {"gpu": gpu}}, transport=transport)
        assert ranks.run(check_rank) == [12 * 7] * 2


def test_calls_run_in_issue_order_across_streams_and_graphs(ranks):
    """All calls have the same shape, so a wrong order gives wrong sums. Streams are independent."""
    orders = np.random.default_rng(0).integers(0, 6, (6, 6)).argsort(axis=1)
    call_counts = [1, 1, 1, 1, 3, 2]  # Three eager calls, and three graphs.

    def run_gpu_rank(ctx):
        group, streams = ctx.group.native, [cuda.create_stream() for _ in call_counts]
        tensors = [
            [Tensor(make_input(0, 0)) for _ in range(call_count)] for call_count in call_counts
        ]

        def make_launcher(index):
            return lambda: [group.all_reduce(x) for x in tensors[index]]

        def launch_on_two_streams():
            origin = cuda.get_current_stream()
            cuda.wait_for_stream(streams[0], origin)
            group.all_reduce(tensors[5][0])
            with cuda.use_stream(streams[0]):
                group.all_reduce(tensors[5][1])
            cuda.wait_for_stream(origin, streams[0])

        launchers = [
            *map(make_launcher, range(3)),
            *map(cuda.capture_graph, (make_launcher(3), make_launcher(4), launch_on_two_streams)),
        ]
        for order in orders:
            ordered = [x for index in order for x in tensors[index]]
            for seed, x in enumerate(ordered):
                x.set(make_input(0, seed))
            for index in order:
                with cuda.use_stream(streams[index]):
                    launchers[index]()
            ctx.barrier()
            for stream in streams:
                cuda.synchronize_stream(stream)
            for seed, x in enumerate(ordered):
                assert_bitwise_equal(x.get(), compute_sum(seed))

    def run_cpu_rank(ctx):
        for _ in orders:
            ctx.barrier()
            for seed in range(sum(call_counts)):
                assert_bitwise_equal(ctx.group.all_reduce(make_input(1, seed)), compute_sum(seed))

    ranks.run(lambda ctx: (run_cpu_rank if ctx.rank else run_gpu_rank)(ctx))


def test_host_arrays_and_barriers_are_ordered_after_queued_kernels(ranks):
    def check_rank(ctx):
        group = getattr(ctx.group, "native", ctx.group)
        make_tensor = Tensor if ctx.rank == 0 else np.array
        for seed in range(20):
            queued = group.all_reduce(make_tensor(make_input(ctx.rank, seed)))
            assert_bitwise_equal(
                group.all_reduce(make_input(ctx.rank, seed + 100)), compute_sum(seed + 100)
            )
            group.barrier()
            assert_bitwise_equal(queued if ctx.rank else queued.get(), compute_sum(seed))
        (group.recv if ctx.rank else group.send)(np.ones(3), 1 - ctx.rank)
        bytes_sent = sum(ctx.get_link_field("bytes_sent").values())
        return group.stats()["collectives"], bytes_sent // 10_000

    assert ranks.run(check_rank) == [(60, 41)] * 2


def test_send_and_recv_on_two_streams_run_concurrently(ranks):
    def check_rank(ctx):
        count = 700_001
        if ctx.rank == 1:
            ctx.group.send(make_input(1, 0, count), 0)
            return assert_bitwise_equal(
                ctx.group.recv(make_input(1, 1, count), 0), make_input(0, 0, count)
            )
        x, y = Tensor(make_input(0, 0, count)), Tensor(make_input(0, 1, count))
        with cuda.use_stream(send_stream := cuda.create_stream()):
            ctx.group.native.send(x, 1)
        assert_bitwise_equal(ctx.group.native.recv(y, 1).get(), make_input(1, 0, count))
        return cuda.synchronize_stream(send_stream)

    ranks.run(check_rank)


MISMATCHES = {
    "1024 x float32.*1025 x float32": lambda group, ones, rank: group.all_reduce(ones(1024 + rank)),
    "400000 x float32.*4 x float32": lambda group, ones, rank: group.all_reduce(
        ones(4 if rank else 400_000)
    ),
    "all_gather.*barrier": lambda group, ones, rank: (
        group.barrier() if rank else group.all_gather(ones(8))
    ),
    "rank 1 sends 3 rows to rank 0, which expects 2": lambda group, ones, rank: group.all_to_all(
        ones(4), [3, 1] if rank else [2, 2], [2, 1] if rank else [2, 2]
    ),
    r"send\(5 x float32.*recv\(4 x": lambda group, ones, rank: (group.send if rank else group.recv)(
        ones(4 + rank), 1 - rank
    ),
}


@pytest.mark.parametrize("pattern", MISMATCHES)
def test_mismatch_poisons_the_output_and_raises_on_both_ranks(ranks, pattern):
    call = MISMATCHES[pattern]

    def check_rank(ctx):
        if ctx.rank == 1:
            return call(ctx.group, lambda count: np.ones(count, np.float32), 1)
        assert is_poisoned(
            call(ctx.group.native, lambda count: Tensor(np.ones(count, np.float32)), 0)
        )
        return ctx.group.check()

    errors = ranks.try_run(check_rank)
    assert [type(error) for error in errors] == [MismatchError] * 2, errors
    assert re.search(pattern, f"{errors[0]} {errors[1]}")


def test_dead_peer_aborts_the_kernel_and_every_later_replay(ranks):
    def launch_calls(ctx):
        ctx.x = Tensor(make_input(0, 0, 300_000))
        ctx.replay = cuda.capture_graph(lambda: ctx.group.native.all_reduce(ctx.x))
        ctx.replay()

    def check_rank(ctx):
        assert is_poisoned(ctx.x)
        with pytest.raises(PeerError, match=r"all_reduce \(sequence 1\) on rank 0: rank 1 died"):
            ctx.group.check()
        ctx.x.set(1)
        ctx.replay()
        assert is_poisoned(ctx.x)
        with pytest.raises(PeerError, match="rank 1 died"):
            ctx.group.native.all_reduce(ctx.x)

    ranks.run(launch_calls, on=[0])
    ranks.processes[1].kill()
    ranks.run(check_rank, on=[0])


@pytest.mark.parametrize("operation", ["all_reduce", "recv"])
def test_late_peer_is_logged_and_then_times_out(gpu, operation):
    def check_rank(ctx):
        arguments = [1] if operation == "recv" else []
        x = getattr(ctx.group.native, operation)(Tensor(make_input(0, 0)), *arguments)
        assert is_poisoned(x)
        with pytest.raises(
            PeerError, match=rf"{operation} .* 2 s \(ALLRAIL_TIMEOUT\). Late: rank 1"
        ):
            ctx.group.check()

    with start_gpu_cpu_pair(gpu, "shm", timeout=2) as ranks:
        time.sleep(2.1)  # Idle time does not count towards the timeout.
        ranks.run(check_all_reduce)
        ranks.run(check_rank, on=[0])
        assert "has waited 1 s. Late: rank 1" in str(ranks.get_logs("Late: rank 1", on=[0]))


@contextmanager
def pause_proxy(process):
    """Stop only the proxy thread, with ptrace."""
    (thread_id,) = (
        int(task.name)
        for task in Path(f"/proc/{process.pid}/task").iterdir()
        if (task / "comm").read_text() == "allrail-proxy\n"
    )
    ptrace = ctypes.CDLL(None).ptrace
    seize, interrupt, detach, wait_all = 0x4206, 0x4207, 17, 0x40000000
    assert ptrace(seize, thread_id, 0, 0) == ptrace(interrupt, thread_id, 0, 0) == 0
    os.waitpid(thread_id, wait_all)
    try:
        yield
    finally:
        assert ptrace(detach, thread_id, 0, 0) == 0


def test_no_call_is_lost_while_the_proxy_is_paused(gpu):
    def launch_calls(ctx):
        ctx.buffers = [Tensor(make_input(0, seed)) for seed in range(40)]
        for x in ctx.buffers:
            ctx.group.native.all_reduce(x)

    def start_peer_calls(ctx):
        ctx.buffers = [make_input(1, seed) for seed in range(40)]
        ctx.thread = threading.Thread(target=lambda: [ctx.group.all_reduce(x) for x in ctx.buffers])
        ctx.thread.start()
        ctx.thread.join(0.3)
        assert ctx.thread.is_alive()

    def check_rank(ctx):
        if ctx.rank == 1:
            ctx.thread.join()
        for seed, x in enumerate(ctx.buffers):
            assert_bitwise_equal(x if ctx.rank else x.get(), compute_sum(seed))

    with start_gpu_cpu_pair(gpu) as ranks:
        with pause_proxy(ranks.processes[0]):
            ranks.run(launch_calls, on=[0])
            ranks.run(start_peer_calls, on=[1])
        ranks.run(check_rank)


def test_kernel_times_out_without_the_proxy(gpu):
    def check_rank(ctx):
        assert is_poisoned(ctx.group.native.all_reduce(Tensor(make_input(0, 0))))
        with pytest.raises(AllrailError, match=r"all_reduce .* a kernel timed out"):
            ctx.group.check()

    with start_gpu_cpu_pair(gpu, timeout=1) as ranks, pause_proxy(ranks.processes[0]):
        ranks.run(check_rank, on=[0])


def test_close_waits_for_queued_calls(ranks):
    def check_rank(ctx):
        if ctx.rank == 1:
            time.sleep(0.2)
            return assert_bitwise_equal(
                ctx.group.all_reduce(make_input(1, 0, 10**6)), compute_sum(0, 10**6)
            )
        x = ctx.group.native.all_reduce(Tensor(make_input(0, 0, 10**6)))
        ctx.group.close()
        return assert_bitwise_equal(x.get(), compute_sum(0, 10**6))

    ranks.run(check_rank)


def test_close_aborts_a_kernel_whose_peer_never_calls(gpu):
    def check_rank(ctx):
        x = ctx.group.native.all_reduce(Tensor(make_input(0, 0)))
        ctx.group.close()
        assert is_poisoned(x)
        with pytest.raises(AllrailError, match="closed"):
            ctx.group.native.all_reduce(x)

    with start_gpu_cpu_pair(gpu, peer_timeout=2) as ranks:
        ranks.run(check_rank, on=[0])


def test_replay_after_close_poisons_its_output_without_accessing_freed_memory(ranks):
    """An access to freed memory faults on the emulator, as it does on a GPU."""

    def check_rank(ctx):
        group = ctx.group.native
        buffers = [Tensor(make_input(0, 0, count)) for count in (5120, 300_001, 8)]
        replay = cuda.capture_graph(
            lambda: [
                group.all_reduce(buffers[0]),
                group.all_reduce(buffers[1]),
                group.recv(buffers[2], 1),
            ]
        )
        group.close()
        ctx.group = group = None
        for _ in range(2):
            replay()
            assert all(is_poisoned(x) for x in buffers)

    ranks.run(check_rank, on=[0])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_close_frees_everything_that_no_graph_references(transport):
    def count_leaked_allocations(ctx, use_graph):
        cuda.select_runtime("emulated")
        config = allrail.Config(transport=transport)
        x = Tensor(make_input(ctx.rank, 0))
        ctx.wait_until(lambda: load.count_resources()[1] == threading.active_count())
        before, allocations = load.count_resources(), cuda.get_emulator_state().allocations
        with allrail.Group(
            ctx.rank, ctx.size, ctx.exchange, config=config, device="cuda"
        ) as ctx.group:
            if use_graph:
                cuda.capture_graph(lambda: ctx.group.all_reduce(x))()
            else:
                ctx.group.all_reduce(x)
        assert_bitwise_equal(x.get(), compute_sum(0))
        ctx.wait_until(lambda: load.count_resources() == before)
        return cuda.get_emulator_state().allocations - allocations

    with spawn_local_ranks(2) as ranks:
        assert ranks.run(count_leaked_allocations, False) == [0, 0]
        assert ranks.run(count_leaked_allocations, True) == [2, 2]  # The counters and an event.


def test_group_may_start_and_close_while_another_stream_is_captured(gpu):
    def check_rank(ctx):
        device = cuda.select_runtime(gpu)
        cuda.capture_graph(lambda: allrail.Group(0, 1, None, device=device).close())

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_rank)
