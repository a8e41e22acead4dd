"""Reshard a model from a served checkpoint to TP=2, and from those ranks to TP=4 and to TP=1.

No worker opens the checkpoint. Each worker must receive only its own shard, and generate the same
tokens as a single process that loaded the checkpoint.
"""

import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import click
import torch
import torch.distributed as dist
import transformers
from generate import generate_tokens, load_model, process_state, run_on_workers

import allrail.torch  # Also registers the backend.


def build_model(rank, size, directory, configs):
    """Build an untrained model whose sharded parameters are DTensors."""
    options = {}
    if size > 1:
        os.environ.update(LOCAL_RANK=str(rank))
        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "DTensor random operators")
        dist.init_process_group("allrail", f"file://{directory}/{size}", rank=rank, world_size=size)
        options["distributed_config"] = {"tp_size": size}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(configs[0])]
    process_state["model"] = model_class.from_pretrained(
        None, config=configs[0], state_dict={}, dtype=torch.float32, **options
    )
    process_state["model"].generation_config = configs[1]


def pull_and_publish(rank, size, name, kind, sources):
    """Return the bytes received, the size of this rank's shard, and the node's address."""
    model, node = process_state["model"], allrail.Node("127.0.0.1:0")
    report = node.pull(allrail.Identity(name, rank=rank, size=size, kind=kind), model, sources)
    process_state["published"] = node.publish(allrail.Identity(name, rank=rank, size=size), model)
    return report.bytes, process_state["published"].bytes, node.address


def destroy_process_group(rank):
    if dist.is_initialized():
        dist.destroy_process_group()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="EleutherAI/pythia-70m", help="a model hub name or a directory")
@click.option("--tokens", type=click.IntRange(1), default=24)
def main(model, tokens):
    prompt = transformers.AutoTokenizer.from_pretrained(model).encode("Once upon a time,")
    load_model(model)
    configs = process_state["model"].config, process_state["model"].generation_config
    expected, _ = generate_tokens(0, prompt, tokens)
    context, succeeded = multiprocessing.get_context("forkserver"), True
    context.set_forkserver_preload(["__main__", type(process_state["model"]).__module__])
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        # A pull converts nothing, so the checkpoint must have the model's own dtype and names.
        process_state.pop("model").save_pretrained(directory, save_original_format=False)
        server = stack.enter_context(allrail.Node("127.0.0.1:0"))
        server.serve(directory, model)
        sources, origin, kind = [server.address], "the checkpoint", "checkpoint"
        for size in (2, 4, 1):
            workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(size)]
            run_on_workers(workers, build_model, size, directory, configs)
            pulls = run_on_workers(workers, pull_and_publish, size, model, kind, sources)
            tokens_match = all(
                each == expected
                for each, _ in run_on_workers(workers, generate_tokens, prompt, tokens)
            )
            run_on_workers(workers, destroy_process_group)
            max_received_fraction = max(received / shard_size for received, shard_size, _ in pulls)
            print(
                f"From {origin} to TP={size}: a rank received {pulls[0][0] / 1e6:,.0f} MB, at most"
                f" {max_received_fraction:.1%} of its shard."
                f" Same tokens: {'yes' if tokens_match else 'NO'}"
            )
            succeeded &= tokens_match and max_received_fraction <= 1.05
            if size == 2:
                sources, origin, kind = [address for *_, address in pulls], "TP=2", "weights"
    raise SystemExit(not succeeded)


if __name__ == "__main__":
    main()
