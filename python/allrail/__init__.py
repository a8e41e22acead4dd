"""A multi-rail collective transport for tensor-parallel LLM serving."""

from allrail._core import DispatchedTokens
from allrail.config import Config
from allrail.errors import (
    AllrailError,
    ArgumentError,
    ConfigError,
    MismatchError,
    PeerError,
    PullError,
    StartupError,
)
from allrail.group import Group
from allrail.transfer.blocks.reader import BlockReader, Blocks, Fetched
from allrail.transfer.blocks.source import BlockSource, Released
from allrail.transfer.manifest.boxes import Box, Shard
from allrail.transfer.manifest.identity import Identity
from allrail.transfer.node import Node
from allrail.transfer.server.publication import Publication
from allrail.transfer.weights.job import Job
from allrail.transfer.weights.plan import Plan
from allrail.transfer.weights.report import Report

__all__ = [
    "AllrailError",
    "ArgumentError",
    "BlockReader",
    "BlockSource",
    "Blocks",
    "Box",
    "Config",
    "ConfigError",
    "DispatchedTokens",
    "Fetched",
    "Group",
    "Identity",
    "Job",
    "MismatchError",
    "Node",
    "PeerError",
    "Plan",
    "Publication",
    "PullError",
    "Released",
    "Report",
    "Shard",
    "StartupError",
]
