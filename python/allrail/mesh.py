"""The connections of one rank, which groups and transfers are built on, and their life cycle."""

import atexit
import functools
import itertools
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from allrail import _core, links
from allrail.config import Config, make_log
from allrail.discovery.table import Host
from allrail.errors import AllrailError
from allrail.log import LogForwarder
from allrail.plan.topology import mask_to_ranks
from allrail.plan.warnings import collect_warnings
from allrail.startup import start_mesh
from allrail.startup.bootstrap import Bootstrap, Exchange
from allrail.status.causes import CauseFinder

MESHES_BY_HANDLE: "weakref.WeakValueDictionary[int, Mesh]" = weakref.WeakValueDictionary()
_HANDLE_COUNTER = itertools.count()


class Mesh(_core.NativeMesh):
    """Verified rails to every peer, with failover, and the arena that the peers write to."""

    rank: int
    size: int
    log_forwarder: LogForwarder | None = None
    _is_closed = False

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    @property
    def _is_relay_only(self) -> bool:
        return self.rank >= self.size

    def _connect(
        self,
        exchange: Exchange,
        config: Config | None,
        *,
        device: object = None,
        bulk_key: bytes | None = None,
        departed_hosts: Sequence[Host] = (),
        relay_only_count: int = 0,
    ) -> None:
        """Run start-up, whose parameters `start_mesh` describes. `rank` and `size` must be set.

        `exchange` also includes the relay-only ranks, which are numbered from `size`.
        """
        with self._starting():
            bootstrap = Bootstrap(self.rank, self.size + relay_only_count, exchange)
            self.startup_result = start_mesh(
                self, bootstrap, config, device, bulk_key, list(departed_hosts), relay_only_count
            )
        self.config = self.startup_result.config
        self.device = self.startup_result.device
        self._log = make_log(self.config).with_fields(rank=self.rank)
        if self._is_relay_only:
            return  # The members log their rails, and the parent group logs those of this rank.
        self._log_plan()
        if self.size > 1:
            paths = [result.path for result in self.startup_result.plan.get_links(self.rank)]
            self.log_forwarder = LogForwarder(
                _core.get_log_queue(self), self._log, CauseFinder(paths, self.rank).find_cause
            )

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Close the mesh on an error. Otherwise it is closed at exit, and disowned by a fork."""
        self._handle = next(_HANDLE_COUNTER)  # Also identifies a group in a compiled graph.
        MESHES_BY_HANDLE[self._handle] = self
        if multiprocessing.parent_process():
            _register_child_exit_handler(os.getpid())
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, AllrailError):
                error.rank = self.rank
            raise

    def stats(self) -> dict[str, Any]:
        """Counters since start-up, ready for JSON. Thread-safe, and valid after `close`."""
        collective_count, rail_counters, relay_counters = _core.get_counters(self)
        rails = links.get_rail_stats(self.startup_result, self.rank, rail_counters)
        for rail, (rate, is_degraded) in zip(rails, _core.get_rail_rates(self), strict=True):
            rail["bytes_per_second"] = 0 if rail["state"] == "down" else rate or None
            rail["degraded"] = is_degraded
        relays = links.get_relay_stats(self.startup_result, self.rank, relay_counters)
        return {
            "rank": self.rank,
            "size": self.size,
            "device": self.device,
            "error": _core.get_failure(self),
            "lost": sorted({*range(self.size)} - {*mask_to_ranks(_core.get_live_ranks(self))}),
            "collectives": collective_count,
            "arena_bytes": self.startup_result.arena_bytes,
            "links": rails
            + [relay | {"bytes_per_second": None, "degraded": False} for relay in relays],
            "left_out": links.get_excluded_devices(self.startup_result, self.rank, rail_counters),
        }

    def close(self) -> None:
        """Flush sent data to the peers, then free all resources. Not a collective call."""
        self._is_closed = True
        if self.log_forwarder:
            self.log_forwarder.stop()
        _core.close_group(self)

    def _close_at_exit(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _log_plan(self) -> None:
        plan = self.startup_result.plan
        for warning in collect_warnings(plan, self.rank):
            self._log.with_fields(event="startup_warning").warning(warning)
        for result in plan.get_links(self.rank):
            if result.passed:
                local, remote = result.path.get_endpoints_from(self.rank)
                self._log.with_fields(
                    event="rail_verified", peer=remote.rank, rail=local.device.label
                ).info(f"verified ({result.path.purpose}): {result.path}")
        for peer, selector in plan.get_rail_selectors(self.rank).items():
            if not selector.selected:
                self._log.with_fields(event="peer_relayed", peer=peer).info(
                    f"rank {self.rank} reaches rank {peer} through other ranks"
                )
        for peer, device, reason in plan.list_excluded_devices(self.rank):
            self._log.with_fields(event="rail_excluded", peer=peer, rail=device).info(
                f"rank {self.rank} does not use {device} to rank {peer}, as {reason}"
            )


@functools.cache
def _register_child_exit_handler(pid: int) -> None:
    """Runs once per `pid`. A forked multiprocessing child starts with no exit handlers."""
    if sys.version_info >= (3, 13):
        atexit.register(_close_all_meshes)
    else:  # Before 3.13 the child runs only multiprocessing's finalizers, not atexit handlers.
        multiprocessing.util.Finalize(None, _close_meshes_unless_in_use, exitpriority=-100)


def _close_meshes_unless_in_use() -> None:
    """Finalizers run before non-daemon threads are joined, and those may still use a group."""
    if all(
        thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()
    ):
        _close_all_meshes()


@atexit.register
def _close_all_meshes() -> None:
    """Relay-only meshes are last, since they wait for ranks that may wait for the others."""
    for mesh in sorted(MESHES_BY_HANDLE.values(), key=lambda mesh: mesh._is_relay_only):  # noqa: SLF001
        mesh._close_at_exit()  # noqa: SLF001


def _disown_all_meshes() -> None:
    for mesh in list(MESHES_BY_HANDLE.values()):
        _core.close_after_fork(mesh)
        mesh.log_forwarder = None


os.register_at_fork(after_in_child=_disown_all_meshes)
