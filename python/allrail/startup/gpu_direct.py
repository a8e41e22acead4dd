"""Decides whether a rank's NICs read what it sends from GPU memory, and verifies that they can."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from allrail import _core
from allrail.config import Config, make_log
from allrail.errors import AllrailError
from allrail.startup.arena import Arena
from allrail.startup.path_connector import PathConnector, VerbsConnector


def create_send_buffer(
    arena: Arena, connectors: Iterable[PathConnector], config: Config
) -> _core.GpuSendBuffer | None:
    """Return None if this rank is to send from the pinned arena. Peers need not agree.

    Of a transfer's two ranks, only the source sends data, and it is rank 1.
    """
    rails = [each for each in connectors if each.path.purpose in ("verbs", "tcp")]
    if not (gpu := arena.gpu) or not rails or config.gpudirect == "never":
        return None
    if arena.is_bulk and rails[0].local.rank == 0:
        return None
    log = make_log(config)
    by_device = {rail.local.device.name: rail for rail in rails if isinstance(rail, VerbsConnector)}
    if reason := _find_obstacle(gpu, rails, config):
        (log.warning if config.gpudirect == "always" else log.info)(f"GPUDirect is off: {reason}")
        return None
    try:
        buffer = _core.GpuSendBuffer(gpu, arena.get_send_buffers())
        for rail in by_device.values():
            _verify_device(gpu, buffer, arena, rail)
    except (AllrailError, OSError) as error:
        log.warning(f"GPUDirect is off, and data is sent from pinned host memory: {error}")
        return None
    log.info(f"verified (GPUDirect): {', '.join(by_device)} read the memory of cuda:{gpu.index}")
    return buffer


def _find_obstacle(gpu: _core.Gpu, rails: list[PathConnector], config: Config) -> str:
    if not all(isinstance(rail, VerbsConnector) for rail in rails):
        return "a peer is reached over TCP"
    if not gpu.supports_dma_buf:
        return "the GPU or its driver cannot map a dma-buf (that needs a driver for CUDA 13.3)"
    for name in {rail.local.device.name for rail in rails}:
        if config.gpudirect == "auto" and not shares_pcie_switch(gpu.pci_address, name):
            return (
                f"{name} is not on the GPU's PCIe switch. ALLRAIL_GPUDIRECT=always overrides this"
            )
    return ""


def shares_pcie_switch(gpu_address: str, device_name: str, sysfs: Path = Path("/sys")) -> bool:
    """Reads through a CPU's root complex are often slower than staging in host memory."""
    paths = (sysfs / "bus/pci/devices" / gpu_address, sysfs / "class/infiniband" / device_name)
    common_path = Path(os.path.commonpath([path.resolve() for path in paths]))
    # The root complex, a root port, and a switch's upstream port.
    return sum(":" in name for name in common_path.relative_to(sysfs).parts) >= 3


def _verify_device(
    gpu: _core.Gpu, buffer: _core.GpuSendBuffer, arena: Arena, rail: VerbsConnector
) -> None:
    with ExitStack() as cleanup:
        sender, receiver = rail.connect_loopback(cleanup)
        recv_buffer = arena.get_recv_buffer(rail.remote.rank)
        _core.verify_gpu_send_buffer(
            gpu, buffer, arena.get_send_buffers(), sender, receiver, recv_buffer
        )
