"""Initializes torch.distributed on the ranks of a test."""

import os

import torch
import torch.distributed as dist


def start_default_group(ctx, store_path, timeout=None):
    import allrail.torch  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    ctx.barrier()
    dist.init_process_group(
        "allrail", f"file://{store_path}", rank=ctx.rank, world_size=ctx.size, timeout=timeout
    )
    ctx.group = dist.group.WORLD.group


def start_process_groups(ctx, store_path):
    """Create the default group on allrail, and a gloo group of the same ranks as a reference."""
    start_default_group(ctx, store_path)
    ctx.gloo = dist.new_group(backend="gloo")
