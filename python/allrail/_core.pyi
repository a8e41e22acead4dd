from collections.abc import Sequence
from typing import Any, Final, Literal, TypeVar, type_check_only

from typing_extensions import disjoint_base

_X = TypeVar("_X")
type _Op = Literal["sum", "avg", "max", "min", "prod"] | str
type _QueuePairAddress = tuple[int, int, int, int]
type ControlArguments = tuple[int, SocketAddress, SocketAddress, ConnectionTokens]
type PeerArguments = tuple[list[tuple[Link, str, str, float, bool]], list[ControlArguments]]

ANY_PEER: int
BULK_CHUNK_SIZE: int
HAS_VERBS: bool
INSTRUCTION_SET: str
MAX_RAILS: int
MAX_RANKS: int
MAX_RELAY_RANKS: int
MAX_STANDBY: int
PROTOCOL_VERSION: int

@type_check_only
class _BoundType(type): ...

@type_check_only
class _Bound(metaclass=_BoundType):
    """A pybind11 class. It has no constructor unless it declares one."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

@disjoint_base
class NativeMesh: ...

class NativeGroup(NativeMesh):
    def all_reduce(self, x: _X, op: _Op = "sum", *, out: _X | None = None) -> _X: ...
    def all_reduce_rms_norm(
        self, x: _X, residual: _X, weight: Any, eps: float = 1e-6, weight_offset: float = 0.0
    ) -> tuple[_X, _X]: ...
    def all_gather(
        self, x: _X, dim: int = 0, *, sizes: Sequence[int] | None = None, out: _X | None = None
    ) -> _X: ...
    def reduce_scatter(
        self,
        x: _X,
        dim: int = 0,
        op: _Op = "sum",
        *,
        sizes: Sequence[int] | None = None,
        out: _X | None = None,
    ) -> _X: ...
    def all_to_all(
        self,
        x: _X,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        *,
        out: _X | None = None,
    ) -> _X: ...
    def broadcast(self, x: _X, root: int = 0, *, out: _X | None = None) -> _X: ...
    def send(self, x: Any, peer: int, tag: int = 0) -> None: ...
    def recv(self, x: _X, peer: int, tag: int = 0) -> _X: ...
    def barrier(self) -> None: ...
    def check(self) -> None: ...

class FabricOptions(_Bound):
    def __init__(self, rank: int, peer_timeout: float, oversubscribed: bool, /) -> None: ...

class CostModel(_Bound):
    def __init__(
        self, round_seconds: float, write_seconds: float, bytes_per_second: float, /
    ) -> None: ...

def start_mesh(
    mesh: NativeMesh,
    options: FabricOptions,
    layout: Layout,
    arena: Memory,
    peers: list[PeerArguments],
    listeners: list[int],
    neighbours: list[int],
    /,
) -> None: ...
def start_collectives(group: NativeGroup, timeout: float, /) -> None: ...
def set_cost_model(group: NativeGroup, model: CostModel, /) -> None: ...
def exchange_test_pattern(mesh: NativeMesh, /) -> bool: ...
def end_self_test(mesh: NativeMesh, /) -> None: ...
def set_timeout(group: NativeGroup, timeout: float, /) -> None: ...
def get_failure(mesh: NativeMesh, /) -> str | None: ...
def get_counters(
    mesh: NativeMesh, /
) -> tuple[int, list[tuple[str, int, int]], list[tuple[int, str, int, int]]]: ...
def get_live_ranks(mesh: NativeMesh, /) -> int: ...
def get_exited_ranks(group: NativeGroup, /) -> int: ...
def has_failed(mesh: NativeMesh, /) -> bool: ...
def defer_signals(group: NativeGroup, /) -> None: ...
def send_regroup_message(group: NativeGroup, is_odd_round: bool, message: bytes, /) -> None: ...
def get_regroup_messages(group: NativeGroup, peer: int, /) -> tuple[bytes, bytes]: ...
def get_log_queue(mesh: NativeMesh, /) -> LogQueue: ...
def close_group(mesh: NativeMesh, /) -> None: ...
def close_after_fork(mesh: NativeMesh, /) -> None: ...

class AsyncTransfer(_Bound):
    def __init__(
        self, group: NativeGroup, is_send: bool, x: Any, peer: int, tag: int, transfer_id: int, /
    ) -> None: ...
    def wait(self, timeout: float | None, /) -> int | None: ...

def advance_async_transfers(group: NativeGroup, /) -> list[int]: ...

class LogQueue(_Bound):
    def pop(self) -> str | None: ...
    def stop(self) -> None: ...

class TransportType(_Bound):
    shm: TransportType
    loopback: TransportType
    verbs: TransportType
    tcp: TransportType

class Layout(_Bound):
    max_chunk_size: Final[int]
    peer_buffer_size: Final[int]
    arena_size: Final[int]
    def __init__(self, size: int, transport: TransportType, relay_enabled: bool, /) -> None: ...
    @staticmethod
    def make_bulk_layout(transport: TransportType, /) -> Layout: ...
    def get_recv_buffer_offset(self, rank: int, peer: int, /) -> int: ...
    def get_send_buffer_offset(self, rank: int, peer: int, /) -> int: ...

class Memory(_Bound):
    fd: Final[int]
    def __init__(self, size: int, shareable: bool, /) -> None: ...

class MemorySpan(_Bound):
    def __init__(self, memory: Memory, offset: int, size: int, /) -> None: ...

class Gpu(_Bound):
    index: Final[int]
    name: Final[str]
    def __init__(self, library: str, index: int, /) -> None: ...
    def synchronize_stream(self, stream: int, /) -> None: ...
    def allocate_pinned_arena(self, size: int, shareable: bool, /) -> Memory: ...

def attach_gpu(
    group: NativeGroup,
    gpu: Gpu,
    cpus: Sequence[int] = ...,
    proxy_all_peers: bool = False,
    share_proxy_thread: bool = True,
) -> None: ...
def batch_send_recv(
    group: NativeGroup, transfers: Sequence[tuple[Literal["send", "recv"], Any, int, int]], /
) -> None: ...
def set_nested_captures(group: NativeGroup, nested: bool, /) -> None: ...
def all_reduce_on_gpu(group: NativeGroup, gpu: Gpu, values: Any, /) -> None: ...
def list_interface_addresses() -> list[tuple[str, int, bool, str]]: ...

class SocketAddress(_Bound):
    def __init__(
        self, host: str, port: int, device: str, listen_ports: tuple[int, int], /
    ) -> None: ...

def listen_on(local: SocketAddress, /) -> int: ...

class ConnectionTokens(_Bound):
    def __init__(self, local_token: bytes, remote_token: bytes, /) -> None: ...

class Connector(_Bound):
    def listen(self, local: SocketAddress, /) -> int: ...
    def add_accept(self, tokens: ConnectionTokens, timeout: float, /) -> int: ...
    def add_connect(
        self,
        local: SocketAddress,
        remote: SocketAddress,
        tokens: ConnectionTokens,
        timeout: float,
        /,
    ) -> int: ...
    def connect_all(self) -> None: ...
    def take_socket(self, connection_id: int, /) -> int: ...

class Link(_Bound):
    def close(self) -> None: ...

def make_tcp_link(
    socket: int,
    recv_buffer: MemorySpan,
    local: SocketAddress,
    remote: SocketAddress,
    is_listener: bool,
    /,
) -> Link: ...
def make_shm_link(memory_fd: int, offset: int, size: int, /) -> Link: ...

class ProbeTask(_Bound):
    def __init__(
        self,
        link: Link,
        recv_buffer: MemorySpan,
        send_buffer: MemorySpan,
        partition_index: int,
        partition_count: int,
        send_seed: int,
        receive_seed: int,
        timeout: float,
        measure_delay: float | None,
        /,
    ) -> None: ...

class ProbeResult(_Bound):
    small_arrived: Final[bool]
    large_arrived: Final[bool]
    intact: Final[bool]
    finished: Final[bool]
    fault: Final[str]
    bytes_per_second: Final[float]
    round_trip: Final[float]

def run_probes(tasks: list[ProbeTask], /) -> list[ProbeResult]: ...

class Counter(_Bound):
    def get(self) -> int: ...

def describe_tensor(
    tensor: Any, name: str, is_write: bool, /
) -> tuple[int, str, int, tuple[int, ...], tuple[int, ...], int, int]: ...
def hold_export(tensor: Any, name: str, is_write: bool, /) -> tuple[int, object]: ...

class StoragePin(_Bound):
    def __init__(self, storage: Any, storage_impl: int, data: int, /) -> None: ...

class SegmentList(_Bound):
    size: Final[int]
    def __init__(self, gpu: Gpu | None, /) -> None: ...
    def add_memory(
        self,
        address: int,
        run_size: int,
        dims: Sequence[tuple[int, int]],
        on_gpu: bool,
        block_stride: int,
        /,
    ) -> None: ...
    def add_file(
        self, fd: int, offset: int, run_size: int, dims: Sequence[tuple[int, int]], /
    ) -> None: ...
    def compute_digests(self) -> bytes: ...

class Selection(_Bound):
    def __init__(self, slices: SegmentList, published_digests: bytes, /) -> None: ...
    def add_origin(self, offset: int, size: int, /) -> None: ...

class OfferTable(_Bound):
    def add_offer(
        self, offer_id: int, block_indices: bytes, lease: float, reader_count: int, /
    ) -> None: ...
    def withdraw_offer(self, offer_id: int, /) -> None: ...
    def take_ended_offers(self) -> list[tuple[int, bool]]: ...

class FetchCompletions(_Bound):
    def wake_waiter(self) -> None: ...
    def take_completions(self, timeout: float, /) -> list[tuple[int, str, bool]]: ...

class BlockFetchQueue(_Bound):
    def __init__(
        self, block_segments: SegmentList, completions: FetchCompletions, timeout: float, /
    ) -> None: ...
    def add_fetch(
        self, fetch_id: int, offer_id: int, first_block: int | None, block_indices: bytes, /
    ) -> None: ...
    def release_offer(self, offer_id: int, /) -> None: ...
    def cancel_fetch(self, fetch_id: int, /) -> None: ...
    def empty(self) -> bool: ...
    def stop(self) -> None: ...
    def fail_all_fetches(self, reason: str, /) -> None: ...
    def run(self, connection: NativeMesh, idle_timeout: float, /) -> None: ...

class Server(_Bound):
    bytes_sent: Final[int]
    def __init__(
        self, segment_list: SegmentList, bytes_per_second: float, offers: OfferTable | None, /
    ) -> None: ...
    def serve(
        self, connection: NativeMesh, request_count: Counter, selection: Selection | None, /
    ) -> None: ...

class Pull(_Bound):
    complete: Final[bool]
    bytes_done: Final[int]
    dirty: Final[bool]
    write_failed: Final[bool]
    def __init__(
        self, target: SegmentList, ranges: list[tuple[int, int]], verify: bool, timeout: float, /
    ) -> None: ...
    @staticmethod
    def create_full(
        target: SegmentList, digests: bytes, verify: bool, timeout: float, /
    ) -> Pull: ...
    def fetch_chunks(self, connection: NativeMesh, written_bytes: Counter, /) -> None: ...
    def cancel(self) -> None: ...

def confirm_lease(connection: NativeMesh, timeout: float, /) -> None: ...
def fail_group(mesh: NativeMesh, reason: str, /) -> None: ...

# The rest exists only where HAS_VERBS is true.
class GidEntry(_Bound):
    index: Final[int]
    gid: Final[str]
    roce_version: Final[int]
    interface_index: Final[int]

class PortInfo(_Bound):
    port_num: Final[int]
    active: Final[bool]
    infiniband: Final[bool]
    lid: Final[int]
    mtu: Final[int]
    max_message_size: Final[int]
    nominal_gbps: Final[float]
    gids: Final[list[GidEntry]]

class VerbsDevice(_Bound):
    def __init__(self, name: str, arena: Memory, /) -> None: ...

class VerbsRoute(_Bound):
    def __init__(
        self,
        gid_index: int,
        remote_gid: str,
        remote_lid: int,
        mtu: int,
        traffic_class: int,
        service_level: int,
        /,
    ) -> None: ...

def list_verbs_devices() -> list[str]: ...
def query_verbs_ports(device: str, /) -> list[PortInfo]: ...
def make_verbs_link(
    device: VerbsDevice, port: int, pkey_index: int, recv_buffer: MemorySpan, initial_psn: int, /
) -> Link: ...
def get_verbs_address(link: Link, /) -> _QueuePairAddress: ...
def connect_verbs_link(link: Link, route: VerbsRoute, remote: _QueuePairAddress, /) -> Counter: ...
