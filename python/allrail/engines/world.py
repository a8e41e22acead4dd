"""Creates an engine's default process group on allrail, and finds ranks without ALLRAIL_ENABLE."""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from allrail.engines.groups import BACKEND_NAME
from allrail.engines.patching import override_attribute
from allrail.errors import StartupError
from allrail.log import Log

# Either engine creates a gloo group right after the default group, and gloo stores each rank's
# address under such a key. A rank that runs allrail has set its own key before that.
_GLOO_ADDRESS_KEY = re.compile(r"/cpu/+\d+/(\d+)$")
# In seconds. A gloo key may also be left over from an earlier group that used the same store.
_CONFIRMATION_DELAY = 2.0
_WARNING_DELAY = 10.0
_POLL_INTERVAL = 0.1


def check_enabled_ranks() -> AbstractContextManager[None]:
    """In this context, `init_process_group` checks every rank and then uses the allrail backend."""
    replacement = partial(_init_process_group, dist.init_process_group)
    return override_attribute(dist, "init_process_group", replacement)


def _init_process_group(
    original: Callable[..., None],
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    **options: Any,
) -> None:
    timeout = timeout or dist.default_pg_timeout
    if store is None:
        url = init_method or "env://"
        store, rank, world_size = next(dist.rendezvous(url, rank, world_size, timeout=timeout))
        store.set_timeout(timeout)
        store = dist.PrefixStore("default_pg", store)  # The prefix that other ranks get from torch.
    _wait_for_enabled_ranks(store, rank, world_size, timeout.total_seconds())
    original(
        BACKEND_NAME, timeout=timeout, world_size=world_size, rank=rank, store=store, **options
    )


def _wait_for_enabled_ranks(store: Any, rank: int, size: int, timeout: float) -> None:
    keys = [f"allrail/enabled/{peer}" for peer in range(size)]
    store.set(keys[rank], "1")
    start_time = last_clear_time = time.monotonic()
    warning_delay = _WARNING_DELAY
    while missing_ranks := [peer for peer, key in enumerate(keys) if not store.check([key])]:
        matches = filter(None, map(_GLOO_ADDRESS_KEY.search, store.list_keys()))
        disabled_ranks = sorted({int(match[1]) for match in matches}.intersection(missing_ranks))
        now = time.monotonic()
        if not disabled_ranks:
            last_clear_time = now
        elif now - last_clear_time > _CONFIRMATION_DELAY:
            raise _report_error(f"{_format_ranks(disabled_ranks)} started without", disabled_ranks)
        if now - start_time > timeout:
            problem = f"after {timeout:g} s, {_format_ranks(missing_ranks)} had not started with"
            raise _report_error(problem, missing_ranks)
        if now - start_time > warning_delay:
            Log(None).warning(
                f"rank {rank} has waited {warning_delay:g} s for {_format_ranks(missing_ranks)} to"
                " start with ALLRAIL_ENABLE=1"
            )
            warning_delay *= 2
        time.sleep(_POLL_INTERVAL)


def _format_ranks(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def _report_error(problem: str, ranks: list[int]) -> StartupError:
    message = f"{problem} allrail. Install allrail and set ALLRAIL_ENABLE=1 on every host"
    Log(None).error(message)  # The engine would log it only at the end of a long traceback.
    return StartupError(message, peer=ranks[0])
