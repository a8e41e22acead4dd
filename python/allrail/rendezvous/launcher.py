"""The rank, size and job identity that torchrun, mpirun or srun puts in the environment."""

import os
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from allrail.config import normalize_value
from allrail.errors import ConfigError

# Slurm numbers its batch, extern and interactive steps from here. srun did not start them.
_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0


class _Launcher(NamedTuple):
    """The names of one launcher's variables."""

    rank: str
    size: str
    local_size: str
    job_id: tuple[str, ...]


_SLURM_JOB_ID = ("SLURM_JOB_ID", "SLURM_STEP_ID")
# Innermost first: torchrun or mpirun may itself run under srun.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", ("TORCHELASTIC_RUN_ID",)),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_KVSNAME", "PMI_JOBID")),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", _SLURM_JOB_ID),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_TASKS_PER_NODE", _SLURM_JOB_ID),
)


def read_variable(name: str) -> str:
    return normalize_value(os.environ.get(name))


def read_integer(name: str) -> int:
    text = read_variable(name)
    if not text.isdecimal():
        raise ConfigError(f"{name}={text!r}: expected a non-negative integer")
    return int(text)


def _is_slurm_script() -> bool:
    """Whether this is a batch script or an salloc shell: one process with a whole job's counts."""
    step_id = read_variable("SLURM_STEP_ID") or read_variable("SLURM_STEPID")
    if step_id:
        return not step_id.isdecimal() or int(step_id) >= _FIRST_RESERVED_STEP_ID
    return bool(read_variable("SLURM_JOB_ID")) and not any(
        name.startswith("SLURM_STEP_") for name in os.environ
    )


def _find_launchers() -> list[_Launcher]:
    """Return the launcher that set this rank, then any outer launchers with the same size."""
    launchers = [
        launcher
        for launcher in _LAUNCHERS
        if read_variable(launcher.rank)
        and (launcher.size != "SLURM_STEP_NUM_TASKS" or read_variable(launcher.size))
        and (
            launcher.rank != "SLURM_PROCID"
            or not _is_slurm_script()
            or read_variable(launcher.size) == "1"
        )
    ]
    return [
        launcher
        for launcher in launchers
        if read_variable(launcher.size) == read_variable(launchers[0].size)
    ]


def is_launched() -> bool:
    """Whether a launcher started this process as one of several ranks."""
    return any(read_variable(launcher.size) not in ("", "1") for launcher in _find_launchers())


def read_launch_info() -> tuple[int, int, bool]:
    """Return the rank, the size, and whether all ranks are on this host."""
    if not (launchers := _find_launchers()):
        context = " A Slurm batch script is one process." if _is_slurm_script() else ""
        raise ConfigError(
            f"no launcher has set a rank.{context} Start the program with torchrun, srun or"
            " mpirun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
        )
    rank, size = read_integer(launchers[0].rank), read_integer(launchers[0].size)
    local_sizes = (read_variable(launcher.local_size) for launcher in launchers)
    if local_size := next(filter(None, local_sizes), ""):
        return rank, size, local_size == str(size)
    return rank, size, read_variable("SLURM_STEP_NUM_NODES") == "1" and len(launchers) > 1


def read_local_rank() -> int:
    """Return this rank's index among the ranks on its host."""
    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    return next((read_integer(name) for name in names if read_variable(name)), 0)


def get_job_id(*, is_single_host: bool) -> str:
    """Return an id shared by all ranks of this job, or "" if the launcher provides none."""
    for launcher in _find_launchers():
        if values := [value for name in launcher.job_id if (value := read_variable(name))]:
            return "/".join(values)
        if launcher.rank == "PMI_RANK" and is_single_host and (pid := _get_pmi_server_pid()):
            return f"pmi/{pid}"
    return ""


def _get_pmi_server_pid() -> int | None:
    """MPICH's mpiexec exports no job id, but one process serves PMI to a host's ranks."""
    with (
        suppress(OSError, ValueError),
        socket.fromfd(int(read_variable("PMI_FD")), socket.AF_UNIX, socket.SOCK_STREAM) as pmi,
    ):
        credentials = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("iII", credentials)[0])
    return None
