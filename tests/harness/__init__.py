"""Ranks as real processes: on this host, in network namespaces, or in virtual machines."""
