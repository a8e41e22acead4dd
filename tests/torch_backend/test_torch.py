"""The torch.distributed backend, and a real model on it."""

import gc
import os
import subprocess
import sys
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

from allrail import AllrailError, ArgumentError, PeerError
from harness import calls
from harness.process_groups import start_default_group, start_process_groups
from harness.ranks import spawn_local_ranks


@pytest.fixture(scope="module")
def ranks_by_size(tmp_path_factory):
    """Groups of 2 and 3 ranks, each with an allrail default group and a gloo group."""
    with spawn_local_ranks(2) as two_ranks, spawn_local_ranks(3) as three_ranks:
        for ranks in (two_ranks, three_ranks):
            ranks.run(start_process_groups, tmp_path_factory.mktemp("torch") / "store")
        yield {2: two_ranks, 3: three_ranks}


@pytest.fixture
def ranks(ranks_by_size):
    return ranks_by_size[2]


def count_bytes_sent(ctx):
    return sum(link["bytes_sent"] for link in ctx.group.stats()["links"])


@pytest.mark.parametrize("name", calls.CALLS)
@pytest.mark.parametrize("size", [2, 3])
def test_each_call_matches_gloo(ranks_by_size, size, name):
    def check_rank(ctx):
        for async_op in (False, True):
            expected = calls.run_call(name, ctx.gloo, async_op)
            initial_count = count_bytes_sent(ctx)
            torch.testing.assert_close(
                calls.run_call(name, None, async_op), expected, rtol=0, atol=0
            )
            assert count_bytes_sent(ctx) > initial_count

    ranks_by_size[size].run(check_rank)


def test_calls_unsupported_by_gloo(ranks_by_size):
    def check_rank(ctx):
        dist.all_reduce(x := torch.full((2,), ctx.rank + 1.0), dist._make_nccl_premul_sum(2.0))
        assert x.tolist() == [12, 12]
        uneven = [torch.zeros(rank + 1) for rank in range(3)]
        dist.all_gather(uneven, torch.full((ctx.rank + 1,), float(ctx.rank)))
        assert torch.cat(uneven).tolist() == [0, 1, 1, 2, 2, 2]
        dist.reduce_scatter(x := torch.zeros(ctx.rank + 1), uneven)
        assert x.tolist() == [3 * ctx.rank] * (ctx.rank + 1)
        dist.all_to_all(parts := [torch.zeros(ctx.rank + 1) for _ in uneven], uneven)
        assert torch.cat(parts).tolist() == [ctx.rank] * 3 * (ctx.rank + 1)
        is_root = ctx.rank == 1
        (options := dist.GatherOptions()).rootRank = 1
        dist.group.WORLD.gather_single(
            x := torch.zeros(3 * is_root), torch.tensor([ctx.rank + 1.0]), options
        ).wait()
        assert x.tolist() == [1, 2, 3] * is_root

    ranks_by_size[3].run(check_rank)


def test_async_calls_do_not_block_and_run_in_order_in_the_background(ranks):
    def check_rank(ctx):
        tensors = [torch.full((1000,), float(index)) for index in range(20)]
        if ctx.rank == 1:
            ctx.barrier()
        works = [dist.all_reduce(x, async_op=True) for x in tensors[:-1]]
        if ctx.rank == 0:
            assert not works[0].is_completed()
            with pytest.raises(PeerError, match="did not complete"):
                works[0].wait(timedelta(seconds=0.01))
            ctx.barrier()
        ctx.wait_until(works[9].is_completed)
        dist.all_reduce(tensors[-1])
        assert all(work.is_completed() for work in works)
        assert works[3].get_future().value()[0] is tensors[3]
        assert [float(x[0]) for x in tensors] == list(range(0, 40, 2))

    ranks.run(check_rank)


def test_subgroups(ranks_by_size):
    def check_rank(ctx):
        pair, singleton = dist.new_group([0, 2]), dist.new_group([1])
        subgroup = singleton if ctx.rank == 1 else pair
        dist.all_reduce(x := torch.tensor([ctx.rank + 1]), group=subgroup)
        collectives = subgroup.group.stats()["collectives"]
        dist.destroy_process_group(subgroup)
        return int(x), collectives, subgroup.group.stats()["error"]

    assert ranks_by_size[3].run(check_rank) == [
        (total, 1, "the group is closed") for total in (4, 2, 4)
    ]


def test_functional_collectives_eager_and_compiled(ranks):
    def check_rank(ctx):
        from torch.distributed import _functional_collectives as functional

        def run_collectives(x):
            group = dist.group.WORLD
            gathered = functional.all_gather_tensor(
                functional.all_reduce(x, "sum", group) + 1, 0, group
            )
            shard = functional.reduce_scatter_tensor(gathered, "max", 0, group)
            return functional.all_to_all_single(shard, None, None, group) * 2

        initial_count = ctx.group.stats()["collectives"]
        for run in (
            run_collectives,
            torch.compile(run_collectives, fullgraph=True, backend="aot_eager"),
        ):
            assert run(torch.arange(2.0) + ctx.rank).tolist() == [4 + 4 * ctx.rank] * 2
        return ctx.group.stats()["collectives"] - initial_count

    assert ranks.run(check_rank) == [8, 8]


def test_ddp_losses_match_gloo(ranks):
    def train_model(ctx, group):
        torch.manual_seed(ctx.rank)
        layers = torch.nn.Sequential(
            torch.nn.Linear(8, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 1)
        )
        model = torch.nn.parallel.DistributedDataParallel(
            layers, process_group=group, bucket_cap_mb=0.001
        )
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
        for x in torch.randn(30, 16, 8):
            optimizer.zero_grad()
            (loss := (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def check_rank(ctx):
        expected, initial_count = train_model(ctx, ctx.gloo), ctx.group.stats()["collectives"]
        assert train_model(ctx, None) == expected
        assert expected[-1] < expected[0] / 4
        assert ctx.group.stats()["collectives"] > initial_count + 30

    ranks.run(check_rank)


@pytest.mark.parametrize("method", ["init", "set_timeout", "barrier", "abort"])
def test_timeouts_and_abort(tmp_path, method):
    # The timeout of init_process_group also applies to start-up, so it is longer.
    seconds = 3 if method == "init" else 0.3
    timeout = timedelta(seconds=seconds)

    def check_rank(ctx):
        if method == "set_timeout":
            dist.group.WORLD.set_timeout(timeout)
        if method == "barrier":
            (options := dist.BarrierOptions()).timeout = timeout
            work = dist.group.WORLD.barrier(options)
        else:
            work = dist.all_reduce(torch.ones(1), async_op=True)
        if method == "abort":
            dist.distributed_c10d._abort_process_group()
        with pytest.raises(
            AllrailError, match="aborted" if method == "abort" else f"timed out after {seconds} s"
        ):
            work.wait()
        with pytest.raises(RuntimeError):
            work.get_future().wait()

    with spawn_local_ranks(2) as ranks:
        ranks.run(start_default_group, tmp_path / "store", timeout if method == "init" else None)
        ranks.run(check_rank, on=[0])
        ranks.run(lambda ctx: ctx.wait_until(lambda: ctx.group.stats()["error"]), on=[1])


def test_dtensor(ranks):
    def check_rank(ctx):
        mesh = dist.init_device_mesh("cpu", (2,))
        full_tensor = torch.arange(12.0).view(2, 6)
        sharded = distribute_tensor(full_tensor, mesh, [Shard(1)])
        assert sharded.to_local().tolist() == full_tensor.chunk(2, 1)[ctx.rank].tolist()
        assert sharded.full_tensor().tolist() == full_tensor.tolist()
        partial = dist.tensor.DTensor.from_local(full_tensor, mesh, [Partial()])
        for placement in (Replicate(), Shard(0)):
            assert (
                partial.redistribute(mesh, [placement]).full_tensor().tolist()
                == (2 * full_tensor).tolist()
            )
        with pytest.raises(ArgumentError, match=r"to_local\(\)"):
            ctx.group.all_reduce(sharded)

    ranks.run(check_rank)


def test_errors_do_not_keep_tensors_alive(ranks):
    def check_rank(ctx):
        x = torch.ones(2, dtype=torch.float8_e5m2)
        tensor_reference = weakref.ref(x)
        with pytest.raises(ArgumentError) as raised:
            dist.group.WORLD.allreduce([x]).wait()
        del x
        gc.collect()
        return tensor_reference(), raised.value.operation

    assert ranks.run(check_rank) == [(None, "all_reduce")] * 2


def test_demo_tokens_match_a_single_process():
    demo = Path(__file__).parents[2] / "examples/generate.py"
    result = subprocess.run(
        [sys.executable, demo, "--tokens", "12", "--rounds", "1"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "Same tokens as one process: yes" in result.stdout
    assert "MB from a peer in" in result.stdout
    # 13 all-reduces and an all-gather for each token, including the 4 warm-up tokens.
    assert "rank 1, in 224 collectives, to rank 0 over shm" in result.stdout


def test_tokens_are_unchanged_by_a_rail_failure_during_generation(network, tmp_path):
    import transformers

    def generate_tokens(model, **options):
        prompt = torch.tensor([[10758, 2220, 247, 673]])
        return model.generate(
            prompt, max_new_tokens=16, min_new_tokens=16, do_sample=False, **options
        ).tolist()

    unsharded_model = transformers.AutoModelForCausalLM.from_pretrained(
        "EleutherAI/pythia-70m", dtype=torch.float32
    )
    unsharded_model.save_pretrained(tmp_path / "model")  # The namespaces cannot reach a model hub.

    def generate_on_rank(ctx):
        import allrail.torch  # noqa: F401

        os.environ.update(LOCAL_RANK=str(ctx.rank), ALLRAIL_TRANSPORT="tcp")
        torch.set_num_threads(1)
        dist.init_process_group(
            "allrail", init_method=f"file://{tmp_path}/store", rank=ctx.rank, world_size=2
        )
        ctx.group = dist.group.WORLD.group
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", dtype=torch.float32, distributed_config={"tp_size": 2}
        )
        first_rail = next(iter(ctx.get_link_field("state")))

        def disable_rail_at_sixth_token(tokens, scores):
            if ctx.rank == 0 and tokens.shape[1] == 10:
                ctx.run_shell(f"ip link set {first_rail} down")
            return scores

        tokens = generate_tokens(model, logits_processor=[disable_rail_at_sixth_token])
        return tokens, ctx.get_link_field("state")[first_rail]

    assert (
        network.add_rails(2).spawn_ranks().run(generate_on_rank)
        == [(generate_tokens(unsharded_model), "down")] * 2
    )
