"""The SGLang plug-in. SGLang calls `register` in each of its processes."""

from allrail.sglang.install import register

__all__ = ["register"]
