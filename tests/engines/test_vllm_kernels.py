"""The fused norm, and vLLM's CUDA communicator on the emulator. The tests share two workers."""

import importlib
import pkgutil
import traceback
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

from harness import cuda
from harness.engines import save_checkpoint
from harness.ranks import spawn_local_ranks
from harness.torch_emulator import emulate_torch_cuda
from harness.vllm_worker import start_worker


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with spawn_local_ranks(2) as local_ranks:
        checkpoint = save_checkpoint(tmp_path_factory.mktemp("model"))
        local_ranks.run(lambda ctx: start_worker(ctx, checkpoint, 2, enable="1"))
        yield local_ranks


def make_norm_inputs(rank, class_name):
    """Return a norm, this rank's partial sum, a residual, and the expected results."""
    from vllm.model_executor.layers import layernorm

    torch.manual_seed(0)
    norm = getattr(layernorm, class_name)(16, eps=3e-4).requires_grad_(False)
    norm.weight.normal_()
    *partial_sums, residual = torch.randn(3, 5, 16)
    expected = norm.forward_native(sum(partial_sums), residual.clone())
    return norm, partial_sums[rank], residual, expected


def record_calls(function, *arguments):
    """Return the result, and the names of the TP group's methods that `function` called."""
    from vllm.distributed import get_tp_group

    communicator = get_tp_group().device_communicator
    with patch.object(communicator, "allrail_group", Mock(wraps=communicator.allrail_group)) as spy:
        return function(*arguments), [name for name, *_ in spy.method_calls]


@pytest.mark.parametrize("class_name", ["RMSNorm", "GemmaRMSNorm"])
def test_uncompiled_models_use_the_fused_norm(ranks, class_name):
    def check_rank(ctx):
        from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as gemma
        from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

        norm, x, residual, expected = make_norm_inputs(ctx.rank, class_name)
        original_residual, is_gemma = residual.clone(), class_name == "GemmaRMSNorm"
        fuse_norm = gemma.fused_allreduce_gemma_rms_norm if is_gemma else fused_allreduce_rms_norm
        actual, calls = record_calls(fuse_norm, x, residual, norm)
        torch.testing.assert_close(actual, expected)
        assert residual.equal(original_residual) == is_gemma
        return calls

    assert ranks.run(check_rank) == [["all_reduce_rms_norm"]] * 2


def compile_layers(ctx):
    """Check the results of a compiled function, and return the calls that it made."""
    from vllm import ir
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.utils import Range
    from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
    from vllm.platforms import current_platform

    norm, x, residual, _ = make_norm_inputs(ctx.rank, "RMSNorm")
    gemma_norm, *_ = make_norm_inputs(ctx.rank, "GemmaRMSNorm")
    weight = norm.weight.data

    def run_layers(x, residual):
        hidden, total = ir.ops.fused_add_rms_norm(all_reduce(x), residual, weight, 3e-4)
        hidden, total = gemma_norm.forward_native(all_reduce(hidden * x), total)
        # The Transformers backend has a batch dimension, and a separate addition.
        total = total[None] + all_reduce(hidden * x)[None]
        hidden = ir.ops.rms_norm(total, weight, 1e-5)[0]
        reduced = all_reduce(hidden * x)  # It has another use, so it cannot be fused.
        hidden, total = ir.ops.fused_add_rms_norm(reduced, total[0], weight, 1e-6)
        return ir.ops.fused_add_rms_norm(all_reduce(hidden * x), total, weight, 1e-6)[0], reduced

    manager = pkgutil.resolve_name(current_platform.get_pass_manager_cls())()
    pass_config = ctx.config.compilation_config.pass_config
    pass_config.fuse_norm_quant = pass_config.fuse_act_quant = False  # These need CUDA.
    pass_config.fuse_allreduce_rms = True  # FlashInfer's, which the manager must leave out.
    manager.configure(ctx.config)
    type(manager.fix_functionalization).__call__ = lambda *_: None  # It needs CUDA kernels.
    options = {"post_grad_custom_post_pass": manager, "enable_auto_functionalized_v2": False}
    compiled = torch.compile(run_layers, fullgraph=True, options=options)
    for tensor in (x, residual):
        torch._dynamo.mark_dynamic(tensor, 0)
    inputs = x.clone(), residual.clone()
    with pass_context(Range(1, 256)), ir.enable_torch_wrap(True):
        actual, calls = record_calls(compiled, x, residual)
    torch.testing.assert_close((x, residual), inputs, rtol=0, atol=0)
    torch.testing.assert_close(actual, run_layers(x, residual))
    return calls


def test_compiled_models_use_the_fused_norm(ranks):
    expected_calls = [*["all_reduce_rms_norm"] * 3, "all_reduce", "all_reduce_rms_norm"]
    assert ranks.run(compile_layers) == [expected_calls] * 2


def simulate_cuda_platform(ctx):
    """Make vLLM build its CUDA classes, and record in `ctx.nccl_calls` each attempt to use NCCL."""
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import pynccl
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import vllm_lib

    from allrail.vllm import groups

    def forbid_nccl(*arguments, **keywords):
        ctx.nccl_calls.append(traceback.format_stack())
        raise AssertionError("NCCL was called")

    ctx.nccl_calls = []
    pynccl.NCCLLibrary = torch.distributed.distributed_c10d.ProcessGroupNCCL = forbid_nccl
    replacements = groups._COMMUNICATOR_REPLACEMENTS
    replacements.update(dict.fromkeys(replacements, "allrail.vllm.cuda.Communicator"))
    importlib.import_module("allrail.vllm.cuda")
    for name in ("all_reduce", "all_gather", "reduce_scatter"):
        vllm_lib.impl(name, getattr(parallel_state, name), "CUDA")
    platform = type(current_platform)
    platform.dist_backend = "nccl"
    platform.is_cuda_alike = lambda _: True
    platform.logical_device_id_to_visible_device_id = lambda _, index: 0
    cuda.select_runtime("emulated")


def test_the_cuda_communicator_is_captured_without_nccl(ranks):
    """The emulator cannot be removed from the shared processes, so this test must be the last."""

    def check_rank(ctx):
        from vllm.distributed import parallel_state
        from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
        from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

        norm, partial_sum, residual, expected_norm = make_norm_inputs(ctx.rank, "RMSNorm")
        expected_norm = [tensor.tolist() for tensor in expected_norm]
        parallel_state.destroy_model_parallel()
        simulate_cuda_platform(ctx)
        parallel_state.initialize_model_parallel(2, decode_context_model_parallel_size=2)
        tp, dcp = parallel_state.get_tp_group(), parallel_state.get_dcp_group()
        sibling = tp.make_sibling_device_group("pp_broadcast")
        assert isinstance(tp.device_communicator, CudaCommunicator)
        emulate_torch_cuda()
        torch.cuda.get_device_capability = lambda device: (12, 1)

        x, sizes, graph = torch.zeros(2, 2), [1, 2], torch.cuda.CUDAGraph()
        with (
            parallel_state.graph_capture(tp.device) as context,
            torch.cuda.graph(graph, stream=context.stream),
        ):
            gathered = dcp.all_gatherv(x[: sizes[ctx.rank]], sizes=sizes)
            outputs = [
                tp.all_reduce(x),
                tp.all_gather(x, -1),
                tp.reduce_scatter(x, 0),
                dcp.reduce_scatterv(gathered, 0, sizes),
                dcp.device_communicator.all_to_all_single(x),
                token := x.clone(),
            ]
            torch.distributed.broadcast(token, src=1, group=sibling)
            norm_outputs = fused_allreduce_rms_norm(partial_sum.clone(), residual.clone(), norm)
        for scale in (1, 10):
            x.fill_(scale * (ctx.rank + 1))
            graph.replay()
            assert [(output / scale).tolist() for output in outputs] == [
                [[3, 3]] * 2,
                [[1, 1, 2, 2]] * 2,
                [[3, 3]],
                [[2 * (ctx.rank + 1)] * 2] * sizes[ctx.rank],
                [[1, 1], [2, 2]],
                [[2, 2]] * 2,
            ]
            actual_norm = [tensor.tolist() for tensor in norm_outputs]
            np.testing.assert_allclose(actual_norm, expected_norm, atol=1e-5)

        assert cuda.get_emulator_state().kernels > 0
        assert ctx.nccl_calls == []
        CudaCommunicator(dcp.cpu_group, dcp.device, dcp.device_group, "dcp:9")
        assert len(ctx.nccl_calls) == 1  # vLLM's own class does call NCCL.
        return tp.device_communicator.allrail_group.device

    assert ranks.run(check_rank) == ["cuda:0"] * 2
