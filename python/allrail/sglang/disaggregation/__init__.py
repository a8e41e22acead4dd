"""Adds `--disaggregation-transfer-backend allrail` to SGLang."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from allrail.config import Config
from allrail.sglang.hooks import Hook

_BACKEND_NAME = "allrail"
_TRANSPORT_ID = 0xA1  # Any unused byte: SGLang's message codec requires one, and is not used.


def _add_enum_member(enum: type[Enum], value: str | int) -> None:
    name = _BACKEND_NAME.upper()
    member: Any = int.__new__(enum, value) if issubclass(enum, int) else object.__new__(enum)
    vars(member).update(_name_=name, _value_=value)
    enum._member_map_.setdefault(name, member)
    enum._value2member_map_.setdefault(value, member)


def _get_kv_class(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != _BACKEND_NAME or class_type.value == "kvargs":
        return original(transfer_backend, class_type)
    from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer

    from allrail.sglang.disaggregation import decode, prefill

    def create_manager(args: Any, mode: Any, *arguments: Any) -> Any:
        is_prefill = mode.value == "prefill"
        return (prefill.PrefillManager if is_prefill else decode.DecodeManager)(
            args, mode, *arguments
        )

    return {
        "manager": create_manager,
        "sender": prefill.Sender,
        "receiver": decode.Receiver,
        "bootstrap_server": CommonKVBootstrapServer,
    }[class_type.value]


def _start_manager(original: Callable[..., Any], queue: Any) -> Any:
    """The manager needs the pools' layout, which SGLang does not pass to its constructor."""
    manager = original(queue)
    if queue.transfer_backend.value == _BACKEND_NAME:
        manager.start_transfers(queue)
    return manager


def get_hooks(config: Config) -> list[Hook]:
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.disaggregation.common.header import TransportId
    from sglang.srt.disaggregation.utils import TransferBackend

    add_disagg_transfer_backend_choices([_BACKEND_NAME])
    _add_enum_member(TransferBackend, _BACKEND_NAME)
    _add_enum_member(TransportId, _TRANSPORT_ID)
    queues = ("prefill.PrefillBootstrapQueue", "decode.DecodePreallocQueue")
    return [
        Hook(
            "disaggregation.utils.get_kv_class", _get_kv_class, ["transfer_backend", "class_type"]
        ),
        *(
            Hook(f"disaggregation.{queue}._init_kv_manager", _start_manager, ["self"])
            for queue in queues
        ),
    ]
