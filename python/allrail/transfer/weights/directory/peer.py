"""Serves the files of a running pull to the next reader in its chain."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from allrail.config import Config, make_log
from allrail.errors import ConfigError
from allrail.transfer.manifest.identity import make_directory_identity
from allrail.transfer.manifest.listing import Listing
from allrail.transfer.net.addresses import join_address
from allrail.transfer.net.listener import Listener
from allrail.transfer.server.service import PublicationService
from allrail.transfer.weights.directory.files import OpenFile
from allrail.transfer.weights.directory.publication import FilePublication, serve_file_reader
from allrail.transfer.weights.directory.source import PeerSource


class PeerServer:
    """`address` is empty if this host cannot listen, in which case it only pulls."""

    def __init__(
        self,
        host: str,
        listing: Listing,
        files: Sequence[OpenFile],
        wait_for_offset: Callable[[int], int],
        config: Config,
    ) -> None:
        self._publication = FilePublication(
            make_directory_identity("a running pull", ""),
            lambda identity: PeerSource(identity, listing, files, wait_for_offset),
            None,
        )
        service = PublicationService(config, serve_file_reader)
        service.add_publication(self._publication)
        self._listener = None
        first_port, last_port = config.port_range or (0, 0)
        for port in range(last_port, first_port - 1, -1):
            with suppress(ConfigError):
                self._listener = Listener(join_address(host, port), config, service.handle_client)
                break
        else:
            make_log(config).info(f"not serving other readers: cannot listen on {host}")
        self.address = self._listener.addresses[0] if self._listener else ""

    def close(self, drain_timeout: float) -> None:
        """On return no reader accesses the files."""
        try:
            self._publication.close(drain=drain_timeout)
        finally:
            if self._listener:
                self._listener.close()
