"""Connectivity of ranks, and conversions of rank sets."""

from collections.abc import Iterable


def find_connected_components(size: int, pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the components of the graph whose edges are `pairs`, ordered by lowest rank."""
    component_by_rank = {rank: [rank] for rank in range(size)}
    for a, b in pairs:
        if component_by_rank[a] is not component_by_rank[b]:
            merged = sorted(component_by_rank[a] + component_by_rank[b])
            component_by_rank |= dict.fromkeys(merged, merged)
    return [component for rank, component in component_by_rank.items() if component[0] == rank]


def format_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def mask_to_ranks(mask: int) -> list[int]:
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]
