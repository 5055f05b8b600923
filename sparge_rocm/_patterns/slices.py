"""The geometry of slices, on all of them at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

FAR = 2**30
"""No position is larger, so that the kernels' sums of two fit in int32."""


class Slices(NamedTuple):
    """Boxes that keep the cells with `min_offset <= key - query <= max_offset`.

    Each field is an int64 vector. Once `tight`, every row and column of a box keeps a cell, and an
    offset that hides nothing is -FAR or FAR.
    """

    q_start: torch.Tensor
    q_stop: torch.Tensor
    k_start: torch.Tensor
    k_stop: torch.Tensor
    min_offset: torch.Tensor
    max_offset: torch.Tensor

    @property
    def size(self) -> int:
        return len(self.min_offset)

    @property
    def heights(self) -> torch.Tensor:
        return self.q_stop - self.q_start

    @property
    def widths(self) -> torch.Tensor:
        return self.k_stop - self.k_start

    @property
    def transposed(self) -> "Slices":
        return Slices(
            self.k_start, self.k_stop, self.q_start, self.q_stop, -self.max_offset, -self.min_offset
        )

    @property
    def boxes(self) -> torch.Tensor:
        """As the kernels take them: with the queries as owners, and offsets within the box."""
        return torch.stack([x.int() for x in (*self[:4], *self.diagonals)], 1)

    @property
    def diagonals(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The least and the greatest `key - query` that a slice keeps."""
        min_offset = self.min_offset.maximum(self.k_start - self.q_stop + 1)
        return min_offset, self.max_offset.minimum(self.k_stop - 1 - self.q_start)

    @property
    def live(self) -> torch.Tensor:
        """Which slices keep a cell."""
        min_offset, max_offset = self.diagonals
        return (min_offset <= max_offset) & (self.heights > 0) & (self.widths > 0)

    @property
    def shared_keys(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The range of keys that all queries of a box see. It is reversed if there are none."""
        start = self.k_start.maximum(self.q_stop - 1 + self.min_offset)
        return start, self.k_stop.minimum(self.q_start + self.max_offset + 1)

    def pick(self, which: torch.Tensor) -> "Slices":
        index = which.nonzero()[:, 0] if which.dtype == torch.bool else which
        return Slices(*(x.index_select(0, index) for x in self))

    def tight(self) -> "Slices":
        """The same cells in the smallest boxes. Every slice must be `live`."""
        q_start = self.q_start.maximum(self.k_start - self.max_offset)
        q_stop = self.q_stop.minimum(self.k_stop - self.min_offset)
        k_start = self.k_start.maximum(q_start + self.min_offset)
        k_stop = self.k_stop.minimum(q_stop + self.max_offset)
        min_offset = self.min_offset.where(self.min_offset > k_start - q_stop + 1, -FAR)
        max_offset = self.max_offset.where(self.max_offset < k_stop - 1 - q_start, FAR)
        return Slices(q_start, q_stop, k_start, k_stop, min_offset, max_offset)

    def without_keys(self, start: torch.Tensor, stop: torch.Tensor) -> "Slices":
        """What is left of each slice on both sides of a range of its keys, which may be empty."""
        none = start >= stop
        before = self._replace(k_stop=self.k_stop.where(none, start))
        after = self._replace(k_start=self.k_stop.where(none, stop))
        sides = (side.pick(side.widths > 0) for side in (before, after))
        return Slices(*map(torch.cat, zip(*sides, strict=True))).tight()


def expand(first: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each i, the `counts[i]` numbers from `first[i]` on: each number's i, and the number."""
    total = int(counts.sum())
    if total > FAR:
        raise ValueError(
            f"q_ranges and k_ranges need a table of {total} entries, and a plan holds {FAR}; "
            "split the queries over several calls"
        )
    sources = torch.repeat_interleave(counts, output_size=total)
    shifts = (first - counts.cumsum(0) + counts).index_select(0, sources)
    return sources, shifts + torch.arange(total, device=counts.device)


def order(*columns: torch.Tensor) -> torch.Tensor:
    """The permutation that sorts by the first column, then by the second, and so on.

    Sorting is most of a plan's cost, so as many columns as fit are packed into each sort's key.
    """
    if not len(columns[0]):
        return columns[0]
    lows, highs = (x.tolist() for x in torch.stack(columns).aminmax(dim=1))
    keys, room = [torch.zeros_like(columns[0])], 2**62
    for column, min_offset, max_offset in zip(columns, lows, highs, strict=True):
        span = max_offset - min_offset + 1
        if span > room:
            keys, room = [*keys, torch.zeros_like(column)], 2**62
        keys[-1], room = keys[-1] * span + (column - min_offset), room // span
    result = keys.pop().argsort(stable=True)
    for key in reversed(keys):
        result = result[key[result].argsort(stable=True)]
    return result


def cut(slices: Slices, edges: torch.Tensor) -> tuple[Slices, torch.Tensor]:
    """Cut tight slices at ascending query `edges`. Gives the strips, and the interval of each."""
    first, stop = reach(slices, edges)
    sources, intervals = expand(first, stop - first)
    strips = slices.pick(sources)
    q_start = strips.q_start.maximum(edges[intervals])
    q_stop = strips.q_stop.minimum(edges[intervals + 1])
    return strips._replace(q_start=q_start, q_stop=q_stop).tight(), intervals


def reach(slices: Slices, edges: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The range of intervals between `edges` that each slice's queries touch."""
    first = torch.searchsorted(edges, slices.q_start, right=True) - 1
    return first, torch.searchsorted(edges, slices.q_stop)


def grid(tokens: int, step: int, device: torch.device) -> torch.Tensor:
    """The edges of the whole blocks that hold `tokens`."""
    return torch.arange(0, tokens + step, step, device=device)


def _join_keys(slices: Slices, block: int) -> Slices:
    """Fuse slices that differ only in key ranges which abut, but not at a multiple of `block`."""
    if slices.size < 2:
        return slices
    slices = slices.pick(order(*_sameness(slices), slices.k_start))
    joins = (slices.k_start[1:] == slices.k_stop[:-1]) & (slices.k_start[1:] % block != 0)
    for column in _sameness(slices):
        joins &= column[1:] == column[:-1]
    breaks = torch.nn.functional.pad(~joins, (1, 1), value=True)
    return slices.pick(breaks[:-1])._replace(k_stop=slices.k_stop[breaks[1:]])


def join(slices: Slices, block: tuple[int, int] = (FAR, FAR)) -> Slices:
    """Fuse along the keys and then the queries, within blocks. Every cell keeps its count."""
    return _join_keys(_join_keys(slices, block[1]).transposed, block[0]).transposed


def _sameness(slices: Slices) -> Sequence[torch.Tensor]:
    return slices.q_start, slices.heights, slices.min_offset, slices.max_offset


def find_overlap(slices: Slices) -> tuple[int, int, int, int] | None:
    """Two tight slices that share a cell, and that cell's query and key."""
    if slices.size < 2:
        return None
    flip = bool(slices.widths.sum() < slices.heights.sum())
    slices = slices.transposed if flip else slices
    sources, lines = expand(slices.q_start, slices.heights)
    starts, stops = slices.pick(sources)._replace(q_start=lines, q_stop=lines + 1).shared_keys
    by_start = order(lines, starts)
    sources, lines, starts, stops = (x[by_start] for x in (sources, lines, starts, stops))
    # If any two ranges of a line overlap, then so do two neighbours in this order.
    clashes = ((lines[1:] == lines[:-1]) & (starts[1:] < stops[:-1])).nonzero()
    if not len(clashes):
        return None
    at = int(clashes[0])
    one, other = sorted(sources[at : at + 2].tolist())
    line, place = int(lines[at]), int(starts[at + 1])
    return (one, other, place, line) if flip else (one, other, line, place)
