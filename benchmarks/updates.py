"""Compares a weight update with a torch.distributed broadcast, on rate-limited rails.

A trainer holds float32 weights and takes AdamW steps. Each backend is timed from the end of a step
until an engine on another host has the weights in bfloat16, so conversion is included, and for
allrail also change tracking, connection set-up and verification.
"""

import itertools
import os
import statistics
import time

import torch
import torch.distributed as dist

from allrail.engines.updates import WeightPublisher
from allrail.engines.updates.request import parse_request
from allrail.engines.updates.versions import VersionWatcher
from allrail.engines.updates.worker import ModelUpdate, update_model
from benchmarks.report import print_table
from harness.network import Network
from harness.weights import TOKEN

RATE_MBPS = 1000
SHAPES = {f"layer{index}": (2048, 2048) for index in range(64)}
LEARNING_RATE = 1e-6
TRIAL_COUNT = 3
WARMUP_STEP_COUNT = 3  # Adam's first steps are larger than its later ones.


class EngineModel(torch.nn.ParameterDict):
    def load_weights(self, weights):
        for name, weight in weights:
            self[name].data.copy_(weight)


def make_model(dtype):
    return EngineModel({name: torch.zeros(shape, dtype=dtype) for name, shape in SHAPES.items()})


def set_up_rank(ctx):
    """Rank 0 is the trainer and rank 1 is the engine."""
    os.environ.update(ALLRAIL_TOKEN=TOKEN, GLOO_SOCKET_IFNAME="rail0")
    torch.set_num_threads(1)
    torch.manual_seed(ctx.rank)
    if ctx.rank == 0:
        ctx.model = make_model(torch.float32)
        for parameter in ctx.model.parameters():
            parameter.data.normal_(std=0.02)
        ctx.optimizer = torch.optim.AdamW(ctx.model.parameters(), LEARNING_RATE, fused=True)
        ctx.noise = torch.randn(2 * 2048 * 2048)
        ctx.publishers = {
            tracks: WeightPublisher(ctx.model, track_changes=tracks) for tracks in (True, False)
        }
    else:
        ctx.models = {name: make_model(torch.bfloat16) for name in BACKENDS}
    dist.init_process_group("gloo", "tcp://198.18.0.1:29500", rank=ctx.rank, world_size=2)
    os.environ["GLOO_SOCKET_IFNAME"] = "rail1"
    ctx.groups = [dist.group.WORLD, dist.new_group()]


def take_step(ctx):
    """The gradients are random windows of a Gaussian sequence."""
    for parameter in ctx.model.parameters():
        start = int(torch.randint(parameter.numel(), ()))
        parameter.grad = ctx.noise[start : start + parameter.numel()].view_as(parameter)
    ctx.optimizer.step()


def update_with_broadcast(ctx, model, rail_count):
    """Each tensor is converted while the earlier ones are in flight."""
    tensors = (each.data if ctx.rank else each.data.bfloat16() for each in model.parameters())
    groups = itertools.cycle(ctx.groups[:rail_count])
    for work in [dist.broadcast(tensor, 0, next(groups), async_op=True) for tensor in tensors]:
        work.wait()


def update_with_allrail(ctx, model, tracks_changes):
    request = None
    if ctx.rank == 0:
        publisher = ctx.publishers[tracks_changes]
        request = {"source": publisher.address, "version": publisher.publish()}
    request = parse_request(ctx.exchange(request)[0])
    if ctx.rank == 1:
        with VersionWatcher(request, None).lease_version() as index:
            assert not update_model(ModelUpdate(model, torch.device("cpu")), index, []).error


BACKENDS = {
    "allrail": lambda ctx, model: update_with_allrail(ctx, model, True),
    "allrail, track_changes=False": lambda ctx, model: update_with_allrail(ctx, model, False),
    "gloo broadcast": lambda ctx, model: update_with_broadcast(ctx, model, 1),
    "gloo, one group on each rail": lambda ctx, model: update_with_broadcast(ctx, model, 2),
}


def count_received_bytes():
    with open("/proc/self/net/dev") as table:  # noqa: PTH123
        return sum(int(line.split()[1]) for line in table if line.split()[0].startswith("rail"))


def measure_update(ctx, backend):
    model = ctx.models[backend] if ctx.rank else ctx.model
    ctx.barrier()
    start_time, start_bytes = time.perf_counter(), count_received_bytes()
    BACKENDS[backend](ctx, model)
    ctx.barrier()
    return time.perf_counter() - start_time, count_received_bytes() - start_bytes


def check_models(ctx):
    for model in ctx.models.values():
        assert all(map(torch.equal, model.values(), ctx.models["gloo broadcast"].values()))


def main():
    samples = {backend: [] for backend in BACKENDS}
    with Network() as network:
        network.add_rails(2, mtu=9000)
        for rail in range(2):
            network.limit_rate(f"rail{rail}", RATE_MBPS)
        ranks = network.spawn_ranks()
        ranks.run(set_up_rank)
        for _ in range(WARMUP_STEP_COUNT):
            ranks.run(take_step, on=[0])
        for _ in range(TRIAL_COUNT + 1):  # The first update transfers everything.
            ranks.run(take_step, on=[0])
            for backend, backend_samples in samples.items():
                backend_samples.append(ranks.run(measure_update, backend)[1])
            ranks.run(check_models, on=[1])
    model_bytes = sum(2 * rows * columns for rows, columns in SHAPES.values())
    medians = {
        backend: [statistics.median(column) for column in zip(*each[1:], strict=True)]
        for backend, each in samples.items()
    }
    baseline_seconds = medians["gloo broadcast"][0]
    print(
        f"One update of {model_bytes >> 20} MiB after an AdamW step with lr={LEARNING_RATE},"
        f" on two rails of {RATE_MBPS} Mb/s\n"
    )
    print_table(
        ["backend", "seconds", "bytes on the rails / model size", "speed-up"],
        [
            [
                name,
                f"{seconds:.3f}",
                f"{size / model_bytes:.1%}",
                f"{baseline_seconds / seconds:.1f}",
            ]
            for name, (seconds, size) in medians.items()
        ],
    )
