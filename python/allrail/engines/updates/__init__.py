"""Weight updates from a trainer to running engines."""

from allrail.engines.updates.clients import SglangClient, VllmClient, update_engines
from allrail.engines.updates.publisher import WeightPublisher
from allrail.engines.updates.request import UpdateError

__all__ = ["SglangClient", "UpdateError", "VllmClient", "WeightPublisher", "update_engines"]
