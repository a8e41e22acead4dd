"""Connects one rank's endpoint of one path, up to a link that is ready to probe."""

import errno
import hashlib
import socket
from contextlib import ExitStack
from functools import cached_property
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from allrail import _core
from allrail.config import Config
from allrail.plan.path import Path
from allrail.startup.arena import Arena

# Seconds that a remote path may make no progress. A failed rail can time out three times: in the
# first phase's connect and probe, and once in the second phase. The total must stay under 3 s.
_REMOTE_TIMEOUT = 0.9


class ConnectInfo(Struct, frozen=True):
    """The parameters that the remote endpoint needs in order to connect."""

    offer: bytes = b""  # Read only by the native connector.
    reconnect_port: int = 0  # The listening port for reconnecting a control path.
    error: str = ""


class PathConnector:
    """Call `prepare_endpoint`, `begin_connect`, then `finish_connect`. Each may raise OSError."""

    def __init__(self, path: Path, rank: int, secret: bytes, arena: Arena, config: Config) -> None:
        self.path = path
        self.local, self.remote = path.get_endpoints_from(rank)
        self.timeout = (
            max(config.peer_timeout, _REMOTE_TIMEOUT) if path.is_local else _REMOTE_TIMEOUT
        )
        self.error = ""
        self.link: _core.Link | None = None
        self.socket: socket.socket | None = None
        self.gid_index: _core.Counter | None = None  # Updated when the rail reconnects.
        self._secret = secret
        self._arena = arena
        self._config = config
        self._rail_connector: _core.RailConnector | None = None

    def derive_secret(self, label: str, rank: int) -> bytes:
        """Derive a 32-byte secret that is specific to this path, `label` and `rank`."""
        return hashlib.blake2s(f"{label} {rank}".encode(), key=self._secret).digest()

    def prepare_endpoint(self, native_connector: _core.Connector) -> ConnectInfo:
        return ConnectInfo(self._get_steps().make_offer(native_connector))

    def begin_connect(self, native_connector: _core.Connector, connect_info: ConnectInfo) -> None:
        self._get_steps().begin_connect(native_connector, connect_info.offer, self.timeout)

    def finish_connect(self, native_connector: _core.Connector) -> None:
        """Called after `native_connector.connect_all()` has returned."""
        self.link = self._get_rail_connector().finish_connect(native_connector)

    def make_unconnected_link(self) -> _core.Link:
        """Replace `link` with one that is down, which the group connects once it can.

        Only for TCP and verbs. It needs no earlier step, and also works after `close`.
        """
        if self.link:
            self.link.close()
        self.link = self._get_rail_connector().make_unconnected_link()
        return self.link

    def close(self) -> None:
        self._rail_connector = None
        if self.link:
            self.link.close()
        if self.socket:
            self.socket.close()

    def _get_steps(self) -> _core.RailConnector | _core.SocketConnector:
        """Return the native object that runs this path's connect sequence."""
        return self._get_rail_connector()

    def _get_rail_connector(self) -> _core.RailConnector:
        self._rail_connector = self._rail_connector or self._make_rail_connector()
        return self._rail_connector

    def _make_rail_connector(self) -> _core.RailConnector:
        raise NotImplementedError


class SocketConnector(PathConnector):
    """A TCP link, or the Unix socket that passes the shared-memory file descriptor."""

    def _make_address(self, ip: str) -> _core.SocketAddress:
        host = ip or f"@allrail-{self.derive_secret('socket', 0).hex()[:32]}"
        device = self.local.device.name if self.path.is_pinned else ""
        return _core.SocketAddress(host, 0, device, self._config.port_range or (0, 0))

    def _make_tokens(self, label: str) -> _core.ConnectionTokens:
        return _core.ConnectionTokens(
            self.derive_secret(label, self.local.rank), self.derive_secret(label, self.remote.rank)
        )

    @cached_property
    def _socket_connector(self) -> _core.SocketConnector:
        return _core.SocketConnector(
            self._make_address(self.local.address.ip),
            self._make_address(self.remote.address.ip),
            self.local.rank > self.remote.rank,
            self._make_tokens("token"),
        )

    def _make_rail_connector(self) -> _core.RailConnector:
        recv_buffer = self._arena.get_recv_buffer(self.remote.rank)
        return _core.TcpConnector(self._socket_connector, recv_buffer)

    def _get_steps(self) -> _core.RailConnector | _core.SocketConnector:
        is_rail = self.path.transport == "tcp"
        return self._get_rail_connector() if is_rail else self._socket_connector

    def finish_connect(self, native_connector: _core.Connector) -> None:
        if self.path.transport == "tcp":
            super().finish_connect(native_connector)
            return
        self.socket = socket.socket(fileno=self._socket_connector.finish_connect(native_connector))
        if self.path.purpose == "shm":
            self.socket.settimeout(self.timeout)
            socket.send_fds(self.socket, [b"m"], [self._arena.memory.fd])

    def map_peer_memory(self) -> None:
        """The last step for shm. All ranks send their descriptors before any blocks here."""
        assert self.socket
        with self.socket:
            _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise OSError(errno.ECONNRESET, "the peer's shared-memory descriptor was not received")
        layout = self._arena.layout
        self.link = _core.make_shm_link(
            descriptors[0],
            layout.get_recv_buffer_offset(self.remote.rank, self.local.rank),
            layout.peer_buffer_size,
        )


class ControlConnector(SocketConnector):
    listener: socket.socket | None = None
    _remote_reconnect_port = 0

    def prepare_endpoint(self, native_connector: _core.Connector) -> ConnectInfo:
        connect_info = super().prepare_endpoint(native_connector)
        if self.path.is_local:
            return connect_info
        self.listener = socket.socket(
            fileno=_core.listen_on(self._make_address(self.local.address.ip))
        )
        return replace(connect_info, reconnect_port=self.listener.getsockname()[1])

    def begin_connect(self, native_connector: _core.Connector, connect_info: ConnectInfo) -> None:
        self._remote_reconnect_port = connect_info.reconnect_port
        super().begin_connect(native_connector, connect_info)

    def detach_control_path(self) -> "_core.ControlArguments":
        assert self.socket
        remote = _core.SocketAddress(
            self.remote.address.ip, self._remote_reconnect_port, "", (0, 0)
        )
        return (
            self.socket.detach(),
            self._make_address(self.local.address.ip),
            remote,
            self._make_tokens("reconnect token"),
        )

    def close(self) -> None:
        super().close()
        if self.listener:
            self.listener.close()


def _format_gid(ip: str) -> str:
    return f"::ffff:{ip}" if ip and ":" not in ip else ip


class VerbsConnector(PathConnector):
    """If the local address has no IP, each attempt selects the port's best GID."""

    def _choose_flow_label(self) -> int:
        """A bond's rails get consecutive labels, which an XOR hash maps to distinct members."""
        for endpoint in self.path.endpoints:
            if (member := endpoint.device.bond_member) is not None:
                return (sum(self.path.ranks) * _core.MAX_RAILS) + member
        return int.from_bytes(self.derive_secret("flow label", 0)[:2]) + 1

    def _make_rail_connector(self) -> _core.RailConnector:
        connector = self._make_verbs_connector()
        self.gid_index = connector.gid_index
        return connector

    def _make_verbs_connector(self) -> "_core.VerbsConnector":
        device, address = self.local.device, self.local.address
        return _core.VerbsConnector(
            recv_buffer=self._arena.get_recv_buffer(self.remote.rank),
            device=device.name,
            port=device.port,
            gid=_format_gid(address.ip),
            roce_version=address.roce_version,
            gid_index=address.gid_index,
            pkey_index=self._config.pkey_index,
            traffic_class=self._config.traffic_class,
            service_level=self._config.service_level,
            flow_label=self._choose_flow_label(),
            is_transfer=self._arena.is_bulk,
            is_unordered=self._config.assume_write_order,
        )

    def connect_loopback(self, cleanup: ExitStack) -> list[_core.Link]:
        """Connect two new queue pairs of the local port to each other. `cleanup` closes them."""
        native_connector, links = _core.Connector(), []
        ends = [self._make_verbs_connector() for _ in range(2)]
        offers = [end.make_offer(native_connector) for end in ends]
        for end, offer in zip(ends, reversed(offers), strict=True):
            end.begin_connect(native_connector, offer, self.timeout)
            links.append(end.finish_connect(native_connector))
            cleanup.callback(links[-1].close)
        return links

    def prepare_endpoint(self, native_connector: _core.Connector) -> ConnectInfo:
        connector = cast("_core.VerbsConnector", self._get_rail_connector())
        self._arena.register(connector, self.local.device.name)
        return super().prepare_endpoint(native_connector)

    def begin_connect(self, native_connector: _core.Connector, connect_info: ConnectInfo) -> None:
        """Also finishes the link. Blocks until ARP resolution succeeds or times out."""
        ip = self.remote.address.ip
        try:
            super().begin_connect(native_connector, connect_info)
            self.finish_connect(native_connector)
        except OSError as error:
            explanation = {
                errno.ETIMEDOUT: (
                    f"{ip} does not answer ARP, so packets are lost in one or both directions"
                ),
                errno.ENODATA: "the GID slot is empty",
            }.get(error.errno or 0)
            raise OSError(
                error.errno, f"{explanation} ({error.strerror})" if explanation else error.strerror
            ) from None
