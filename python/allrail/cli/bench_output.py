"""Formats the output of `allrail bench` so that parsers of nccl-tests' output can read it."""

import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from msgspec import Struct

from allrail.gpu import open_device

# The dtypes for which nccl-tests has another name.
NCCL_TYPE_NAMES = {"float16": "half", "float32": "float", "float64": "double"}
_RESULT_COLUMNS = "      time   algbw   busbw #wrong"
_RESULT_UNITS = "      (us)  (GB/s)  (GB/s)       "
_HEADING = (
    f"#{'out-of-place':>77}{'in-place':>31}",
    f"#       size         count      type   redop    root{_RESULT_COLUMNS * 2}",
    f"#        (B)    (elements)                          {_RESULT_UNITS * 2}",
)
_NCCL_HEADING = (f"{'NCCL':>23}", "      time   ratio", "      (us)")


@dataclass(frozen=True)
class SweepOptions:
    """The flags that must be equal on every rank. Each field is named after its flag."""

    collective: str
    minbytes: int
    maxbytes: int
    stepfactor: int
    datatype: str
    op: str
    root: int
    iters: int | None
    warmup_iters: int
    graph: bool
    nccl: bool

    @property
    def program_name(self) -> str:
        return f"{'alltoall' if self.collective == 'all_to_all' else self.collective}_perf"


class RankInfo(Struct):
    options: SweepOptions
    hostname: str
    pid: int
    has_gpu: bool = False
    device_index: int = 0
    pci_address: str = "0000:00:00"
    device_name: str = "CPU"

    @classmethod
    def create(cls, options: SweepOptions, device: str) -> Self:
        info = cls(options, socket.gethostname(), os.getpid())
        if gpu := open_device(device):
            info.has_gpu, info.device_index, info.device_name = True, gpu.index, gpu.name
            info.pci_address = gpu.pci_address.partition(".")[0]
        return info


def format_header(ranks: list[RankInfo], description: str, *, has_nccl: bool) -> Iterator[str]:
    options = ranks[0].options
    yield f"# allrail {options.collective}, {len(ranks)} ranks, {description}"
    yield f"# Collective test starting: {options.program_name}"
    yield (
        f"# nThread 1 nGpus 1 minBytes {options.minbytes} maxBytes {options.maxbytes}"
        f" step: {options.stepfactor}(factor) warmup iters: {options.warmup_iters}"
        f" iters: {options.iters or 0} agg iters: 1 validation: 1 graph: {options.graph:d}"
    )
    yield from ("#", "# Using devices")
    for rank, info in enumerate(ranks):
        yield (
            f"#  Rank {rank:2d} Group  0 Pid {info.pid:6d} on {info.hostname:>10}"
            f" device {info.device_index:2d} [{info.pci_address}] {info.device_name}"
        )
    yield "#"
    for heading, nccl_heading in zip(_HEADING, _NCCL_HEADING, strict=True):
        yield (heading + nccl_heading * has_nccl).rstrip()


def format_row(row: dict[str, Any]) -> str:
    """A space precedes every column, so that a wide value cannot merge with its neighbour."""
    type_name = NCCL_TYPE_NAMES.get(row["type"], row["type"])
    text = "{size:12d}  {count:12d}  {0:>8}  {redop:>6}  {root:6d}".format(type_name, **row)
    for result in (row["out_of_place"], row["in_place"]):
        text += (
            " {time_us:9.2f} {algbw:7.2f} {busbw:7.2f} {wrong:6d}".format(**result)
            if result
            else " {0:>9} {0:>7} {0:>7} {0:>6}".format("N/A")
        )
    if row["nccl"]:
        nccl_time = row["nccl"]["time_us"]
        text += f" {nccl_time:9.2f} {nccl_time / row['in_place']['time_us']:7.2f}"
    return text


def format_footer(
    options: SweepOptions, mismatch_count: int, mean_busbw: float, links: list[dict[str, Any]]
) -> Iterator[str]:
    yield f"# Out of bounds values : {mismatch_count} {'FAILED' if mismatch_count else 'OK'}"
    yield f"# Avg bus bandwidth    : {mean_busbw:.6f}"
    yield "#"
    for link in links:
        yield "# To rank {peer} over {transport} on {rail}: {bytes_sent:,} bytes".format(**link)
    yield f"# Collective test concluded: {options.program_name}"
