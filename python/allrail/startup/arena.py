"""A rank's communication memory, and its registration with RDMA devices."""

import errno
import re
import resource
from pathlib import Path

from allrail import _core
from allrail.errors import StartupError
from allrail.gpu import find_open_device
from allrail.plan.group_plan import Plan


class Arena:
    def __init__(
        self, plan: Plan, rank: int, gpu: _core.Gpu | None, *, any_gpu: bool, is_bulk: bool
    ) -> None:
        transport_types = {
            "loopback" if selector.is_local and selector.purpose == "tcp" else selector.purpose
            for selector in plan.rails.values()
        }
        if any_gpu:
            transport_types.add("verbs")  # PCIe needs as many bytes in flight as a NIC does.
        slowest_name = next(
            (name for name in ("tcp", "verbs", "loopback") if name in transport_types), "shm"
        )
        transport_type = getattr(_core.TransportType, slowest_name)
        self.layout = (
            _core.Layout.make_bulk_layout(transport_type)
            if is_bulk
            else _core.Layout(
                plan.member_count,
                transport_type,
                plan.may_relay,
                len(plan.hosts) - plan.member_count,
            )
        )
        self._is_shareable = any(
            selector.purpose == "shm" for selector in plan.get_rail_selectors(rank).values()
        )
        self._rank = rank
        self.is_bulk = is_bulk
        # A pull would pin its arena, and unpinning waits for the GPU, so it reuses a pinned arena.
        self.gpu = find_open_device() if is_bulk and not self._is_shareable else gpu
        self._device_count = len({device.name for device in plan.hosts[rank].verbs.usable})

    def allocate(self) -> int:
        allocate_memory = self.gpu.allocate_pinned_arena if self.gpu else _core.Memory
        self.memory = allocate_memory(self.layout.arena_size, self._is_shareable)
        return self.layout.arena_size

    def get_recv_buffer(self, peer: int) -> _core.MemorySpan:
        return _core.MemorySpan(
            self.memory,
            self.layout.get_recv_buffer_offset(self._rank, peer),
            self.layout.peer_buffer_size,
        )

    def get_send_buffer(self, peer: int) -> _core.MemorySpan:
        return _core.MemorySpan(
            self.memory,
            self.layout.get_send_buffer_offset(self._rank, peer),
            self.layout.peer_buffer_size,
        )

    def get_send_buffers(self) -> _core.MemorySpan:
        """Return the send buffers of all peers, which are the second half of the arena."""
        return _core.MemorySpan(
            self.memory, self.layout.arena_size // 2, self.layout.arena_size // 2
        )

    def register(self, connector: "_core.VerbsConnector", device_name: str) -> None:
        """Register the arena with a connector's device. Raises OSError if the device is absent."""
        try:
            connector.register_arena()
        except OSError as error:
            if error.errno == errno.ENODEV:
                raise
            memlock_limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
            meminfo = Path("/proc/meminfo").read_text()
            advice = explain_registration_error(
                error, self.layout.arena_size, self._device_count, memlock_limit, meminfo
            )
            raise StartupError(f"cannot register memory with {device_name}: {advice}") from None

    def release(self) -> None:
        """Drop this object's reference. The links and the group keep the memory."""
        vars(self).pop("memory", None)


def has_cma_fault(meminfo: str) -> bool:
    cma = {name: int(value) for name, value in re.findall(r"(Cma\w+):\s+(\d+)", meminfo)}
    return cma.get("CmaFree", 0) > cma.get("CmaTotal", 0)


def explain_registration_error(
    error: OSError, arena_size: int, device_count: int, memlock_limit: int, meminfo: str
) -> str:
    message = str(error.strerror)
    if error.errno not in (errno.ENOMEM, errno.EPERM):
        return message
    if has_cma_fault(meminfo):
        message += (
            ". /proc/meminfo shows CmaFree above CmaTotal, which indicates a kernel bug that"
            " breaks registration. Boot with kho=off"
        )
    if memlock_limit != resource.RLIM_INFINITY:
        message += (
            f". The group needs {arena_size * device_count} bytes of locked memory ({arena_size} on"
            f" each of {device_count} devices) and the memlock limit is {memlock_limit}. Raise it"
            " with `ulimit -l unlimited`, or for a container `--ulimit memlock=-1`"
        )
    return message
