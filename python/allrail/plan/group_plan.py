"""The plan of a whole group: each pair's transport, rails, standby paths and control paths."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations

import msgspec

from allrail import _core
from allrail.discovery.table import Host
from allrail.errors import StartupError
from allrail.plan import explain
from allrail.plan.min_rails import (
    count_rails,
    format_tcp_advice,
    get_required_rail_count,
    make_missing_rails_error,
)
from allrail.plan.path import Path, PathResult
from allrail.plan.path_selector import PathSelector
from allrail.plan.topology import find_connected_components, format_ranks
from allrail.plan.unavailable import find_unavailable_rails

_MAX_PAIRS_IN_MESSAGE = 16
_PortId = tuple[str, int | None, str, int]


def choose_transport(a: Host, b: Host) -> str:
    allowed = set(a.transports) & set(b.transports)
    is_local = a.shares_network(b)
    if is_local and "shm" in allowed:
        return "shm"
    if "verbs" in allowed and ("tcp" not in allowed or (a.expects_verbs and b.expects_verbs)):
        return "verbs"
    if "tcp" in allowed:
        return "tcp"
    reason = "" if is_local else ", as they are on different hosts"
    raise StartupError(
        f"{a} allows {','.join(a.transports)} and {b} allows {','.join(b.transports)}, which leaves"
        f" no transport between them{reason}. Change ALLRAIL_TRANSPORT"
    )


class Plan:
    """For each of PHASES, probe `get_phase_paths` and call `record_results`. Then `finalize`."""

    PHASES = (0, 1)

    def __init__(
        self, hosts: Sequence[Host], departed_hosts: Sequence[Host] = (), relay_only_count: int = 0
    ) -> None:
        self.hosts = hosts
        # The remaining hosts are not members of the subgroup, and only relay for it.
        self.member_count = len(hosts) - relay_only_count
        # Ports cabled to a host that has left the group are not probed, which saves a timeout.
        self.departed_hosts = departed_hosts[-_core.MAX_RELAY_RANKS :]
        self._all_hosts = [*hosts, *self.departed_hosts]
        self.rails: dict[tuple[int, int], PathSelector] = {}
        self.standby: dict[tuple[int, int], PathSelector] = {}
        self.control: dict[tuple[int, int], PathSelector] = {}
        self.failed_in_self_test: set[Path] = set()
        for a, b in combinations(hosts, 2):
            self.rails[a.rank, b.rank] = selector = PathSelector((a, b), choose_transport(a, b))
            self.control[a.rank, b.rank] = PathSelector((a, b), "control", selector.purpose)
            if not selector.is_local and "tcp" in a.transports and "tcp" in b.transports:
                self.standby[a.rank, b.rank] = PathSelector((a, b), "standby", selector.purpose)
            for host in (a, b) if selector.purpose != "shm" else ():
                if problem := host.get_devices(selector.purpose).problem:
                    raise StartupError(f"{host}: {problem}{format_tcp_advice(selector)}")
        self.may_relay = 2 < len(hosts) <= _core.MAX_RELAY_RANKS and not all(
            selector.is_local for selector in self.rails.values()
        )

    def _list_selectors(self) -> list[PathSelector]:
        return [*self.rails.values(), *self.standby.values(), *self.control.values()]

    def get_phase_paths(self, phase: int) -> list[Path]:
        return [
            path
            for selector in self._list_selectors()
            if not self._can_skip_probe(selector, phase)
            for path in (
                selector.get_second_phase_paths(self._all_hosts)
                if phase
                else selector.get_first_phase_paths()
            )
        ]

    def _can_skip_probe(self, selector: PathSelector, phase: int) -> bool:
        """In a ring, a pair whose ports are cabled to other hosts is relayed without probing."""
        if not self.may_relay or not selector.is_cabled_elsewhere(self._all_hosts):
            return False
        selectors = self.control if selector.purpose == "control" else self.rails
        connected_pairs = (
            ranks
            for ranks, pair_selector in selectors.items()
            if (
                pair_selector.selected
                if phase
                else any(not path.is_routed for path in pair_selector.candidates)
            )
        )
        return len(find_connected_components(len(self.hosts), connected_pairs)) == 1

    def record_results(self, probe_results: Sequence[PathResult]) -> None:
        results_by_selector = defaultdict(list)
        for result in probe_results:
            results_by_selector[result.path.purpose, result.path.ranks].append(result)
        for (purpose, ranks), selector_results in results_by_selector.items():
            selectors = {"standby": self.standby, "control": self.control}.get(purpose, self.rails)
            selectors[ranks].record_results(selector_results)

    def get_rail_selectors(self, rank: int) -> dict[int, PathSelector]:
        """Return the rail selectors of `rank`, by peer."""
        peers = (host.rank for host in self.hosts if host.rank != rank)
        return {peer: self.rails[min(rank, peer), max(rank, peer)] for peer in peers}

    def get_links(self, rank: int) -> list[PathResult]:
        """Return the rails, then the standby paths, by peer. Pending ones have not `passed`."""
        selectors = (
            selector_by_ranks.get(ranks)
            for ranks in self.rails
            if rank in ranks
            for selector_by_ranks in (self.rails, self.standby)
        )
        return [result for selector in selectors if selector for result in selector.get_rails()]

    def is_standby(self, path: Path) -> bool:
        """TCP rails become standby paths if verbs rails may join, so that verbs takes over.

        They remain rails if there are too many, or if the fabric would prefer a relay to them.
        """
        selector, standby = self.rails[path.ranks], self.standby.get(path.ranks)
        if path.purpose != "tcp" or not standby:
            return path.purpose == "standby"
        purposes = [result.path.purpose for result in selector.get_rails()]
        return (
            "verbs" in purposes
            and purposes.count("tcp") + len(standby.selected) <= _core.MAX_STANDBY
            and not self.needs_relay()
        )

    def is_oversubscribed(self, rank: int) -> bool:
        """Whether the machine of `rank` has more ranks than CPUs that they may use."""
        colocated = [host for host in self.hosts if host.machine_id == self.hosts[rank].machine_id]
        return len(colocated) > len({cpu for host in colocated for cpu in host.cpus})

    def get_port_rates(self, path: Path) -> list[list[float]]:
        """Return, for each end of `path`, the rates of all ranks' verified rails on its port."""
        return [self._rates_by_port[port] for port in self._identify_ports(path)]

    @cached_property
    def _rates_by_port(self) -> dict[_PortId, list[float]]:
        rates = defaultdict(list)
        for selector in self.rails.values():
            for result in selector.selected if not selector.is_local else ():
                for port in self._identify_ports(result.path):
                    rates[port].append(result.bytes_per_second)
        return rates

    def _identify_ports(self, path: Path) -> Iterator[_PortId]:
        for endpoint in path.endpoints:
            host, device = self.hosts[endpoint.rank], endpoint.device
            # Containers share RDMA devices, but each has its own interface names.
            namespace = None if path.purpose == "verbs" else host.network_namespace
            yield host.machine_id, namespace, device.name, device.port

    def get_selected_paths(self) -> list[Path]:
        return [result.path for selector in self._list_selectors() for result in selector.selected]

    def get_pending_paths(self) -> list[Path]:
        return [result.path for selector in self.rails.values() for result in selector.pending]

    def compute_digest(self) -> bytes:
        paths = self.get_selected_paths() + self.get_pending_paths()
        return hashlib.sha256(msgspec.msgpack.encode(paths)).digest()

    def get_neighbours(self) -> list[list[int]]:
        """Return, for each rank, the peers to which it has a rail."""
        return [
            [
                peer
                for peer, selector in self.get_rail_selectors(host.rank).items()
                if selector.selected
            ]
            for host in self.hosts
        ]

    def needs_relay(self) -> bool:
        """Whether some pair has no direct path, or could lose it through one cable failure."""
        if not self.may_relay:
            return False
        if not all(pair.selected for pair in (*self.rails.values(), *self.control.values())):
            return True
        for host in self.hosts:
            device_sets = {
                frozenset(selector.get_used_devices(host.rank))
                for selector in self.get_rail_selectors(host.rank).values()
                if not selector.is_local
            }
            if len(device_sets) > 1:
                return True
        return False

    def is_uncabled(self, selector: PathSelector) -> bool:
        """Whether the pair has no rail only because its ports are cabled to other ranks."""
        return not selector.selected and all(
            any(
                endpoint.device in pair_selector.get_used_devices(endpoint.rank)
                for pair_selector in self.get_rail_selectors(endpoint.rank).values()
            )
            for result in selector.probe_results
            if not result.path.is_routed
            for endpoint in result.path.endpoints
        )

    def find_dropped_rails(self, selector: PathSelector) -> list[PathResult]:
        """Return the rails that failed the probe although they should work.

        Omits speculative TCP paths, such as those of a spare interface on an unrelated network.
        """
        return [
            result
            for result in explain.find_failed_rails(selector)
            if (selector.purpose == "verbs" or result.path in selector.get_first_phase_paths())
            and not self.is_uncabled(selector)
        ]

    def _add_pending_rails(self, selector: PathSelector) -> None:
        dropped = self.find_dropped_rails(selector)
        taken_paths = [result.path for result in (*selector.selected, *dropped)]
        may_pair_by_name = self._is_switched(selector)
        selector.unavailable = find_unavailable_rails(
            selector.hosts, selector.purpose, taken_paths, may_pair_by_name=may_pair_by_name
        )
        if selector.purpose == "tcp":
            selector.unavailable += find_unavailable_rails(
                selector.hosts, "verbs", [], may_pair_by_name=may_pair_by_name
            )
        # A rail that corrupts data only sometimes could pass a later probe.
        retried = [result for result in dropped if not result.has_corruption]
        free_count = _core.MAX_RAILS - len(selector.selected)
        selector.pending = [*retried, *selector.unavailable][:free_count]

    def _is_switched(self, selector: PathSelector) -> bool:
        """False if the pair's other ports may be cabled to third hosts, as in a ring."""
        host, peer = selector.hosts
        other_selectors = [
            other
            for rank, other in self.get_rail_selectors(host.rank).items()
            if not other.is_local and not self.hosts[rank].shares_network(peer)
        ]
        used_names = {device.name for device in selector.get_used_devices(host.rank)}
        return (
            not other_selectors
            or selector.purpose == "tcp"
            or any(
                device.name in used_names
                for other in other_selectors
                for device in other.get_used_devices(host.rank)
            )
        )

    def finalize(self, rank: int) -> None:
        """Add the pending rails. Raise, alike on every rank, if a pair has too few verified."""
        for selector in self.rails.values():
            if not selector.is_local:
                self._add_pending_rails(selector)
        for selectors in (self.rails, self.control):
            self._check_connectivity(selectors, rank)
            for selector in selectors.values():
                is_relayed = self.may_relay and not selector.is_local and not selector.selected
                if is_relayed or count_rails(selector) >= get_required_rail_count(selector):
                    continue
                preface = ""
                if len(self.hosts) > _core.MAX_RELAY_RANKS and not selector.selected:
                    preface = f"only groups of up to {_core.MAX_RELAY_RANKS} ranks support relaying"
                raise make_missing_rails_error(selector, rank, preface)

    def _check_connectivity(
        self, selectors: dict[tuple[int, int], PathSelector], rank: int
    ) -> None:
        edges = (pair for pair, selector in selectors.items() if selector.selected)
        components = find_connected_components(len(self.hosts), edges)
        if len(components) == 1 or len(self.hosts) == 2:
            return
        component_by_rank = {member: component for component in components for member in component}
        pairs = [(a, b) for a, b in selectors if component_by_rank[a] != component_by_rank[b]]
        pair_list = ", ".join(f"rank {a} and rank {b}" for a, b in pairs[:_MAX_PAIRS_IN_MESSAGE])
        preface = (
            f"the fabric is partitioned ({'; '.join(map(format_ranks, components))}), with no path"
            f" between {pair_list}{' and more' * (len(pairs) > _MAX_PAIRS_IN_MESSAGE)}"
        )
        # Report a pair whose cable failed in preference to one that has no cable.
        selector = min((selectors[pair] for pair in pairs), key=self.is_uncabled)
        raise make_missing_rails_error(selector, rank, preface)

    def record_self_test(self, failed_indices: Sequence[Sequence[int]]) -> None:
        """Takes each rank's failed indices into `get_links`. Raises if too few rails remain."""
        self.failed_in_self_test = {
            self.get_links(rank)[index].path
            for rank, indices in enumerate(failed_indices)
            for index in indices
        }
        for selector in self.rails.values():
            failed = [
                rail.path for rail in selector.selected if rail.path in self.failed_in_self_test
            ]
            rail_count = len(selector.selected) - len(failed)
            required_count = get_required_rail_count(selector)
            if failed and rail_count < required_count:
                raise StartupError(
                    f"the rail {failed[0]} failed during the self-test all-reduce, which leaves"
                    f" {rail_count} of the {required_count} required (ALLRAIL_MIN_RAILS)"
                )

    def list_excluded_devices(self, rank: int) -> Iterator[tuple[int, str, str]]:
        """Yield (peer, device, reason) for each device of `rank` that is no rail to that peer."""
        for peer, selector in self.get_rail_selectors(rank).items():
            reasons = explain.describe_excluded_devices(selector, side=int(rank > peer))
            for device, reason in reasons.items():
                yield peer, device, reason
