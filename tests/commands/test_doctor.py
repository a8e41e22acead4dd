"""`allrail doctor`."""

import itertools
import json
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from allrail import _core, gpu
from allrail.cli import main
from allrail.discovery import rdma
from allrail.discovery.table import Address, Device
from allrail.doctor import host, inventory
from allrail.doctor.shared_ports import find_shared_ports
from allrail.plan import path
from allrail.plan.path import Endpoint
from harness.lab import TWO_RAILS


def run_doctor(ctx, *flags):
    result = CliRunner().invoke(main, ["doctor", *flags], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout) if "--json" in flags else result.stdout


def run_doctor_on_rank(ctx, address, *flags):
    return run_doctor(
        ctx, "--rank", str(ctx.rank), "--size", str(ctx.size), "--address", address, *flags
    )


def get_verdicts(report):
    return {(rail["rail"], rail["peer_rail"]): rail["verdict"] for rail in report["rails"]}


def assert_error_with_fix(flags, expected_text):
    exit_code, report = run_doctor(None, "--json", *flags)
    errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert (exit_code, report["ok"]) == (1, False)
    assert any(expected_text in error["problem"] and error["fix"] for error in errors)


def test_settings_show_their_origins_and_hide_the_token(monkeypatch):
    monkeypatch.setenv("ALLRAIL_TOKEN", "secret-value")
    monkeypatch.setenv("ALLRAIL_SOURCES", "[red]x")
    monkeypatch.setenv("NCCL_IB_TC", "106")
    monkeypatch.setenv("ALLRAIL_MIN_RAIL", "2")
    exit_code, report = run_doctor(None, "--json", "--transport", "tcp")
    settings = {
        setting["name"]: (setting["value"], setting["from"])
        for setting in report["hosts"][0]["settings"]
    }
    assert settings["ALLRAIL_TRAFFIC_CLASS"] == (106, "NCCL_IB_TC")
    assert settings["ALLRAIL_TRANSPORT"] == ("tcp", "--transport")
    assert settings["ALLRAIL_LOG"] == ("warning", "default")
    assert (exit_code, report["findings"][-1]["fix"]) == (0, "Did you mean ALLRAIL_MIN_RAILS?")
    exit_code, text = run_doctor(None, "--strict", "--transport", "tcp")
    assert (exit_code, "[red]x" in text, "secret-value" in text + str(report)) == (1, True, False)


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--min-rails", "many"], "min_rails='many'"),
        (["--ifname", "absent"], "matches no interface"),
        (["--hca", "absent"], "no RDMA device"),
    ],
)
def test_invalid_setting_is_an_error_with_a_fix(flags, expected_text):
    assert_error_with_fix(flags, expected_text)


def test_rendezvous_timeout_is_an_error_with_a_fix():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        flags = ["--rank", "1", "--address", address, "--wait", "0.1"]
        assert_error_with_fix(flags, f"rendezvous at {address} failed: rank 0 of 2 did not join")


def test_verdict_precedes_the_default_settings():
    _, text = run_doctor(None, "--transport", "tcp", "--ifname", "absent")
    markers = "ALLRAIL_IFNAME", "error: ", "Failed with 1 error", "ALLRAIL_MIN_RAILS=1"
    offsets = [text.index(marker) for marker in markers]
    assert offsets == sorted(offsets)
    assert text.count("ALLRAIL_MIN_RAILS") == 1


def test_hosts_are_compared(network):
    def run_rank(ctx):
        versions = {"torch": "2.8" if ctx.rank == 1 else "2.9", f"package{ctx.rank}": "1"}
        inventory.read_versions = lambda: versions
        flags = ["--json", "--strict", "--port-range", f"3{ctx.rank}000-3{ctx.rank}999"]
        flags += ["--peer-timeout", "30"] * (ctx.rank == 0)
        return run_doctor_on_rank(ctx, "198.18.0.1", *flags)

    ranks = network.add_rails(2, host_count=3, mtu=9000).spawn_ranks(range(3))
    network.run_shell(2, "ip link set rail1 mtu 1500")
    exit_code, report = ranks.run(run_rank)[0]
    problems = [
        finding["problem"].replace(f" ({socket.gethostname()})", "")
        for finding in report["findings"]
    ]
    assert exit_code == 1
    assert [problem for problem in problems if "differs" in problem] == [
        "the torch version differs between ranks: 2.8 on rank 1; 2.9 on rank 0, rank 2",
        "ALLRAIL_PEER_TIMEOUT differs between ranks: 30.0 on rank 0; 10.0 on rank 1, rank 2",
    ]
    assert [problem for problem in problems if "MTU" in problem] == [
        "2 findings (MTU mismatch) share the port rail1 of rank 2: its rails to rank 0, rank 1",
        "rank 0 rail1 [198.18.1.1] <-> rank 2 rail1 [198.18.1.3] has MTUs of 9000 and 1500",
        "rank 1 rail1 [198.18.1.2] <-> rank 2 rail1 [198.18.1.3] has MTUs of 9000 and 1500",
    ]


@pytest.mark.parametrize(
    ("host_count", "dead_pairs", "expected_ranks"),
    [
        (2, ["01"], []),
        (3, ["01"], []),
        (3, ["01", "12"], [1]),
        (3, ["01", "02", "12"], []),
        (4, ["02", "03", "12", "13", "23"], [2, 3]),
    ],
)
def test_shared_port_is_named_only_if_it_explains_the_faults(
    host_count, dead_pairs, expected_ranks
):
    endpoints = [
        Endpoint(rank, "host", Device("rail0", ()), Address("", 0)) for rank in range(host_count)
    ]
    faults_by_path = {
        path.Path("tcp", (a, b)): {"dead"} if f"{a.rank}{b.rank}" in dead_pairs else set()
        for a, b in itertools.combinations(endpoints, 2)
    }
    findings = list(find_shared_ports(faults_by_path))
    for finding, rank in zip(findings, expected_ranks, strict=True):
        assert f"share the port rail0 of rank {rank} " in finding.problem


def test_fix_is_separate_from_a_problem_that_contains_a_period(monkeypatch):
    monkeypatch.setattr(gpu, "LIBRARY", Path("absent"))
    monkeypatch.setattr(rdma, "list_kernel_devices", lambda: ["a. b"])
    monkeypatch.setattr(_core, "HAS_VERBS", False)
    _, report = run_doctor(None, "--json")
    assert report["hosts"][0]["gpu"] == "none: allrail was built without CUDA"
    assert {
        "severity": "error",
        "problem": "RDMA hardware is present (a. b) but allrail was built without verbs",
        "fix": "Install libibverbs-dev, then reinstall allrail",
    } in report["findings"]


def test_two_functions_of_one_port_share_a_cable(monkeypatch):
    """Mocks the sysfs attributes of a DGX Spark."""
    ports = {"enp1s0f1np1": "p1", "enP2p1s0f1np1": "p1", "enp1s0f0np0": "p0"}
    monkeypatch.setattr(
        host, "read_file", lambda _, name, field: ports[name] if "port" in field else "5c25"
    )
    assert [host.get_cable_id(name) for name in ports] == ["5c25/p1", "5c25/p1", "5c25/p0"]


def test_all_hosts_get_the_same_report(network):
    ranks = network.add_rails(2, host_count=3).spawn_ranks(range(3))
    network.drop_packets(2, "rail1")
    (exit_code, report), *others = ranks.run(run_doctor_on_rank, "198.18.0.1", "--json")
    assert others == [(exit_code, report)] * 2
    dead = [
        (rail["rank"], rail["peer"], rail["rail"])
        for rail in report["rails"]
        if rail["verdict"] == "dead"
    ]
    assert (exit_code, dead) == (1, [(0, 2, "rail1"), (1, 2, "rail1")])
    assert "2 findings (dead) share the port rail1 of rank 2" in report["findings"][0]["problem"]
    healthy = [rail for rail in report["rails"] if rail["verdict"] != "dead"]
    assert len(healthy) == 4
    assert all(rail["round_trip_us"] > 0 and rail["gigabits"] > 0 for rail in healthy)


def test_ring_is_healthy_and_its_opposite_hosts_are_relayed(network):
    network.add_ring(4).add_switch(
        "lan", [(host, "eth", f"198.18.9.{host + 1}/24") for host in range(4)]
    )
    flags = "--transport", "tcp", "--ifname", "next,back"
    (exit_code, text), *_ = network.spawn_ranks(range(4)).run(
        run_doctor_on_rank, "198.18.9.1", *flags
    )
    relayed = [line.split()[0] for line in text.splitlines() if "relayed" in line]
    assert (exit_code, relayed) == (0, ["0-2", "1-3"])


def test_only_rank_0_prints_under_torchrun(network):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    namespace_prefix = ["ip", "netns", "exec", network.ensure_namespace(0)]
    output = subprocess.check_output(
        [*namespace_prefix, *command, "-m", "allrail", "doctor"], text=True
    )
    assert output.count("Nothing is wrong.") == 1
    assert ["0-1", "shm", "shm", "shm", "ok"] in [line.split() for line in output.splitlines()]


FAULT_COMMANDS = {
    "dead": "[ $node = 0 ] || tc qdisc add dev eth1 root netem loss 100%",
    "MTU fault": "[ $node = 0 ] || nft 'add table inet t; add chain inet t c { type filter hook"
    " prerouting priority 0; }; add rule inet t c iifname eth1 meta length gt 1500 drop'",
    "slow": "tc qdisc add dev eth1 root tbf rate 4mbit burst 16k latency 2s",
}


@pytest.mark.parametrize("fault", FAULT_COMMANDS)
def test_faulty_verbs_rail_is_reported(lab, fault):
    with lab.spawn_ranks(TWO_RAILS + FAULT_COMMANDS[fault]) as ranks:
        (exit_code, report), _ = ranks.run(
            run_doctor_on_rank, "198.18.9.1", "--json", "--transport", "verbs"
        )
    assert get_verdicts(report) == {("rxe0", "rxe0"): "ok", ("rxe1", "rxe1"): fault}
    assert exit_code == (fault != "slow")
    (finding,) = report["findings"]
    assert "rxe1 [198.18.1.2, GID 1]" in finding["problem"]


def test_crossed_verbs_cables_are_reported(lab):
    crossed = TWO_RAILS.replace("198.18.0.", "198.18.$node.").replace(
        "198.18.1.", "198.18.$((1 - node))."
    )
    arp_ignore_command = "echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore"
    with lab.spawn_ranks(crossed + arp_ignore_command) as ranks:
        (_, report), _ = ranks.run(
            run_doctor_on_rank, "198.18.9.1", "--json", "--transport", "verbs"
        )
        ranks.run(lambda ctx: ctx.run_shell(arp_ignore_command.replace("1", "0", 1)))
    assert "miscabled" in get_verdicts(report).values(), report["findings"]


def test_host_report_lists_verbs_devices_and_limits(lab):
    def run_with_low_memlock(ctx):
        _, text = run_doctor(ctx, "--hca", "^rxe1")
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 << 20, 8 << 20))
        ctx.run_shell("chmod a+rw /dev/infiniband/*")
        os.seteuid(65534)
        return text, run_doctor(ctx, "--json")

    with lab.spawn_ranks(TWO_RAILS + "ip link set eth1 mtu 1500") as ranks:
        ((text, (exit_code, report)),) = ranks.run(run_with_low_memlock, on=[0])
    assert "rxe0 has GID 1 = 198.18.0.1 (RoCE v2)" in text
    assert "rxe1 is not used: it is excluded by hca=^rxe1" in text
    first = report["hosts"][0]["ports"][0]
    assert (first["state"], first["mtu"], first["subnets"]) == ("active", 4096, ["198.18.0.0/24"])
    fixes = " ".join(finding["fix"] for finding in report["findings"])
    assert (exit_code, "--ulimit memlock=-1" in fixes, "ip link set eth1 mtu 9000" in fixes) == (
        1,
        True,
        True,
    )


def test_rail_that_fails_the_self_test_is_reported_with_healthy_rails(network):
    def disable_rail_after_probe(ctx):
        from allrail import startup

        run_self_test = startup.run_self_test

        def disable_rail_and_run(*arguments):
            if ctx.rank == 0:
                ctx.run_shell("ip link set rail1 down")
            return run_self_test(*arguments)

        startup.run_self_test = disable_rail_and_run

    ranks = network.add_rails(2).spawn_ranks()
    network.limit_rate("rail0", 200)  # Equal rates, so that neither rail is reported as slow.
    network.limit_rate("rail1", 200)
    ranks.run(disable_rail_after_probe)
    (exit_code, report), _ = ranks.run(
        run_doctor_on_rank, "198.18.0.1", "--json", "--transport", "tcp"
    )
    assert (exit_code, get_verdicts(report)) == (
        1,
        {("rail0", "rail0"): "ok", ("rail1", "rail1"): "dead"},
    )
    assert "failed during the self-test all-reduce" in report["findings"][0]["problem"]

    network.run_shell(0, "ip link set rail1 up")
    for index in (0, 1):
        network.wait_until_up(index, "rail1")
    for error in ranks.expect_startup_errors(transport="tcp", min_rails=2):
        assert "leaves 1 of the 2 required" in str(error)


def test_tcp_rail_without_carrier_is_a_finding(network):
    ranks = network.add_rails(2).spawn_ranks()
    network.run_shell(1, "ip link set rail1 down")
    (exit_code, report), _ = ranks.run(
        run_doctor_on_rank, "198.18.0.1", "--json", "--transport", "tcp"
    )
    assert exit_code == 1
    assert "rail1 [198.18.1.2] of rank 1" in report["findings"][-1]["problem"]
