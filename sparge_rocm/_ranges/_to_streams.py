"""Loop K, or sparse load: slices as one stream of keys for each group of queries."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from sparge_rocm._call import count_blocks
from sparge_rocm._ranges._slices import Slices, cut, expand, grid, order, reach
from sparge_rocm._streams import Streams

_SIZES = (128, 64, 32, 16, 4, 1)  # queries in a group
_STEP_ROWS, _STEP_KEYS = 128, 64
# The time of a step, forward and backward, in the unit of `TILE_COSTS`.
_COST_OF_KEYS, _COST_OF_ROWS = 0.42, 0.45
_RUNS = (64, 8, 1)  # few, since each compiles its own kernels
_PADDING = 1 / 16  # of a stream, that a longer run may add


class Grouping(NamedTuple):
    """A division of the queries into groups of at most `queries`."""

    slices: Slices
    edges: torch.Tensor
    queries: int
    steps: int

    @classmethod
    def best(cls, slices: Slices) -> "Grouping":
        """The heads are not known yet, so it has to do well both with and without packing."""
        options = (cls(slices, *x, _steps(slices, x[0])) for x in _divisions(slices))
        return min(options, key=lambda option: option.cost(1) * option.cost(16))

    def cost(self, packed: int) -> float:
        """For one query head, when `packed` of them share each gather."""
        rows = self.queries * packed
        step = _COST_OF_KEYS * count_blocks(rows, _STEP_ROWS) + _COST_OF_ROWS * rows / _STEP_ROWS
        return self.steps * step / packed

    def lower(self) -> Streams:
        edges = self.edges
        strips, groups = cut(self.slices, edges)
        widths = strips.widths
        run = next(x for x in _RUNS if (-widths % x).sum() <= _PADDING * widths.sum())
        start, stop = strips.shared_keys
        counts = ((stop - start) // run).clamp(min=0) * (strips.heights == edges.diff()[groups])
        rest = strips.without_keys(start, start + counts * run)

        # A stream has two sections: its full runs, and then those that have a record.
        sections = torch.cat([2 * groups, 2 * reach(rest, edges)[0] + 1])
        firsts = torch.cat([start, rest.k_start])
        counts = torch.cat([counts, -(-rest.widths // run)])
        parts = order(sections, firsts)
        sources, within = expand(torch.zeros_like(counts), counts[parts])
        sources = parts[sources]
        sizes = edges.new_zeros(2 * len(edges) - 1).index_add_(0, sections + 1, counts)
        ends = sizes.cumsum(0)
        spans = torch.stack([edges[:-1], edges[1:], ends[:-1:2], ends[1::2], ends[2::2]], 1)
        # The longest streams start first, so that none of them is left to run alone.
        spans = spans[(spans[:, 2] - spans[:, 4]).argsort(stable=True)]
        return Streams(
            (firsts[sources] + within * run).int(),
            spans.int(),
            (sources - strips.size).clamp(min=0).int() if rest.size else None,
            rest.records if rest.size else None,
            queries=self.queries,
            run=run,
            covered=int(edges[-1]),
        )


def _divisions(slices: Slices) -> Iterator[tuple[torch.Tensor, int]]:
    """For each size: groups that stop wherever a range does, and groups on a regular grid.

    The first need no masks. The second stay large when ranges overlap at many offsets.
    """
    bounds = torch.cat([slices.q_start.new_zeros(1), slices.q_start, slices.q_stop]).unique()
    for size in _SIZES:
        counts = -(-bounds.diff() // size)
        spans, within = expand(torch.zeros_like(counts), counts)
        yield torch.cat([bounds[spans] + within * size, bounds[-1:]]), size
        if (bounds[:-1] % size).any():
            yield grid(int(bounds[-1]), size, bounds.device).minimum(bounds[-1]), size


def _steps(slices: Slices, edges: torch.Tensor) -> int:
    """Starting a group counts as a step. Slices count at their whole width, even triangles."""
    first, stop = reach(slices, edges)
    widths, changes = slices.widths, torch.zeros_like(edges)
    keys = changes.index_add_(0, first, widths).index_add_(0, stop, -widths).cumsum(0)[:-1]
    return len(keys) + int((-(-keys // _STEP_KEYS)).sum())
