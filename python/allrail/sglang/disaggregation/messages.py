"""The control messages, which travel on SGLang's ZeroMQ sockets. KV data travels on allrail."""

from typing import Any

import msgspec
import numpy as np

from allrail.engines.kv import SourceWorker
from allrail.errors import escape_unprintable
from allrail.log import Log

_LOG = Log("info")


class TransferRequest(msgspec.Struct, tag="allrail-request-1"):
    """A decode rank has allocated a request's pages. SGLang reads these fields by name."""

    room: int
    key: str  # Random. Responses repeat it, so none is applied to another request in the room.
    endpoint: str
    dst_port: int
    required_dst_info_num: int
    decode_prefix_len: int | None
    is_dummy: bool = False


class TransferAbort(msgspec.Struct, tag="allrail-abort-1"):
    room: int


class ChunkOffer(msgspec.Struct, tag="allrail-offer-1"):
    """A prefill rank offers the next pages. The last chunk also has the states."""

    key: str
    name: str
    source: SourceWorker
    stage: int
    page_count: int
    metadata_rows: list[bytes] | None  # The first token and its logprobs, in the last chunk.


class TransferFailure(msgspec.Struct, tag="allrail-failure-1"):
    key: str
    reason: str


def receive_message(socket: Any, message_type: Any) -> Any:
    """Returns None, after a warning, for a message of another type."""
    try:
        return msgspec.msgpack.decode(socket.recv_multipart()[0], type=message_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        _LOG.warning(escape_unprintable(f"ignoring an invalid disaggregation message: {error}"))
        return None


def flatten_indices(indices: Any) -> Any:
    """SGLang gives a state's indices as an array, a list of arrays, or None."""
    parts = [] if indices is None else indices if isinstance(indices, list) else [indices]
    return np.concatenate([np.empty(0, np.int64), *map(np.ravel, parts)])
