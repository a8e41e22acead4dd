"""The vLLM plug-in. vLLM calls `register` in each of its processes, before any device is open."""

from allrail.config import is_enabled


def register() -> None:
    if is_enabled():
        from allrail.vllm.install import install

        install()
