"""Which heads each rank computes."""

import heapq
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

_WORTH_SPLITTING = 1.05  # splitting a KV group sends its K and V more than once


class Assignment(NamedTuple):
    """For each rank, its query heads, and a KV head for every `len(q) // len(kv)` of them."""

    q: list[list[int]]
    kv: list[list[int]]


class Balance:
    """What the heads of a model's layer cost. Measuring makes the host wait, so it is kept."""

    def __init__(self) -> None:
        self._costs: dict[Hashable, Sequence[float]] = {}

    def costs(self, kind: Hashable, measure: Callable[[], Sequence[float]]) -> Sequence[float]:
        """Those of the first call of this kind, which must be the same on every rank."""
        if kind not in self._costs:
            self._costs[kind] = measure()
        return self._costs[kind]

    def forget(self) -> None:
        self._costs.clear()


def assign(costs: Sequence[float], group: int, ranks: int, whole_groups: bool) -> Assignment:
    """Deal out the largest bundles of a KV group's query heads that balance the ranks well."""
    sizes = [group] if whole_groups else [n for n in range(group, 0, -1) if group % n == 0]
    deals = {
        size: _deal([sum(costs[h : h + size]) for h in range(0, len(costs), size)], ranks)
        for size in sizes
    }
    best = min(load for load, _ in deals.values())
    size = next(size for size in sizes if deals[size][0] <= _WORTH_SPLITTING * best)
    hands = deals[size][1]
    return Assignment(
        [[bundle * size + i for bundle in hand for i in range(size)] for hand in hands],
        [[bundle * size // group for bundle in hand] for hand in hands],
    )


def _deal(costs: Sequence[float], ranks: int) -> tuple[float, list[list[int]]]:
    """The largest load, and each rank's items: costliest first, each to the least loaded rank."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, 0, rank) for rank in range(ranks)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, count, rank = loads[0]
        hands[rank].append(item)
        heapq.heapreplace(loads, (load + costs[item], count + 1, rank))
    if len(set(costs)) == 1:  # neighbours move in one copy
        items = iter(range(len(costs)))
        hands = [[next(items) for _ in hand] for hand in hands]
    return max(loads)[0], [sorted(hand) for hand in hands]
