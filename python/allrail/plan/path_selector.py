"""Selects the paths to probe, and then to use, between two ranks.

The first phase pairs devices by subnet, or in order if no subnet is shared. The second probes every
pair of unused devices, which finds crossed cables and routed rails, and retries failed rails once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from allrail import _core
from allrail.discovery.table import Address, Device, Host
from allrail.plan.addresses import find_best_match, find_duplicate_ips
from allrail.plan.path import Endpoint, Path, PathResult

_MAX_PATHS_PER_PHASE = 64  # Concurrent probes share a receive buffer, and each needs several MTUs.
MIN_FRACTION_OF_BEST = 1 / 3  # A rail is slow below this fraction of the pair's best rate.
_LOCAL_DEVICES = {
    "shm": Device("shm", (Address("", 0),)),
    "control": Device("unix", (Address("", 0),)),
    "tcp": Device("lo", (Address("127.0.0.1", 8),)),
}


def select_disjoint_paths(paths: Sequence[Path]) -> list[Path]:
    """Return a maximum set of paths that share no device, preferring earlier paths."""
    path_by_second_device: dict[str, Path] = {}

    def find_augmenting_path(first: str, visited: set[str]) -> bool:
        device_paths = [path for path in paths if path.endpoints[0].device.label == first]
        for path in sorted(
            device_paths, key=lambda path: path.endpoints[1].device.label in path_by_second_device
        ):
            second = path.endpoints[1].device.label
            if second not in visited:
                visited.add(second)
                if second not in path_by_second_device or find_augmenting_path(
                    path_by_second_device[second].endpoints[0].device.label, visited
                ):
                    path_by_second_device[second] = path
                    return True
        return False

    for first in dict.fromkeys(path.endpoints[0].device.label for path in paths):
        find_augmenting_path(first, set())
    return [path for path in paths if path in path_by_second_device.values()]


@dataclass
class PathSelector:
    """Selects the rails, the standby paths or the control paths of one pair of ranks."""

    hosts: tuple[Host, Host]
    purpose: str
    rail_transport: str = ""  # For standby and control paths: the transport of the pair's rails.
    probe_results: list[PathResult] = field(default_factory=list)
    selected: list[PathResult] = field(default_factory=list)  # Verified, fastest first.
    # Rails that could not be probed, because a device is down or absent.
    unavailable: list[PathResult] = field(default_factory=list)
    # Failed or unavailable rails that start down, and join once they pass a probe.
    pending: list[PathResult] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.is_local = self.hosts[0].shares_network(self.hosts[1])
        self.candidates = self._list_candidates()
        if self.purpose == "standby" and self.rail_transport == "tcp":
            self.candidates = [
                path for path in self.candidates if not self._shares_rail_addresses(path)
            ]

    def get_first_phase_paths(self) -> list[Path]:
        direct = [path for path in self.candidates if not path.is_routed]
        paths = select_disjoint_paths(direct or self.candidates)
        if self.rail_transport:
            return sorted(paths, key=self._shares_rail_addresses)[: _core.MAX_STANDBY]
        return paths[:_MAX_PATHS_PER_PHASE]

    def get_second_phase_paths(self, all_hosts: Sequence[Host]) -> list[Path]:
        if len(self.selected) == _core.MAX_RAILS:
            return []
        paths = [path for path in self.candidates if self.has_unused_devices(path)]
        if self.rail_transport and (self.selected or self.purpose == "standby"):
            # The path is optional, so a retry is not worth a second timeout.
            paths = [
                path for path in paths if all(result.path != path for result in self.probe_results)
            ]
        if any(not result.path.is_routed for result in self.selected):
            # In a triangle, a spare device that shares a subnet with a third host is cabled there.
            paths = [
                path
                for path in paths
                if not (path.is_routed and self._shares_subnet_with_third_host(path, all_hosts))
            ]
        paths = paths[:_MAX_PATHS_PER_PHASE]
        if not self.selected and self.purpose != "verbs" and not self.is_local:
            # As a last resort, also probe each path with the route that the kernel selects.
            paths = paths[: _MAX_PATHS_PER_PHASE // 2]
            paths += [replace(path, is_pinned=False) for path in paths]
        return paths

    def record_results(self, probe_results: list[PathResult]) -> None:
        self.probe_results += probe_results
        passed_results = {result.path: result for result in probe_results if result.passed}
        # Unpinned paths may all use the same physical link, so they count as one rail.
        new_paths = (
            select_disjoint_paths([path for path in passed_results if path.is_pinned])
            or list(passed_results)[:1]
        )
        self.selected += [passed_results[path] for path in new_paths]
        self.selected.sort(key=lambda result: -result.bytes_per_second)
        retained = self._limit_selected()
        self.selected = [result for result in self.selected if result in retained]

    def get_rails(self) -> list[PathResult]:
        """Return the verified and pending rails, in the order in which the fabric prefers them."""
        return sorted(
            [*self.selected, *self.pending], key=lambda result: result.path.purpose != "verbs"
        )

    def get_used_devices(self, rank: int) -> list[Device]:
        return [result.path.get_endpoints_from(rank)[0].device for result in self.selected]

    def is_cabled_elsewhere(self, all_hosts: Sequence[Host]) -> bool:
        return all(
            path.is_routed and self._shares_subnet_with_third_host(path, all_hosts)
            for path in self.candidates
        )

    def has_unused_devices(self, path: Path) -> bool:
        return not any(
            used_endpoint.device == endpoint.device
            for result in self.selected
            for used_endpoint, endpoint in zip(result.path.endpoints, path.endpoints, strict=True)
        )

    def _make_path(
        self, devices: tuple[Device, Device], addresses: tuple[Address, Address], *, is_routed: bool
    ) -> Path:
        first, second = (
            Endpoint(host.rank, host.name, device, address)
            for host, device, address in zip(self.hosts, devices, addresses, strict=True)
        )
        return Path(
            self.purpose,
            (first, second),
            self.is_local,
            is_routed,
            is_pinned=self.purpose == "verbs" or not self.is_local,
        )

    def _list_candidates(self) -> list[Path]:
        """Return a path for each device pair with compatible addresses, best first."""
        if self.is_local and (device := _LOCAL_DEVICES.get(self.purpose)):
            return [self._make_path((device, device), (device.addresses[0],) * 2, is_routed=False)]
        a, b = self.hosts
        duplicate_ips = find_duplicate_ips(a, b, self.purpose)
        matches = [
            (match, first, second)
            for first in a.get_devices(self.purpose).usable
            for second in b.get_devices(self.purpose).usable
            if (match := find_best_match(first, second, (a.gid_hint, b.gid_hint), duplicate_ips))
        ]
        matches.sort(
            key=lambda entry: (
                not entry[0].is_same_subnet,
                entry[0].reachability,
                entry[1].label != entry[2].label,
            )
        )
        return [
            self._make_path((first, second), match.addresses, is_routed=not match.is_same_subnet)
            for match, first, second in matches
        ]

    def _shares_subnet_with_third_host(self, path: Path, all_hosts: Sequence[Host]) -> bool:
        return any(
            (match := find_best_match(endpoint.device, device, (None, None), set()))
            and match.is_same_subnet
            for host in all_hosts
            if not any(host.shares_network(pair_host) for pair_host in self.hosts)
            for device in host.get_devices(self.purpose).usable
            for endpoint in path.endpoints
        )

    def _limit_selected(self) -> list[PathResult]:
        if self.rail_transport:
            # Prefer paths that share no cable with a rail.
            ranked = sorted(
                self.selected, key=lambda result: self._shares_rail_addresses(result.path)
            )
            return ranked[: _core.MAX_STANDBY]

        def get_sort_key(result: PathResult) -> tuple[bool, bool, float]:
            # One thread probes all rails at once, which hides small differences between ports.
            devices = [endpoint.device for endpoint in result.path.endpoints]
            return (
                result.bytes_per_second < self.selected[0].bytes_per_second * MIN_FRACTION_OF_BEST,
                any(device.is_management for device in devices),
                -min(device.gigabits for device in devices),
            )

        return sorted(self.selected, key=get_sort_key)[: _core.MAX_RAILS]

    def _shares_rail_addresses(self, path: Path) -> bool:
        return all(
            any(
                address.ip == endpoint.address.ip
                for device in host.get_devices(self.rail_transport).usable
                for address in device.addresses
            )
            for host, endpoint in zip(self.hosts, path.endpoints, strict=True)
        )


def get_filter_variable(purpose: str) -> str:
    return "ALLRAIL_HCA" if purpose == "verbs" else "ALLRAIL_IFNAME"
