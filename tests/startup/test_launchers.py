"""Launcher variables, job ids, and token authentication at the rendezvous."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist
from click.testing import CliRunner

from allrail import Config, ConfigError, Group, StartupError
from allrail.cli import main
from allrail.rendezvous import is_launched, read_launch_info
from allrail.rendezvous.launcher import get_job_id
from harness.ranks import spawn_local_ranks

BATCH_SCRIPT = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_TASKS_PER_NODE=4"
SRUN = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=3 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1"
    " SLURM_STEP_TASKS_PER_NODE=2 SLURM_STEP_NUM_NODES=1"
)
MPIRUN = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3"
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=run"


def set_variables(monkeypatch, assignments):
    for assignment in assignments.split():
        monkeypatch.setenv(*assignment.split("="))


@pytest.mark.parametrize(
    ("assignments", "expected", "job_id"),
    [
        (SRUN, (1, 2, True), "7/3"),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2", (1, 2, True), "7/3"),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2 PMI_JOBID=7.3", (1, 2, True), "7.3"),
        (f"{SRUN} RANK=1 WORLD_SIZE=2", (1, 2, True), "7/3"),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_STEP_NUM_NODES=2", (1, 2, False), "7/3"),
        (f"{SRUN} {TORCHRUN}", (5, 8, False), "run"),
        (f"{BATCH_SCRIPT} {MPIRUN} PMIX_NAMESPACE=prterun@1", (2, 3, True), "prterun@1"),
        (f"{MPIRUN} OMPI_MCA_ess_base_jobid=42", (2, 3, True), "42"),
        (f"{BATCH_SCRIPT} SLURM_NTASKS=1", (0, 1, False), "7"),
    ],
)
def test_rank_size_and_job_id_are_read_from_the_launcher(
    monkeypatch, assignments, expected, job_id
):
    set_variables(monkeypatch, assignments)
    assert (read_launch_info(), get_job_id(is_single_host=expected[2])) == (expected, job_id)


def test_mpich_ranks_are_identified_by_their_pmi_server(monkeypatch):
    server, client = socket.socketpair()
    with server, client:
        set_variables(monkeypatch, f"PMI_RANK=0 PMI_SIZE=2 PMI_FD={client.fileno()}")
        assert get_job_id(is_single_host=True) == f"pmi/{os.getpid()}"
        assert client.fileno() != -1


@pytest.mark.parametrize("step", ["", "SLURM_STEP_ID=4294967290"], ids=["sbatch", "salloc"])
def test_slurm_script_is_not_a_rank(monkeypatch, step):
    set_variables(monkeypatch, f"{BATCH_SCRIPT} {step}")
    assert not is_launched()
    with pytest.raises(ConfigError, match="batch script is one process"):
        Group.from_env()
    result = CliRunner().invoke(main, ["doctor", "--json", "--transport", "tcp", "--wait", "1"])
    assert (result.exit_code, json.loads(result.stdout)["rails"]) == (0, [])


@pytest.fixture(scope="module")
def four_processes(namespaces):
    with namespaces() as network:
        network.run_shell(0, "ip addr add 198.18.0.1/24 dev lo")
        yield network.spawn_ranks([0] * 4)


def join_mpirun_job(ctx, job_value, rank, **variables):
    """Return the sum of `job_value` over the group, or the start-up error's text."""
    saved_environment = dict(os.environ)
    os.environ.update(
        PMIX_NAMESPACE=f"prterun-{job_value}@1",
        OMPI_COMM_WORLD_RANK=str(rank),
        OMPI_COMM_WORLD_SIZE="2",
        OMPI_COMM_WORLD_LOCAL_SIZE="2",
    )
    os.environ.update(variables)
    try:
        with Group.from_env(config=Config(timeout=float(variables.get("TIMEOUT", 30)))) as group:
            return int(group.all_reduce(np.array(job_value)))
    except StartupError as error:
        return str(error)
    finally:
        os.environ.clear()
        os.environ.update(saved_environment)


@pytest.mark.parametrize("shares_port", [False, True])
def test_concurrent_jobs_never_exchange_ranks(four_processes, shares_port):
    def join_group(ctx):
        job_value = (1, 100, 100, 1)[ctx.rank]
        variables = {"MASTER_PORT": "29500"} if shares_port else {}
        if shares_port and job_value == 100:
            variables["TIMEOUT"] = "1"  # This job finds the port in use, and may time out.
        join_job = partial(join_mpirun_job, ctx, job_value, ctx.rank % 2, **variables)
        # Rank 0 of job 1 and rank 1 of job 100 start first.
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(join_job) if ctx.rank == 0 else None
            ctx.wait_until(lambda: ctx.run_shell("ss -Hltn"))
            if ctx.rank == 1:
                future = pool.submit(join_job)
                if shares_port:
                    command = "ss -Htn state established dport = 29500"
                    ctx.wait_until(
                        lambda: future.done() or len(ctx.run_shell(command).splitlines()) >= 2
                    )
            ctx.barrier()
            return future.result() if future else join_job()

    results = four_processes.run(join_group)
    assert (results[0], results[3]) == (2, 2)
    for result in results[1:3]:
        assert result == 200 or (shares_port and isinstance(result, str))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "127.0.0.1"),
        ({"MASTER_ADDR": socket.gethostname()}, "127.0.0.1"),
        ({"MASTER_ADDR": "198.18.0.1", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "198.18.0.1"),
    ],
)
def test_store_listens_on_one_address(four_processes, variables, expected):
    def join_group(ctx):
        listeners = ""
        while ctx.rank == 1 and not (listeners := ctx.run_shell("ss -Hltn sport = 29511")):
            time.sleep(0.05)
        return join_mpirun_job(ctx, 1, ctx.rank, MASTER_PORT="29511", **variables), listeners

    (first, _), (second, listeners) = four_processes.run(join_group, on=[0, 1])
    assert (first, second, listeners.split()[3]) == (2, 2, f"{expected}:29511")


def test_from_env_shares_the_port_of_the_default_process_group(four_processes):
    def join_group(ctx):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", "tcp://127.0.0.1:29512", rank=ctx.rank, world_size=2)
        total = join_mpirun_job(ctx, 1, ctx.rank, MASTER_PORT="29512")
        dist.destroy_process_group()
        return total

    assert four_processes.run(join_group, on=[0, 1]) == [2, 2]


def test_store_rendezvous_requires_the_token():
    store = dist.HashStore()

    def join_group(rank, token):
        with Group.from_store(store, rank, 2, config=Config(token=token, timeout=30)) as group:
            return int(group.all_reduce(np.array(1)))

    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(join_group, 0, "secret")
        for rejected_join in [pool.submit(join_group, 1, token) for token in ("guess", None)]:
            with pytest.raises(StartupError, match="ALLRAIL_TOKEN differs"):
                rejected_join.result()
        assert (join_group(1, "secret"), first.result()) == (2, 2)


def test_custom_exchange_requires_the_token():
    with spawn_local_ranks(2) as ranks:
        for error in ranks.expect_startup_errors(overrides={0: {"token": "secret"}}):
            assert "ALLRAIL_TOKEN differs" in str(error)
        assert len(ranks.start_group(token="secret")) == 2


def test_doctor_rendezvous_requires_the_token(four_processes):
    def run_doctor(ctx, token):
        flags = ["--rank", str(ctx.rank), "--address", "127.0.0.1:29513", "--wait", "30", "--json"]
        result = CliRunner(env={"ALLRAIL_TOKEN": token}).invoke(main, ["doctor", *flags])
        return result.exit_code, json.loads(result.stdout)

    def run_rank(ctx):
        for token in ("guess", "") if ctx.rank == 1 else ():
            exit_code, report = run_doctor(ctx, token)
            assert (exit_code, report["rails"]) == (1, [])
            assert "ALLRAIL_TOKEN" in report["findings"][-1]["problem"]
        exit_code, report = run_doctor(ctx, "secret")
        return exit_code, len(report["rails"])

    assert four_processes.run(run_rank, on=[0, 1]) == [(0, 1)] * 2


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_child_closes_its_groups_at_exit(tmp_path, start_method):
    script = tmp_path / "parent.py"
    script.write_text(f"""
import multiprocessing, allrail
groups = []
def start_rank(rank, pipe):
    groups.append(allrail.Group(rank, 2, lambda data: [pipe.send(data) or data, pipe.recv()]))
if __name__ == "__main__":
    context = multiprocessing.get_context({start_method!r})
    parent_end, child_end = context.Pipe()
    (child := context.Process(target=start_rank, args=(1, child_end))).start()
    start_rank(0, parent_end)
    child.join()
    groups[0].barrier()
""")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert "PeerError" in result.stderr
    assert "rank 1 closed its group or exited" in result.stderr
