"""Benchmarks. `make bench` runs them all; they need root, for network namespaces."""
