"""Injects seeded random network faults between namespaces while collectives run."""

import random
import time
from collections import Counter
from dataclasses import dataclass

from harness import load
from harness.network import Network

RAIL_COUNT = 3
FAULT_KINDS = [
    "silent loss",
    "one-way loss",
    "large packets lost",
    "reset",
    "link down",
    "address removed",
]


def inject_fault(network, kind, host, rail, host_count=2):
    """Inject a fault at `host`'s end of `rail`.

    Return a function that removes the fault, and whose result is truthy if the fault took effect.
    """
    interface, address = f"rail{rail}", f"198.18.{rail}.{host + 1}"
    if kind == "reset":
        aborted_count = network.reset_connections(host, address)
        return lambda: aborted_count
    if kind in ("silent loss", "one-way loss", "large packets lost"):
        affected_hosts = range(host_count) if kind == "silent loss" else [host]
        match = "meta length gt 1000" if kind == "large packets lost" else ""
        for affected_host in affected_hosts:
            network.drop_packets(affected_host, interface, match)
        return lambda: sum(
            [network.stop_dropping(affected_host, interface) for affected_host in affected_hosts]
        )
    inject_command, remove_command = {
        "link down": (f"ip link set {interface} down", f"ip link set {interface} up"),
        "address removed": (
            f"ip addr del {address}/24 dev {interface}",
            f"ip addr add {address}/24 dev {interface}",
        ),
    }[kind]
    network.run_shell(host, inject_command)
    return lambda: network.run_shell(host, remove_command) == ""


@dataclass
class ChaosReport:
    fault_counts: Counter  # By kind. Counts only faults that took effect on a rail that was up.
    collective_count: int
    failover_count: int
    max_call_seconds: float


def _get_up_flags(ctx, prefix):
    return [
        link["state"] == "up"
        for link in ctx.group.stats()["links"]
        if link["rail"].startswith(prefix)
    ]


def run_random_faults(size, fault_count, collective_count, seed):
    """Run until both `fault_count` and `collective_count` are reached. Raises on any error."""
    rng = random.Random(seed)
    fault_counts, active_faults = Counter(), {}
    with Network() as network:
        ranks = network.add_rails(RAIL_COUNT, host_count=size).spawn_ranks(range(size))
        ranks.run(lambda ctx: ctx.start_group(transport="tcp").close())
        initial_resources = ranks.run(lambda ctx: load.count_resources())
        ranks.start_group(transport="tcp", peer_timeout=30)
        ranks.run(load.start_collectives, load.SIZES + (3, 100, 1024) * 30)

        def remove_faults(rails):
            for rail in list(rails):
                kind, remove_fault, was_up = active_faults.pop(rail)
                fault_counts[kind] += bool(remove_fault()) and was_up

        while fault_counts.total() < fault_count:
            # Faults may overlap, hit a rail that is reconnecting, or take down all rails at once.
            for _ in range(3 * RAIL_COUNT):
                host, rail = rng.randrange(size), rng.randrange(RAIL_COUNT)
                kind = rng.choice(FAULT_KINDS)
                remove_faults({rail} & active_faults.keys())
                was_up = any(ranks.run(_get_up_flags, f"rail{rail}", on=[host])[0])
                active_faults[rail] = kind, inject_fault(network, kind, host, rail, size), was_up
                time.sleep(rng.uniform(0.02, 0.1))
                if len(active_faults) == RAIL_COUNT or rng.random() < 0.6:
                    remove_faults(active_faults)
                    ranks.run(load.wait_for_progress)
            remove_faults(active_faults)
            ranks.run(lambda ctx: ctx.wait_until(lambda: all(_get_up_flags(ctx, "")), 90))
            # Otherwise the rails would be disabled as flapping, and faults would not hit them.
            time.sleep(1)
        while ranks.get_stats()[0]["collectives"] < collective_count:
            ranks.run(load.wait_for_progress)
        ranks.run(load.stop_collectives)
        stats = ranks.get_stats()[0]
        max_call_seconds = max(ranks.run(lambda ctx: ctx.load.max_call_seconds))
        ranks.run(lambda ctx: ctx.group.close())
        assert ranks.run(lambda ctx: load.count_resources()) == initial_resources
    return ChaosReport(
        fault_counts,
        stats["collectives"],
        sum(link["failovers"] for link in stats["links"]),
        max_call_seconds,
    )
