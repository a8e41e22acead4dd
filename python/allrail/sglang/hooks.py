"""Wraps SGLang's functions through its hook registry."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from allrail.engines.groups import check_hook_points
from allrail.errors import ConfigError


class Hook(NamedTuple):
    target: str  # The dotted path of a function or method, in `sglang.srt` or `torch`.
    function: Callable[..., Any]  # Called with the original function, then with its arguments.
    parameters: Sequence[str] = ()  # The leading parameters that the target must have.

    @property
    def path(self) -> str:
        return self.target if self.target.startswith("torch.") else f"sglang.srt.{self.target}"


def apply_hooks(hooks: Sequence[Hook]) -> None:
    """Raise `ConfigError` unless every hook is applied. A target accepts hooks only once."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for hook in hooks:
        check_hook_points("SGLang", {hook.path: hook.parameters})
    for hook in hooks:
        HookRegistry.register(hook.path, hook.function, HookType.AROUND)
    HookRegistry.apply_hooks()  # Logs failures instead of raising.
    if failed := sorted({hook.path for hook in hooks} - HookRegistry._patched):  # noqa: SLF001
        raise ConfigError(f"SGLang could not apply the hook on {failed[0]}. See its log")
