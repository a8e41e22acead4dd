"""Builds `stats()["links"]` from the start-up result and the native counters."""

from typing import Any

from allrail.plan.topology import mask_to_ranks
from allrail.startup import StartupResult

_FIELDS = (
    "peer",
    "rail",
    "transport",
    "state",
    "bytes_sent",
    "failovers",
    "address",
    "gid_index",
    "mtu",
    "peer_rail",
    "peer_address",
    "probed_bytes_per_second",
    "via",
)


def make_link_stats(**values: Any) -> dict[str, Any]:
    """Fields that are not given are None."""
    return dict.fromkeys(_FIELDS) | values


def _has_joined(state: str, bytes_sent: int, failovers: int) -> bool:
    return state != "down" or bytes_sent > 0 or failovers > 0


def get_excluded_devices(
    startup_result: StartupResult, rank: int, counters: list[tuple[str, int, int]]
) -> list[dict[str, Any]]:
    """Build `stats()["left_out"]`. A pending rail's device is listed until the rail joins."""
    plan = startup_result.plan
    joined = set()
    for result, rail_counters in zip(plan.get_links(rank), counters, strict=True):
        if not result.passed and _has_joined(*rail_counters):
            local, remote = result.path.get_endpoints_from(rank)
            joined.add((remote.rank, local.device.label))
    return [
        {"peer": peer, "rail": device, "reason": reason}
        for peer, device, reason in plan.list_excluded_devices(rank)
        if (peer, device) not in joined
    ]


def get_rail_stats(
    startup_result: StartupResult, rank: int, counters: list[tuple[str, int, int]]
) -> list[dict[str, Any]]:
    links = []
    for result, (state, bytes_sent, failovers) in zip(
        startup_result.plan.get_links(rank), counters, strict=True
    ):
        is_verified = result.passed or _has_joined(state, bytes_sent, failovers)
        gid_index = startup_result.gid_indices.get(result.path) if is_verified else None
        local, remote = result.path.get_endpoints_from(rank)
        links.append(
            make_link_stats(
                peer=remote.rank,
                rail=local.device.label,
                transport=result.path.transport,
                state=state,
                bytes_sent=bytes_sent,
                failovers=failovers,
                address=local.address.ip or None,
                gid_index=gid_index.get() if gid_index else None,
                mtu=result.path.mtu or None,
                peer_rail=remote.device.label,
                peer_address=remote.address.ip or None,
                probed_bytes_per_second=(result.passed and round(result.bytes_per_second)) or None,
            )
        )
    return links


def get_relay_stats(
    startup_result: StartupResult, rank: int, counters: list[tuple[int, str, int, int]]
) -> list[dict[str, Any]]:
    """The relay to a peer that has direct rails is listed only after it has been used."""
    selectors = startup_result.plan.get_rail_selectors(rank)
    return [
        make_link_stats(
            peer=peer,
            rail="relay",
            transport=selectors[peer].purpose,
            state=state,
            bytes_sent=bytes_sent,
            failovers=0,
            via=mask_to_ranks(first_hop_mask),
        )
        for peer, state, bytes_sent, first_hop_mask in counters
        if state == "up" or bytes_sent or not selectors[peer].selected
    ]
