"""Fewer and larger slices. They stay tight, and every cell keeps its count."""

from collections.abc import Sequence

import torch

from sparge_rocm._patterns.slices import (
    FAR,
    MAX_CUTS,
    Slices,
    concat,
    cut,
    expand,
    grid,
    order,
)

_FEWEST_ROWS = 8  # that are worth fusing; fewer may line up by chance
_TILE = 128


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


def join_diagonals(slices: Slices) -> Slices:
    """Fuse single rows, and then single columns, whose ends move along a diagonal."""
    for _ in range(2):
        for steps in ((0, 1), (1, 1), (1, 0)):
            slices = _join_rows(slices, *steps)
        slices = slices.transposed
    return slices


def _join_rows(slices: Slices, start_step: int, stop_step: int) -> Slices:
    """Fuse consecutive single rows whose first and last keys advance by these steps."""
    single = slices.heights == 1
    if int(single.sum()) < _FEWEST_ROWS:
        return slices
    rows = slices.pick(single)
    low, high = rows.k_start - start_step * rows.q_start, rows.k_stop - stop_step * rows.q_start
    by_line = order(low, high, rows.q_start)
    rows, low, high = rows.pick(by_line), low[by_line], high[by_line]
    follows = (low.diff() == 0) & (high.diff() == 0) & (rows.q_start.diff() == 1)
    breaks = torch.nn.functional.pad(~follows, (1, 1), value=True).nonzero()[:, 0]
    long = breaks.diff() >= _FEWEST_ROWS
    if not long.any():
        return slices
    first, last = breaks[:-1][long], breaks[1:][long] - 1
    fused = rows.pick(first)._replace(q_stop=rows.q_stop[last], k_stop=rows.k_stop[last])
    if start_step:
        fused = fused._replace(min_offset=low[first])
    if stop_step:
        fused = fused._replace(max_offset=high[first] - 1)
    left_over = rows.pick((~long).repeat_interleave(breaks.diff()))
    return concat(slices.pick(~single), left_over, fused.tight())


def stack(slices: Slices) -> Slices | None:
    """Fuse long, thin slices in the tiles where they lie side by side. None if that gains little.

    Otherwise each of them would leave a piece in every tile that it crosses.
    """
    rows = _stack_rows(slices)
    columns = _stack_rows((rows or slices).transposed)
    return rows if columns is None else columns.transposed


def _stack_rows(slices: Slices) -> Slices | None:
    start, stop = slices.shared_keys
    thin = (slices.heights < _TILE) & (stop - start >= 2 * _TILE)
    if int(thin.sum()) < _FEWEST_ROWS:
        return None
    strips, owners = cut(slices.pick(thin), grid(int(slices.q_stop.max()), _TILE, thin.device))
    start, stop = strips.shared_keys
    left, right = -(-start // _TILE), stop // _TILE

    # A strip's whole key tiles have a top edge of weight 1 and a bottom edge of weight -1, which
    # cancel where two strips touch. A place is a corner of a tile.
    places = torch.cat([owners * FAR + left, owners * FAR + right]).repeat(2)
    lines = torch.cat([strips.q_start.repeat(2), strips.q_stop.repeat(2)])
    along = order(places // FAR, lines, places % FAR)
    places, lines = places[along], lines[along]
    weights = lines.new_tensor([1, -1, -1, 1])[along // strips.size].cumsum(0)[:-1]
    edges = ((weights != 0) & (places.diff() > 0)).nonzero()[:, 0]
    ends, lines, weights = (
        torch.stack([places[edges], places[edges + 1]]),
        lines[edges],
        weights[edges],
    )
    if 2 * ((ends[1] - ends[0]) * weights.clamp(min=0)).sum() > (right - left).sum():
        return None

    # Between two neighbouring ends, the nth top edge and the nth bottom edge bound a rectangle.
    places, (first, stop) = ends.unique(return_inverse=True)
    if ((stop - first) * weights.clamp(min=0)).sum() > MAX_CUTS:
        return None

    def sides(times: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = torch.repeat_interleave(times.clamp(min=0))
        sources, spans = expand(first[chosen], (stop - first)[chosen])
        queries = lines[chosen][sources]
        downwards = order(spans, queries)
        return spans[downwards], queries[downwards]

    (spans, tops), (_, bottoms) = sides(weights), sides(-weights)
    keys, far = places % FAR * _TILE, torch.full_like(tops, FAR)
    stacked = _join_keys(Slices(tops, bottoms, keys[spans], keys[spans + 1], -far, far), FAR)
    return concat(slices.pick(~thin), strips.without_keys(left * _TILE, right * _TILE), stacked)
