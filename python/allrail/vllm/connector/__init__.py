"""vLLM's KV connector: a decoder fetches each request's blocks from its prefiller."""

from allrail.vllm.connector.interface import AllrailConnector

__all__ = ["AllrailConnector"]
