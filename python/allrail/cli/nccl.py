"""NCCL behind the method names of a Group, so that a BenchmarkCase can time it the same way."""

import hashlib
import os
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from allrail.config import normalize_value
from allrail.group import Group

BACKEND = "nccl"


def get_unavailable_reason(group: Group) -> str:
    """Return why NCCL cannot run on these ranks, or "". This is a collective call."""
    gpu_uuid = str(torch.cuda.get_device_properties(group.device).uuid)
    local_row = hashlib.sha256(gpu_uuid.encode()).digest() + bytes(
        [dist.is_backend_available(BACKEND)]
    )
    rows = group.all_gather(np.frombuffer(local_row, np.uint8)[None])
    if not rows[:, -1].all():
        return "torch was built without it"
    return "ranks share a GPU" if len(np.unique(rows, axis=0)) < group.size else ""


class Nccl:
    """Every call is in place."""

    def __init__(self, group: Group, host: str | None) -> None:
        """`host` is rank 0's address. The default is MASTER_ADDR."""
        self.rank, self.size = group.rank, group.size
        host = host or normalize_value(os.environ.get("MASTER_ADDR")) or "127.0.0.1"
        server = dist.TCPStore(host, 0, is_master=True) if self.rank == 0 else None
        port = int(group.broadcast(np.array(server.port if server else 0)))
        dist.init_process_group(
            BACKEND,
            store=server or dist.TCPStore(host, port),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=60),
        )
        # NCCL connects on its first call, which cannot be captured in a graph.
        dist.all_reduce(torch.zeros(1, device=group.device))

    def close(self) -> None:
        dist.destroy_process_group()

    def all_reduce(self, x: Any, out: Any, op: str) -> None:
        dist.all_reduce(out, _get_reduce_op(op))

    def all_gather(self, x: Any, out: Any) -> None:
        dist.all_gather_into_tensor(out, x)

    def reduce_scatter(self, x: Any, out: Any, op: str) -> None:
        dist.reduce_scatter_tensor(out, x, _get_reduce_op(op))

    def broadcast(self, x: Any, out: Any, root: int) -> None:
        dist.broadcast(out, root)


def _get_reduce_op(name: str) -> Any:
    return getattr(dist.ReduceOp, "PRODUCT" if name == "prod" else name.upper())
