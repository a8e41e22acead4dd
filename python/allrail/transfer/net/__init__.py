"""Addresses, framing, authentication and connections."""
