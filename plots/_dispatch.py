"""A model of how an MI300X runs a grid of attention workgroups. Time is counted in tiles."""

import heapq
import random
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

UNITS = 38  # compute units of an XCD, each of which holds two workgroups
L2_TILES = (4 << 20) // (2 * 128 * 128 * 2)  # K and V, at d = 128 in 16 bits

ALONE = 0.65  # a tile's time in a workgroup with a unit to itself, in the timing model at d = 64

# Assumed.
OVERHEAD = 1  # a workgroup's prologue and epilogue
JITTER = 0.03  # of a workgroup's pace. Without any, all would stay in step and flatter the cache.

Walk = Sequence[Hashable]  # the tiles that a workgroup reads, in order


class Outcome(NamedTuple):
    balance: float  # the mean load of an XCD over the greatest
    makespan: float  # over a bound that no order can beat
    l2_hits: float


def dispatch(walks: Sequence[Walk], xcds: int = 8) -> Outcome:
    """Workgroup i goes to XCD i % xcds, which starts its own in order as room comes free."""
    queues = [walks[xcd::xcds] for xcd in range(xcds)]
    loads = [sum(len(walk) + OVERHEAD for walk in queue) for queue in queues]
    ends, hits = zip(*map(_run_xcd, queues), strict=True)
    bound = max(sum(loads) / (xcds * UNITS * 2), ALONE * (max(map(len, walks)) + OVERHEAD))
    return Outcome(
        sum(loads) / xcds / max(loads), max(ends) / bound, sum(hits) / sum(map(len, walks))
    )


def _run_xcd(queue: Sequence[Walk]) -> tuple[float, int]:
    """When the last workgroup ends, and how many tiles were found in an LRU cache."""
    noise, waiting = random.Random(0), iter(queue)
    cache: OrderedDict[Hashable, None] = OrderedDict()
    # Slots s and s + UNITS share a unit.
    running: dict[int, tuple[Iterator[Hashable], float]] = {}
    events = [(slot * 1e-6, slot) for slot in range(2 * UNITS)]
    now, hits = 0.0, 0
    while events:
        now, slot = heapq.heappop(events)
        if slot in running and (tile := next(running[slot][0], None)) is not None:
            work, hits = 1, hits + (tile in cache)
            cache[tile] = None
            cache.move_to_end(tile)
            if len(cache) > L2_TILES:
                cache.popitem(last=False)
        elif (walk := next(waiting, None)) is not None:
            work, running[slot] = OVERHEAD, (iter(walk), noise.gauss(1, JITTER))
        else:
            running.pop(slot, None)
            continue
        shared = (slot + UNITS) % (2 * UNITS) in running
        heapq.heappush(events, (now + work * running[slot][1] * (1 if shared else ALONE), slot))
    return now, hits
