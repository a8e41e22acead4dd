"""Every call of torch.distributed, written once so that two backends can be compared."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

CALLS = {}


class CallContext:
    """One rank's view of a process group, with helpers that create inputs and make calls."""

    def __init__(self, group, async_op, device):
        self.group, self.async_op, self.device = group, async_op, device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.last_rank = self.size - 1
        self.next_rank = (self.rank + 1) % self.size
        self.previous_rank = (self.rank - 1) % self.size

    def make_tensor(self, *shape, dtype=torch.float32, seed=0):
        """Small multiples of 3, so that sums, and means over 3 ranks, are exact in any order."""
        generator = torch.Generator().manual_seed(self.rank + 10 * seed)
        return (3 * torch.randint(0, 4, shape, generator=generator)).to(self.device, dtype)

    def make_tensor_per_rank(self, *shape):
        return [self.make_tensor(*shape, seed=rank + 1) for rank in range(self.size)]

    def call_and_wait(self, function, *arguments, **keywords):
        if work := function(*arguments, group=self.group, async_op=self.async_op, **keywords):
            work.wait()
        return arguments[0] if arguments else None


def run_call(name, group, async_op, device="cpu"):
    return CALLS[name](CallContext(group, async_op, device))


def _make_reduction_call(op, dtype):
    def call_reductions(context):
        reduced = context.call_and_wait(
            dist.reduce, context.make_tensor(5, dtype=dtype), context.last_rank, op
        )
        return context.call_and_wait(
            dist.all_reduce, context.make_tensor(3, 5, dtype=dtype), op
        ), reduced * (context.rank == context.last_rank)

    return call_reductions


for _name, _dtype in [
    *((name, torch.float32) for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX")),
    *((name, torch.int32) for name in ("SUM", "BAND", "BOR", "BXOR")),
    *((name, torch.bool) for name in ("MAX", "MIN", "PRODUCT")),
    ("SUM", torch.bfloat16),
]:
    CALLS[f"{_name} {_dtype}"] = _make_reduction_call(getattr(ReduceOp, _name), _dtype)


def _register_call(function):
    CALLS[function.__name__.removeprefix("call_")] = function


@_register_call
def call_complex_and_parameters(context):
    return context.call_and_wait(
        dist.all_reduce, context.make_tensor(4) * (1 + 2j)
    ), context.call_and_wait(dist.broadcast, torch.nn.Parameter(context.make_tensor(4)).data, 1)


@_register_call
def call_coalesced(context):
    gathered = [[context.make_tensor(2), context.make_tensor(3)] for _ in range(context.size)]
    context.call_and_wait(
        dist.all_gather_coalesced,
        gathered,
        [context.make_tensor(2, seed=1), context.make_tensor(3, seed=2)],
    )
    return context.call_and_wait(
        dist.all_reduce_coalesced, [context.make_tensor(2), context.make_tensor(3, 2)]
    ), gathered


@_register_call
def call_all_gather(context):
    gathered = context.call_and_wait(
        dist.all_gather_into_tensor,
        context.make_tensor(2 * context.size, 3),
        context.make_tensor(2, 3),
    )
    return gathered, context.call_and_wait(
        dist.all_gather, context.make_tensor_per_rank(2, 3), context.make_tensor(3, 2).t()
    )


@_register_call
def call_reduce_scatter(context):
    shard = context.call_and_wait(
        dist.reduce_scatter_tensor,
        context.make_tensor(2, 3),
        context.make_tensor(2 * context.size, 3),
        ReduceOp.MAX,
    )
    return shard, context.call_and_wait(
        dist.reduce_scatter, context.make_tensor(4), context.make_tensor_per_rank(4)
    )


@_register_call
def call_all_to_all(context):
    row_counts = [rank + context.rank for rank in range(context.size)]
    uneven = context.call_and_wait(
        dist.all_to_all_single,
        context.make_tensor(sum(row_counts), 2),
        context.make_tensor(sum(row_counts), 2, seed=1),
        row_counts,
        row_counts,
    )
    return uneven, context.call_and_wait(
        dist.all_to_all_single,
        context.make_tensor(context.size, 2),
        context.make_tensor(context.size, 2, seed=1),
    )


@_register_call
def call_gather_and_scatter(context):
    parts = context.make_tensor_per_rank(2, 3) if context.rank == context.last_rank else None
    shard = context.call_and_wait(dist.scatter, context.make_tensor(2, 3), parts, context.last_rank)
    context.call_and_wait(dist.gather, context.make_tensor(2, 3), parts, context.last_rank)
    return shard, parts or []


@_register_call
def call_barrier(context):
    context.call_and_wait(dist.barrier)


@_register_call
def call_send_and_recv(context):
    x = context.make_tensor(70_000)
    if context.rank > 0:
        dist.recv(x, context.previous_rank, context.group)
    if context.rank < context.last_rank:
        dist.send(x + 1, context.next_rank, context.group)
    return x


@_register_call
def call_tags(context):
    """Two messages with the same tag stay in order. On the CPU, a third is received first."""
    order = (2, 0, 1) if context.device == "cpu" else (0, 1, 2)
    sent, received, tags = (
        [context.make_tensor(9, seed=seed) for seed in range(3)],
        [context.make_tensor(9) for _ in range(3)],
        (5, 5, 7),
    )
    works = [
        dist.isend(sent[index], context.next_rank, context.group, tags[index]) for index in range(3)
    ]
    works += [
        dist.irecv(received[index], context.previous_rank, context.group, tags[index])
        for index in order
    ]
    for work in works[::-1]:
        work.wait()
    return received


@_register_call
def call_batch(context):
    received = context.make_tensor(200_000)
    operations = [
        dist.P2POp(
            dist.isend, context.make_tensor(200_000, seed=1), context.next_rank, context.group
        ),
        dist.P2POp(dist.irecv, received, context.previous_rank, context.group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return received


@_register_call
def call_objects(context):
    local_object, is_root = list(range(context.rank * 50)), context.rank == 0
    gathered, gathered_on_root, broadcast, scattered = (
        [None] * context.size,
        [None] * context.size,
        [local_object],
        [None],
    )
    dist.all_gather_object(gathered, local_object, context.group)
    dist.gather_object(local_object, gathered_on_root if is_root else None, 0, context.group)
    dist.broadcast_object_list(broadcast, context.last_rank, context.group)
    dist.scatter_object_list(scattered, gathered if is_root else None, 0, context.group)
    if context.rank < 2:
        (dist.recv_object_list if is_root else dist.send_object_list)(
            transferred := [local_object], 1 - context.rank, context.group
        )
        broadcast += transferred
    return gathered, gathered_on_root if is_root else [], broadcast, scattered
