"""The effect of lossy all-reduces on real models. The sums go through a real group of two ranks."""

from concurrent.futures import ThreadPoolExecutor

import torch

import allrail
from allrail.cli.local import run_threads
from benchmarks.compression import models
from benchmarks.report import print_table

SEQUENCE_COUNT, SEQUENCE_LENGTH = 4, 512


def start_thread_groups():
    groups = [None, None]

    def start_rank(rank, size, exchange):
        groups[rank] = allrail.Group(rank, size, exchange, config=allrail.Config(transport="shm"))
        return 0

    assert run_threads(2, start_rank) == 0
    return groups


def measure_model(name, groups, pool):
    """Return a row for each compression. KL is from the exact sum's predictions, in nats."""
    model = models.load_model(name)
    totals = {compression: torch.zeros(3) for compression in ("none", "int8", "int6")}
    for tokens in models.load_tokens(name, SEQUENCE_COUNT, SEQUENCE_LENGTH):
        for compression, total in totals.items():

            def all_reduce(parts, compression=compression):
                first, second = pool.map(
                    lambda group: group.all_reduce(parts[group.rank], compression=compression),
                    groups,
                )
                assert torch.equal(first, second)
                return first

            predicted = models.compute_logits(model, tokens[None], all_reduce)[0, :-1].log_softmax(
                -1
            )
            if compression == "none":
                exact = predicted
            total[0] += torch.nn.functional.nll_loss(predicted, tokens[1:])
            total[1] += (exact.exp() * (exact - predicted)).sum(-1).mean()
            total[2] += (exact.argmax(-1) == predicted.argmax(-1)).float().mean()
    means = {compression: total / SEQUENCE_COUNT for compression, total in totals.items()}
    return [
        [name, compression, f"{loss.exp():.3f}", f"{divergence:.5f}", f"{agreement:.1%}"]
        for compression, (loss, divergence, agreement) in means.items()
    ]


def main():
    groups = start_thread_groups()
    with ThreadPoolExecutor(2) as pool, groups[0], groups[1]:
        rows = [row for name in models.MODELS for row in measure_model(name, groups, pool)]
    print_table(["Model", "Compression", "Perplexity", "KL divergence", "Same top token"], rows)
