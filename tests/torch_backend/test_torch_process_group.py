"""ProcessGroup overloads and dispatcher features, and Group under torch.compile."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from allrail import ArgumentError, ConfigError, Group
from harness.process_groups import start_process_groups
from harness.ranks import spawn_local_ranks

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"
needs_python_backends = pytest.mark.skipif(not HAS_PYTHON_BACKENDS, reason="needs torch 2.14")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with spawn_local_ranks(2) as local_ranks:
        local_ranks.run(start_process_groups, tmp_path_factory.mktemp("process_group") / "store")
        yield local_ranks


def call_overloads(ctx, group):
    tensors = []

    def make_tensor(count=2):
        tensors.append(torch.arange(count) + 10.0 * len(tensors) + ctx.rank)
        return tensors[-1]

    def make_root_list():
        parts = [make_tensor(), make_tensor()]  # On every rank, so that `tensors` has one length.
        return parts if ctx.rank == 1 else []

    group.allreduce(make_tensor()).wait()
    group.allreduce([make_tensor()], ReduceOp.MAX).wait()
    group.allreduce(tensor=make_tensor(), op=ReduceOp.MIN).wait()
    group.broadcast(make_tensor(), root=1).wait()
    group.reduce(make_tensor(), 1, ReduceOp.MAX).wait()
    tensors[-1] *= ctx.rank  # The result is defined only on the root.
    group.allgather([make_tensor(), make_tensor()], make_tensor()).wait()
    group.gather(make_root_list(), make_tensor(), 1).wait()
    group.scatter(make_tensor(), make_root_list(), 1).wait()
    group.reduce_scatter(make_tensor(), [make_tensor(), make_tensor()], ReduceOp.MAX).wait()
    group.alltoall_base(make_tensor(), make_tensor(), [], []).wait()
    group._allgather_base(make_tensor(4), make_tensor()).wait()
    group.barrier().wait()
    return tensors


def test_overloads_match_gloo(ranks):
    ranks.run(
        lambda ctx: torch.testing.assert_close(
            call_overloads(ctx, dist.group.WORLD), call_overloads(ctx, ctx.gloo)
        )
    )


def test_complex_aliased_and_inference_tensors(ranks):
    def check_rank(ctx):
        dist.reduce(reduced := torch.full((2,), 1 + 2j), 0)
        dist.reduce_scatter(part := torch.zeros(1) * 1j, list(torch.full((2,), 1j).chunk(2)))
        assert (reduced.tolist(), part.tolist()) == ([(2 - ctx.rank) * (1 + 2j)] * 2, [2j])
        with pytest.raises(ArgumentError, match="use sum or avg"):
            dist.reduce(reduced, 0, ReduceOp.MAX)
        x = torch.ones(3)
        dist.group.WORLD.allreduce_coalesced([x, x, x[1:]]).wait()
        assert x.tolist() == [2] * 3
        parts = [torch.tensor([ctx.rank]), torch.tensor([ctx.rank + 2])]
        dist.all_to_all(parts[::-1], parts)
        assert torch.cat(parts).tolist() == [1 + 2 * ctx.rank, 2 * ctx.rank]
        with torch.inference_mode():
            outputs = [torch.zeros(1), torch.zeros(1)]
            work = dist.all_gather(outputs, torch.ones(1), async_op=True)
        work.wait()
        dist.all_gather(leaves := [torch.zeros(1, requires_grad=True) for _ in "ab"], outputs[0])
        assert torch.cat(leaves).tolist() == [1, 1]
        with pytest.raises(ArgumentError, match="has 2 entries, expected 1"):
            dist.group.WORLD.allreduce([x, x.clone()])

    ranks.run(check_rank)


def test_async_save(ranks, tmp_path):
    def check_rank(ctx):
        from torch.distributed import checkpoint

        checkpoint.async_save({"weight": torch.arange(4.0)}, checkpoint_id=tmp_path).result()
        checkpoint.load(state := {"weight": torch.zeros(4)}, checkpoint_id=tmp_path)
        return state["weight"].tolist()

    assert ranks.run(check_rank) == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:allrail", "cpu:allrail,cuda:gloo"])
def test_a_mixed_backend_string_keeps_both_backends(ranks, backend):
    def check_rank(ctx):
        if not HAS_PYTHON_BACKENDS:
            with pytest.raises(ConfigError, match=r"needs torch 2\.14"):
                dist.new_group(backend=backend)
            return
        group = dist.new_group(backend=backend)
        backends = {name: group._get_backend(torch.device(name)) for name in ("cpu", "cuda")}
        assert ",".join(f"{name}:{each.name()}" for name, each in backends.items()) == backend
        dist.all_reduce(x := torch.ones(1), group=group, async_op=True).wait()
        dist.all_reduce(x, group=group)
        assert x.item() == 4
        uses_allrail = backend.startswith("cpu:allrail")
        allrail_backend = backends["cpu" if uses_allrail else "cuda"]
        assert allrail_backend.group.stats()["collectives"] == 2 * uses_allrail
        assert (dist.recv(x, 0, group) if ctx.rank else dist.send(x, 1, group)) in (0, None)
        dist.destroy_process_group(group)

    ranks.run(check_rank)


@needs_python_backends
def test_the_nan_check_profiler_and_dispatch_modes_observe_every_call(ranks):
    def check_rank(ctx):
        from torch.distributed.tensor.debug import CommDebugMode

        os.environ["TORCH_DIST_NAN_CHECK"] = "1"
        group = dist.new_group()
        del os.environ["TORCH_DIST_NAN_CHECK"]
        for is_async in (False, True):
            with pytest.raises(RuntimeError, match="NaN"):
                dist.all_reduce(torch.tensor([torch.nan]), group=group, async_op=is_async)
        dist.all_reduce(x := torch.ones(1), group=group)
        dist.destroy_process_group(group)
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(x)
            dist.broadcast(x, 0)
        assert {"c10d::allreduce_", "c10d::broadcast_"} <= {e.name for e in profile.function_events}
        with CommDebugMode() as mode:
            dist.all_reduce(x)
        return x.item(), mode.get_total_counts()

    assert ranks.run(check_rank) == [(8, 1)] * 2


def call_every_collective(group, x, out):
    peer = 1 - group.rank
    group.all_reduce(x[0], "max")  # In place, on a view of an input.
    group.all_gather(x + 1)  # Unused, but the peer waits for it.
    gathered = group.all_gather(group.all_reduce(x * 2), dim=-1)
    group.reduce_scatter(gathered, 1, op="min", out=out)
    group.barrier()
    part = group.reduce_scatter(x, -1, sizes=[1, 3])
    normalized, _ = group.all_reduce_rms_norm(group.all_gather(part, 1, sizes=[1, 3]), out, x[1])
    exchanged = group.all_to_all(group.all_to_all(x), [1, x.shape[0] - 1], out=None)
    if group.rank == 0:
        group.send(x + 5, peer, tag=3)
    received = group.recv(torch.empty_like(x), peer, 3) if group.rank else x
    return normalized, gathered, exchanged, received + group.broadcast(x * 3, root=1), x, out


def test_group_collectives_compile_to_one_graph(ranks):
    def check_rank(ctx):
        compiled = torch.compile(call_every_collective, fullgraph=True, backend="aot_eager")

        def run_with_inputs(function, group, row_count):
            x = torch.arange(row_count * 4.0).view(-1, 4) * (ctx.rank + 1)
            return function(group, x, torch.zeros(row_count, 4))

        with Group(ctx.rank, 2, ctx.exchange) as group:
            for row_count in (2, 6, 4):
                expected = run_with_inputs(call_every_collective, group, row_count)
                # Rank 1 runs eagerly, so a call that was moved or removed is a mismatch.
                actual = run_with_inputs(
                    call_every_collective if ctx.rank else compiled, group, row_count
                )
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    ranks.run(check_rank)
