"""A connection through the node's own port, for a source behind a firewall or a port forward.

Rails use ephemeral ports. Where those are unreachable, the socket of the handshake
becomes the control path, and a second connection to the node's port carries the data.
"""

import hmac
import queue
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import Struct

from allrail import _core, links
from allrail.config import Config, make_log
from allrail.errors import StartupError
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.net.auth import authenticate_source
from allrail.transfer.net.connection import READER, SOURCE, Connection, ManifestRequest
from allrail.transfer.net.framing import FramedSocket, RejectedError

_PROBE_TIMEOUT = 1.0


class _TunnelOffer(Struct):
    probe_port: int  # An ephemeral port, or zero if the source does not allow a tunnel.
    join_key: bytes


class Tunnel(Connection):
    """One TCP rail, with no failover. It takes over both sockets."""

    def __init__(
        self, rank: int, control: FramedSocket, data_channel: FramedSocket, config: Config
    ) -> None:
        self.rank, self.size, self.config = rank, 2, config
        self._addresses = (
            data_channel.raw_socket.getsockname()[0],
            data_channel.raw_socket.getpeername()[0],
        )
        layout, peer = _core.Layout.make_bulk_layout(_core.TransportType.tcp), 1 - rank
        arena = _core.Memory(layout.arena_size, False)
        receive_buffer = _core.MemorySpan(
            arena, layout.get_recv_buffer_offset(rank, peer), layout.peer_buffer_size
        )
        local, remote = (_core.SocketAddress(host, 0, "", (0, 0)) for host in self._addresses)
        link = _core.make_tcp_link(
            data_channel.detach(), receive_buffer, local, remote, rank == SOURCE
        )
        no_reconnect_address = _core.SocketAddress("", 0, "", (0, 0))
        peers: list[_core.PeerArguments] = [([], []), ([], [])]
        peers[peer] = (
            [(link, "node port", " <-> ".join(self._addresses), 0.0, False)],
            [
                (
                    control.detach(),
                    no_reconnect_address,
                    no_reconnect_address,
                    _core.ConnectionTokens(b"", b""),
                )
            ],
        )
        options = _core.FabricOptions(rank, config.peer_timeout, False)
        with self._starting():
            _core.start_mesh(self, options, layout, arena, peers, [], [])
            if not _core.exchange_test_pattern(self):
                raise StartupError("the self-test through the node's port returned wrong values")
            _core.end_self_test(self)

    def stats(self) -> dict[str, Any]:
        ((state, bytes_sent, failovers),) = _core.get_counters(self)[1]
        link = links.make_link_stats(
            peer=1 - self.rank,
            rail="node port",
            transport="tcp",
            state=state,
            bytes_sent=bytes_sent,
            failovers=failovers,
            address=self._addresses[0],
            peer_address=self._addresses[1],
        )
        return {"links": [link]}


def _allows_tunnel(config: Config) -> bool:
    return "tcp" in config.transports and config.min_rails == 1


def _can_reach_probe_port(channel: FramedSocket, offer: _TunnelOffer) -> bool:
    """Behind a port forward another program may own the port, so the key is checked."""
    host, _, *scope = channel.raw_socket.getpeername()
    with suppress(OSError), socket.socket(channel.raw_socket.family) as probe:
        probe.settimeout(_PROBE_TIMEOUT)
        probe.connect((host, offer.probe_port, *scope))
        channel.send("accept")
        return hmac.compare_digest(probe.recv(len(offer.join_key)), offer.join_key)
    return False


def connect_to_source(
    channel: FramedSocket, session_key: bytes, identity: Identity, config: Config
) -> Connection:
    """Uses the rails if they work, and a tunnel if only the node's port is reachable."""
    try:
        return Connection(READER, channel, session_key, config)
    except StartupError as error:
        if channel.raw_socket.family == socket.AF_UNIX:
            raise
        try:
            offer = channel.receive(_TunnelOffer)
        except RejectedError:
            raise error from None
        # If other ports are reachable, the rails themselves are faulty, which must not be hidden.
        if not (offer.probe_port and _allows_tunnel(config)) or _can_reach_probe_port(
            channel, offer
        ):
            raise
    data_channel = FramedSocket(channel.timeout)
    try:
        data_channel.connect(channel.raw_socket.family, address := channel.raw_socket.getpeername())
        authenticate_source(data_channel, config.token)
        data_channel.send(ManifestRequest(identity, join_key=offer.join_key))
        channel.send("tunnel")
        channel.receive(bool)
        make_log(config).warning(
            f"only port {address[1]} of {address[0]} is reachable, as behind a firewall, so the"
            " transfer uses one TCP connection and has no failover"
        )
        return Tunnel(READER, channel, data_channel, config)
    finally:
        data_channel.close()


class TunnelAcceptor:
    """The source's side of `connect_to_source`. Thread-safe."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._pending: dict[bytes, queue.SimpleQueue[FramedSocket]] = {}

    def connect_to_reader(self, channel: FramedSocket, session_key: bytes) -> Connection:
        try:
            return Connection(SOURCE, channel, session_key, self._config)
        except StartupError:
            if channel.raw_socket.family == socket.AF_UNIX:
                raise
            if not _allows_tunnel(self._config):
                channel.send(_TunnelOffer(0, b""))
                raise
        with self._offer_tunnel(channel) as data_channels:
            try:
                data_channel = data_channels.get(timeout=channel.timeout)
            except queue.Empty:
                raise RejectedError(
                    "the second connection to the node's port did not arrive"
                ) from None
        try:
            channel.send(True)
            return Tunnel(SOURCE, channel, data_channel, self._config)
        finally:
            data_channel.close()

    def join(self, channel: FramedSocket, join_key: bytes) -> None:
        """Passes the socket of `wire` to the thread that issued `join_key`."""
        if not (data_channels := self._pending.pop(join_key, None)):
            raise RejectedError(
                "unknown join_key. Check that the port is forwarded to a single node"
            )
        data_channels.put(FramedSocket(channel.timeout, socket.socket(fileno=channel.detach())))

    @contextmanager
    def _offer_tunnel(self, channel: FramedSocket) -> Iterator["queue.SimpleQueue[FramedSocket]"]:
        join_key = secrets.token_bytes(32)
        data_channels = self._pending[join_key] = queue.SimpleQueue()
        try:
            host, _, *scope = channel.raw_socket.getsockname()
            with socket.socket(channel.raw_socket.family) as server:
                server.bind((host, 0, *scope))
                server.listen(1)
                server.settimeout(_PROBE_TIMEOUT)
                channel.send(_TunnelOffer(server.getsockname()[1], join_key))
                while channel.receive(str) == "accept":
                    with suppress(OSError), server.accept()[0] as probe:
                        probe.sendall(join_key)
            yield data_channels
        finally:
            self._pending.pop(join_key, None)
