"""A group of ranks. The collectives themselves are native methods of `_core.NativeGroup`."""

import operator
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any, Self

from allrail import _core, rendezvous
from allrail.array_pool import ArrayPool
from allrail.config import Config, make_log
from allrail.errors import AllrailError, ArgumentError, ConfigError, MismatchError
from allrail.mesh import MESHES_BY_HANDLE, Mesh
from allrail.regroup import MembershipChangedError, RegroupExchange, has_closed_to_regroup
from allrail.startup.bootstrap import Exchange
from allrail.status.endpoint import Endpoint, start_status_server
from allrail.status.nvtx import enable_nvtx_if_attached
from allrail.subgroup import MemberExchange, SubgroupService


class Group(Mesh, _core.NativeGroup):
    """One rank of a group whose rails have all been verified with test data.

    `exchange(bytes)` must return every rank's bytes, as mpi4py's `comm.allgather` does. It is used
    during start-up only. With `device="cuda:0"` the group also takes tensors on that GPU.
    """

    former_ranks: list[int] | None = None  # After `regroup()`: each rank's previous rank.
    _parent_exchange: MemberExchange | None = None  # Set if ranks outside this group relay for it.

    def __init__(
        self,
        rank: int,
        size: int,
        exchange: Exchange,
        *,
        config: Config | None = None,
        device: object = None,
    ) -> None:
        self._array_pool = ArrayPool()  # Used by name in `dispatch_tokens`.
        self.rank, self.size = _check_rank(rank, size)
        relay_only_count = 0
        if isinstance(exchange, MemberExchange) and exchange.subgroup.relay_only_ranks:
            self._parent_exchange = exchange
            relay_only_count = len(exchange.subgroup.relay_only_ranks)
        self._connect(
            exchange if size > 1 else lambda payload: [payload],
            config,
            device=device,
            departed_hosts=exchange.departed_hosts if isinstance(exchange, RegroupExchange) else (),
            relay_only_count=relay_only_count,
        )
        self.subgroup_service = SubgroupService(self)
        if not relay_only_count and self.subgroup_service.needs_relay:
            self.subgroup_service.start_dispatcher()
        # A group and all of its successors share this list. Its only item is the latest of them.
        self._latest: list[weakref.ref[Group]] = [weakref.ref(self)]
        enable_nvtx_if_attached()
        if self.size > 1:
            self._serve_status()

    def _serve_status(self) -> None:
        endpoint = Endpoint(self.startup_result.group_id[:16], self.rank)
        hosts = [host.name for host in self.startup_result.plan.hosts[: self.size]]
        try:
            start_status_server(self, endpoint, self.device, hosts, self.config.token)
        except OSError as error:
            self._log.with_fields(event="startup_warning").warning(
                f"`allrail status` cannot query rank {self.rank}: {error}"
            )

    def stats(self) -> dict[str, Any]:
        """Counters since start-up, ready for JSON. Thread-safe, and valid after `close`."""
        stats = super().stats()
        wait_seconds, counts, sum_seconds = _core.get_call_statistics(self)
        return stats | {
            "lost": [
                peer for peer in stats["lost"] if not has_closed_to_regroup(self, self.rank, peer)
            ],
            "straggler_wait_seconds": wait_seconds,
            "latency": {
                "upper_bounds_seconds": [2**index / 1e6 for index in range(len(counts) - 1)],
                "counts": counts,
                "sum_seconds": sum_seconds,
            },
        }

    @classmethod
    def from_store(
        cls,
        store: Any,
        rank: int,
        size: int,
        *,
        config: Config | None = None,
        device: object = None,
    ) -> Self:
        """Rendezvous through a torch.distributed store, which can be reused afterwards."""
        config = config or _try_load_config()
        exchange = rendezvous.StoreExchange(store, *_check_rank(rank, size), config)
        with exchange:
            return cls(rank, size, exchange, config=config, device=device)

    @classmethod
    def from_env(cls, *, config: Config | None = None, device: object = None) -> Self:
        """Take the rank and size from torchrun, srun or mpirun, and rendezvous at MASTER_ADDR."""
        rank, size, is_single_host = rendezvous.read_launch_info()
        if _check_rank(rank, size) == (0, 1):
            return cls(0, 1, lambda payload: [payload], config=config, device=device)
        config = config or _try_load_config()
        timeout = config.timeout if config else rendezvous.MIN_ROUND_TIMEOUT
        store = rendezvous.open_launcher_store(
            rank, size, is_single_host=is_single_host, timeout=timeout
        )
        group = cls.from_store(store, rank, size, config=config, device=device)
        # The barrier keeps a rank's next rendezvous from reaching rank 0's old store at this port.
        del store
        group.barrier()
        _core.end_self_test(group)
        return group

    @classmethod
    def from_process_group(
        cls, process_group: Any, *, config: Config | None = None, device: object = None
    ) -> Self:
        """Rendezvous through a torch.distributed process group that supports CPU tensors."""
        import torch.distributed as dist

        rank, size = dist.get_rank(process_group), dist.get_world_size(process_group)
        if isinstance(parent := getattr(process_group, "group", None), cls):
            # On a ring, only the process group's own routes may connect its members.
            config = config or _try_load_config()
            return parent._start_subgroup(range(size), config, device)  # noqa: SLF001
        return cls(
            rank,
            size,
            rendezvous.make_process_group_exchange(process_group),
            config=config,
            device=device,
        )

    def create_subgroup(
        self, ranks: Sequence[int], *, config: Config | None = None, device: object = None
    ) -> Self:
        """Return a group of `ranks`, numbered in that order. Only those ranks call this method.

        `config` and `device` default to this group's. On a ring, the other ranks relay for it.
        """
        members = _check_members(ranks, self.rank, self.size)
        device = self.device if device is None else device
        return self._start_subgroup(members, config or self.config, device)

    def _start_subgroup(
        self, members: Sequence[int], config: Config | None, device: object
    ) -> Self:
        rank, service = members.index(self.rank), self.subgroup_service
        name = service.make_unique_name(self.startup_result.group_id[:16], members)
        if parent_exchange := self._parent_exchange:
            service = parent_exchange.service
            members = [parent_exchange.subgroup.members[member] for member in members]
        with service.rendezvous(name, members, (config or self.config).timeout) as exchange:
            return type(self)(rank, len(members), exchange, config=config, device=device)

    def close(self) -> None:
        """Flush sent data to the peers, then free all resources. Not a collective call."""
        self._array_pool.clear()
        if hasattr(self, "subgroup_service"):  # It is absent if start-up fails.
            self.subgroup_service.stop()
        super().close()

    @contextmanager
    def nested_captures(self) -> Iterator[None]:
        """Under a CUDA graph capture, allow calls in the bodies of conditional nodes."""
        _core.set_nested_captures(self, True)
        try:
            yield
        finally:
            _core.set_nested_captures(self, False)

    def regroup(
        self, store: Any = None, size: int | None = None, *, least: int | None = None
    ) -> Self:
        """End this group and return its successor, with the same settings and device.

        By default the surviving ranks rendezvous over their control paths and are renumbered in
        their previous order. They need a quorum, so that at most one side of a partition continues;
        `least` replaces that rule with a minimum rank count. With a `store`, each survivor keeps
        its rank in a group of `size`, and new processes take the rest with `Group.from_store`.
        """
        if self._is_closed:
            raise ArgumentError("the group is closed, so it cannot regroup")
        if store is None and size is not None:
            raise ArgumentError(f"size={size!r} requires a store for the rendezvous with new ranks")
        if store is not None:
            _, size = _check_rank(self.rank, self.size if size is None else size)
        if least is not None and not (isinstance(least, Integral) and least >= 1):
            raise ArgumentError(f"least={least!r}: expected a positive number of ranks")
        _core.fail_group(self, f"rank {self.rank} has ended the group in order to regroup")
        try:
            regroup_exchange = RegroupExchange(
                self, self.startup_result.plan, self.rank, self.config.timeout
            )
            if size is None:
                return self._link_successor(self._regroup_survivors(regroup_exchange, least))
            regroup_exchange.check_not_excluded(uses_store=True)
            regroup_exchange.announce_successor(uses_store=True)
        finally:
            self.close()
        with rendezvous.StoreExchange(
            store, self.rank, size, self.config, self.startup_result.group_id
        ) as exchange:
            group = type(self)(self.rank, size, exchange, config=self.config, device=self.device)
        return self._link_successor(group)

    def _link_successor(self, successor: Self) -> Self:
        successor._latest = self._latest
        self._latest[0] = weakref.ref(successor)
        return successor

    def _regroup_survivors(self, regroup_exchange: RegroupExchange, min_size: int | None) -> Self:
        while True:
            regroup_exchange.check_may_continue(min_size)
            ranks = regroup_exchange.ranks
            with suppress(MembershipChangedError):
                if self._parent_exchange:
                    regroup_exchange(b"")  # Agrees on the members.
                    group = self._start_subgroup(ranks, self.config, self.device)
                else:
                    rank = ranks.index(self.rank)
                    group = type(self)(
                        rank, len(ranks), regroup_exchange, config=self.config, device=self.device
                    )
                group.former_ranks = ranks
                regroup_exchange.announce_successor(uses_store=False)
                return group

    # Called by name from the native methods, once, with the error that ended the group.
    def _report(self, error: AllrailError) -> None:
        self._log.with_fields(
            event="mismatch" if isinstance(error, MismatchError) else "peer_error",
            peer=error.peer,
            rail=error.rail,
            operation=error.operation,
            sequence=error.sequence,
        ).error(str(error))


def get_latest_group(group: Group) -> Group:
    """Return the last successor of `group`, or `group` if that no longer exists."""
    return group._latest[0]() or group  # noqa: SLF001


def get_group_by_handle(handle: int) -> Group:
    if not isinstance(group := MESHES_BY_HANDLE.get(handle), Group):
        raise ArgumentError("the group that this graph was compiled with no longer exists")
    return group


def _check_rank(rank: int, size: int) -> tuple[int, int]:
    with suppress(TypeError):
        if 0 <= operator.index(rank) < operator.index(size) <= _core.MAX_RANKS:
            return int(rank), int(size)
    raise ConfigError(
        f"rank {rank!r} of size {size!r}: a group has 1 to {_core.MAX_RANKS} ranks, numbered from 0"
    )


def _check_members(ranks: Sequence[int], rank: int, size: int) -> list[int]:
    with suppress(TypeError):
        members = [operator.index(member) for member in ranks]
        if rank in members and len(set(members) & set(range(size))) == len(members):
            return members
    raise ArgumentError(
        f"ranks={ranks!r}: expected distinct ranks below {size}, among them the calling rank {rank}"
    )


def _try_load_config() -> Config | None:
    """The ConfigError is raised again in the first bootstrap round, which reports it to peers."""
    try:
        return Config()
    except ConfigError as error:
        make_log(None).error(str(error))
        return None
