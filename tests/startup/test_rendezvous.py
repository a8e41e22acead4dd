"""Rendezvous through a store, a launcher's variables or a process group."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed as dist

from allrail import Config, ConfigError, Group, StartupError
from harness.ranks import spawn_local_ranks
from harness.reference import check_all_reduce


@pytest.fixture
def reserved_port():
    """A loopback port that only a socket with SO_REUSEADDR can bind, and only explicitly."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def run_rendezvous(store, ranks, size, **settings):
    def join_group(rank):
        try:
            with Group.from_store(store, rank, size, config=Config(**settings)) as group:
                return int(group.all_reduce(np.array(rank)))
        except StartupError as error:
            return str(error)

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(join_group, ranks))


def test_store_is_reusable_after_success_and_after_timeout():
    store = dist.HashStore()
    assert run_rendezvous(store, [0, 1, 2], 3) == [3] * 3
    assert store.num_keys() == 3  # Only the rank keys remain, and no entropy for the secret.
    assert all(
        "waiting for rank 1 of 3" in error for error in run_rendezvous(store, [0, 2], 3, timeout=1)
    )
    assert run_rendezvous(store, [2, 1, 0], 3) == [3] * 3
    assert run_rendezvous(store, [0, 1], 2) == [1] * 2


def test_duplicate_rank_is_reported_to_both_processes():
    assert all(
        "both claim rank 0" in error for error in run_rendezvous(dist.HashStore(), [0, 0], 2)
    )


@pytest.fixture(scope="module")
def ranks():
    with spawn_local_ranks(2) as workers:
        yield workers


@pytest.mark.parametrize(
    "variable_names",
    [
        ("RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ],
)
def test_from_env_is_repeatable_under_each_launcher(ranks, variable_names, reserved_port):
    def run_rank(ctx):
        os.environ.update(
            {variable_names[0]: str(ctx.rank), variable_names[1]: " '2'"},
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(reserved_port),
        )
        for _ in range(2):
            with Group.from_env() as ctx.group:
                check_all_reduce(ctx)
                assert ctx.group.stats()["collectives"] == 1
        del os.environ[variable_names[0]]

    ranks.run(run_rank)


def test_from_env_error_without_a_launcher_lists_launchers():
    with pytest.raises(ConfigError, match="torchrun, srun or mpirun"):
        Group.from_env()


def test_from_process_group(ranks, tmp_path):
    def run_rank(ctx):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo", init_method=f"file://{tmp_path}/store", rank=ctx.rank, world_size=2
        )
        ctx.group = Group.from_process_group(dist.group.WORLD)
        dist.destroy_process_group()
        check_all_reduce(ctx)

    ranks.run(run_rank)
