"""Pulls a real model over rate-limited rails: raw, compressed, and as the changes of one step."""

import statistics
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import allrail
from benchmarks.report import print_table
from harness.models import download_model
from harness.network import Network
from harness.weights import IDENTITY, TOKEN

MODEL = "HuggingFaceTB/SmolLM2-135M"
RATE_MBPS, TRIAL_COUNT, LEARNING_RATE = 2000, 3, 1e-6


def load_weights(ctx, path, is_random):
    """Rank 0 reads and rank 1 is the source. Random bytes stand for FP4 weights."""
    ctx.weights = {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}
    random = np.random.default_rng(0)
    for tensor in ctx.weights.values() if is_random else ():
        tensor.view(torch.uint8).numpy().reshape(-1)[:] = np.frombuffer(
            random.bytes(tensor.nbytes), np.uint8
        )
    if ctx.rank:
        ctx.node = allrail.Node("198.18.0.2:0", config=allrail.Config(transport="tcp", token=TOKEN))
        ctx.publication = ctx.node.publish(IDENTITY, ctx.weights)
    ctx.address = ctx.exchange(ctx.rank and ctx.node.address)[1]


def run_training_step(ctx):
    """One AdamW step with random gradients, on fp32 copies that round to the published weights."""
    generator = torch.Generator().manual_seed(0)
    with ctx.publication.update(track_changes=True):
        for tensor in ctx.weights.values():
            parameter = tensor.float()
            # In a training run, a parameter is anywhere within its rounding interval.
            parameter.view(torch.int32).add_(
                torch.randint(-0x7FFF, 0x8000, tensor.shape, generator=generator, dtype=torch.int32)
                * (tensor != 0)
            )
            parameter.grad = torch.randn(tensor.shape, generator=generator)
            torch.optim.AdamW([parameter], lr=LEARNING_RATE).step()
            tensor.copy_(parameter)


def time_pull(ctx, compression, has_previous):
    """Returns the seconds, and the fraction of the bytes that was transferred."""
    target = {
        name: x.clone() if has_previous else torch.zeros_like(x) for name, x in ctx.weights.items()
    }
    config = allrail.Config(transport="tcp", token=TOKEN, compression=compression)
    start_time = time.perf_counter()
    with allrail.Node(config=config) as node:
        report = node.pull(IDENTITY, target, [ctx.address])
    return time.perf_counter() - start_time, report.bytes / sum(x.nbytes for x in target.values())


def compare_with_raw(ranks, label, has_previous=False):
    trials = [
        ranks.run(time_pull, *arguments, on=[0])[0]
        for _ in range(TRIAL_COUNT)
        for arguments in (("none", False), ("auto", has_previous))
    ]
    raw, default = (statistics.median(each for each, _ in trials[start::2]) for start in (0, 1))
    return [label, f"{raw:.3f}", f"{default:.3f}", f"{raw / default:.2f}", f"{trials[-1][1]:.1%}"]


def main():
    path = Path(download_model(MODEL)) / "model.safetensors"
    with Network() as network:
        network.add_rails(1, mtu=9000).limit_rate("rail0", RATE_MBPS)
        ranks = network.spawn_ranks()
        ranks.run(load_weights, path, False)
        rows = [compare_with_raw(ranks, "bf16 weights")]
        ranks.run(run_training_step, on=[1])
        rows.append(compare_with_raw(ranks, "After one AdamW step", has_previous=True))
        ranks.run(lambda ctx: ctx.node.close(), on=[1])
        ranks.run(load_weights, path, True)
        rows.append(compare_with_raw(ranks, "Random bytes"))
    print_table(
        [f"{MODEL} at {RATE_MBPS} Mb/s", "Raw, s", "Default, s", "Speed-up", "Bytes sent"], rows
    )
