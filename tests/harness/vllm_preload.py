"""What the fork server imports for vLLM. It must not import allrail or load vLLM's plug-ins."""

import importlib

from vllm import envs

for module_name in (
    "harness.vllm_shim",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.collect_env",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.preload",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.v1.executor.multiproc_executor",
):
    importlib.import_module(module_name)

# The CPU platform sets this variable to "spawn", and each process would import vLLM again.
envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
