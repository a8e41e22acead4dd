"""The CUDA path through torch: on a GPU, and with a mock of torch.cuda where there is none."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import allrail
from allrail.cli import bench as command
from allrail.cli import main, nccl
from harness import calls, cuda
from harness.ranks import spawn_local_ranks


@pytest.mark.gpu
def test_torch_tensors_streams_and_graphs():
    def run_step(group, x):
        return group.all_gather(group.all_reduce(x * 2, out=torch.empty_like(x)), dim=-1)

    def check_rank(ctx):
        device = "cpu" if ctx.rank else "cuda"
        ctx.group = group = allrail.Group(ctx.rank, ctx.size, ctx.exchange, device=device)
        x = torch.zeros(4, 2560, dtype=torch.bfloat16, device=device)
        run_step(group, x)
        if ctx.rank == 0:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = run_step(group, x)
        for value in range(1, 20):
            x.fill_(value + ctx.rank)
            if ctx.rank == 0 and value % 2:
                graph.replay()
            result = captured if ctx.rank == 0 and value % 2 else run_step(group, x)
            assert result.shape == (4, 5120)
            assert result.unique().tolist() == [4 * value + 2]

    with spawn_local_ranks(2) as ranks:
        ranks.run(check_rank)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--graph"], ["--graph", "--transport", "tcp"]])
def test_bench_reports_no_wrong_values_on_a_gpu(flags):
    arguments = ["bench", "-n", "2", "--device", "cuda", "-e", "8M", "-f", "8", "--json", *flags]
    output = subprocess.check_output([sys.executable, "-m", "allrail", *arguments])
    assert json.loads(output.splitlines()[-1])["wrong"] == 0


@pytest.mark.gpu
def test_captured_barrier_as_the_first_call_is_rejected():
    def check_rank(ctx):
        group = allrail.Group(0, 1, None, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.ones(1, device="cuda")
            with pytest.raises(allrail.ArgumentError, match="being captured"):
                group.barrier()

    with spawn_local_ranks(1) as ranks:
        ranks.run(check_rank)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_compute_sanitizer_reports_no_errors(tool):
    """The sanitizer runs one kernel at a time, so the GPU rank's peer is on the CPU."""
    sanitizer = ["compute-sanitizer", "--tool", tool, "--target-processes", "all"]
    program = [sys.executable, "-m", "harness.all_kernels", "real"]
    process = subprocess.run(
        [*sanitizer, "--report-api-errors", "no", "--error-exitcode", "1", *program],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "all results are correct" in process.stdout
    assert re.search("SUMMARY: 0 (errors|hazards)", process.stdout)


def test_sanitizer_program_runs_on_the_emulator():
    program = [sys.executable, "-m", "harness.all_kernels", "emulated"]
    assert "all results are correct" in subprocess.check_output(
        program, cwd=Path(__file__).parents[1], text=True
    )


def run_bench_with_mock_cuda(ctx, collective, graph):
    """Run `allrail bench` with torch.cuda mocked: tensors are on the host, and gloo is "NCCL"."""
    active_graphs = []

    class FakeGraph(list):
        def capture_begin(self, capture_error_mode):
            active_graphs.append(self)

        def capture_end(self):
            active_graphs.pop()

        def replay(self):
            for call in self:
                call()

    def make_capturable(method):
        def call(*arguments, **keywords):
            if not active_graphs:
                return method(*arguments, **keywords)
            return active_graphs[0].append(lambda: method(*arguments, **keywords))

        return call

    def force_cpu_device(factory):
        return lambda *arguments, **keywords: factory(*arguments, **keywords | {"device": "cpu"})

    cuda.select_runtime("emulated")
    torch.cuda = mock.create_autospec(torch.cuda)
    torch.cuda.CUDAGraph, torch.cuda.Stream = FakeGraph, mock.Mock
    torch.cuda.device_count.return_value = 1
    torch.cuda.is_initialized.return_value = False
    torch.cuda.get_device_properties.return_value = SimpleNamespace(uuid=ctx.rank)
    torch.empty, torch.zeros = force_cpu_device(torch.empty), force_cpu_device(torch.zeros)
    nccl.BACKEND = "gloo"
    for backend_class in (allrail.Group, nccl.Nccl):
        setattr(backend_class, collective, make_capturable(getattr(backend_class, collective)))
    command.run_threads = lambda size, run: run(ctx.rank, size, ctx.exchange)
    arguments = ["bench", collective, "-n", "2", "--device", "cuda", "-e", "1K", "-i", "3"]
    return (
        CliRunner(env={"GLOO_SOCKET_IFNAME": "lo"})
        .invoke(main, [*arguments, "-d", "bfloat16", *["--graph"] * graph], catch_exceptions=False)
        .output
    )


@pytest.mark.parametrize(("collective", "graph"), [("all_reduce", True), ("all_gather", False)])
def test_bench_reports_the_nccl_baseline(collective, graph):
    with spawn_local_ranks(2) as ranks:
        lines = ranks.run(run_bench_with_mock_cuda, collective, graph)[0].splitlines()
    assert lines[0].endswith(f"on cuda:0, {'replayed' if graph else 'eager'}")
    assert lines[8].split()[-1] == "NCCL"
    for row in (line.split() for line in lines[11:14]):
        assert float(row[-1]) == pytest.approx(float(row[-2]) / float(row[-6]), rel=0.05, abs=0.01)
    assert lines[14] == "# Out of bounds values : 0 OK"


def test_ranks_may_be_threads_of_one_process():
    def run_rank(rank, size, exchange):
        with allrail.Group(rank, size, exchange, device=cuda.select_runtime("emulated")) as group:
            x = cuda.Tensor(torch.full((8,), rank + 1.0).numpy().copy())
            with cuda.use_stream(cuda.create_stream()):
                return int(group.all_reduce(x).get().tolist() != [3] * 8)

    with spawn_local_ranks(1) as ranks:
        assert ranks.run(lambda ctx: command.run_threads(2, run_rank)) == [0]


@pytest.mark.gpu
def test_backend_matches_gloo_on_cuda_tensors(tmp_path):
    def check_rank(ctx):
        import allrail.torch  # noqa: F401

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.cuda.set_device(ctx.rank % torch.cuda.device_count())
        dist.init_process_group("allrail", f"file://{tmp_path}/store", rank=ctx.rank, world_size=2)
        gloo = dist.new_group(backend="gloo")
        for name, async_op in itertools.product(calls.CALLS, (False, True)):
            actual, expected = (
                calls.run_call(name, None, async_op, "cuda"),
                calls.run_call(name, gloo, False),
            )
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
        assert dist.group.WORLD.gpu_group.stats()["collectives"]

    with spawn_local_ranks(2) as ranks:
        ranks.run(check_rank)
