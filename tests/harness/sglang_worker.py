"""SGLang's process groups in a test rank, without a server."""

import os


def start_worker(ctx, model_directory, size, server_options=None, **variables):
    """Each `size` consecutive ranks form one engine. `variables` are allrail's settings."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="0")
    os.environ.update({f"ALLRAIL_{name.upper()}": value for name, value in variables.items()})
    from sglang.srt.distributed import parallel_state
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    default_options = {
        "model_path": str(model_directory),
        "device": "cpu",
        "tp_size": size,
        "dtype": "float32",
        "attention_backend": "torch_native",
    }
    ctx.arguments = ServerArgs(**default_options | (server_options or {}))
    rank, replica = ctx.rank % size, ctx.rank // size
    publish(ctx.arguments, role="scheduler", ranks=SpawnRanks(rank))

    parallel_state.init_distributed_environment(
        size, rank, f"file://{model_directory}/store{replica}", 0, "nccl"
    )
    parallel_state.initialize_model_parallel()
    ctx.tp = parallel_state.get_tp_group()
