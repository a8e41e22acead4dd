"""The source's side of the handshake: publications and their leases."""
