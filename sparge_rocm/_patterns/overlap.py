"""Whether slices share a cell."""

import itertools

import torch

from sparge_rocm._core.block_lut import within_boxes
from sparge_rocm._patterns.slices import FAR, Slices, TooLargeError, cut, order, reach

_STRIPS_AT_ONCE = 2**18


def require_no_overlap(given: Slices, fused: Slices) -> None:
    """`fused` is tight, and has the cells of `given`, whose slices the error names."""
    if fused.size < 2 or (cell := _shared_cell(fused)) is None:
        return
    holders = within_boxes(torch.stack(given, 1), *given.q_start.new_tensor(cell))
    one, other = holders.nonzero()[:2, 0].tolist()
    raise ValueError(
        f"slices {one} and {other} overlap at query {cell[0]}, key {cell[1]}; "
        "with check_overlap=False that cell counts twice"
    )


def _shared_cell(slices: Slices) -> tuple[int, int] | None:
    """Sweeps along the queries or along the keys, whichever makes fewer strips."""
    by_query, by_key = _sweep(slices), _sweep(slices.transposed)
    flip = bool(by_key[1][-1] < by_query[1][-1])
    slices, (edges, before) = (slices.transposed, by_key) if flip else (slices, by_query)
    TooLargeError.check(int(before[-1]), FAR, "strips for check_overlap")
    steps = (before // max(_STRIPS_AT_ONCE, slices.size)).diff().nonzero()[:, 0] + 1
    for first, last in itertools.pairwise(sorted({0, *steps.tolist(), len(edges) - 1})):
        part = slices._replace(
            q_start=slices.q_start.maximum(edges[first]), q_stop=slices.q_stop.minimum(edges[last])
        )
        if cell := _clash(cut(part.pick(part.heights > 0), edges)[0]):
            return (cell[1], cell[0]) if flip else cell
    return None


def _sweep(slices: Slices) -> tuple[torch.Tensor, torch.Tensor]:
    """The queries at which a slice starts, stops or bends, and the strips before each."""
    bends = (slices.k_start - slices.min_offset, slices.k_stop - slices.max_offset)
    inside = (x.clamp(slices.q_start, slices.q_stop) for x in bends)
    edges = torch.cat([slices.q_start, slices.q_stop, *inside]).unique()
    opened, closed = (x.bincount(minlength=len(edges)) for x in reach(slices, edges))
    strips = (opened - closed).cumsum(0)
    return edges, strips.cumsum(0) - strips


def _clash(strips: Slices) -> tuple[int, int] | None:
    """Strips with the same queries have straight sides, so their first and last rows decide.

    If any two of them overlap, then so do two that are neighbours in the first row.
    """
    strips = strips.pick(order(strips.q_start, strips.keys_of(strips.q_start)[0]))
    neighbours = strips.q_start.diff() == 0
    for last_row in (False, True):
        queries = strips.q_stop - 1 if last_row else strips.q_start
        start, stop = strips.keys_of(queries)
        depth = (stop[:-1] - start[1:]) * neighbours
        if (depth > 0).any():
            at = (depth > 0).nonzero()[0]
            # Sides that converge gain one key in each row, so this is where they first meet.
            query = queries[at] - (depth[at] - 1) * last_row
            return int(query), int(strips.pick(at + 1).keys_of(query)[0])
    return None
