"""`allrail doctor`."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console

from allrail.cli import doctor_output
from allrail.cli.launch import ManualLaunch, add_launch_flags, reject_flags
from allrail.cli.options import add_setting_flags, parse_duration, parse_size
from allrail.cli.soak.runner import SoakRunner
from allrail.config import Config
from allrail.doctor import Finding, fabric, has_failure, host
from allrail.doctor.report_file import check_report_path, format_report
from allrail.doctor.sharing import sanitize_report
from allrail.doctor.soak_report import SoakOptions, SoakReport
from allrail.errors import AllrailError, ConfigError
from allrail.group import Group
from allrail.rendezvous import is_launched, read_launch_info

_SOAK_PARAMETERS = ("report_path", "device", "max_size", "seed", "nccl")
_EXIT_CODES = {"passed": 0, "interrupted": 130}


def _start_group(
    cleanup: ExitStack, launch: ManualLaunch | None, timeout: float, config: Config, device: str
) -> Group | None:
    # The soak test compares sums exactly, and its pattern would compress unrealistically.
    config = config.with_compression("lossless" if config.compression == "lossless" else "none")
    if launch:
        return cleanup.enter_context(launch.start_group(cleanup, config=config, device=device))
    if is_launched():
        config = config.with_timeout(timeout)
        return cleanup.enter_context(Group.from_env(config=config, device=device))
    return None


def _run_checks(
    report: fabric.FabricReport,
    soak: SoakRunner | None,
    *,
    launch: ManualLaunch | None,
    timeout: float,
    settings: dict[str, Any],
) -> host.HostReport | None:
    """Fill in `report`. Return this host's report, or None if a setting is invalid."""
    try:
        config = Config(**settings)
        local_report = host.examine_host(config, has_engine_settings=not soak)
    except ConfigError as error:
        report.findings.append(Finding("error", str(error), "Correct it, or unset it"))
        return None
    report.hosts, report.findings = [local_report], list(local_report.findings)
    try:
        with ExitStack() as cleanup:
            device = soak.device if soak else "cpu"
            if group := _start_group(cleanup, launch, timeout, config, device):
                result = fabric.examine_fabric(group, local_report)
                report.hosts, report.rails = result.hosts, result.rails
                report.findings = result.findings
                if soak:
                    soak.run(group, launch.host if launch else None)
    except AllrailError as error:
        fix = error.diagnosis.fix or "See above, and the other hosts' output"
        report.findings.append(Finding("error", error.diagnosis.problem, fix))
    return local_report


def _print_soak_report(soak: SoakRunner, as_json: bool) -> int:
    """Return the exit status."""
    report = msgspec.convert(sanitize_report(soak.report), SoakReport)
    # A launcher merges the ranks' output, but a failed group may have lost rank 0.
    if not soak.is_quiet or soak.status.error:
        if as_json:
            click.echo(format_report(report))
        else:
            console = Console(highlight=False)
            doctor_output.print_rails(console, report.rails)
            doctor_output.print_soak_tables(console, report)
            doctor_output.print_findings(console, report.findings)
            doctor_output.print_soak_result(console, report, soak.written_path)
    if not soak.written_path:
        if not as_json:
            click.echo(format_report(report))
        return 1
    return _EXIT_CODES.get(report.result, 1)


def _check_soak_parameters(
    duration: float | None, launch: ManualLaunch | None, report_path: Path | None
) -> None:
    if duration is None:
        reject_flags(_SOAK_PARAMETERS, "needs --soak")
        return
    if not launch and not is_launched():
        raise click.UsageError(
            "--soak needs several ranks. Give --rank and --address on each host, or start the"
            " command with torchrun, srun or mpirun"
        )
    try:
        check_report_path(report_path)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--report") from None


@click.command()
@add_launch_flags
@click.option("--strict", is_flag=True, help="exit with 1 on warnings too")
@click.option("--json", "as_json", is_flag=True, help="print one JSON object")
@click.option(
    "--soak",
    "duration",
    metavar="DURATION",
    callback=parse_duration,
    help="run checked traffic for this long, such as 90, 10m or 1.5h, and write a report",
)
@click.option(
    "--report",
    "report_path",
    type=click.Path(path_type=Path, readable=False),
    help="the report file of --soak  [default: allrail-soak-TIME.json]",
)
@click.option(
    "--device", default="auto", show_default=True, help="for --soak: auto, cpu, cuda or cuda:INDEX"
)
@click.option(
    "--max-size",
    default="32M",
    show_default=True,
    callback=parse_size,
    help="the largest message of --soak",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), help="repeat the calls of an earlier --soak"
)
@click.option("--nccl/--no-nccl", default=True, help="after --soak, time NCCL where it can run")
@add_setting_flags
def doctor(
    rank: int | None,
    size: int,
    address: str | None,
    wait_timeout: float,
    strict: bool,
    as_json: bool,
    duration: float | None,
    report_path: Path | None,
    device: str,
    max_size: int,
    seed: int | None,
    nccl: bool,
    **settings: Any,
) -> None:
    """Examine this host and, under torchrun or with --rank and --address, its rails to others.

    \b
    allrail doctor
    allrail doctor --rank 0 --address spark-1    # on spark-1
    allrail doctor --rank 1 --address spark-1    # on spark-2

    Add --soak 10m on every host to test the rails under load and get a report for a bug.

    The exit status is 0 if no error is found, 130 if a soak test is interrupted, and 1 otherwise.
    """
    launch = ManualLaunch.from_flags(rank, size, address, wait_timeout)
    run_checks = partial(_run_checks, launch=launch, timeout=wait_timeout, settings=settings)
    _check_soak_parameters(duration, launch, report_path)
    if duration:
        if max_size < 1:
            raise click.BadParameter("expected at least 1 byte", param_hint="--max-size")
        options = SoakOptions.create(duration, max_size, seed, nccl=nccl, strict=strict)
        soak = SoakRunner(options, device, report_path, is_output_merged=not address)
        with soak:
            run_checks(soak.fabric, soak)
        raise SystemExit(_print_soak_report(soak, as_json))

    # Silence the group's warnings, which are reported as findings instead.
    logger = logging.getLogger("allrail")
    click.get_current_context().call_on_close(partial(logger.setLevel, logger.level))
    logger.setLevel(logging.CRITICAL)
    report = fabric.FabricReport([], [], [])
    local_report = run_checks(report, None)
    is_healthy = not has_failure(report.findings, strict=strict)
    if report.rails and rank is None and read_launch_info()[0] != 0:
        raise SystemExit(not is_healthy)  # A launcher merges the ranks' output.
    if as_json:
        click.echo(msgspec.json.encode({"ok": is_healthy} | msgspec.structs.asdict(report)))
    else:
        console = Console(highlight=False)
        if local_report:
            doctor_output.print_host_report(console, local_report)
        doctor_output.print_rails(console, report.rails)
        doctor_output.print_findings(console, report.findings)
        doctor_output.print_verdict(console, report.findings, is_healthy=is_healthy)
        if local_report:
            doctor_output.print_default_settings(console, local_report)
    raise SystemExit(not is_healthy)
