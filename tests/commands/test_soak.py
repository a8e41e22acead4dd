"""`allrail doctor --soak`."""

import json
import os
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import click
import numpy as np
import pytest
from click.testing import CliRunner

from allrail import Group
from allrail.cli import main
from allrail.cli.cases import COLLECTIVES
from allrail.cli.device_backends import CpuBackend, CudaBackend
from allrail.cli.options import parse_duration
from allrail.cli.soak import runner
from allrail.cli.soak.monitor import Monitor
from allrail.cli.soak.traffic import Traffic
from allrail.doctor import inventory
from allrail.doctor.soak_report import RankStatus
from harness import cuda
from harness.ranks import WorkerExit

# The duration of a test that something else ends.
LONG_DURATION = "100s"


def run_soak(ctx, directory, duration, *flags):
    """Return the exit code, the report file's content and the output."""
    path = directory / f"report{ctx.rank}.json"
    arguments = (
        f"doctor --rank {ctx.rank} --size {ctx.size} --address 198.18.0.1 --soak {duration}"
        f" --report {path} --max-size 1M --transport tcp --device cpu --seed 1"
    )
    result = CliRunner().invoke(main, [*arguments.split(), *flags], catch_exceptions=False)
    report = json.loads(path.read_text())
    return SimpleNamespace(code=result.exit_code, report=report, output=result.output)


def call_before_batch(ctx, batch_index, action):
    run_batch, indices = Traffic.run_batch, iter(range(sys.maxsize))

    def run_action_and_batch(traffic):
        if next(indices) == batch_index:
            action(ctx)
        run_batch(traffic)

    Traffic.run_batch = run_action_and_batch


def get_problems(report):
    return [finding["problem"] for finding in report["findings"] if finding["severity"] == "error"]


@pytest.fixture
def ranks(network):
    return network.add_rails(2).spawn_ranks()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("10m", 600), ("1.5h", 5400), (" 1H 30 min", 5400), (".5s", 0.5), ("2d", 172800)],
)
def test_duration_is_parsed(text, seconds):
    assert parse_duration(None, None, text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5", "1h30", "10ms", "1,5h", "inf", "1e3", "400d", "m"])
def test_invalid_duration_is_rejected(text):
    with pytest.raises(click.BadParameter, match="not a duration"):
        parse_duration(None, None, text)


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ("--report absent/report.json", "No such file or directory"),
        ("--report file/report.json", "Not a directory"),
        ("--report .", "not a regular file"),
        ("--report link", "not a regular file"),
        ("--report fifo", "not a regular file"),
        (f"--report {'x' * 300}", "File name too long"),
        ("--device gpu", "expected 'cpu', 'cuda'"),
        ("--max-size 0", "at least 1 byte"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_flag_is_rejected_before_the_rendezvous(
    tmp_path, monkeypatch, flags, expected_text
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("allrail.cli.launch.open_rendezvous", None)
    (tmp_path / "file").write_text("content")
    (tmp_path / "link").symlink_to("file")
    os.mkfifo("fifo")
    result = CliRunner().invoke(main, f"doctor --soak 1 --rank 0 --address 127.0.0.1 {flags}")
    assert (result.exit_code, expected_text in result.stderr) == (2, True), result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fifo", "file", "link"]


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [("--soak 1", "--soak needs several ranks"), ("--report x", "--report needs --soak")],
)
def test_incomplete_flags_are_rejected(flags, expected_text):
    result = CliRunner().invoke(main, f"doctor {flags}")
    assert (result.exit_code, expected_text in result.stderr) == (2, True)


def test_clean_run_passes_with_the_options_of_rank_0(network, tmp_path):
    results = (
        network.add_rails(2, host_count=3)
        .spawn_ranks(range(3))
        .run(
            lambda ctx: run_soak(
                ctx, tmp_path, LONG_DURATION if ctx.rank else "1", "--seed", 7 + ctx.rank
            )
        )
    )
    for result in results:
        report = result.report
        assert (result.code, report["result"]) == (0, "passed"), result.output
        assert (report["options"]["seed"], report["options"]["duration_seconds"]) == (7, 1)
        assert report["ranks"][1]["call_counts"] == report["ranks"][2]["call_counts"]
        assert set(report["ranks"][0]["call_counts"]) == {*COLLECTIVES, "all_reduce_rms_norm"}
        assert [len(status["links"]) for status in report["ranks"]] == [4] * 3
        assert [host["versions"]["numpy"] for host in report["hosts"]] == [np.__version__] * 3
        assert len(report["timings"]) == 12
        assert "rank 0 uses the CPU" in report["nccl_skip_reason"]
        assert "0:00:00 of 0:00:01, 0 calls" in result.output
        assert "Soak test passed" in result.output
    assert len(list(tmp_path.iterdir())) == 3


def test_torchrun_ranks_share_one_report_with_the_default_name(network, tmp_path):
    output = network.run_shell(
        0,
        f"cd {tmp_path}; {sys.executable} -m torch.distributed.run --nproc-per-node 2"
        " --master-addr 127.0.0.1 -m allrail doctor --soak 0.1 --max-size 4K --no-nccl --json"
        " 2>/dev/null",
    )
    (path,) = tmp_path.glob("*")
    assert path.match("allrail-soak-*Z.json")
    assert json.loads(output)["result"] == json.loads(path.read_text())["result"] == "passed"


def test_rail_failure_is_reported_with_its_events(ranks, tmp_path):
    def disable_rail(ctx):
        ctx.run_shell("ip link set rail1 down")

    def interrupt_after_failover(ctx):
        run_batch = Traffic.run_batch

        def run_batch_and_interrupt(traffic):
            run_batch(traffic)
            if any(link["failovers"] for link in traffic._group.stats()["links"]):
                signal.raise_signal(signal.SIGTERM)

        Traffic.run_batch = run_batch_and_interrupt

    ranks.run(call_before_batch, 1, disable_rail, on=[1])
    ranks.run(interrupt_after_failover, on=[1])
    for result in ranks.run(run_soak, tmp_path, LONG_DURATION):
        assert (result.code, result.report["result"]) == (1, "failed")
        assert all("lost rail1" in problem for problem in get_problems(result.report))
        status = result.report["ranks"][1]
        states = {link["rail"]: [e["state"] for e in link["events"]] for link in status["links"]}
        assert states == {"rail0": ["up"], "rail1": ["up", "down"]}
        assert status["links"][0]["bytes_sent"] > status["links"][0]["events"][0]["bytes_sent"]


@pytest.mark.parametrize("fault", ["flipped bit", "stale output"])
def test_wrong_result_is_reported_on_every_rank(ranks, tmp_path, fault):
    def inject_fault(ctx):
        recv, previous_outputs = Group.recv, {}

        def corrupt_recv(group, x, peer):
            recv(group, x, peer)
            if fault == "flipped bit":
                x.view(np.uint8)[-x.itemsize] ^= 1
            else:
                x[:] = previous_outputs.setdefault(id(x), x.copy())

        Group.recv = corrupt_recv

    ranks.run(inject_fault, on=[1])
    for result in ranks.run(run_soak, tmp_path, LONG_DURATION):
        correct_call, call = (status["wrong_call"] for status in result.report["ranks"])
        assert (result.code, correct_call, call["collective"]) == (1, None, "sendrecv")
        assert f"rank 1: call {call['call_index']}, sendrecv" in result.output
        if fault == "flipped bit":
            assert (call["wrong_count"], call["first_index"]) == (1, call["element_count"] - 1)
            assert int(call["expected"][0], 16) ^ int(call["actual"][0], 16) == 1
        else:
            assert 14 <= call["call_index"] < 28  # The second run of the first batch.


@pytest.mark.parametrize("output_index", [0, 1], ids=["normalized", "residual"])
def test_wrong_rms_norm_result_is_reported(ranks, tmp_path, output_index):
    def inject_fault(ctx):
        all_reduce_rms_norm = Group.all_reduce_rms_norm

        def corrupt_result(*arguments):
            all_reduce_rms_norm(*arguments)[output_index][0, 0] *= 1.1

        Group.all_reduce_rms_norm = corrupt_result

    ranks.run(inject_fault, on=[0])
    call = ranks.run(run_soak, tmp_path, LONG_DURATION)[1].report["ranks"][0]["wrong_call"]
    assert (call["collective"], call["wrong_count"]) == ("all_reduce_rms_norm", 1)


def test_killed_rank_0_leaves_a_report_on_both_hosts(ranks, tmp_path):
    ranks.run(call_before_batch, 1, lambda ctx: signal.raise_signal(signal.SIGKILL), on=[0])
    killed, survivor = ranks.try_run(run_soak, tmp_path, LONG_DURATION)
    assert killed == WorkerExit(-signal.SIGKILL)
    assert json.loads((tmp_path / "report0.json").read_text())["result"] == "incomplete"
    report = survivor.report
    assert (survivor.code, report["result"], len(report["hosts"])) == (1, "failed", 2)
    assert "rank 0" in report["ranks"][1]["error"]
    assert report["ranks"][1]["checked_bytes"] > 0


def test_ctrl_c_on_one_rank_stops_all_ranks(ranks, tmp_path):
    ranks.run(call_before_batch, 1, lambda ctx: signal.raise_signal(signal.SIGINT), on=[1])
    for result in ranks.run(run_soak, tmp_path, LONG_DURATION):
        assert (result.code, result.report["result"]) == (130, "interrupted")
        assert [sum(rank["call_counts"].values()) for rank in result.report["ranks"]] == [84, 84]


def test_second_ctrl_c_does_not_wait_for_the_batch(ranks, tmp_path):
    def interrupt_twice(ctx):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    ranks.run(call_before_batch, 1, interrupt_twice, on=[1])
    peer, interrupted = ranks.run(run_soak, tmp_path, LONG_DURATION)
    assert (peer.code, interrupted.code) == (1, 130)
    assert sum(interrupted.report["ranks"][1]["call_counts"].values()) == 42


def test_failed_rendezvous_yields_a_report(ranks, tmp_path):
    (result,) = ranks.run(run_soak, tmp_path, "1", "--wait", "0.1", on=[0])
    assert (result.code, len(result.report["hosts"])) == (1, 1)
    assert "rendezvous at 198.18.0.1" in get_problems(result.report)[0]


def test_report_is_printed_if_the_file_cannot_be_written(ranks, tmp_path):
    def run_rank(ctx):
        (directory := tmp_path / str(ctx.rank)).mkdir()
        call_before_batch(ctx, 0, lambda ctx: directory.rename(tmp_path / f"moved{ctx.rank}"))
        result = CliRunner().invoke(
            main,
            f"doctor --rank {ctx.rank} --address 198.18.0.1 --soak 0.01 --max-size 1K"
            f" --device cpu --report {directory}/report.json",
        )
        return result.exit_code, result.stdout, result.stderr

    for exit_code, stdout, stderr in ranks.run(run_rank):
        assert (exit_code, "Cannot write the report" in stderr) == (1, True)
        assert json.loads(stdout[stdout.index("{") :])["result"] == "passed"


def test_report_has_no_secrets_and_no_control_characters(ranks, tmp_path):
    def set_variables(ctx):
        os.environ.update(
            ALLRAIL_TOKEN="private-shared-token",
            HF_TOKEN=f"private-hub-token-{ctx.rank}",
            NCCL_PLUGIN_LICENSE="private-license",
            DATABASE_URL="private-url",
            ALLRAIL_SOURCES="user:private-password@host",
            NCCL_ALGO=f"ring private-hub-token-{ctx.rank} \udcff",
        )

    def raise_error(ctx):
        secrets = os.environ["HF_TOKEN"], os.environ["ALLRAIL_TOKEN"]
        raise RuntimeError(f"[red]\x1b[2J\n{secrets}")

    ranks.run(set_variables)
    ranks.run(call_before_batch, 1, raise_error, on=[1])
    for result in ranks.run(run_soak, tmp_path, LONG_DURATION):
        assert "private" not in json.dumps(result.report) + result.output
        assert "\x1b" not in result.output
        assert r"RuntimeError: [red]\x1b[2J\n('(hidden)', '(hidden)')" in result.output
        assert result.report["hosts"][1]["nccl_settings"] == {"NCCL_ALGO": r"ring (hidden) \udcff"}


def test_hardware_is_read_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "SYSFS_CLASS_DIRECTORY", tmp_path)
    (device := tmp_path / "infiniband/mlx5_0/device").mkdir(parents=True)
    (device / "driver").symlink_to("../../bus/pci/drivers/mlx5_core")
    (device / "current_link_width").write_text("4\n")
    (device.parent / "fw_ver").write_text("28.45.4028\n")
    assert inventory.read_hardware("infiniband", "mlx5_0") == {
        "firmware": "28.45.4028",
        "pcie_width": "4",
        "driver": "mlx5_core",
    }


def test_port_counters_are_reported_as_increments(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "SYSFS_CLASS_DIRECTORY", tmp_path)
    (counters := tmp_path / "infiniband/mlx5_0/ports/1/hw_counters").mkdir(parents=True)
    for name in ("packet_seq_err", "out_of_buffer"):
        (counters / name).write_text("5\n")
    monitor = Monitor(status := RankStatus())
    (counters / "packet_seq_err").write_text("12\n")
    monitor.record_counters()
    assert status.rdma_counters == {"mlx5_0:1/packet_seq_err": 7}


class SliceableTensor(cuda.Tensor):
    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return SliceableTensor(self.array[index], self.buffer)

    def reshape(self, *shape):
        return SliceableTensor(self.array.reshape(shape), self.buffer)


class RuntimeBackend(CpuBackend):
    """CudaBackend on the CUDA runtime, which unlike torch can be emulated."""

    def allocate_array(self, count, dtype):
        return SliceableTensor(np.zeros(count, dtype))

    def write_array(self, array, values):
        array.set(values)

    def read_array(self, array, dtype):
        return array.get()

    def make_runner(self, call, min_count):
        launch = cuda.capture_graph(call) if self.uses_graphs else call
        enqueue, count = super().make_runner(launch, min_count)
        return lambda: (enqueue(), cuda.synchronize_stream()), count


def test_gpu_rank_alternates_eager_calls_and_graphs(ranks, tmp_path, gpu):
    def use_gpu(ctx):
        cuda.select_runtime(gpu)
        runner.count_gpus = lambda device: 1
        runner.CudaBackend = lambda device, graph: RuntimeBackend()
        call_before_batch(ctx, 3, lambda ctx: signal.raise_signal(signal.SIGINT))

    ranks.run(use_gpu, on=[0])
    result, _ = ranks.run(
        lambda ctx: run_soak(
            ctx, tmp_path, LONG_DURATION, "--device", "cpu" if ctx.rank else "auto"
        )
    )
    assert result.code == 130, result.output
    statuses = [(rank["device"], rank["graph_call_count"]) for rank in result.report["ranks"]]
    assert statuses == [("cuda:0", 84), ("cpu", 0)]


def test_nccl_is_timed_and_its_failure_does_not_fail_the_test(ranks, tmp_path):
    def mock_cuda(ctx):
        """Tensors are on the host, and gloo is "NCCL"."""
        import torch

        from allrail.cli import nccl

        def force_cpu_device(factory):
            return lambda *arguments, **options: factory(*arguments, **options | {"device": "cpu"})

        cuda.select_runtime("emulated")
        os.environ["GLOO_SOCKET_IFNAME"], nccl.BACKEND = "rail0", "gloo"
        torch.cuda = mock.Mock(
            is_initialized=lambda: False,
            device_count=lambda: 1,
            get_device_properties=lambda device: SimpleNamespace(uuid=ctx.rank),
        )
        torch.empty, torch.zeros = force_cpu_device(torch.empty), force_cpu_device(torch.zeros)
        CudaBackend.make_runner = CpuBackend.make_runner

    def break_nccl(ctx):
        sys.modules["allrail.cli.nccl"].Nccl.all_gather = mock.Mock(side_effect=OSError("no route"))

    arguments = run_soak, tmp_path, "0.01", "--device", "cuda", "--max-size", "1K"
    ranks.run(mock_cuda)
    for result in ranks.run(*arguments):
        assert (result.code, result.report["nccl_skip_reason"]) == (0, None), result.output
        assert [timing["nccl_us"] > 0 for timing in result.report["timings"]] == [True] * 4
    ranks.run(break_nccl)
    for result in ranks.run(*arguments):
        assert (result.code, "no route" in result.report["nccl_skip_reason"]) == (0, True)
