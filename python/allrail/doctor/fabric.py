"""Checks the rails between hosts, using the start-up result of a real group."""

from collections.abc import Iterator

from msgspec import Struct

from allrail.doctor import Finding
from allrail.doctor.comparison import compare_hosts
from allrail.doctor.host import HostReport
from allrail.doctor.shared_ports import find_shared_ports
from allrail.doctor.sharing import gather_structs
from allrail.group import Group
from allrail.plan import explain, warnings
from allrail.plan.group_plan import Plan
from allrail.plan.path import Endpoint, Path, PathResult
from allrail.plan.path_selector import PathSelector
from allrail.plan.sysctl_advice import format_sysctl_advice


class RailReport(Struct):
    rank: int
    peer: int
    rail: str
    peer_rail: str
    transport: str
    verdict: str  # "ok", "standby", "relayed", "slow", "miscabled", "MTU fault" or "dead".
    round_trip_us: float | None = None
    gigabits: float | None = None  # In the slower direction, with both loaded.


class FabricReport(Struct):
    hosts: list[HostReport]  # By rank.
    rails: list[RailReport]
    findings: list[Finding]


def examine_fabric(group: Group, local_report: HostReport) -> FabricReport:
    """A collective call that returns the same report on every rank."""
    hosts = gather_structs(group, local_report)
    findings = [
        Finding(
            host_finding.severity,
            f"rank {rank} ({host.name}): {host_finding.problem}",
            host_finding.fix,
        )
        for rank, host in enumerate(hosts)
        for host_finding in host.findings
    ]
    findings += compare_hosts(hosts)
    rails, plan = [], group.startup_result.plan
    faults_by_path: dict[Path, set[str]] = {}
    for ranks, selector in plan.rails.items():
        for result, verdict, finding in _classify_rails(plan, selector):
            rails.append(_make_rail_report(result, verdict))
            mtu_finding = _compare_mtus(result.path, hosts)
            findings += filter(None, [finding, mtu_finding])
            faults = faults_by_path[result.path] = {verdict} - {"ok"}
            if mtu_finding:
                faults.add("MTU mismatch")
        for result in selector.unavailable:
            if result.path.purpose == selector.purpose:
                faults_by_path[result.path] = {"down"}
        findings += [
            Finding("error", problem, "Check the cable and bring the interface up")
            for problem in explain.describe_down_rails(selector)
        ]
        if not selector.selected:
            rails.append(RailReport(*ranks, "relay", "relay", selector.purpose, "relayed"))
        if standby := plan.standby.get(ranks):
            rails += [_make_rail_report(result, "standby") for result in standby.selected]
    return FabricReport(hosts, rails, [*find_shared_ports(faults_by_path), *findings])


def _get_mtu(endpoint: Endpoint, host: HostReport) -> int | None:
    """The plan has the MTUs of RDMA ports, but not those of interfaces."""
    return endpoint.device.mtu or next(
        (port.mtu for port in host.ports if port.name == endpoint.device.name), None
    )


def _compare_mtus(path: Path, hosts: list[HostReport]) -> Finding | None:
    first, second = (_get_mtu(endpoint, hosts[endpoint.rank]) for endpoint in path.endpoints)
    if not first or not second or first == second:
        return None
    problem = f"{path} has MTUs of {first} and {second}"
    return Finding("warning", problem, "Give both ports the same MTU")


def _make_rail_report(result: PathResult, verdict: str) -> RailReport:
    first, second = result.path.endpoints
    report = RailReport(
        first.rank,
        second.rank,
        first.device.label,
        second.device.label,
        result.path.transport,
        verdict,
    )
    if result.passed and result.bytes_per_second:
        seconds = min(endpoint.round_trip_seconds for endpoint in result.endpoint_results)
        report.round_trip_us = round(seconds * 1e6, 1)
        report.gigabits = float(f"{result.bytes_per_second * 8 / 1e9:.3g}")
    return report


def _classify_rails(
    plan: Plan, selector: PathSelector
) -> Iterator[tuple[PathResult, str, Finding | None]]:
    for result in selector.selected:
        if result.path.is_routed and (expected := _find_failed_subnet_path(selector, result)):
            problem = f"{result.path} works, but by its subnet it should be {expected.path}"
            yield (
                result,
                "miscabled",
                Finding("warning", problem, "Swap the cables, or the addresses"),
            )
        elif description := warnings.describe_slow_rail(plan, selector, result):
            fix = (
                "Check the cable, the port's speed and its PCIe link, and compare with"
                " ib_write_bw -b"
            )
            yield result, "slow", Finding("warning", description, fix)
        elif result.path in plan.failed_in_self_test:
            problem = f"{result.path} passed the probe but failed during the self-test all-reduce"
            yield result, "dead", Finding("error", problem, "Check the cable and the switch port")
        else:
            yield result, "ok", None
    for result in plan.find_dropped_rails(selector):
        problem = explain.describe_failure(result)
        if result.has_mtu_fault:
            fix = "Give every port and switch on the path the same MTU"
            yield result, "MTU fault", Finding("error", problem, fix)
        else:
            fix = "Check the cable, the switch port and firewalls"
            advice = format_sysctl_advice(selector, result)
            yield result, "dead", Finding("error", problem, f"{fix}. {advice}" if advice else fix)


def _find_failed_subnet_path(selector: PathSelector, selected: PathResult) -> PathResult | None:
    device = selected.path.endpoints[0].device
    return next(
        (
            result
            for result in selector.probe_results
            if not result.passed
            and not result.path.is_routed
            and result.path.endpoints[0].device == device
        ),
        None,
    )
