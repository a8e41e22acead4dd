"""Runs the official SGLang release on the CPU: `python -m harness.sglang_cpu SERVER_OPTIONS`.

The release has no CPU kernels, so this module satisfies the imports of `sgl_kernel`, and SGLang
computes with its native torch code. Nothing that communicates is replaced.
"""

import importlib.abc
import importlib.machinery
import os
import runpy
import sys
from functools import partial

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * 8),  # Must exist, but only sgl_kernel applies it.
    "SGLANG_NCCL_SO_PATH": "absent",  # Stock SGLang starts NCCL even on the CPU, if it can load it.
    "SGLANG_USE_CPU_ENGINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCH_COMPILE_DISABLE": "1",  # SGLang compiles a few small functions, which takes 20 s.
    "TRITON_INTERPRET": "1",
}


class _MissingKernel:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _MissingKernel(f"{self._name}.{name}")

    def __call__(self, *arguments, **keywords):
        raise NotImplementedError(f"{self._name} is a compiled kernel, which the CPU tests lack")


class _KernelImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports any module in `sgl_kernel`. Each of its functions raises when it is called."""

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] != "sgl_kernel":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = _MissingKernel(module.__name__).__getattr__


def _run_local_experts(run_experts, layer, x, topk_output, config):
    """Skip the routes with a negative expert index, as SGLang's kernels do."""
    weights, expert_ids, _ = topk_output
    rows, columns = (expert_ids >= 0).nonzero(as_tuple=True)
    output = x.new_zeros(x.shape)
    if len(rows):
        routes = weights[rows, columns, None], expert_ids[rows, columns, None], None
        output.index_add_(0, rows, run_experts(layer, x[rows], routes, config))
    return output


def install_shim():
    """Call before importing SGLang."""
    os.environ.update(ENVIRONMENT)
    sys.meta_path.append(_KernelImporter())
    import torch
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe import fused_moe_native as moe

    moe.moe_forward_native = partial(_run_local_experts, moe.moe_forward_native)
    # DP attention pads its batches with this length, which only the kernel back ends define.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1

    # SGLang registers this only for CUDA, and calls it if the DP ranks' batches happen to be equal.
    @torch.library.impl("sglang::reg_all_to_all_single", "CPU")
    def run_all_to_all(output, source, group_name):
        parallel_state._groups[group_name]()._all_to_all_single(output, source)


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this as __mp_main__.
    install_shim()
if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
