"""`allrail bench`."""

import json
import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from allrail import Group
from allrail.cli import bench_output, cpu_wait, main
from allrail.cli.cases import COLLECTIVES
from allrail.cli.device_backends import CpuBackend
from allrail.cli.measure import BenchmarkCase


def run_bench(*arguments):
    command = [sys.executable, "-m", "allrail", "bench", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_bench_checks_every_collective(collective):
    flags = "-n 3 -b 6 -f 64 -i 2 -d bfloat16 --json --transport tcp"
    result = run_bench(collective, "-e", "1 MiB", *flags.split())
    report = json.loads(result.stdout)
    assert (result.returncode, report["wrong"]) == (0, 0)
    assert [row["size"] for row in report["rows"]] == [6, 384, 24576]
    assert report["stats"]["links"][0]["transport"] == "tcp"


def run_bench_on_rank(ctx, flags):
    arguments = f"bench --rank {ctx.rank} --address 198.18.0.1 --transport tcp {flags}"
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


def test_bench_prints_the_format_of_nccl_tests_on_each_host(network):
    ranks = network.add_rails(1).spawn_ranks()
    pids = ranks.run(lambda ctx: os.getpid())
    for exit_code, text, _ in ranks.run(run_bench_on_rank, "-b 1K -e 2k -i 3 -o avg -d float"):
        header, table, footer = re.split(r"#.*out-of-place.*\n|# Out of bounds values : 0 OK", text)
        assert exit_code == 0
        assert header.splitlines()[1:3] == [
            "# Collective test starting: all_reduce_perf",
            "# nThread 1 nGpus 1 minBytes 1024 maxBytes 2048 step: 2(factor) warmup iters: 5"
            " iters: 3 agg iters: 1 validation: 1 graph: 0",
        ]
        devices = re.findall(r"#  Rank +(\d) Group  0 Pid +(\d+) on +\S+ device  0 \[", header)
        assert devices == [(str(rank), str(pid)) for rank, pid in enumerate(pids)]
        names, _, *rows = (line.split() for line in table.splitlines())
        assert " ".join(names) == "# size count type redop root" + " time algbw busbw #wrong" * 2
        assert [row[:5] for row in rows] == [
            ["1024", "256", "float", "avg", "-1"],
            ["2048", "512", "float", "avg", "-1"],
        ]
        mean_busbw = sum(float(row[index]) for row in rows for index in (7, 11)) / 4
        reported_busbw = float(re.search(r"# Avg bus bandwidth    : ([\d.]+)\n", footer)[1])
        assert reported_busbw == pytest.approx(mean_busbw, abs=0.006)
        assert footer.endswith("# Collective test concluded: all_reduce_perf\n")

    for exit_code, text, error in ranks.run(
        lambda ctx: run_bench_on_rank(ctx, f"-e {ctx.rank + 1}K")
    ):
        assert (exit_code, text) == (1, "")
        assert re.search(
            r"maxbytes differs between ranks: 1024 on rank 0 .*; 2048 on rank 1", error
        )


def test_row_has_13_columns_with_wide_and_missing_values():
    result = {"time_us": 1e9, "algbw": 1e6, "busbw": 1e6, "wrong": 10**9}
    row = {"size": 8, "count": 1, "type": "int64", "redop": "none", "root": -1, "nccl": None}
    text = bench_output.format_row(row | {"out_of_place": result, "in_place": None})
    assert len(text.split()) == 13


def test_bench_warns_about_a_busy_core(network):
    def run_on_one_core(ctx):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as busy_process:
            try:
                return run_bench_on_rank(ctx, "-b 4M -e 4M -i 5 --json")
            finally:
                busy_process.kill()

    for exit_code, text, error in network.add_rails(1).spawn_ranks().run(run_on_one_core):
        warnings = json.loads(text)["warnings"]
        assert exit_code == 0
        assert warnings
        assert all("are busy" in warning and warning in error for warning in warnings)


@pytest.mark.parametrize(
    ("wait_seconds", "elapsed_seconds", "expected"),
    [(0, 1, False), (0.05, 1, False), (0.004, 0.005, False), (0.2, 1, True)],
)
def test_only_a_long_cpu_wait_is_excessive(wait_seconds, elapsed_seconds, expected):
    assert cpu_wait.CpuWait(wait_seconds, elapsed_seconds).is_excessive == expected


def test_bench_counts_wrong_values():
    class FaultyGroup(Group):
        def all_gather(self, x, out):
            super().all_gather(x, out=out)[:3] = -1

    with FaultyGroup(0, 1, None) as group:
        case = BenchmarkCase(group, CpuBackend(), "all_gather", "float32", "sum", 0, 64)
        assert case.measure_row(1, 1)["out_of_place"]["wrong"] == 6


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "pass -n 2"),
        (["--rank", "0"], "give both --rank and --address"),
        (["-n", "2", "--size", "3"], "--size needs --rank and --address"),
        (["-n", "2", "--rank", "0", "--address", "127.0.0.1"], "-n starts local ranks"),
        (["-n", "2", "-b", "big"], "not a size"),
        (["-n", "2", "--min-rails", "0"], "min_rails='0'"),
        (["-n", "2", "--token", "x"], "No such option"),
        (["-n", "2", "--graph"], "--graph needs --device cuda"),
        (["-n", "2", "--device", "gpu"], "expected 'cpu', 'cuda'"),
    ],
)
def test_bench_rejects_invalid_arguments(arguments, expected_text):
    runner = CliRunner(env={"CUDA_DEVICE_MAX_CONNECTIONS": None})
    result = runner.invoke(main, ["bench", *arguments])
    assert result.exit_code == 2
    assert expected_text in result.stderr


def test_bench_under_torchrun_across_hosts(network):
    def run_torchrun(ctx):
        torchrun = (
            f"{sys.executable} -m torch.distributed.run --nnodes 2 --node-rank {ctx.rank}"
            " --master-addr 198.18.0.1"
        )
        return ctx.run_shell(f"{torchrun} -m allrail bench -b 4M -e 4M -i 3 --json --transport tcp")

    report = json.loads(network.add_rails(2).spawn_ranks().run(run_torchrun)[0])
    assert report["wrong"] == 0
    assert [link["bytes_sent"] > 0 for link in report["stats"]["links"]] == [True, True]
