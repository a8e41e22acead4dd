"""vLLM's configuration and groups in a test rank, with no engine around them."""

import os


def start_worker(
    ctx, model_directory, size=1, load_format="auto", get_engine_options=None, **variables
):
    """Initialize the process as a vLLM worker does, without loading the model."""
    os.environ.update(VLLM_TARGET_DEVICE="cpu", GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    os.environ.update({f"ALLRAIL_{name.upper()}": value for name, value in variables.items()})
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import CpuArchEnum, current_platform

    # On x86 vLLM requires triton-cpu, although these tests run no kernel.
    type(current_platform).get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    ctx.config = EngineArgs(
        str(model_directory),
        load_format=load_format,
        tensor_parallel_size=size,
        enforce_eager=True,
        skip_tokenizer_init=True,
        dtype="float32",
        **(get_engine_options() if get_engine_options else {}),
    ).create_engine_config()
    ctx.context = set_current_vllm_config(ctx.config)
    ctx.context.__enter__()
    world_size = ctx.config.parallel_config.world_size
    replica, rank = divmod(ctx.rank, world_size)
    parallel_state.init_distributed_environment(
        world_size, rank, f"file://{model_directory}/store{replica}", rank, "gloo"
    )
    parallel_state.initialize_model_parallel(size, world_size // size)
