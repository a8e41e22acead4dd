"""The entry point, which applies the hooks of every module of the plug-in."""

from importlib import import_module

from allrail.config import Config, is_enabled
from allrail.errors import AllrailError
from allrail.sglang.hooks import apply_hooks

# Each module defines `get_hooks(config: Config) -> list[Hook]`. They are imported only if
# ALLRAIL_ENABLE is set, so they may import torch and SGLang.
_HOOK_MODULES = (
    "disaggregation",
    "experts",
    "fusion",
    "groups",
    "health",
    "loader",
    "options",
    "updates",
    "weight_transfer",
)


def register() -> None:
    try:
        if is_enabled():
            config = Config()
            modules = [import_module(f"allrail.sglang.{name}") for name in _HOOK_MODULES]
            apply_hooks([hook for module in modules for hook in module.get_hooks(config)])
    except (AllrailError, ImportError) as error:
        raise SystemExit(f"allrail: {error}") from None  # SGLang would only log an Exception.
