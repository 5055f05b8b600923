"""Slices as a `BlockLut` (loop Q), or as a `KeyIndex` (loop K, or sparse load)."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from sparge_rocm._core.block_lut import BlockLut, lut_from_pairs
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.util import cdiv
from sparge_rocm._patterns.fusing import join
from sparge_rocm._patterns.slices import (
    MAX_CUTS,
    MAX_ENTRIES,
    Slices,
    TooLargeError,
    cut,
    expand,
    grid,
    order,
    reach,
)

TILE_COSTS = {128: 1.0, 64: 0.4}
"""The time of a full square tile of each size, forward and backward, as measured on an H200."""

_MASKED_COST = 1.15  # of a masked tile, against a full one
_MOST_TO_HALVE = 2**21  # pieces; with more, it would take gigabytes just to price smaller tiles


class Tiling(NamedTuple):
    """Slices cut along a grid. It is enough to price the tiles, and does not yet list them."""

    block: int
    lengths: tuple[int, int]
    owners: torch.Tensor  # the query tile of each run of full tiles
    firsts: torch.Tensor  # its first key tile
    counts: torch.Tensor
    pieces: Slices  # each lies within one tile
    transposed: bool = False  # all of the above, since tall slices make fewer runs that way

    @classmethod
    def best(cls, slices: Slices, lengths: tuple[int, int]) -> "Tiling":
        if transposed := bool(slices.heights.sum() > 4 * slices.widths.sum()):
            slices, lengths = slices.transposed, lengths[::-1]
        large, small = TILE_COSTS
        options = [cls.of(slices, lengths, large)]
        if options[0].pieces.size <= _MOST_TO_HALVE:
            with contextlib.suppress(TooLargeError):
                options.append(cls.of(slices, lengths, small))
        return min(options, key=lambda option: option.cost)._replace(transposed=transposed)

    @classmethod
    def of(cls, slices: Slices, lengths: tuple[int, int], block: int) -> "Tiling":
        q_edges, k_edges = (grid(tokens, block, slices.min_offset.device) for tokens in lengths)
        strips, owners = cut(slices, q_edges)
        start, stop = strips.shared_keys
        firsts = -(-start // block)
        counts = (stop // block - firsts).clamp(min=0) * (strips.heights == block)
        rest = strips.without_keys(firsts * block, (firsts + counts) * block)
        pieces = join(cut(rest.transposed, k_edges)[0].transposed, (block, block))
        TooLargeError.check(int(counts.sum()) + pieces.size, MAX_ENTRIES, "entries")
        return cls(block, lengths, owners, firsts, counts, pieces)

    @property
    def cost(self) -> float:
        return TILE_COSTS[self.block] * (int(self.counts.sum()) + _MASKED_COST * self.pieces.size)

    def lower(self) -> tuple[BlockLut, BlockLut]:
        """q_to_kv and kv_to_q."""
        block, pieces = self.block, self.pieces
        runs, keys = expand(self.firsts.int(), self.counts)
        queries = torch.cat([self.owners.int()[runs], pieces.q_start.int() // block])
        keys = torch.cat([keys, pieces.k_start.int() // block])
        start, stop = pieces.shared_keys
        masked = (pieces.heights < block) | (stop - start < block)  # joining may have filled one
        mask_ids = (masked.cumsum(0).int() - 1).where(masked, -1)
        mask_ids = torch.nn.functional.pad(mask_ids, (len(runs), 0), value=-1)
        pieces = pieces.pick(masked)
        blank = runs.new_zeros(0 if pieces.size else 1, 6)  # kernels need one box to point at
        rows, columns = (cdiv(tokens, block) for tokens in self.lengths)
        luts = (
            lut_from_pairs(queries, keys, mask_ids, rows, torch.cat([pieces.boxes, blank])),
            lut_from_pairs(
                keys, queries, mask_ids, columns, torch.cat([pieces.transposed.boxes, blank])
            ),
        )
        return luts[::-1] if self.transposed else luts


def fitted(lut: BlockLut, tokens: int, block: int) -> BlockLut:
    """The LUT, with an empty list for each block of the tokens past the last range."""
    missing = (tokens + block - 1) // block - lut.counts.shape[2]
    if not torch.compiler.is_compiling() and missing == 0:  # the test would cost a recompilation
        return lut
    assert lut.starts is not None
    pad = torch.nn.functional.pad
    counts, starts = pad(lut.counts, (0, 0, 0, missing)), pad(lut.starts, (0, missing))
    return BlockLut(lut.indices, counts, lut.mask_ids, lut.boxes, None, starts)


_SIZES = (128, 64, 32, 16, 4, 1)  # queries in a group
_STEP_ROWS, _STEP_KEYS = 128, 64
# The time of a step, forward and backward, in the unit of `TILE_COSTS`.
_COST_OF_KEYS, _COST_OF_ROWS = 0.42, 0.45
_RUNS = (64, 8, 1)  # few, since each compiles its own kernels
_PADDING = 1 / 16  # of a list, that a longer run may add


class Grouping(NamedTuple):
    """A division of the queries: each span between `bounds`, into groups of at most `queries`."""

    slices: Slices
    bounds: torch.Tensor
    queries: int
    steps: int
    strips: int  # of the slices, once they are cut between the groups

    @classmethod
    def best(cls, *forms: Slices) -> "Grouping":
        """For any of several forms of the same cells.

        The heads are not known yet, so it has to do well both with and without packing.
        """
        options = (cls(form, *x, *_work(form, *x)) for form in forms for x in _divisions(form))
        return min(options, key=lambda option: (option.cost(1) * option.cost(16), option.strips))

    def cost(self, packed: int) -> float:
        """For one query head, when `packed` of them share each gather."""
        rows = self.queries * packed
        step = _COST_OF_KEYS * cdiv(rows, _STEP_ROWS) + _COST_OF_ROWS * rows / _STEP_ROWS
        return self.steps * step / packed

    def lower(self) -> KeyIndex:
        bounds, counts = self.bounds, -(-self.bounds.diff() // self.queries)
        TooLargeError.check(
            max(int(counts.sum()), self.strips) - self.slices.size, MAX_CUTS, "cuts"
        )
        spans, within = expand(torch.zeros_like(counts), counts)
        edges = torch.cat([bounds[spans] + within * self.queries, bounds[-1:]])
        strips, groups = cut(self.slices, edges)
        widths = strips.widths
        run = next(x for x in _RUNS if (-widths % x).sum() <= _PADDING * widths.sum())
        start, stop = strips.shared_keys
        counts = ((stop - start) // run).clamp(min=0) * (strips.heights == edges.diff()[groups])
        rest = strips.without_keys(start, start + counts * run)

        # A list has two sections: its full runs, and then those that have a box.
        sections = torch.cat([2 * groups, 2 * reach(rest, edges)[0] + 1])
        firsts = torch.cat([start, rest.k_start])
        counts = torch.cat([counts, -(-rest.widths // run)])
        parts = order(sections, firsts)
        sources, within = expand(torch.zeros_like(counts, dtype=torch.int32), counts[parts])
        sources = parts.int()[sources]
        sizes = edges.new_zeros(2 * len(edges) - 1).index_add_(0, sections + 1, counts)
        ends = sizes.cumsum(0)
        table = torch.stack([edges[:-1], edges[1:], ends[:-1:2], ends[1::2], ends[2::2]], 1)
        # The longest lists start first, so that none of them is left to run alone.
        table = table[(table[:, 2] - table[:, 4]).argsort(stable=True)]
        return KeyIndex(
            firsts.int()[sources] + within * run,
            table.int(),
            box_ids=(sources - strips.size).clamp(min=0) if rest.size else None,
            boxes=rest.boxes if rest.size else None,
            group_size=self.queries,
            run_length=run,
            covered=int(edges[-1]),
        )


def _divisions(slices: Slices) -> Iterator[tuple[torch.Tensor, int]]:
    """For each size: groups that stop wherever a range does, and groups on a regular grid.

    The first need no masks. The second stay large when ranges overlap at many offsets.
    """
    bounds = torch.cat([slices.q_start.new_zeros(1), slices.q_start, slices.q_stop]).unique()
    for size in _SIZES:
        yield bounds, size
        if (bounds[:-1] % size).any():
            rounded = torch.cat([bounds - bounds % size, bounds + -bounds % size])
            yield rounded.minimum(bounds[-1]).unique(), size


def _work(slices: Slices, bounds: torch.Tensor, size: int) -> tuple[int, int]:
    """Steps and strips. Starting a group counts as a step, and a triangle at its whole width."""
    first, stop = reach(slices, bounds)
    groups = -(-bounds.diff() // size)
    widths = slices.widths.minimum(slices.max_offset - slices.min_offset + size)
    changes = torch.zeros_like(bounds).index_add_(0, first, widths).index_add_(0, stop, -widths)
    steps = 1 - (-changes.cumsum(0)[:-1] // _STEP_KEYS)
    before = torch.nn.functional.pad(groups.cumsum(0), (1, 0))
    return int((groups * steps).sum()), int((before[stop] - before[first]).sum())
