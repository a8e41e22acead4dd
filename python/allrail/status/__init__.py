"""Diagnostics of a running job."""
