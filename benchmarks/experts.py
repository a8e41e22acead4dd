"""Compares dispatch and combine with gathering, and with MPI's Alltoallv and its packing steps.

The experts are the identity, so every method returns each token times the sum of its weights.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import allrail
from benchmarks.launch import run_mpi_module
from benchmarks.report import format_number, print_table

HIDDEN_SIZE, EXPERT_COUNT, TOPK = 7168, 256, 8
DECODE_TOKEN_LIMIT = 128
RAIL_LIMITS = (2000, 2000)  # Mb/s.
SECONDS_PER_CASE = 0.25


class Methods:
    """Each method is one dispatch and one combine of this rank's batch."""

    def __init__(self, world, group, token_count):
        import torch

        torch.manual_seed(world.rank)
        self.torch, self.world, self.group = torch, world, group
        self.local_expert_count = EXPERT_COUNT // world.size
        self.max_token_count = max(token_count, DECODE_TOKEN_LIMIT)
        self.x = torch.randn(token_count, HIDDEN_SIZE).bfloat16()
        scores, self.ids = torch.rand(token_count, EXPERT_COUNT).topk(TOPK)
        self.weights = scores / TOPK
        self.mpi_bytes_sent = 0
        self.buffers = {}

    def get_buffer(self, name, row_count):
        """The other methods get preallocated memory, so that they have no page faults either."""
        if name not in self.buffers:
            self.buffers[name] = self.x.new_empty(row_count, HIDDEN_SIZE)
        return self.buffers[name]

    def dispatch(self):
        dispatched = self.group.dispatch_tokens(
            self.x, self.ids, EXPERT_COUNT, self.max_token_count
        )
        out = self.get_buffer("out", len(self.x))
        return self.group.combine_tokens(dispatched.tokens, dispatched, self.weights, out=out)

    def sum_rows(self, rows, indices, counts, weights=None):
        """Return a sum for each of `counts`, over that many rows that `indices` selects."""
        offsets = self.torch.from_numpy(counts.cumsum() - counts)
        return self.torch.nn.functional.embedding_bag(
            self.torch.from_numpy(indices), rows, offsets, mode="sum", per_sample_weights=weights
        )

    def select_rows(self, name, rows, indices):
        out = self.get_buffer(name, len(indices))
        return self.torch.index_select(rows, 0, self.torch.from_numpy(indices), out=out)

    def run_local_experts(self, rows, ids, weights):
        """Copy `rows` into the order of the experts, and return each row's weighted sum."""
        is_local = ids // self.local_expert_count == self.world.rank
        order = ids[is_local].argsort(kind="stable")
        expert_rows = self.select_rows("experts", rows, is_local.nonzero()[0][order])
        weights = self.torch.from_numpy(weights[is_local]).bfloat16()
        return self.sum_rows(expert_rows, order.argsort(), is_local.sum(1), weights)

    def gather(self):
        group, out = self.group, self.get_buffer("gathered", self.world.size * len(self.x))
        rows, ids = group.all_gather(self.x, out=out), group.all_gather(self.ids.numpy())
        sums = self.run_local_experts(rows, ids, group.all_gather(self.weights.numpy()))
        return group.reduce_scatter(sums, out=self.get_buffer("out", len(self.x)))

    def exchange_with_mpi(self):
        torch, world, ids = self.torch, self.world, self.ids.numpy()
        is_sent = (ids // self.local_expert_count == np.arange(world.size)[:, None, None]).any(2)
        tokens, send_counts = is_sent.nonzero()[1], is_sent.sum(1)
        world.Alltoall(send_counts, recv_counts := np.empty_like(send_counts))

        def exchange_rows(source, target, source_counts, target_counts):
            source_bytes, target_bytes = (a.view(torch.uint8).numpy() for a in (source, target))
            width = source_bytes.shape[1]
            world.Alltoallv(
                [source_bytes, source_counts * width], [target_bytes, target_counts * width]
            )
            self.mpi_bytes_sent += int(source_counts.sum() - source_counts[world.rank]) * width
            return target

        row_count, counts = recv_counts.sum(), (send_counts, recv_counts)
        routing = torch.from_numpy(np.hstack([ids, self.weights.numpy()], dtype="f4")[tokens])
        routing = exchange_rows(routing, torch.empty(row_count, 2 * TOPK), *counts).numpy()
        packed = self.select_rows("packed", self.x, tokens)
        rows = exchange_rows(packed, self.get_buffer("received", row_count), *counts)
        sums = self.run_local_experts(rows, routing[:, :TOPK].astype(int), routing[:, TOPK:])
        exchange_rows(sums, packed, *counts[::-1])
        return self.sum_rows(packed, tokens.argsort(kind="stable"), is_sent.sum(0))

    def count_bytes_sent(self):
        return self.mpi_bytes_sent + sum(link["bytes_sent"] for link in self.group.stats()["links"])


def measure_method(world, group, token_count, name):
    """Return the median seconds of the slowest rank, and the mean bytes that a rank sends."""
    methods = Methods(world, group, token_count)
    call = getattr(methods, name)
    expected = methods.x.float() * methods.weights.sum(1, keepdim=True)
    methods.torch.testing.assert_close(call().float(), expected, rtol=0.03, atol=0.01)
    world.Barrier()
    initial_bytes, samples = methods.count_bytes_sent(), []
    batch_size = max(32 // token_count, 1)
    while len(samples) < 3 or sum(samples) * batch_size < SECONDS_PER_CASE:
        start_time = time.perf_counter()
        for _ in range(batch_size):
            call()
        samples.append(world.allreduce((time.perf_counter() - start_time) / batch_size, max))
    byte_count = world.allreduce(methods.count_bytes_sent() - initial_bytes)
    return statistics.median(samples), byte_count / world.size / len(samples) / batch_size


def run_rank(directory, transport, *token_counts):
    import torch
    from mpi4py import MPI

    torch.set_num_threads(1)
    world, results = MPI.COMM_WORLD, []
    config = allrail.Config(transport=transport)
    for token_count in map(int, token_counts):
        results.append([])
        for name in ("dispatch", "gather", "exchange_with_mpi"):
            with allrail.Group(world.rank, world.size, world.allgather, config=config) as group:
                results[-1].append(measure_method(world, group, token_count, name))
    if world.rank == 0:
        Path(directory, "results.json").write_text(json.dumps(results))


def main():
    rows = []
    for label, rank_count, rail_limits in (
        *(("Shared memory", rank_count, None) for rank_count in (2, 4, 8)),
        ("Rails", 2, RAIL_LIMITS),
    ):
        token_counts = (1, 16, 128, 4096)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
            arguments = " ".join(map(str, ["tcp" if rail_limits else "shm", *token_counts]))
            results = run_mpi_module(
                "Open MPI",
                "" if rail_limits else "--mca btl sm,self",
                f"benchmarks.experts {directory} {arguments}",
                Path(directory),
                rank_count,
                rail_limits,
            )
        for token_count, result in zip(token_counts, results, strict=True):
            (seconds, *other_seconds), byte_counts = zip(*result, strict=True)
            rows.append(
                [
                    f"{label}, {rank_count}",
                    f"{token_count:,}",
                    format_number(seconds * 1e6),
                    *(f"{other / seconds:.2f}" for other in other_seconds),
                    *(format_number(byte_count / 1024) for byte_count in byte_counts),
                ]
            )
    heading = ["Link, ranks", "Tokens", "allrail, us", "Gather ÷ allrail", "MPI ÷ allrail"]
    print_table([*heading, "KiB sent", "By gather", "By MPI"], rows)


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
