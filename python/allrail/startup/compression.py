"""Gives every rank the same compression setting, and the limits of the group's slowest codec."""

from msgspec import Struct

from allrail import _core
from allrail.config import Config
from allrail.errors import StartupError
from allrail.plan.group_plan import Plan
from allrail.startup.bootstrap import Bootstrap

_EXACT_SETTINGS = ("none", "lossless", "auto")  # Where ranks differ, the first of these applies.


class _CodecLimits(Struct):
    setting: str
    min_auto_bytes: int = 0
    max_link_rate: float = 0  # Zero if the codec was not measured.


def configure_compression(
    group: _core.NativeGroup, plan: Plan, bootstrap: Bootstrap, config: Config
) -> None:
    """A collective call."""
    has_network = not all(selector.is_local for selector in plan.rails.values())

    def measure_limits() -> _CodecLimits:
        if not has_network or config.compression == "none":
            return _CodecLimits(config.compression)
        return _CodecLimits(config.compression, *_core.measure_codec(group)[2:])

    limits_by_rank = bootstrap.gather_results(measure_limits, _CodecLimits)
    settings = [limits.setting for limits in limits_by_rank]
    for peer, setting in enumerate(settings):
        if setting != config.compression and not {setting, config.compression} <= {
            *_EXACT_SETTINGS
        }:
            raise StartupError(
                f"rank {bootstrap.rank} has {config.format_setting('compression')}, but rank {peer}"
                f" has {setting}. Set the same lossy compression on every rank",
                peer=peer,
            )
    max_link_rate = min(limits.max_link_rate for limits in limits_by_rank)
    _core.set_compression(
        group,
        next((name for name in _EXACT_SETTINGS if name in settings), config.compression),
        max(limits.min_auto_bytes for limits in limits_by_rank) if max_link_rate else None,
        max_link_rate,
    )
