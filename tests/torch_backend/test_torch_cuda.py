"""The torch backend's CUDA semantics, and compiled graphs on CUDA tensors."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from allrail import Group, MismatchError
from harness.ranks import spawn_local_ranks

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store_path = tmp_path_factory.mktemp("cuda") / "store"

    def initialize_rank(ctx):
        import allrail.torch  # noqa: F401

        ctx.device = torch.device("cuda", ctx.rank % torch.cuda.device_count())
        torch.cuda.set_device(ctx.device)
        dist.init_process_group(
            "allrail", f"file://{store_path}", rank=ctx.rank, world_size=2, device_id=ctx.device
        )

    with spawn_local_ranks(2) as local_ranks:
        local_ranks.run(initialize_rank)
        yield local_ranks


def test_with_device_id_the_first_call_may_be_a_batch_of_transfers(ranks):
    def check_rank(ctx):
        sent, received = (torch.full((500_000,), each, device="cuda") for each in (ctx.rank, -1))
        operations = [
            dist.P2POp(dist.isend, sent, 1 - ctx.rank),
            dist.P2POp(dist.irecv, received, 1 - ctx.rank),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return received.unique().tolist()

    assert ranks.run(check_rank) == [[1], [0]]


def test_barrier_waits_for_the_current_stream(ranks):
    def check_rank(ctx):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000_000)
            was_busy = not stream.query()
            dist.barrier()
        return was_busy, stream.query()

    assert ranks.run(check_rank) == [(True, True)] * 2


@pytest.mark.parametrize("reporting_call", ["wait", "barrier", "next_call"])
def test_a_failed_kernel_raises(ranks, reporting_call):
    def check_rank(ctx):
        group = dist.new_group()
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)
        with pytest.raises(MismatchError):
            x = torch.ones(4 + ctx.rank, device="cuda")
            work = dist.all_reduce(x, group=group, async_op=True)
            if reporting_call == "wait":
                work.wait(timedelta(seconds=30))
            elif reporting_call == "barrier":
                dist.barrier(group)
            else:
                torch.cuda.synchronize()
                dist.all_reduce(x, group=group)
        ctx.barrier()
        dist.destroy_process_group(group)

    ranks.run(check_rank)


def test_inductor_compiles_group_collectives_on_cuda_tensors(ranks):
    def run_layer(group, x):
        return group.all_gather(x + group.all_reduce(x * 2), dim=-1)

    def check_rank(ctx):
        with Group(ctx.rank, 2, ctx.exchange, device=ctx.device) as group:
            x = torch.full((2, 8), ctx.rank + 1.0, device="cuda")
            expected = run_layer(group, x)
            actual = torch.compile(run_layer, fullgraph=True)(group, x)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    ranks.run(check_rank)
