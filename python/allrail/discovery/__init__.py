"""Discovers this rank's usable devices, and the reason why each other device is excluded."""

import os
import socket
from pathlib import Path

from allrail import _core
from allrail.config import Config
from allrail.discovery import interfaces, rdma
from allrail.discovery.table import Host


def discover_host(rank: int, config: Config) -> Host:
    all_interfaces = interfaces.read_interfaces()
    tcp = interfaces.select_interfaces(all_interfaces, config)
    host = Host(
        rank=rank,
        name=socket.gethostname(),
        machine_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        network_namespace=Path("/proc/thread-self/ns/net").stat().st_ino,
        cpus=sorted(os.sched_getaffinity(0)),
        transports=config.transports,
        min_rails=config.min_rails,
        gid_hint=config.gid_hint if config.gid_index is None else None,
        tcp=tcp,
        # NCCL_SOCKET_IFNAME may select only the rails, and control paths must outlive a rail.
        control=tcp
        if config.is_explicit("ifname")
        else interfaces.select_interfaces(all_interfaces, None),
        gid_index=config.gid_index,
        sysctls_by_ip=interfaces.read_sysctls(all_interfaces),
    )
    if "verbs" in config.transports:
        host.hca = config.hca if _core.HAS_VERBS else None
        host.verbs = rdma.discover_devices(all_interfaces, config)
        host.expects_verbs, host.missing_verbs_reason = rdma.assess_devices(host.verbs, config)
    return host
