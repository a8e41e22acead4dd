"""A network path between two ranks, and the result of probing it."""

from msgspec import Struct

from allrail.discovery.table import Address, Device


class Endpoint(Struct, frozen=True):
    rank: int
    hostname: str
    device: Device
    address: Address

    def __str__(self) -> str:
        index = self.address.gid_index
        details = [self.address.ip, "" if index is None else f"GID {index}"]
        suffix = f" [{', '.join(filter(None, details))}]" if self.address.ip else ""
        return f"rank {self.rank} ({self.hostname}) {self.device.label}{suffix}"


class Path(Struct, frozen=True):
    purpose: str  # A transport, "standby" or "control".
    endpoints: tuple[Endpoint, Endpoint]  # The lower rank, which connects, comes first.
    is_local: bool = False  # Both ends are in one network namespace.
    is_routed: bool = False  # The ends share no subnet.
    is_pinned: bool = True  # TCP sockets are bound to these interfaces, overriding routes.

    def __str__(self) -> str:
        return f"{self.endpoints[0]} <-> {self.endpoints[1]}"

    @property
    def ranks(self) -> tuple[int, int]:
        return self.endpoints[0].rank, self.endpoints[1].rank

    @property
    def transport(self) -> str:
        return "tcp" if self.purpose == "standby" else self.purpose

    @property
    def mtu(self) -> int:
        return min(endpoint.device.mtu for endpoint in self.endpoints)

    def get_endpoints_from(self, rank: int) -> tuple[Endpoint, Endpoint]:
        """Return the endpoint of `rank`, then its peer's."""
        return (
            self.endpoints
            if self.endpoints[0].rank == rank
            else (self.endpoints[1], self.endpoints[0])
        )


class EndpointResult(Struct, frozen=True):
    """The probe result at one endpoint. The `received` fields refer to the peer's writes."""

    connect_error: str = ""
    small_write_received: bool = False
    large_write_received: bool = False
    is_data_intact: bool = False
    is_finished: bool = False
    fault: str = ""
    bytes_per_second: float = 0
    round_trip_seconds: float = 0  # Seconds from a small write to its acknowledgement.

    @property
    def has_mtu_fault(self) -> bool:
        return self.small_write_received and not self.large_write_received


class PathResult(Struct, frozen=True):
    path: Path
    endpoint_results: tuple[EndpointResult, EndpointResult]

    @property
    def is_connected(self) -> bool:
        return not any(endpoint_result.connect_error for endpoint_result in self.endpoint_results)

    @property
    def has_mtu_fault(self) -> bool:
        return self.is_connected and any(
            endpoint_result.has_mtu_fault for endpoint_result in self.endpoint_results
        )

    @property
    def has_corruption(self) -> bool:
        return any(
            endpoint_result.large_write_received and not endpoint_result.is_data_intact
            for endpoint_result in self.endpoint_results
        )

    @property
    def passed(self) -> bool:
        is_verified = all(
            endpoint_result.is_data_intact and endpoint_result.is_finished
            for endpoint_result in self.endpoint_results
        )
        return self.is_connected and (is_verified or self.path.purpose == "control")

    @property
    def bytes_per_second(self) -> float:
        return min(endpoint_result.bytes_per_second for endpoint_result in self.endpoint_results)
