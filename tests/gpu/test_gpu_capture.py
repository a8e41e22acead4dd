"""Restrictions of the CUDA runtime: stream capture, contexts and memory types."""

import numpy as np
import pytest

import allrail
from allrail import ArgumentError
from harness import cuda
from harness.cuda import Tensor
from harness.gpu_ranks import compute_sum, make_input, start_gpu_cpu_pair
from harness.ranks import spawn_local_ranks
from harness.reference import assert_bitwise_equal, check_all_reduce


def test_capture_may_allocate_between_calls(gpu):
    def check_rank(ctx):
        if ctx.rank == 1:
            return [ctx.group.all_reduce(make_input(1, seed % 3)) for seed in range(6)]
        tensors = [Tensor(make_input(0, 0)) for _ in range(3)]

        def allocate_and_reduce():
            for x in tensors:
                memory = cuda.create_handle(
                    "MallocAsync", cuda.c_size_t(64), cuda.get_current_stream()
                )
                ctx.group.native.all_reduce(x)
                cuda.call_runtime("FreeAsync", memory, cuda.get_current_stream())

        replay = cuda.capture_graph(allocate_and_reduce)
        for _ in range(2):
            for seed, x in enumerate(tensors):
                x.set(make_input(0, seed))
            replay()
            for seed, x in enumerate(tensors):
                assert_bitwise_equal(x.get(), compute_sum(seed))
        return ctx.group.check()

    with start_gpu_cpu_pair(gpu) as ranks:
        ranks.run(check_rank)


@pytest.mark.parametrize("calls_before", [0, 1])
def test_invalidated_capture_leaves_the_group_usable(gpu, calls_before):
    def fail_to_capture(ctx):
        x = Tensor(make_input(0, 0))

        def invalidate_and_reduce():
            for _ in range(calls_before):
                ctx.group.native.all_reduce(x)
            cuda.invalidate_capture()
            ctx.group.native.all_reduce(x)

        with pytest.raises(ArgumentError, match="capture: an earlier call has invalidated it"):
            cuda.capture_graph(invalidate_and_reduce)
        ctx.replay, ctx.x = cuda.capture_graph(lambda: ctx.group.native.all_reduce(x)), x

    def check_rank(ctx):
        if ctx.rank == 0:
            ctx.replay()
        assert_bitwise_equal(
            ctx.group.all_reduce(make_input(1, 0)) if ctx.rank else ctx.x.get(), compute_sum(0)
        )

    with start_gpu_cpu_pair(gpu) as ranks:
        ranks.run(fail_to_capture, on=[0])
        ranks.run(check_all_reduce)
        ranks.run(check_rank)


def test_barrier_under_capture_is_rejected(gpu):
    def capture_barrier(ctx):
        with pytest.raises(ArgumentError, match="barrier: the current stream is being captured"):
            cuda.capture_graph(ctx.group.barrier)

    with start_gpu_cpu_pair(gpu) as ranks:
        ranks.run(check_all_reduce)
        ranks.run(capture_barrier, on=[0])
        ranks.run(lambda ctx: ctx.group.barrier())


def test_calls_in_a_conditional_node_keep_their_order(gpu):
    def check_rank(ctx):
        if ctx.rank == 1:
            ctx.barrier()
            return [ctx.group.all_reduce(make_input(1, seed)) for seed in range(4)]
        group, tensors = ctx.group.native, [Tensor(make_input(0, seed)) for seed in range(4)]

        def capture_body():
            cuda.capture_conditional(lambda: [group.all_reduce(x) for x in tensors[1:3]])

        def capture_nested():
            with group.nested_captures():
                capture_body()

        with pytest.raises(AssertionError, match="cudaGraphInstantiate"):
            cuda.capture_graph(capture_body)
        with pytest.raises(ArgumentError, match="not being captured"):
            capture_nested()
        replay, streams = (
            cuda.capture_graph(capture_nested),
            [cuda.create_stream() for _ in range(3)],
        )
        calls = [lambda: group.all_reduce(tensors[0]), replay, lambda: group.all_reduce(tensors[3])]
        for stream, call in zip(streams, calls, strict=True):
            with cuda.use_stream(stream):
                call()
        ctx.barrier()
        cuda.synchronize_stream(streams[2])
        for seed, x in enumerate(tensors):
            assert_bitwise_equal(x.get(), compute_sum(seed))
        return None

    with start_gpu_cpu_pair(gpu) as ranks:
        ranks.run(check_rank)


def test_group_on_gpu_1_creates_no_context_on_gpu_0():
    def check_rank(ctx):
        cuda.select_runtime("emulated")
        cuda.get_emulator_state().devices = 2
        with allrail.Group(ctx.rank, ctx.size, ctx.exchange, device="cuda:1") as group:
            group.all_reduce(Tensor(make_input(ctx.rank, 0), device_index=1)).get()
        return cuda.get_emulator_state().contexts

    with spawn_local_ranks(2) as ranks:
        assert ranks.run(check_rank) == [0b10] * 2


def test_closing_a_group_while_another_is_open_does_not_synchronize_the_gpu():
    def check_rank(ctx):
        long_lived_group = ctx.start_group("emulated", transport="tcp")
        for _ in range(3):
            ctx.start_group("emulated", transport="tcp")
            check_all_reduce(ctx)
            ctx.group.close()
        device_syncs = cuda.get_emulator_state().device_syncs
        long_lived_group.close()
        return device_syncs, cuda.get_emulator_state().device_syncs

    with spawn_local_ranks(2) as ranks:
        # Two sets of arena, counters, control block and codec buffer. Later groups reused one.
        assert ranks.run(check_rank) == [(0, 8)] * 2


def test_pulls_over_tcp_do_not_synchronize_the_gpu():
    def check_rank(ctx):
        cuda.select_runtime("emulated")
        identity, config = allrail.Identity("model", "1"), allrail.Config(transport="tcp")
        weights = {"w": Tensor(make_input(0, 0, 500_000))}
        with allrail.Node("127.0.0.1:0", config=config) as node:
            node.publish(identity, weights)
            for _ in range(3):
                target = {"w": Tensor(make_input(0, 1, 500_000))}
                node.pull(identity, target, [node.address])
                assert_bitwise_equal(target["w"].get(), weights["w"].array)
            return cuda.get_emulator_state().device_syncs

    with spawn_local_ranks(1) as ranks:
        assert ranks.run(check_rank) == [0]


def test_managed_memory_is_treated_as_gpu_memory(gpu):
    def check_rank(ctx):
        if ctx.rank == 1:
            return assert_bitwise_equal(ctx.group.all_reduce(make_input(1, 0)), compute_sum(0))
        with pytest.raises(ArgumentError, match="this group runs on the CPU"):
            allrail.Group(0, 1, None).all_reduce(Tensor(np.ones(4), managed=True))
        x = Tensor(make_input(0, 0), managed=True)
        return assert_bitwise_equal(ctx.group.native.all_reduce(x).get(), compute_sum(0))

    with start_gpu_cpu_pair(gpu) as ranks:
        ranks.run(check_rank)
