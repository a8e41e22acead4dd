"""`allrail bench`."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import click

from allrail import _core
from allrail.cli import bench_output
from allrail.cli.bench_output import NCCL_TYPE_NAMES, RankInfo, SweepOptions
from allrail.cli.cases import COLLECTIVES, DTYPES, OPS
from allrail.cli.cpu_wait import CpuWait, CpuWaitTimer
from allrail.cli.device_backends import CpuBackend, CudaBackend, count_gpus
from allrail.cli.launch import ManualLaunch, add_launch_flags, reject_flags
from allrail.cli.local import run_processes, run_threads
from allrail.cli.measure import BenchmarkCase
from allrail.cli.options import add_setting_flags, parse_size
from allrail.config import Config, normalize_value
from allrail.doctor.comparison import describe_differences
from allrail.doctor.sharing import gather_structs
from allrail.errors import AllrailError, ConfigError, escape_unprintable
from allrail.group import Group
from allrail.rendezvous import read_launch_info, read_local_rank
from allrail.startup.bootstrap import Exchange

_DTYPES_BY_NCCL_NAME = {name: dtype for dtype, name in NCCL_TYPE_NAMES.items()}


def _generate_sizes(options: SweepOptions) -> Iterator[int]:
    size = options.minbytes
    while size <= options.maxbytes:
        yield size
        size = max(size * options.stepfactor, 1)


def _check_same_options(ranks: list[RankInfo]) -> None:
    hostnames, options = [info.hostname for info in ranks], [asdict(info.options) for info in ranks]
    if differences := list(describe_differences(hostnames, options)):
        raise ConfigError(f"{'. '.join(differences)}. Give the same arguments on every host")


def _describe_busy_cpus(ranks: list[RankInfo], waits: list[CpuWait]) -> list[str]:
    return [
        f"the cores of rank {rank} ({info.hostname}) are busy: it waited for a CPU during"
        f" {wait.fraction:.0%} of the run, which inflates the times. Stop other work on that host,"
        " or give each rank its own core"
        for rank, (info, wait) in enumerate(zip(ranks, waits, strict=True))
        if wait.is_excessive
    ]


@dataclass(frozen=True)
class _Sweep:
    options: SweepOptions
    as_json: bool
    config: Config
    device: str
    gpu_count: int
    is_output_merged: bool  # If so, only rank 0 prints.

    def run_local_rank(self, rank: int, size: int, exchange: Exchange) -> int:
        return self.run(partial(Group, rank, size, exchange), rank, "127.0.0.1")

    def run(
        self, make_group: Callable[..., Group], local_index: int, rank_0_host: str | None
    ) -> int:
        """`rank_0_host` is None under a launcher."""
        device = f"cuda:{local_index % self.gpu_count}" if self.device == "cuda" else self.device
        try:
            with make_group(config=self.config, device=device) as group, ExitStack() as cleanup:
                ranks = gather_structs(group, RankInfo.create(self.options, group.device))
                _check_same_options(ranks)
                if group.device == "cpu":
                    description = f"reductions in {_core.INSTRUCTION_SET}"
                    return self._measure_sizes(group, ranks, CpuBackend(), description)
                backend = CudaBackend(group.device, graph=self.options.graph)
                description = f"on {group.device}, {'replayed' if self.options.graph else 'eager'}"
                baseline = None
                if self.options.nccl:
                    from allrail.cli import nccl

                    if not hasattr(nccl.Nccl, self.options.collective):
                        description += f". No NCCL: it has no {self.options.collective} in place"
                    elif not all(info.has_gpu for info in ranks):
                        description += ". No NCCL: a rank uses the CPU"
                    elif reason := nccl.get_unavailable_reason(group):
                        description += f". No NCCL: {reason}"
                    else:
                        baseline = cleanup.enter_context(closing(nccl.Nccl(group, rank_0_host)))
                return self._measure_sizes(group, ranks, backend, description, baseline)
        except (AllrailError, MemoryError) as error:
            click.echo(f"Error: {error}", err=True)
            return 1

    def _measure_sizes(
        self,
        group: Group,
        ranks: list[RankInfo],
        backend: CpuBackend,
        description: str,
        baseline: Any = None,
    ) -> int:
        options, is_quiet = self.options, self.is_output_merged and group.rank != 0

        def print_lines(lines: Iterable[str]) -> None:
            for line in () if is_quiet or self.as_json else lines:
                click.echo(escape_unprintable(line))

        print_lines(bench_output.format_header(ranks, description, has_nccl=bool(baseline)))
        rows, timer = [], CpuWaitTimer()
        for size in _generate_sizes(options):
            case = BenchmarkCase(
                group, backend, options.collective, options.datatype, options.op, options.root, size
            )
            rows.append(case.measure_row(options.iters, options.warmup_iters, baseline))
            print_lines([bench_output.format_row(rows[-1])])
        cpu_wait, stats = timer.read_wait(), group.stats()
        warnings = _describe_busy_cpus(ranks, gather_structs(group, cpu_wait))
        results = [row[mode] for row in rows for mode in ("out_of_place", "in_place") if row[mode]]
        mismatch_count = sum(result["wrong"] for result in results)
        mean_busbw = sum(result["busbw"] for result in results) / len(results)
        print_lines(bench_output.format_footer(options, mismatch_count, mean_busbw, stats["links"]))
        if self.as_json and not is_quiet:
            report = {
                "collective": options.collective,
                "wrong": mismatch_count,
                "rows": rows,
                "stats": stats,
                "warnings": warnings,
            }
            click.echo(json.dumps(report))
        for warning in () if is_quiet else warnings:
            click.echo(escape_unprintable(f"# Warning: {warning}"), err=True)
        group.barrier()
        return int(mismatch_count > 0)


@click.command(context_settings={"show_default": True})
@click.argument("collective", type=click.Choice(COLLECTIVES), default="all_reduce")
@click.option(
    "-n", "--ranks", type=click.IntRange(1, _core.MAX_RANKS), help="start this many local ranks"
)
@add_launch_flags
@click.option("-b", "--minbytes", default="256", callback=parse_size, help="the smallest size")
@click.option("-e", "--maxbytes", default="64M", callback=parse_size, help="the largest size")
@click.option(
    "-f", "--stepfactor", type=click.IntRange(2), default=2, help="factor between consecutive sizes"
)
@click.option(
    "-d", "--datatype", type=click.Choice((*DTYPES, *_DTYPES_BY_NCCL_NAME)), default="float32"
)
@click.option("-o", "--op", type=click.Choice(OPS), default="sum")
@click.option("-r", "--root", type=click.IntRange(0), default=0)
@click.option(
    "-i", "--iters", type=click.IntRange(1), help="calls to time  [default: 0.1 s of them]"
)
@click.option("-w", "--warmup-iters", type=click.IntRange(1), default=5)
@click.option("--device", default="cpu", help="cpu, cuda (one GPU per rank) or cuda:INDEX")
@click.option("--graph", is_flag=True, help="capture the calls in CUDA graphs and time replays")
@click.option("--nccl/--no-nccl", default=True, help="on GPUs, time NCCL too where it can run")
@click.option("--json", "as_json", is_flag=True, help="print one JSON object")
@add_setting_flags
def bench(
    collective: str,
    ranks: int | None,
    rank: int | None,
    size: int,
    address: str | None,
    wait_timeout: float,
    minbytes: int,
    maxbytes: int,
    stepfactor: int,
    datatype: str,
    op: str,
    root: int,
    iters: int | None,
    warmup_iters: int,
    device: str,
    graph: bool,
    nccl: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Time a collective over a range of sizes, and count wrong values.

    Give -n for ranks on this host, or start it on every host: with torchrun, srun or mpirun, or
    with --rank and --address.
    """
    if minbytes > maxbytes:
        raise click.UsageError(f"--minbytes ({minbytes}) is above --maxbytes ({maxbytes})")
    if not (launch := ManualLaunch.from_flags(rank, size, address, wait_timeout)):
        reject_flags(("size", "wait_timeout"), "needs --rank and --address")
    elif ranks:
        raise click.UsageError("-n starts local ranks, so it excludes --rank and --address")
    try:
        config = Config(**settings)
        if not config.is_explicit("compression"):  # The test pattern compresses unrealistically.
            config = config.with_compression("none")
    except ConfigError as error:
        raise click.UsageError(str(error)) from None
    try:
        size = launch.size if launch else ranks or read_launch_info()[1]
    except ConfigError as error:
        raise click.UsageError(
            f"{error}. Without a launcher, pass -n 2 or --rank and --address"
        ) from None
    if root >= size or (collective == "sendrecv" and size == 1):
        raise click.UsageError(f"{collective} with --root {root} needs more ranks than {size}")
    device = normalize_value(device).lower()
    if graph and device == "cpu":
        raise click.UsageError("--graph needs --device cuda")
    # Ranks that are threads need a hardware queue each, or one kernel waits behind its peer's.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    gpu_count = 1 if device == "cpu" else count_gpus(device)
    datatype = _DTYPES_BY_NCCL_NAME.get(datatype, datatype)
    options = SweepOptions(
        collective=collective,
        minbytes=minbytes,
        maxbytes=maxbytes,
        stepfactor=stepfactor,
        datatype=datatype,
        op=op,
        root=root,
        iters=iters,
        warmup_iters=warmup_iters,
        graph=graph,
        nccl=nccl,
    )
    sweep = _Sweep(options, as_json, config, device, gpu_count, is_output_merged=not launch)
    if launch:
        with ExitStack() as cleanup:
            make_group = partial(launch.start_group, cleanup)
            raise SystemExit(sweep.run(make_group, read_local_rank(), launch.host))
    if not ranks:
        raise SystemExit(sweep.run(Group.from_env, read_local_rank(), None))
    shares_gpu = device != "cpu" and (device != "cuda" or ranks > gpu_count)
    raise SystemExit((run_threads if shares_gpu else run_processes)(ranks, sweep.run_local_rank))
