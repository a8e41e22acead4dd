"""Settings. One table defines the Config fields, the environment variables and the CLI flags."""

import copy
import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self

from allrail import _core
from allrail.config import parsers
from allrail.config.parsers import TRANSPORTS
from allrail.config.parsers import normalize_value as normalize_value
from allrail.errors import ConfigError
from allrail.log import Log
from allrail.nccl_settings import NcclValue, read_nccl_variables

_GID_HINT_VARIABLE = "NCCL_IB_GID_INDEX"


@dataclass(frozen=True)
class Setting:
    description: str
    parse: Callable[[str], object]
    default: object = None
    fallbacks: tuple[str, ...] = ()
    is_secret: bool = False
    is_engine_only: bool = False  # Read only by the engine plug-ins, so it has no CLI flag.


def _make_field(setting: Setting) -> Any:
    return field(default=None, repr=not setting.is_secret, metadata={"setting": setting})


def get_variable_name(name: str) -> str:
    return f"ALLRAIL_{name.upper()}"


# NCCL variables whose syntax differs from that of the setting for which they are fallbacks.
_NCCL_PARSERS: dict[str, Callable[[str], object]] = {
    "NCCL_IB_DISABLE": parsers.parse_ib_disable,
    "NCCL_IB_HCA": str,
    "NCCL_SOCKET_IFNAME": str,
}


def _read_fallback(name: str, nccl_variables: dict[str, NcclValue]) -> tuple[str, str]:
    """Return the origin and value of another library's variable. A value of -1 means unset."""
    raw_text, path = nccl_variables.get(name, (os.environ.get(name), None))
    text = normalize_value(raw_text)
    return f"{path}: {name}" if path else name, "" if text == "-1" else text


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one group.

    A field that is not given takes its `ALLRAIL_*` variable, then a fallback variable, then its
    default. Variables are read when the Config is constructed.
    """

    transport: str = _make_field(
        Setting(
            "auto, or a list of verbs, tcp and shm",
            parsers.parse_transport,
            "auto",
            ("NCCL_IB_DISABLE",),
        )
    )
    hca: str | None = _make_field(
        Setting(
            "RDMA devices to use, or with ^ to exclude",
            parsers.parse_name_filter,
            None,
            ("B12X_ROCE_HCA", "NCCL_IB_HCA"),
        )
    )
    ifname: str | None = _make_field(
        Setting(
            "interfaces for TCP, or with ^ to exclude",
            parsers.parse_name_filter,
            None,
            ("NCCL_SOCKET_IFNAME",),
        )
    )
    gid_index: int | None = _make_field(
        Setting("pin the GID index", parsers.make_integer_parser(0, 255))
    )
    min_rails: int = _make_field(
        Setting(
            "minimum number of verified rails to each remote peer",
            parsers.make_integer_parser(1, _core.MAX_RAILS),
            1,
        )
    )
    peer_timeout: float = _make_field(
        Setting("seconds without a response before a peer is lost", parsers.parse_seconds, 10.0)
    )
    timeout: float = _make_field(
        Setting("seconds to wait for a late peer", parsers.parse_seconds, 1800.0)
    )
    compression: str = _make_field(
        Setting(
            "auto, none, lossless, or the lossy int8 or int6", parsers.parse_compression, "auto"
        )
    )
    gpudirect: str = _make_field(
        Setting("whether NICs send from GPU memory", parsers.parse_gpudirect, "auto")
    )
    traffic_class: int = _make_field(
        Setting("RoCE traffic class", parsers.make_integer_parser(0, 255), 0, ("NCCL_IB_TC",))
    )
    service_level: int = _make_field(
        Setting("verbs service level", parsers.make_integer_parser(0, 15), 0, ("NCCL_IB_SL",))
    )
    pkey_index: int | None = _make_field(
        Setting(
            "index of the partition key; by default each port's first full-member key",
            parsers.make_integer_parser(0, 65535),
            None,
            ("NCCL_IB_PKEY",),
        )
    )
    assume_write_order: bool = _make_field(
        Setting(
            "the fabric and the bus deliver RDMA writes in order, so the NIC may write flags",
            parsers.parse_bool,
            False,
        )
    )
    port_range: tuple[int, int] | None = _make_field(
        Setting("TCP ports that a group may listen on, as first-last", parsers.parse_port_range)
    )
    token: str | None = _make_field(
        Setting("shared secret of ranks and nodes", str, is_secret=True)
    )
    log: str = _make_field(
        Setting("level of the allrail logger", parsers.parse_log_level, "warning")
    )
    enable: bool = _make_field(
        Setting("enable the engine plug-ins", parsers.parse_bool, False, is_engine_only=True)
    )
    sources: str | None = _make_field(Setting("replicas to pull from", str, is_engine_only=True))
    listen: str | None = _make_field(
        Setting("address at which a replica publishes", str, is_engine_only=True)
    )
    max_rate: int | None = _make_field(
        Setting(
            "rate limit to readers, such as 2GB/s or 5Gb/s", parsers.parse_rate, is_engine_only=True
        )
    )

    gid_hint: int | None = field(init=False, default=None, repr=False)
    origins: dict[str, str] = field(init=False, default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        nccl_variables = read_nccl_variables(normalize_value(os.environ.get("NCCL_CONF_FILE")))
        for name, setting in SETTINGS.items():
            object.__setattr__(self, name, self._resolve_setting(name, setting, nccl_variables))
        log = make_log(self)
        hint_origin, hint = _read_fallback(_GID_HINT_VARIABLE, nccl_variables)
        if hint:
            try:
                object.__setattr__(self, "gid_hint", SETTINGS["gid_index"].parse(hint))
            except ValueError as error:
                log.warning(f"{hint_origin}={hint!r} is ignored: {error}")
        for name, closest_name in find_unknown_variables():
            log.warning(f"{name} is not a setting. Did you mean {closest_name}?")

    def _resolve_setting(
        self, name: str, setting: Setting, nccl_variables: dict[str, NcclValue]
    ) -> object:
        sources = [
            (name, normalize_value(getattr(self, name)), setting.parse),
            (
                get_variable_name(name),
                normalize_value(os.environ.get(get_variable_name(name))),
                setting.parse,
            ),
            *(
                (
                    *_read_fallback(fallback, nccl_variables),
                    _NCCL_PARSERS.get(fallback, setting.parse),
                )
                for fallback in setting.fallbacks
            ),
        ]
        for origin, text, parse in sources:
            try:
                value = parse(text) if text else None
            except ValueError as error:
                raise ConfigError(f"{origin}={text!r}: {error}") from None
            if value is not None:
                self.origins[name] = origin
                return value
        return setting.default

    @property
    def transports(self) -> tuple[str, ...]:
        return TRANSPORTS if self.transport == "auto" else tuple(self.transport.split(","))

    def with_timeout(self, timeout: float) -> Self:
        return self._copy_with("timeout", timeout)

    def with_compression(self, compression: str) -> Self:
        return self._copy_with("compression", compression)

    def _copy_with(self, name: str, value: object) -> Self:
        """`dataclasses.replace` would lose `origins`."""
        config_copy = copy.copy(self)
        object.__setattr__(config_copy, name, value)
        return config_copy

    def is_explicit(self, name: str) -> bool:
        """Whether `name` was set by argument or `ALLRAIL_*`, not by a fallback or default."""
        return self.origins.get(name) in (name, get_variable_name(name))

    def format_setting(self, name: str) -> str:
        """Return `origin=value` for use in messages."""
        origin = self.origins.get(name, get_variable_name(name))
        is_ib_disable = name == "transport" and name in self.origins and not self.is_explicit(name)
        return f"{origin}={1 if is_ib_disable else getattr(self, name)}"


SETTINGS: dict[str, Setting] = {
    config_field.name: config_field.metadata["setting"]
    for config_field in fields(Config)
    if config_field.metadata
}


def make_log(config: Config | None) -> Log:
    """If `config.log` was not set explicitly, the level of the `allrail` logger applies."""
    return Log(config.log if config and "log" in config.origins else None)


def read_token() -> str:
    """Read ALLRAIL_TOKEN for a rank that has no Config because another variable is invalid."""
    return normalize_value(os.environ.get(get_variable_name("token")))


def is_enabled() -> bool:
    """Reads only ALLRAIL_ENABLE, so invalid settings cannot break a disabled plug-in's engine."""
    text = normalize_value(os.environ.get(get_variable_name("enable")))
    try:
        return bool(text) and parsers.parse_bool(text)
    except ValueError as error:
        raise ConfigError(f"{get_variable_name('enable')}={text!r}: {error}") from None


def find_unknown_variables() -> list[tuple[str, str]]:
    """Return (name, closest valid name) for each unrecognized `ALLRAIL_*` variable."""
    valid_names = [name.upper() for name in SETTINGS]
    return [
        (
            name,
            get_variable_name(
                difflib.get_close_matches(suffix.upper(), valid_names, n=1, cutoff=0)[0]
            ),
        )
        for name in sorted(os.environ)
        if (suffix := name.removeprefix("ALLRAIL_")) != name and suffix not in valid_names
    ]
