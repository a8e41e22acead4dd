"""Generate text with a model split over two ranks, through allrail and through gloo.

The tokens must equal those of one process. Each backend has its own two processes, and their
runs are interleaved, so that their rates can be compared. Then a new worker, which never opens the
checkpoint, pulls the model from a peer and must generate the same tokens.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import click
import torch
import torch.distributed as dist
import transformers

import allrail.torch  # Also registers the backend.

RANK_COUNT = 2
process_state = {}  # Objects that persist between calls to this process, such as its model.


def load_model(name, **options):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    process_state["model"] = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, **options
    )


def initialize_rank(rank, backend, directory, name):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // RANK_COUNT, 1))
    # transformers shards over the default process group, so create that group first.
    dist.init_process_group(
        backend, init_method=f"file://{directory}/{backend}", rank=rank, world_size=RANK_COUNT
    )
    load_model(name, distributed_config={"tp_size": RANK_COUNT})


def generate_tokens(rank, prompt, token_count):
    """Return the tokens of greedy decoding, and the rate in tokens per second."""
    start_time = time.perf_counter()
    tokens = process_state["model"].generate(
        torch.tensor([prompt]),
        max_new_tokens=token_count,
        min_new_tokens=token_count,
        do_sample=False,
    )
    return tokens[0].tolist(), token_count / (time.perf_counter() - start_time)


def get_group_stats(rank):
    return dist.group.WORLD.group.stats()


def destroy_process_group(rank):
    dist.destroy_process_group()


def pull_and_generate(identity, configs, source, prompt, token_count):
    model = transformers.AutoModelForCausalLM.from_config(configs[0], dtype=torch.float32).eval()
    model.generation_config = configs[1]
    with allrail.Node() as node:
        report = node.pull(identity, into=model, sources=[source])
    process_state["model"] = model
    return report, generate_tokens(0, prompt, token_count)[0]


def run_new_worker(name, prompt, token_count):
    """Publish this process's model, and return a new worker's report and tokens."""
    identity, model = allrail.Identity(name), process_state["model"]
    context = multiprocessing.get_context("spawn")
    with allrail.Node("127.0.0.1:0") as node, ProcessPoolExecutor(1, context) as worker:
        node.publish(identity, model)
        configs = model.config, model.generation_config
        return worker.submit(
            pull_and_generate, identity, configs, node.address, prompt, token_count
        ).result()


def run_on_workers(workers, function, *arguments):
    futures = [worker.submit(function, rank, *arguments) for rank, worker in enumerate(workers)]
    return [future.result() for future in futures]


def run_interleaved(name, prompt, token_count, round_count):
    """Return each backend's runs, and allrail's statistics."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        workers_by_backend = {
            backend: [
                stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(RANK_COUNT)
            ]
            for backend in ("allrail", "gloo")
        }
        for backend, workers in workers_by_backend.items():
            run_on_workers(workers, initialize_rank, backend, directory, name)
            run_on_workers(workers, generate_tokens, prompt, 4)  # Warms up.
        runs = {backend: [] for backend in workers_by_backend}
        for _ in range(round_count):
            for backend, workers in workers_by_backend.items():
                runs[backend] += run_on_workers(workers, generate_tokens, prompt, token_count)
        stats_by_rank = run_on_workers(workers_by_backend["allrail"], get_group_stats)
        for workers in workers_by_backend.values():
            run_on_workers(workers, destroy_process_group)
    return runs, stats_by_rank


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="EleutherAI/pythia-70m", help="a model hub name or a directory")
@click.option("--prompt", default="Once upon a time, in a small village by the sea,")
@click.option("--tokens", type=click.IntRange(1), default=48)
@click.option("--rounds", type=click.IntRange(1), default=7, help="timed runs of each backend")
def main(model, prompt, tokens, rounds):
    try:
        if not transformers.AutoConfig.from_pretrained(model).base_model_tp_plan:
            raise click.ClickException(f"transformers has no tensor-parallel plan for {model}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        load_model(model)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot load {model}: {error}") from None
    if not (prompt_tokens := tokenizer.encode(prompt)):
        raise click.UsageError("the prompt is empty")
    expected, _ = generate_tokens(0, prompt_tokens, tokens)
    report, pulled_tokens = run_new_worker(model, prompt_tokens, tokens)
    process_state.clear()

    runs, stats_by_rank = run_interleaved(model, prompt_tokens, tokens, rounds)
    tokens_match = all(generated == expected for generated, _ in runs["allrail"])
    rates = {
        backend: statistics.median(rate for _, rate in backend_runs)
        for backend, backend_runs in runs.items()
    }
    print(f"\n{tokenizer.decode(runs['allrail'][0][0])}\n")
    print(f"Same tokens as one process: {'yes' if tokens_match else 'NO'}")
    print(
        f"allrail: {rates['allrail']:6.1f} tokens/s, {rates['allrail'] / rates['gloo']:.2f} times"
        " gloo"
    )
    print(f"gloo:    {rates['gloo']:6.1f} tokens/s")
    for stats in stats_by_rank:
        for link in stats["links"]:
            route = "to rank {peer} over {transport} on {rail}: {bytes_sent:,} bytes".format(**link)
            print(f"rank {stats['rank']}, in {stats['collectives']:,} collectives, {route}")
    print(
        f"\nA new worker pulled {report.bytes / 1e6:,.0f} MB from a peer in {report.seconds:.2f} s."
        f" Same tokens: {'yes' if pulled_tokens == expected else 'NO'}"
    )
    raise SystemExit(not tokens_match or pulled_tokens != expected)


if __name__ == "__main__":
    main()
