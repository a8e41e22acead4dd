"""The reader's side of the handshake: selects, checks and connects to sources."""
