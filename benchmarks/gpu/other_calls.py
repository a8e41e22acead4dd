"""The other collectives, and send and recv, on two ranks."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from benchmarks.gpu import timing
from benchmarks.gpu.all_reduce import KIB, MIB, make_values
from benchmarks.gpu.backends import start_allrail, start_nccl
from benchmarks.report import format_number, format_size, print_table

# Each rank's expected output, from both ranks' inputs.
REFERENCES = {
    "all_gather": lambda inputs, rank: torch.cat(inputs),
    "reduce_scatter": lambda inputs, rank: sum(inputs).chunk(2)[rank],
    "all_to_all": lambda inputs, rank: torch.cat([x.chunk(2)[rank] for x in inputs]),
    "broadcast": lambda inputs, rank: inputs[0],
    "send and recv": lambda inputs, rank: inputs[1 - rank],
}


def run_round_trip(group, x, out):
    if group.rank == 0:
        group.send(x, 1)
    group.recv(out, 1 - group.rank)
    if group.rank == 1:
        group.send(x, 0)


def connect_point_to_point(ranks):
    """NCCL's first send to a peer blocks the host until that peer calls, so each needs a thread."""
    tensors = [[make_values(16 * MIB) for _ in range(2)] for _ in ranks]
    torch.cuda.synchronize()

    def exchange(rank, x_and_out):
        with torch.cuda.stream(timing.get_stream(rank.rank)):
            rank.all_to_all(*x_and_out)

    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(exchange, ranks, tensors))
    torch.cuda.synchronize()


def time_collective(name, backends, size):
    """`size` is the size of the input or the output, whichever is larger."""
    inputs = [make_values(size // 2 if name == "all_gather" else size) for _ in range(2)]
    expected = [REFERENCES[name](inputs, rank) for rank in range(2)]
    outputs = [[torch.full_like(tensor, torch.nan) for tensor in expected] for _ in backends]

    def make_call(group, out):
        method = partial(run_round_trip, group) if " " in name else getattr(group, name)
        return partial(method, inputs[group.rank], out=out)

    backend_calls = [list(map(make_call, *pair)) for pair in zip(backends, outputs, strict=True)]
    times = timing.time_replayed(backend_calls, size)
    assert all(all(map(torch.equal, backend_outputs, expected)) for backend_outputs in outputs), (
        name
    )
    return times


def compare_collectives():
    backends, rows = [start_allrail("shm"), start_allrail("tcp"), start_nccl()], []
    connect_point_to_point(backends[-1])
    for name in REFERENCES:
        for size in (20 * KIB, 600 * KIB, 16 * MIB):
            shm, tcp, nccl = time_collective(name, backends, size)
            rows.append(
                [f"{name}, {format_size(size)}", *map(format_number, (shm, tcp, nccl, nccl / tcp))]
            )
    print_table(
        ["Two ranks, us", "allrail, shm", "allrail, TCP", "NCCL, TCP", "Speed-up on TCP"], rows
    )
