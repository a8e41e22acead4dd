"""Prints the reports of `allrail doctor`. Values are escaped, and never parsed as markup."""

from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal

from allrail.cli.table import make_text, print_table
from allrail.doctor import Finding
from allrail.doctor.fabric import RailReport
from allrail.doctor.host import HostReport
from allrail.doctor.soak_report import SoakReport


def print_host_report(console: Console, report: HostReport) -> None:
    build_info = report.build_info
    features = ", ".join(
        f"{'with' if build_info[name.lower()] else 'without'} {name}" for name in ("verbs", "CUDA")
    )
    memlock = "unlimited" if report.memlock is None else decimal(report.memlock)
    console.print(
        make_text(f"allrail {build_info['version']} on {report.name} ({build_info['machine']})"),
        style="bold",
    )
    console.print(
        make_text(
            [
                f"Built:   {features}; reductions in {build_info['reductions']}",
                f"GPU:     {report.gpu}",
                f"memlock: {memlock}",
                "",
            ]
        )
    )
    print_table(
        console,
        ["Device", "Kind", "State", "MTU", "Gb/s", "Subnets", "Interface"],
        (
            [
                port.name,
                port.kind,
                port.state,
                port.mtu,
                port.gigabits and f"{port.gigabits:g}",
                port.subnets,
                port.interface,
            ]
            for port in report.ports
        ),
    )
    notes = (
        []
        if any(port.kind != "TCP" for port in report.ports)
        else ["There is no RDMA device, so other hosts are reached over TCP."]
    )
    for port in report.ports:
        notes += [f"{port.name} has GID {gid}" for gid in port.gids]
        notes += [
            f"{port.name} shares a cable with {name}"
            for name in port.shares_cable_with
            if name > port.name
        ]
        notes += [f"{port.name} is not used: {port.exclusion_reason}"] * bool(port.exclusion_reason)
    if notes:
        console.print(make_text([*notes, ""]))
    print_table(
        console,
        ["Setting", "Value", "From"],
        (setting.values() for setting in report.settings if setting["from"] != "default"),
    )


def print_default_settings(console: Console, report: HostReport) -> None:
    """Print one paragraph, so that the verdict above it stays on the screen."""
    assignments = [
        f"{setting['name']}={'' if setting['value'] is None else setting['value']}"
        for setting in report.settings
        if setting["from"] == "default"
    ]
    console.print(make_text(["", f"Defaults: {' '.join(assignments)}"]), style="dim")


def print_findings(console: Console, findings: list[Finding]) -> None:
    for finding in findings:
        console.print(
            make_text(finding.severity), make_text(finding.problem), sep=": ", soft_wrap=True
        )
        console.print(make_text(f"  Fix: {finding.fix}"), soft_wrap=True)


def print_verdict(console: Console, findings: list[Finding], *, is_healthy: bool) -> None:
    counts = Counter(finding.severity for finding in findings)
    summary = " and ".join(
        f"{count} {severity}{'s' * (count > 1)}" for severity, count in sorted(counts.items())
    )
    if not findings:
        console.print("Nothing is wrong.", style="green")
    elif is_healthy:
        console.print(f"Passed with {summary}.", style="yellow")
    else:
        console.print(f"Failed with {summary}.", style="red")


def print_rails(console: Console, rails: list[RailReport]) -> None:
    print_table(
        console,
        ["Ranks", "Rail", "Peer's", "Over", "Round trip, us", "Gb/s each way", "Verdict"],
        (
            [
                f"{rail.rank}-{rail.peer}",
                rail.rail,
                rail.peer_rail,
                rail.transport,
                rail.round_trip_us,
                rail.gigabits,
                rail.verdict,
            ]
            for rail in rails
        ),
    )


def print_soak_tables(console: Console, report: SoakReport) -> None:
    print_table(
        console,
        ["Rank", "Peer", "Rail", "State", "Sent", "Failovers"],
        (
            [
                status.rank,
                link.peer,
                link.rail,
                link.state,
                decimal(link.bytes_sent),
                link.failovers,
            ]
            for status in report.ranks
            for link in status.links
        ),
    )
    print_table(
        console,
        ["Collective", "Bytes", "allrail, us", "NCCL, us", "NCCL / allrail"],
        (
            [
                timing.collective,
                timing.size,
                f"{timing.allrail_us:.1f}",
                timing.nccl_us and f"{timing.nccl_us:.1f}",
                timing.nccl_us and f"{timing.nccl_us / timing.allrail_us:.2f}",
            ]
            for timing in report.timings
        ),
    )
    if report.nccl_skip_reason:
        console.print(make_text(f"NCCL was not timed: {report.nccl_skip_reason}"), soft_wrap=True)


def print_soak_result(console: Console, report: SoakReport, path: Path | None) -> None:
    details = report.format_progress() + (f". Report: {path}" if path else "")
    console.print(
        "Soak test ", make_text(report.result), make_text(f": {details}"), sep="", soft_wrap=True
    )
