"""Rendezvous methods. They are used only during start-up, and import torch lazily."""

from allrail.rendezvous.launcher import is_launched, read_launch_info, read_local_rank
from allrail.rendezvous.store import MIN_ROUND_TIMEOUT, StoreExchange, make_process_group_exchange
from allrail.rendezvous.tcp_store import open_launcher_store

__all__ = [
    "MIN_ROUND_TIMEOUT",
    "StoreExchange",
    "is_launched",
    "make_process_group_exchange",
    "open_launcher_store",
    "read_launch_info",
    "read_local_rank",
]
