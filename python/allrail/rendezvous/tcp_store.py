"""The TCP store through which the ranks of a launched job find each other."""

import errno
import socket
import zlib
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

from allrail.errors import ConfigError, StartupError
from allrail.rendezvous.launcher import get_job_id, read_integer, read_variable

DEFAULT_PORT = 29500
# Default ports of single-host jobs, below the kernel's ephemeral range.
_JOB_PORTS = range(24000, 29000)


def _is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def open_listener(host: str, port: int) -> socket.socket:
    """Listen on `host` alone if it is `localhost` or an IP address of this host.

    Otherwise listen on every address: peers may resolve a name differently, as with Debian's
    127.0.1.1, and an address that is not local is forwarded here by NAT.
    """
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    if host == "localhost" or _is_ip_address(host):
        try:
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
    is_dual_stack = socket.has_dualstack_ipv6()
    return socket.create_server(
        ("", port),
        family=socket.AF_INET6 if is_dual_stack else family,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=is_dual_stack,
    )


def open_launcher_store(rank: int, size: int, *, is_single_host: bool, timeout: float) -> Any:
    """Return a store whose keys are private to this job. Rank 0 serves it unless torchrun does."""
    has_agent_store = read_variable("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = read_variable("MASTER_ADDR").removeprefix("[").removesuffix("]")
    if is_single_host and not (host and has_agent_store) and not _is_ip_address(host):
        host = "127.0.0.1"
    if not host:
        raise ConfigError("set MASTER_ADDR to an address of rank 0's host")
    # torchrun's agents have already assigned the ranks through their store, whatever their ids.
    job_id = "" if has_agent_store else get_job_id(is_single_host=is_single_host)
    if read_variable("MASTER_PORT"):
        port = read_integer("MASTER_PORT")
        if not 0 < port < 1 << 16:
            raise ConfigError(f"MASTER_PORT={port}: expected a port from 1 to 65535")
    elif is_single_host and job_id:
        port = _JOB_PORTS[zlib.crc32(job_id.encode(errors="replace")) % len(_JOB_PORTS)]
    else:
        port = DEFAULT_PORT
    try:
        from torch.distributed import PrefixStore, TCPStore
    except ImportError as error:
        raise ConfigError(
            "Group.from_env requires torch's TCPStore. Install torch, or use Group(rank, size,"
            " exchange)"
        ) from error
    is_server = rank == 0 and not has_agent_store
    try:
        store = TCPStore(
            host,
            port,
            size,
            is_server,
            timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=_open_store_listener(host, port) if is_server else None,
        )
    except (RuntimeError, OSError) as error:
        raise StartupError(
            f"rendezvous at {host}:{port} failed: {error}. Check MASTER_ADDR and MASTER_PORT, and"
            " give concurrent jobs different ports",
            rank=rank,
        ) from None
    return PrefixStore(f"job/{job_id!a}", store)


def _open_store_listener(host: str, port: int) -> int | None:
    """None if `port` is in use. TCPStore then shares this process's server there, or fails."""
    try:
        return open_listener(host, port).detach()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None
