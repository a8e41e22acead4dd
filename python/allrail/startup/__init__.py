"""Group start-up: discover devices, plan paths, then connect, probe and self-test each rail."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass

from allrail import _core
from allrail.config import Config
from allrail.discovery.affinity import select_proxy_cpus
from allrail.discovery.table import Host
from allrail.errors import StartupError
from allrail.plan.cost_model import Costs, find_max_rail_rate
from allrail.plan.group_plan import Plan
from allrail.plan.path import Path
from allrail.startup import gpu_direct
from allrail.startup.arena import Arena
from allrail.startup.bootstrap import Bootstrap
from allrail.startup.calibration import calibrate_schedule
from allrail.startup.compression import configure_compression
from allrail.startup.hello import exchange_hellos
from allrail.startup.path_connector import ControlConnector, PathConnector
from allrail.startup.probe_phase import ProbePhase, make_connector
from allrail.startup.self_test import run_self_test


@dataclass(frozen=True)
class StartupResult:
    config: Config
    device: str
    plan: Plan
    gid_indices: "dict[Path, _core.Counter]"
    arena_bytes: int
    group_id: str  # Equal on all ranks, and not secret.
    costs: Costs | None  # Equal on all ranks. None if nothing was measured.


def start_mesh(
    mesh: _core.NativeMesh,
    bootstrap: Bootstrap,
    given_config: Config | None,
    device: object,
    bulk_key: bytes | None,
    departed_hosts: list[Host],
    relay_only_count: int,
) -> StartupResult:
    """Start `mesh`, and its collectives if it is a group, or raise on every rank.

    With `bulk_key`, the arena has the bulk transfer layout and the secret depends on that key.
    The last `relay_only_count` ranks of `bootstrap` only forward the other ranks' writes.
    """
    rank = bootstrap.rank
    config, gpu, hosts, any_gpu, secret = exchange_hellos(bootstrap, given_config, device, bulk_key)
    plan = Plan(hosts, departed_hosts, relay_only_count)

    with ExitStack() as cleanup:
        arena = Arena(plan, rank, gpu, any_gpu=any_gpu, is_bulk=bulk_key is not None)
        cleanup.callback(arena.release)
        arena_sizes = bootstrap.gather_results(arena.allocate, int)
        connectors: dict[Path, PathConnector] = {}
        for phase_index in Plan.PHASES:
            if not (paths := plan.get_phase_paths(phase_index)):
                continue
            phase_secret = hashlib.blake2s(bytes([phase_index]), key=secret).digest()
            phase = ProbePhase(paths, bootstrap, phase_secret, arena, config)
            for connector in phase.connectors.values():
                cleanup.callback(connector.close)
            plan.record_results(phase.run())
            selected_paths = set(plan.get_selected_paths())
            for connector in phase.connectors.values():
                if connector.path in selected_paths:
                    connectors[connector.path] = connector
                else:
                    connector.close()  # Prevents a delayed write from reaching the arena.
        plan.finalize(rank)
        arena.layout.adapt_to_rate(find_max_rail_rate(plan))

        def start_native_mesh() -> bytes:
            pending_secret = hashlib.blake2s(b"pending", key=secret).digest()
            for index, path in enumerate(plan.get_pending_paths()):
                if rank in path.ranks:
                    connector = make_connector(path, index, rank, pending_secret, arena, config)
                    cleanup.callback(connector.close)
                    connector.make_unconnected_link()
                    connectors[path] = connector
            gpu_send_buffer = gpu_direct.create_send_buffer(arena, connectors.values(), config)
            _start_fabric(mesh, plan, rank, config, arena, connectors)
            if gpu_send_buffer:
                _core.attach_gpu_send_buffer(mesh, gpu_send_buffer)
            if isinstance(mesh, _core.NativeGroup):
                _core.start_collectives(mesh, config.timeout)
                if gpu:
                    _core.attach_gpu(mesh, gpu, cpus=_find_proxy_cpus(plan, rank))
            return plan.compute_digest()

        digests = bootstrap.gather_results(start_native_mesh, bytes)
        if len(set(zip(digests, arena_sizes, strict=True))) != 1:
            raise StartupError(
                "the ranks computed different plans. Install the same allrail version on every host"
            )

    plan.record_self_test(
        bootstrap.gather_results(
            lambda: run_self_test(mesh, plan, rank, arena.layout, gpu), list[int]
        )
    )
    costs = None
    if isinstance(mesh, _core.NativeGroup) and not relay_only_count:
        costs = calibrate_schedule(mesh, plan, bootstrap, gpu)
        configure_compression(mesh, plan, bootstrap, config)
    _core.end_self_test(mesh)
    gid_indices = {
        path: connector.gid_index for path, connector in connectors.items() if connector.gid_index
    }
    return StartupResult(
        config,
        f"cuda:{gpu.index}" if gpu else "cpu",
        plan,
        gid_indices,
        arena.layout.arena_size,
        hashlib.blake2s(b"group id", key=secret).hexdigest(),
        costs,
    )


def _find_proxy_cpus(plan: Plan, rank: int) -> list[int]:
    device_names = {
        device.name
        for selector in plan.get_rail_selectors(rank).values()
        for device in selector.get_used_devices(rank)
    }
    return select_proxy_cpus(device_names, plan.hosts[rank].cpus)


def _start_fabric(
    mesh: _core.NativeMesh,
    plan: Plan,
    rank: int,
    config: Config,
    arena: Arena,
    connectors: dict[Path, PathConnector],
) -> None:
    peers: list[_core.PeerArguments] = [([], []) for _ in plan.hosts]
    listeners = []
    for result in plan.get_links(rank):
        connector = connectors[result.path]
        assert connector.link
        rail = (
            connector.link,
            connector.local.device.label,
            str(result.path),
            result.bytes_per_second if result.passed else 0,
            plan.is_standby(result.path),
        )
        peers[connector.remote.rank][0].append(rail)
    for connector in connectors.values():
        if isinstance(connector, ControlConnector):
            peers[connector.remote.rank][1].append(connector.detach_control_path())
            if connector.listener:
                listeners.append(connector.listener.detach())
    options = _core.FabricOptions(rank, config.peer_timeout, plan.is_oversubscribed(rank))
    neighbour_masks = (
        [sum(1 << peer for peer in neighbours) for neighbours in plan.get_neighbours()]
        if plan.needs_relay()
        else []
    )
    _core.start_mesh(mesh, options, arena.layout, arena.memory, peers, listeners, neighbour_masks)
