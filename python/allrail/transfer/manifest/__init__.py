"""Identities and manifests, and their comparison."""
