"""The addresses at which an engine's processes serve weights, and those of its sources."""

import functools

from allrail.config import Config
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.net.addresses import join_address, parse_sources, split_address
from allrail.transfer.node import Node


def add_port_offset(address: str, offset: int) -> str:
    host, port = split_address(address)
    return join_address(host, port + offset)


def list_sources(config: Config, port_offset: int) -> list[str]:
    names = parse_sources(config.sources or [], Identity("any model"))
    return [add_port_offset(name, port_offset) for name in names]


@functools.cache
def get_listening_node(address: str) -> Node:
    """Cached, so that the draft model and the main model share one node."""
    return Node(address)
