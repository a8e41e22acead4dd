"""A node's listening socket. Authenticates and serves each client on its own thread."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from ipaddress import ip_address

from allrail.config import Config, make_log
from allrail.discovery import interfaces
from allrail.errors import AllrailError, ConfigError
from allrail.transfer.lifecycle import make_lock
from allrail.transfer.net.addresses import join_address, split_address
from allrail.transfer.net.auth import authenticate_reader, find_token_weakness
from allrail.transfer.net.framing import FramedSocket

# At this limit, a new client evicts the oldest.
_MAX_UNAUTHENTICATED_CLIENTS = 64
_BRIDGE_PREFIXES = ("docker", "br-", "virbr")  # Their addresses are often the same on every host.


# Takes the channel, the session key and the client's host.
type ClientHandler = Callable[[FramedSocket, bytes, str], None]


class Listener:
    def __init__(self, listen: str, config: Config, handler: ClientHandler) -> None:
        self._config = config
        self._log = make_log(config)
        self._handler = handler
        self._node_id = secrets.token_bytes(16)
        self._socket = _create_server(listen, config)
        host, port = self._socket.getsockname()[:2]
        self.addresses = [
            join_address(each, port) for each in _list_advertised_addresses(host, config)
        ]
        self._lock = make_lock()
        self._threads: dict[FramedSocket, threading.Thread] = {}
        self._unauthenticated: dict[FramedSocket, None] = {}
        self._is_closed = False
        self._acceptor = threading.Thread(
            target=self._accept_clients, name="allrail-listen", daemon=True
        )
        self._acceptor.start()

    def close(self) -> None:
        """Call it after closing every publication."""
        self._is_closed = True
        self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._socket.close()
        with self._lock:
            threads = dict(self._threads)
        for channel in threads:
            channel.abort()
        for thread in threads.values():
            thread.join()

    def close_after_fork(self) -> None:
        """A forked child must not keep the port open after its parent has exited."""
        self._socket.close()

    def _accept_clients(self) -> None:
        while not self._is_closed:
            try:
                client, address = self._socket.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            except OSError:  # Closed, or temporarily out of descriptors.
                time.sleep(0 if self._is_closed else 0.05)
                continue
            channel = FramedSocket(self._config.peer_timeout, client)
            thread = threading.Thread(
                target=self._handle_client,
                args=(channel, address[0].removeprefix("::ffff:")),  # An IPv4 client.
                name="allrail-serve",
                daemon=True,
            )
            with self._lock:
                if len(self._unauthenticated) == _MAX_UNAUTHENTICATED_CLIENTS:
                    self._unauthenticated.pop(oldest := next(iter(self._unauthenticated)))
                    oldest.abort()
                self._unauthenticated[channel] = None
                self._threads[channel] = thread
            thread.start()

    def _handle_client(self, channel: FramedSocket, host: str) -> None:
        try:
            session_key = authenticate_reader(channel, self._config.token, self._node_id)
            with self._lock:
                self._unauthenticated.pop(channel, None)
            self._handler(channel, session_key, host)
        except (AllrailError, OSError) as error:
            channel.send_rejection(str(error))
            self._log.info(f"rejected a reader at {host}: {error}")
        finally:
            channel.close()
            with self._lock:
                self._unauthenticated.pop(channel, None)
                del self._threads[channel]


def _create_server(listen: str, config: Config) -> socket.socket:
    try:
        host, port = split_address(listen)
        host = host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        weakness = find_token_weakness(config.token) if config.token else "is not set"
        if weakness and not ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"listen={listen!r} is not a loopback address, so it needs a token, and"
                f" ALLRAIL_TOKEN {weakness}. Generate one with `allrail token`, and set it on"
                " every node"
            )
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address[0] == "::"
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot listen on {listen!r}: {error}") from None


def _list_advertised_addresses(host: str, config: Config) -> list[str]:
    """For a wildcard, returns the interfaces' addresses: the host name may resolve to loopback."""
    if not ip_address(host).is_unspecified:
        return [host]
    all_interfaces = interfaces.read_interfaces()
    # NCCL's filter names the preferred interfaces, whereas ALLRAIL_IFNAME excludes the others.
    preferred = interfaces.select_interfaces(all_interfaces, config).usable
    devices = (
        preferred
        if config.is_explicit("ifname")
        else interfaces.select_interfaces(all_interfaces, None).usable
    )
    ranked = [
        (
            (device not in preferred, device.name.startswith(_BRIDGE_PREFIXES), ":" in address.ip),
            address.ip,
        )
        for device in devices
        for address in device.addresses
        if ":" in host or ":" not in address.ip
    ]
    return [ip for _, ip in sorted(ranked, key=lambda each: each[0])] or ["127.0.0.1"]
