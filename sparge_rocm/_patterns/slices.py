"""The geometry of slices, on all of them at once."""

from typing import NamedTuple

import torch

FAR = 2**30
"""No position is larger, so that the kernels' sums of two fit in int32."""

MAX_ENTRIES = 150_000_000
"""In the lists of a plan. Each takes about 50 bytes while it is planned."""

MAX_CUTS = 20_000_000
"""That one grid makes in the slices. Each takes about 400 bytes while it is planned."""


class TooLargeError(ValueError):
    """Raised before the memory is asked for."""

    @classmethod
    def check(cls, needed: int, limit: int, what: str) -> None:
        if needed > limit:
            raise cls(
                f"q_ranges and k_ranges need a table of at least {needed:,} {what}, and the limit "
                f"is {limit:,}; split the queries over several calls"
            )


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

    @property
    def cells(self) -> int:
        """About how many the tight slices keep together: each box, less two corners."""
        min_offset, max_offset = self.diagonals
        below = (min_offset - self.k_start + self.q_stop - 1).double()
        above = (self.k_stop - 1 - self.q_start - max_offset).double()
        corners = (below * (below + 1) + above * (above + 1)) / 2
        return int((self.heights * self.widths - corners).sum())

    def keys_of(self, queries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The range of keys that one query of each box sees."""
        return self._replace(q_start=queries, q_stop=queries + 1).shared_keys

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
        return concat(*(side.pick(side.widths > 0) for side in (before, after))).tight()


def concat(*parts: Slices) -> Slices:
    return Slices(*map(torch.cat, zip(*parts, strict=True)))


def expand(first: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each i, the `counts[i]` numbers from `first[i]` on: each number's i, and the number.

    They have the dtype of `first`.
    """
    total = int(counts.sum())
    TooLargeError.check(total, MAX_ENTRIES, "entries")
    sources = torch.repeat_interleave(counts.to(first.dtype), output_size=total)
    shifts = (first - counts.cumsum(0) + counts).to(first.dtype).index_select(0, sources)
    return sources, shifts.add_(torch.arange(total, dtype=first.dtype, device=first.device))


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
    TooLargeError.check(int((stop - first - 1).sum()), MAX_CUTS, "cuts")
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
