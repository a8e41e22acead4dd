"""Starts an engine on a host that does not have the checkpoint."""
