"""Connects and probes a set of paths concurrently, in three bootstrap rounds."""

import errno
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from allrail import _core
from allrail.config import Config
from allrail.errors import StartupError
from allrail.plan.path import EndpointResult, Path, PathResult
from allrail.startup.arena import Arena
from allrail.startup.bootstrap import Bootstrap
from allrail.startup.path_connector import (
    ConnectInfo,
    ControlConnector,
    PathConnector,
    SocketConnector,
    VerbsConnector,
)

_CONNECTOR_TYPES: dict[str, type[PathConnector]] = {
    "verbs": VerbsConnector,
    "control": ControlConnector,
}


def make_connector(
    path: Path, path_index: int, rank: int, secret: bytes, arena: Arena, config: Config
) -> PathConnector:
    """Both ends must pass the same `path_index`, which is unique among the users of `secret`."""
    path_secret = hashlib.blake2s(str(path_index).encode(), key=secret).digest()
    connector_type = _CONNECTOR_TYPES.get(path.purpose, SocketConnector)
    return connector_type(path, rank, path_secret, arena, config)


def _get_measurement_delay(path: Path) -> float | None:
    """A standby path may share a rail's cable, so it is measured after the rails."""
    if path.is_local:
        return None
    return 0.05 if path.purpose == "standby" else 0.0


@contextmanager
def _record_path_error(connector: PathConnector) -> Iterator[None]:
    """Record an OSError as a failure of this path, unless a resource of the host is exhausted."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise StartupError(f"{error.strerror}. Raise the limit with `ulimit -n`") from None
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"{error.strerror}. Widen ALLRAIL_PORT_RANGE") from None
        connector.error = error.strerror or str(error)


class ProbePhase:
    def __init__(
        self, paths: list[Path], bootstrap: Bootstrap, secret: bytes, arena: Arena, config: Config
    ) -> None:
        self._paths = paths
        self._bootstrap = bootstrap
        self._arena = arena
        self._native_connector = _core.Connector()
        # This rank's endpoints, by path index.
        self.connectors: dict[int, PathConnector] = {
            index: make_connector(path, index, bootstrap.rank, secret, arena, config)
            for index, path in enumerate(paths)
            if bootstrap.rank in path.ranks
        }

    def run(self) -> list[PathResult]:
        try:
            connect_infos = self._bootstrap.gather_results(
                self._prepare_endpoints, dict[int, ConnectInfo]
            )
            errors = self._bootstrap.gather_results(
                lambda: self._connect_paths(connect_infos), dict[int, str]
            )
        finally:
            del self._native_connector  # A traceback must not keep its listeners open.
        endpoint_results = self._bootstrap.gather_results(
            lambda: self._probe_paths(errors), dict[int, EndpointResult]
        )
        return [
            PathResult(
                path,
                (endpoint_results[path.ranks[0]][index], endpoint_results[path.ranks[1]][index]),
            )
            for index, path in enumerate(self._paths)
        ]

    def _prepare_endpoints(self) -> dict[int, ConnectInfo]:
        connect_infos = {}
        for index, connector in self.connectors.items():
            with _record_path_error(connector):
                connect_infos[index] = connector.prepare_endpoint(self._native_connector)
            if connector.error:
                connect_infos[index] = ConnectInfo(error=connector.error)
        return connect_infos

    def _connect_paths(self, connect_infos: list[dict[int, ConnectInfo]]) -> dict[int, str]:
        pending = {
            connector: connect_info
            for index, connector in self.connectors.items()
            if not connector.error
            and not (connect_info := connect_infos[connector.remote.rank][index]).error
        }
        socket_connectors = [
            connector for connector in pending if isinstance(connector, SocketConnector)
        ]

        def run_step(
            connector: PathConnector, step: Callable[..., None], *arguments: object
        ) -> None:
            if not connector.error:
                with _record_path_error(connector):
                    step(*arguments)

        with ThreadPoolExecutor(max_workers=_core.MAX_RANKS) as pool:
            futures = [
                pool.submit(
                    run_step,
                    connector,
                    connector.begin_connect,
                    self._native_connector,
                    connect_info,
                )
                for connector, connect_info in pending.items()
                if isinstance(connector, VerbsConnector)
            ]
            for connector in socket_connectors:
                run_step(
                    connector, connector.begin_connect, self._native_connector, pending[connector]
                )
            self._native_connector.connect_all()
            for future in futures:
                future.result()
        for connector in socket_connectors:
            run_step(connector, connector.finish_connect, self._native_connector)
        for connector in socket_connectors:
            if connector.path.purpose == "shm":
                run_step(connector, connector.map_peer_memory)
        return {index: connector.error for index, connector in self.connectors.items()}

    def _probe_paths(self, errors: list[dict[int, str]]) -> dict[int, EndpointResult]:
        connected_paths = {
            index: connector
            for index, connector in self.connectors.items()
            if connector.link and not connector.error and not errors[connector.remote.rank][index]
        }
        path_counts = Counter(connector.remote.rank for connector in connected_paths.values())
        next_slice_index: Counter[int] = Counter()
        tasks = []
        for connector in connected_paths.values():
            assert connector.link
            peer = connector.remote.rank
            send_seed, receive_seed = (
                int.from_bytes(connector.derive_secret("probe", endpoint.rank)[:8])
                for endpoint in (connector.local, connector.remote)
            )
            buffers = self._arena.get_recv_buffer(peer), self._arena.get_send_buffer(peer)
            tasks.append(
                _core.ProbeTask(
                    connector.link,
                    *buffers,
                    next_slice_index[peer],
                    path_counts[peer],
                    send_seed,
                    receive_seed,
                    connector.timeout,
                    _get_measurement_delay(connector.path),
                )
            )
            next_slice_index[peer] += 1
        endpoint_results = {
            index: EndpointResult(connector.error) for index, connector in self.connectors.items()
        }
        for index, probe_result in zip(connected_paths, _core.run_probes(tasks), strict=True):
            endpoint_results[index] = EndpointResult(
                small_write_received=probe_result.small_arrived,
                large_write_received=probe_result.large_arrived,
                is_data_intact=probe_result.intact,
                is_finished=probe_result.finished,
                fault=probe_result.fault,
                bytes_per_second=probe_result.bytes_per_second,
                round_trip_seconds=probe_result.round_trip,
            )
        tasks.clear()  # The tasks hold references to the arena.
        return endpoint_results
