"""The device table that each rank sends to its peers. It is the planner's only host input."""

from typing import Literal

from msgspec import Struct, field

from allrail.errors import Diagnosis


class Address(Struct, frozen=True):
    """An IP address, or a GID in IP notation."""

    ip: str
    prefix: int
    gid_index: int | None = None
    roce_version: int = 0  # 0 on TCP and InfiniBand.


class Device(Struct, frozen=True):
    """A network interface, or one port of an RDMA device."""

    name: str
    addresses: tuple[Address, ...]
    port: int = 1
    lid: int = 0  # Set on InfiniBand only.
    mtu: int = 0
    gigabits: float = 0
    is_management: bool = False  # It has the default route, and ALLRAIL_IFNAME does not name it.
    state: Literal["up", "down", "absent"] = "up"
    is_named: bool = False  # ALLRAIL_HCA, or a fallback of it, lists its full name.
    # A QP uses one member of a bond, so a bond is listed once for each member. None otherwise.
    bond_member: int | None = None

    @property
    def label(self) -> str:
        label = format_label(self.name, self.port)
        return f"{label}#{self.bond_member}" if self.bond_member else label


def format_label(name: str, port: int) -> str:
    return name if port == 1 else f"{name}:{port}"


class Devices(Struct):
    """The devices that a rank advertises for one path purpose."""

    usable: list[Device] = []
    excluded: dict[str, Diagnosis] = {}  # By device label.
    problem: Diagnosis | None = None  # Set if no device is usable with any peer.
    down: list[Device] = []  # Those that would be usable if they were present and up.


class Sysctls(Struct, frozen=True):
    """The values of net.ipv4.conf that are in effect on an interface."""

    interface: str
    arp_ignore: int
    arp_announce: int
    rp_filter: int


class Host(Struct):
    rank: int
    name: str
    machine_id: str  # The kernel's boot id.
    network_namespace: int  # Its inode number.
    cpus: list[int]
    transports: tuple[str, ...]
    min_rails: int = 1
    expects_verbs: bool = (
        False  # It has InfiniBand or RoCE hardware, or ALLRAIL_HCA names a device.
    )
    gid_hint: int | None = None
    verbs: Devices = field(default_factory=Devices)
    tcp: Devices = field(default_factory=Devices)
    control: Devices = field(default_factory=Devices)  # Also used for standby paths.
    hca: str | None = None  # The device filter. None if there is none, or verbs is unavailable.
    gid_index: int | None = None  # ALLRAIL_GID_INDEX.
    missing_verbs_reason: str = ""  # Set if it has a sign of RDMA hardware but cannot use verbs.
    sysctls_by_ip: dict[str, Sysctls] = {}

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.name})"

    def shares_network(self, other: "Host") -> bool:
        return (
            self.machine_id == other.machine_id
            and self.network_namespace == other.network_namespace
        )

    def get_devices(self, purpose: str) -> Devices:
        return {"verbs": self.verbs, "tcp": self.tcp}.get(purpose, self.control)
