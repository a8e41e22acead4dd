"""Transfers of blocks between live KV caches."""
