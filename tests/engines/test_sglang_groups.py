"""SGLang's coordinators without a server: on the emulator, on NVLink, and after failures."""

import importlib
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from allrail import ConfigError, PeerError
from harness.fork_server import kill_process_group
from harness.sglang_ranks import SglangRanks
from harness.sglang_worker import start_worker


def start_cuda_worker(ctx, checkpoint, nvlink_size=0, **server_options):
    """Start SGLang's CUDA groups on the emulator. Each `nvlink_size` ranks share NVLink.

    Every attempt to start NCCL is recorded in `ctx.nccl_calls`.
    """
    from sglang.srt.distributed import parallel_state
    from sglang.srt.distributed.device_communicators import custom_all_reduce_utils, pynccl

    from harness.torch_emulator import DEVICE, emulate_torch_cuda

    def is_on_nvlink(cpu_group, device):
        ranks = dist.get_process_group_ranks(cpu_group)
        return nvlink_size and len({rank // nvlink_size for rank in ranks}) == 1

    def create_group(ranks=None, timeout=None, backend=None, **options):
        if "nccl" in str(backend) and ctx.rank in ranks:
            ctx.nccl_calls.append(options["group_desc"])
        return new_group(ranks, timeout, "gloo" if backend == "nccl" else backend, **options)

    def load_nccl(path):
        ctx.nccl_calls.append("PyNCCL")
        raise OSError("NCCL is forbidden")

    ctx.nccl_calls, new_group, dist.new_group = [], dist.new_group, create_group
    pynccl.NCCLLibrary = load_nccl
    dist.distributed_c10d.ProcessGroupNCCL.__init__ = lambda *_: load_nccl(None)
    custom_all_reduce_utils.in_one_nvlink_domain = is_on_nvlink
    parallel_state._is_cpu = False
    parallel_state._group_coordinator_device = lambda local_rank: DEVICE
    emulate_torch_cuda()
    parallel_state.get_current_device_stream_fast = torch.cuda.current_stream
    start_worker(ctx, checkpoint, ctx.size, server_options, enable="1")


def get_connected_names(ctx):
    from allrail.torch import get_connected_groups

    return {entry.name: entry.group.device for entry in get_connected_groups()}


def test_the_cuda_coordinator_is_captured_and_replayed_without_nccl(network, checkpoint):
    def run_collectives(tp, x):
        """`x` has 4 rows. Returns each call's result."""
        rank = tp.rank_in_group
        tp.reduce_scatter_tensor(scattered := torch.empty(2, 128), x)
        tp.all_to_all_single(exchanged := torch.empty(4, 128), x)
        return [
            tp.all_reduce(x.clone()),
            tp._all_reduce_out_place(x, "auto"),  # The call that a compiled model makes.
            tp.all_gather(x, dim=-1),
            scattered,
            exchanged,
            tp.all_gatherv(x[: 1 + 2 * rank], sizes=[1, 3])[0],
            tp.reduce_scatterv(x, sizes=[1, 3]),
            tp.broadcast(x.clone(), src=1),
        ]

    def compute_expected(rank, first, second):
        total = first + second
        return [
            total,
            total,
            torch.cat([first, second], -1),
            total.chunk(2)[rank],
            torch.cat([first.chunk(2)[rank], second.chunk(2)[rank]]),
            torch.cat([first[:1], second[:3]]),
            total.split([1, 3])[rank],
            second,
        ]

    def check_rank(ctx):
        from sglang.srt.distributed.parallel_state import graph_capture

        import allrail.torch
        from harness import cuda

        start_cuda_worker(ctx, checkpoint)
        assert ctx.tp.pynccl_comm.group is allrail.torch.connect(ctx.tp.device_group, "cuda:0")
        assert get_connected_names(ctx) == {"world": "cpu", "tp:0": "cuda:0"}
        x, graph = torch.zeros(4, 128), torch.cuda.CUDAGraph()
        with graph_capture() as context, torch.cuda.graph(graph, context.stream):
            results = run_collectives(ctx.tp, x)
            dist.all_reduce(maximum := x.clone(), dist.ReduceOp.MAX, ctx.tp.device_group)
        for seed in range(2):
            inputs = torch.randn(2, 4, 128, generator=torch.Generator().manual_seed(seed))
            x.copy_(inputs[ctx.rank])
            kernel_count = cuda.get_emulator_state().kernels
            graph.replay()
            expected = compute_expected(ctx.rank, *inputs)
            assert all(map(torch.equal, [*results, maximum], [*expected, inputs.amax(0)]))
            assert cuda.get_emulator_state().kernels >= kernel_count + len(results)
            assert all(map(torch.equal, run_collectives(ctx.tp, x), expected))
        assert ctx.tp.all_reduce(torch.tensor([ctx.rank == 0, False])).tolist() == [True, False]
        return ctx.nccl_calls

    with SglangRanks(network, 2) as ranks:
        assert ranks.run(check_rank) == [[], []]


def test_the_dispatcher_follows_new_routing_in_a_captured_graph(network, checkpoint):
    def check_rank(ctx):
        from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
        from sglang.srt.layers.moe.token_dispatcher import standard
        from sglang.srt.layers.moe.topk import StandardTopKOutput
        from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
        from sglang.srt.runtime_context import get_flags

        start_cuda_worker(ctx, checkpoint, moe_a2a_backend="deepep")
        from sglang.srt.layers.moe.fused_moe_triton.layer import create_moe_dispatcher

        get_flags().moe.a2a_backend = MoeA2ABackend.DEEPEP
        config = MoeRunnerConfig(
            num_experts=8, num_local_experts=4, num_fused_shared_experts=0, routed_scaling_factor=2
        )
        dispatcher = create_moe_dispatcher(config, quant_method=None)
        assert config.routed_scaling_factor is None  # The model applies it.
        dispatcher.prebuild()
        x, weights, ids = torch.zeros(5, 64), torch.zeros(5, 2), torch.zeros(5, 2, dtype=torch.int)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            batch = dispatcher.dispatch(x, StandardTopKOutput(weights, ids, None))
            local_weights, local_ids, _ = batch.topk_output
            # Expert e multiplies its input by e + 1.
            factors = (local_ids >= 0) * local_weights * (local_ids + 4 * ctx.rank + 1)
            outputs = batch.hidden_states * factors.sum(1, keepdim=True)
            result = dispatcher.combine(standard.StandardCombineInput(outputs))
        torch.manual_seed(ctx.rank)
        for low, high in (-1, 8), (0, 4), (4, 8):
            x.normal_(), weights.uniform_(), ids.random_(low, high)
            graph.replay()
            assert torch.allclose(result, x * (weights * (ids + 1)).sum(1, keepdim=True))
        config.runner_backend = MoeRunnerBackend.FLASHINFER_TRTLLM
        with pytest.raises(ConfigError, match="--moe-runner-backend flashinfer_trtllm"):
            create_moe_dispatcher(config, quant_method=None)

    with SglangRanks(network, 2) as ranks:
        ranks.run(check_rank)


def test_pipeline_stages_exchange_cuda_tensors_and_check_their_tp_group(network, checkpoint):
    def exchange_tensors(ctx):
        from sglang.srt.distributed.parallel_state import get_pp_group

        start_cuda_worker(ctx, checkpoint, tp_size=2, pp_size=2, attn_cp_size=2)
        ctx.pp, hidden = get_pp_group(), torch.arange(8.0).view(2, 4)
        if ctx.pp.is_first_rank:
            for work in ctx.pp.send_tensor_dict({"x": hidden}, None, ctx.tp, async_send=True):
                work.wait()
        else:
            assert torch.equal(ctx.pp.recv_tensor_dict(all_gather_group=ctx.tp)["x"], hidden)
        return ctx.nccl_calls

    def send_after_mismatch(ctx):
        from allrail import MismatchError

        tokens = ctx.tp.all_reduce(torch.ones(ctx.rank))
        with pytest.raises(MismatchError):
            ctx.pp.send_tensor_dict({"tokens": tokens})

    with SglangRanks(network, 4) as ranks:
        assert ranks.run(exchange_tensors) == [[]] * 4
        ranks.run(send_after_mismatch, on=[2, 3])


def test_a_group_on_nvlink_keeps_the_engines_kernels(network, checkpoint):
    def check_rank(ctx):
        from sglang.srt.distributed.device_communicators.pynccl import PyNcclCommunicator
        from sglang.srt.distributed.parallel_state import get_pp_group

        start_cuda_worker(ctx, checkpoint, nvlink_size=2, tp_size=2, pp_size=2)
        assert ctx.nccl_calls == ["tp:device", "PyNCCL"]
        assert ctx.tp.use_custom_allreduce
        assert get_connected_names(ctx) == {"world": "cpu", "pp:0": "cuda:0"}
        assert f"does not carry tp:0: the GPUs of ranks {ctx.tp.ranks}" in str(ctx.log_messages)
        with pytest.raises(ConfigError, match="starts NCCL on ranks"):
            PyNcclCommunicator(get_pp_group().cpu_group, "cuda:0")

    with SglangRanks(network, 4) as ranks:
        ranks.run(check_rank)


@pytest.mark.parametrize("norm_name", ["RMSNorm", "GemmaRMSNorm"])
def test_the_fused_norm_matches_sglangs_norm_eager_and_compiled(network, checkpoint, norm_name):
    def check_rank(ctx):
        from sglang.srt.layers import layernorm
        from sglang.srt.layers.layer_boundary import UnreducedOutput
        from sglang.srt.layers.layer_boundary.fusions import allreduce

        start_worker(ctx, checkpoint, 2, enable="1")
        torch.manual_seed(0)
        norm = getattr(layernorm, norm_name)(128, eps=1e-3).requires_grad_(False)
        norm.weight.normal_()
        plan = SimpleNamespace(norm=norm, fusions=None, edges={})
        fuse_attention = allreduce.attn_input_fusions(plan)[0]
        fuse_ffn = allreduce.ffn_input_fusions(plan)[0].run

        def run_layer(output, residual):
            x, residual = fuse_attention(output, residual, None, None)
            return fuse_ffn(x * 3, residual, None)

        inputs, residual = torch.randn(2, 5, 128), torch.randn(5, 128)
        x, total = norm.forward_native(inputs.sum(0), residual)
        expected = norm.forward_native(x * 6, total)
        importlib.import_module("torch._dynamo.config").disable = False  # The shim sets it.
        for run in run_layer, torch.compile(run_layer, backend="aot_eager", fullgraph=True):
            output = UnreducedOutput(inputs[ctx.rank].clone(), ctx.tp)
            torch.testing.assert_close(run(output, residual.clone()), expected)
        assert ctx.tp.pynccl_comm.group.stats()["collectives"] == 4
        assert fuse_ffn(inputs[0].double(), residual.double(), None) is None
        plan.norm = layernorm.RMSNorm(128, fp32_residual=True)
        assert allreduce.attn_input_fusions(plan)[0].func is allreduce.fused_attn_input

    with SglangRanks(network, 2) as ranks:
        ranks.run(check_rank)


def test_paths_that_would_bypass_allrail_are_refused_or_replaced(network, checkpoint):
    def check_rank(ctx):
        from sglang.srt.distributed import parallel_state
        from sglang.srt.layers import layernorm_sp
        from sglang.srt.layers.linear import RowParallelLinear
        from sglang.srt.runtime_context import get_context, get_exec
        from torch.distributed import _symmetric_memory

        start_worker(ctx, checkpoint, 2, enable="1")
        from allrail.sglang.options import check_options

        for scope, name, value, expected in [
            ("engine", "elastic_ep_backend", "mooncake", "--elastic-ep-backend mooncake"),
            ("engine", "load_format", "remote_instance", "--remote-instance-.* nccl needs NCCL"),
            ("world", "enable_symm_mem", True, "--enable-symm-mem needs NCCL"),
            ("world", "load_format", "instanttensor", "--load-format instanttensor needs NCCL"),
            ("tp", "moe_a2a_backend", "pplx", "--moe-a2a-backend pplx .* deepep"),
        ]:
            previous = get_context().config_leaf(name)
            get_context().override("test", **{name: value})
            with pytest.raises(ConfigError, match=expected):
                check_options(scope)
            get_context().override("test", **{name: previous})
        get_context().override("test", flashinfer_allreduce_fusion_backend="auto")
        check_options("tp")
        assert get_exec().comm.flashinfer_allreduce_fusion_backend is None

        custom_group = parallel_state.create_custom_parallel_group([0, 1], "nccl")
        assert dist.get_backend(custom_group) == "allrail"
        with pytest.raises(ConfigError, match="symmetric memory"):
            _symmetric_memory.rendezvous(torch.zeros(1), ctx.tp.device_group.group_name)
        linear = RowParallelLinear(8, 8, bias=False, params_dtype=torch.bfloat16)
        assert layernorm_sp.sp_fused_matmul_eligible.__wrapped__(linear)
        assert not layernorm_sp.sp_fused_matmul_eligible(linear)

    def stream_output(ctx):
        from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer

        ctx.wait_until(lambda: ctx.tp.pynccl_comm.group.stats()["error"])
        with pytest.raises(PeerError, match="rank 1 died"):
            SchedulerOutputStreamer.stream_output(None, [], False)

    with SglangRanks(network, 2) as ranks:
        ranks.run(check_rank)
        kill_process_group(ranks.pids[1])
        ranks.run(stream_output, on=[0])


def test_a_changed_hook_point_or_a_failed_hook_stops_the_process(network):
    def check_rank(ctx):
        os.environ.update(ALLRAIL_ENABLE="1")
        from sglang.srt.distributed import parallel_state
        from sglang.srt.plugins import hook_registry, load_plugins

        if ctx.rank == 0:
            del parallel_state.GroupCoordinator.send_tensor_dict
        else:
            hook_registry._wrap_fn = None
        with pytest.raises(SystemExit, match=["SGLang has changed", "could not apply"][ctx.rank]):
            load_plugins()

    with SglangRanks(network, 2) as ranks:
        ranks.run(check_rank)


def test_a_failed_trainer_group_does_not_fail_the_engine(network, checkpoint):
    def check_rank(ctx):
        start_worker(ctx, checkpoint, ctx.size, enable="1")
        from sglang.srt.model_executor.model_runner_components import weight_updater

        from allrail import MismatchError
        from allrail.engines.groups import check_all_groups

        trainer_group = weight_updater.init_custom_process_group(
            "allrail", f"file://{checkpoint}/trainer", None, ctx.size, ctx.rank, group_name="rl"
        )
        with pytest.raises(MismatchError):
            dist.all_reduce(torch.ones(1 + ctx.rank), group=trainer_group)
        check_all_groups()
        assert ctx.tp.all_reduce(torch.ones(1)).item() == ctx.size

    with SglangRanks(network, 2) as ranks:
        ranks.run(check_rank)
