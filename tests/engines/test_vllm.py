"""The plug-in's hooks in two vLLM workers without an engine. The tests share these processes."""

from functools import reduce
from types import SimpleNamespace

import pytest
import torch

from allrail import ConfigError, PeerError
from harness.engines import save_checkpoint
from harness.ranks import spawn_local_ranks
from harness.vllm_worker import start_worker


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    checkpoint = save_checkpoint(tmp_path_factory.mktemp("model"))

    def initialize_rank(ctx):
        start_worker(ctx, checkpoint, 2, enable=" '1' ", token="t")
        from vllm.distributed import get_tp_group

        ctx.tp = get_tp_group()
        ctx.group = ctx.tp.device_communicator.allrail_group

    with spawn_local_ranks(2) as local_ranks:
        local_ranks.run(initialize_rank)
        yield local_ranks


def count_collectives(group):
    return group.stats()["collectives"]


def create_coordinator(name, **options):
    from vllm.distributed import init_model_parallel_group

    return init_model_parallel_group([[0, 1]], 0, "gloo", group_name=name, **options)


def test_the_communicator_and_the_torch_backend_share_one_group(ranks):
    def check_rank(ctx):
        def run_collectives(x):
            return ctx.tp.reduce_scatter(ctx.tp.all_gather(ctx.tp.all_reduce(x * 2), -1) + 1, 0)

        initial_count = count_collectives(ctx.group)
        compiled = torch.compile(run_collectives, fullgraph=True, backend="aot_eager")
        for run in (run_collectives, compiled):
            assert run(torch.full((2, 3), ctx.rank + 1.0)).tolist() == [[14] * 6]
        assert ctx.tp.broadcast(torch.tensor([ctx.rank]), src=1).tolist() == [1]
        return count_collectives(ctx.group) - initial_count, ctx.log_messages

    for rank, (collective_count, log_messages) in enumerate(ranks.run(check_rank)):
        assert collective_count == 7
        assert [message for message in log_messages if "carries" in message] == [
            f"allrail: carries {name} on cpu. Rank {rank} verified its links: to rank {1 - rank}"
            " over shm on shm"
            for name in ("world", "tp:0")
        ]


@pytest.mark.parametrize("kind", ["dcp", "pcp", "dp", "ep", "etp"])
def test_every_kind_of_group_runs_uneven_collectives_on_allrail(ranks, kind):
    def check_rank(ctx):
        coordinator, sizes = create_coordinator(kind), [1, 2]
        x = torch.full((sizes[ctx.rank], 2), ctx.rank + 1)
        gathered, doubled = coordinator.all_gatherv([x, x * 2.0], sizes=sizes)
        assert gathered.tolist() == (doubled / 2).tolist() == [[1, 1], [2, 2], [2, 2]]
        assert coordinator.reduce_scatterv(gathered, 0, sizes).equal(x * 2)
        coordinator.reduce_scatterv_into_output(gathered * 2, output := x.clone(), 0, sizes)
        assert output.equal(x * 4)
        group = coordinator.device_communicator.allrail_group
        coordinator.destroy()
        return count_collectives(group), group.stats()["error"]

    assert ranks.run(check_rank) == [(4, "the group is closed")] * 2


def test_sequence_parallel_prefill_runs_on_allrail(ranks):
    def check_rank(ctx):
        from vllm.models.common.ops import sequence_parallel

        initial_count, x = count_collectives(ctx.group), torch.arange(20.0).view(5, 4)
        shard = sequence_parallel.sp_reduce_scatter(x * (ctx.rank + 1))
        assert shard.equal(sequence_parallel.sp_shard(x * 3))
        assert sequence_parallel.sp_all_gather(shard)[:5].equal(x * 3)
        large = torch.zeros(2048, 8, dtype=torch.bfloat16)
        assert not sequence_parallel.can_sp_all_gather_matmul(large, large)
        return count_collectives(ctx.group) - initial_count

    assert ranks.run(check_rank) == [2, 2]


def test_kernels_that_would_bypass_allrail_are_turned_off(ranks):
    def check_rank(ctx):
        from torch.distributed import _symmetric_memory
        from vllm.distributed.device_communicators import flashinfer_all_reduce, nvlink_fabric

        assert nvlink_fabric.get_symmetric_memory_topology(ctx.tp.cpu_group).name == "UNSUPPORTED"
        assert flashinfer_all_reduce._resolve_fi_ar_backend(ctx.tp.cpu_group)[0] is None
        for group in (ctx.tp.device_group, ctx.tp.cpu_group.group_name):
            with pytest.raises(RuntimeError, match="needs symmetric memory on tp:0"):
                _symmetric_memory.rendezvous(torch.zeros(1), group)

    ranks.run(check_rank)


@pytest.mark.parametrize(
    ("kind", "target", "value", "expected"),
    [
        ("world", "load_config.load_format", "instanttensor", "--load-format instanttensor"),
        ("world", "weight_transfer_config", SimpleNamespace(backend="nccl"), "backend nccl"),
        ("tp", "kernel_config.monokernel", True, "monokernel"),
        ("ep", "parallel_config.all2all_backend", "deepep_low_latency", "deepep_low_latency"),
        ("eplb", "parallel_config.eplb_config.communicator", "pynccl", "communicator pynccl"),
        ("tp", "VLLM_USE_NCCL_SYMM_MEM", "1", "VLLM_USE_NCCL_SYMM_MEM"),
        ("tp", "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC", "1", "FLASHINFER_PCIE_IPC"),
        ("pp", "VLLM_PP_TRANSPORT", "copy_engine", "VLLM_PP_TRANSPORT=copy_engine"),
    ],
)
def test_an_option_that_bypasses_a_group_is_refused(ranks, kind, target, value, expected):
    def check_rank(ctx):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match=expected):
            if target.isupper():
                patch.setenv(target, value)
            else:
                *parents, name = target.split(".")
                patch.setattr(reduce(getattr, parents, ctx.config), name, value)
            create_coordinator(kind, use_all2all=kind == "ep")

    ranks.run(check_rank)


@pytest.mark.parametrize("nvlink_by_rank", [(True, True), (True, False)])
def test_a_group_on_nvlink_keeps_the_engines_backend(ranks, nvlink_by_rank):
    """Only the GPU queries are simulated. On the CPU, the engine's backend is gloo."""

    def check_rank(ctx):
        from vllm.platforms import current_platform

        def is_fully_connected(device_ids):
            assert device_ids == [4, 5]
            return nvlink_by_rank[ctx.rank]

        queries = {
            "is_cuda": lambda: True,
            "visible_device_id_to_physical_device_id": lambda index: index + 4,
            "is_fully_connected": is_fully_connected,
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.accelerator, "current_device_index", lambda: ctx.rank)
            patch.setenv("VLLM_DIST_IDENT", "test")
            for name, query in queries.items():
                patch.setattr(type(current_platform), name, staticmethod(query), raising=False)
            coordinator = create_coordinator("tp")
        assert coordinator.all_reduce(torch.ones(1)).item() == 2
        backend = torch.distributed.get_backend(coordinator.device_group)
        class_name = type(coordinator.device_communicator).__name__
        coordinator.destroy()
        return backend, class_name, "ranks [0, 1] share NVLink" in ctx.log_messages[-1]

    on_nvlink, on_allrail = ("gloo", "CpuCommunicator", True), ("allrail", "Communicator", False)
    assert ranks.run(check_rank) == [on_nvlink if all(nvlink_by_rank) else on_allrail] * 2


def test_settings_reach_the_compile_cache_and_ray(ranks):
    def check_rank(ctx):
        from vllm.envs import compile_factors
        from vllm.ray.ray_env import get_env_vars_to_copy

        assert compile_factors()["ALLRAIL_ENABLE"].endswith("True")
        assert "ALLRAIL_TOKEN" in get_env_vars_to_copy()

    ranks.run(check_rank, on=[0])


def test_a_changed_hook_point_raises_config_error(ranks):
    def check_rank(ctx):
        from vllm.distributed.device_communicators import base_device_communicator as base

        from allrail.vllm.install import _install_modules

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(base.DeviceCommunicatorBase, "all_gather", lambda self, tensors: None)
            with pytest.raises(ConfigError, match=r"vLLM has changed: .*all_gather takes"):
                _install_modules(("groups",))

    ranks.run(check_rank, on=[0])


def test_after_a_peer_has_died_no_tokens_are_returned_and_the_worker_exits(ranks):
    """This test ends the shared processes, so it must be the last."""

    def sample_tokens(ctx):
        from vllm.v1.outputs import AsyncModelRunnerOutput
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        class Tokens(AsyncModelRunnerOutput):
            def get_output(self):
                return [7]

            def get_kv_connector_output(self):
                return None

        ctx.wrapper = WorkerWrapperBase()
        ctx.wrapper.worker = SimpleNamespace(
            sample_tokens=lambda grammar: Tokens(), execute_dummy_batch=lambda: None
        )
        assert ctx.wrapper.sample_tokens(None).get_output() == [7]
        ctx.pending = ctx.wrapper.sample_tokens(None)

    def check_rank(ctx):
        from vllm.v1.executor.multiproc_executor import WorkerProc

        ctx.wait_until(lambda: ctx.group.stats()["error"])
        process = SimpleNamespace(worker=ctx.wrapper, rank=0)
        request_without_reply = 1, "execute_dummy_batch", (), {}, 1
        for call in (
            ctx.pending.get_output,
            lambda: ctx.wrapper.sample_tokens(None),
            ctx.wrapper.execute_dummy_batch,
            lambda: WorkerProc._execute_worker_rpc(process, request_without_reply),
        ):
            with pytest.raises(PeerError, match="rank 1 died"):
                call()

    ranks.run(sample_tokens, on=[0])
    ranks.processes[1].kill()
    ranks.run(check_rank, on=[0])
