"""Ranges in torch.profiler and NVTX."""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from allrail import ArgumentError
from harness.capabilities import require_capability
from harness.ranks import spawn_local_ranks
from harness.shell import run_command


def test_torch_profiler_records_calls(tmp_path):
    def profile_calls(ctx):
        group = ctx.start_group()  # The group may exist before torch is imported.

        import torch
        import torch.distributed as dist

        from harness.process_groups import start_default_group

        start_default_group(ctx, tmp_path / "store")
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            group.all_gather(torch.ones(2, 3))
            group.broadcast(np.ones(4))
            with pytest.raises(ArgumentError):
                group.send(np.ones(4), ctx.rank)
            group.check()
            dist.all_reduce(torch.ones(5))
            dist.all_reduce(torch.ones(5), async_op=True).wait()
        group.barrier()
        return [
            (each.name, each.input_shapes) for each in profile.events() if "allrail" in each.name
        ]

    with spawn_local_ranks(2) as ranks:
        events = ranks.run(profile_calls)[0]
    assert events[:5] == [
        ("allrail::all_gather", [[2, 3]]),
        ("allrail::broadcast", []),
        ("allrail::send", []),
        ("allrail::all_reduce", [[5]]),
        ("allrail::all_reduce", []),
    ]


def test_nvtx_tool_receives_ranges(tmp_path):
    headers = [path for root in sys.path for path in Path(root).glob("nvidia/cu13/include/nvtx3")]
    require_capability(headers, "the nvidia-nvtx package")
    tool_path, source = tmp_path / "tool.so", Path(__file__).with_name("nvtx_tool.c")
    run_command(["cc", "-shared", "-fPIC", f"-I{headers[0].parent}", source, "-o", tool_path])

    def run_calls(ctx):
        os.environ["NVTX_INJECTION64_PATH"] = str(tool_path)
        ctx.start_group().all_reduce(np.ones(4))
        ctx.group.barrier()
        return (ctypes.c_char * 4096).in_dll(ctypes.CDLL(tool_path), "nvtx_events").value

    with spawn_local_ranks(2) as ranks:
        assert ranks.run(run_calls) == [b"<allrail::all_reduce><allrail::barrier>"] * 2
