"""Loop Q: slices as lists of tiles."""

from typing import NamedTuple

import torch

from sparge_rocm._call import count_blocks
from sparge_rocm._ranges._slices import Slices, cut, expand, grid, join
from sparge_rocm._tiles import Lists, from_pairs

TILE_COSTS = {128: 1.0, 64: 0.4}
"""The time of a full square tile of each size, forward and backward, as measured on an H200."""

_MASKED_COST = 1.15  # of a masked tile, against a full one


class Tiling(NamedTuple):
    """Slices cut along a grid. It is enough to price the tiles, and does not yet list them."""

    block: int
    lengths: tuple[int, int]
    owners: torch.Tensor  # the query tile of each run of full tiles
    firsts: torch.Tensor  # its first key tile
    counts: torch.Tensor
    pieces: Slices  # each lies within one tile

    @classmethod
    def best(cls, slices: Slices, lengths: tuple[int, int]) -> "Tiling":
        return min((cls.of(slices, lengths, x) for x in TILE_COSTS), key=lambda option: option.cost)

    @classmethod
    def of(cls, slices: Slices, lengths: tuple[int, int], block: int) -> "Tiling":
        q_edges, k_edges = (grid(tokens, block, slices.low.device) for tokens in lengths)
        strips, owners = cut(slices, q_edges)
        start, stop = strips.shared_keys
        firsts = -(-start // block)
        counts = (stop // block - firsts).clamp(min=0) * (strips.heights == block)
        rest = strips.without_keys(firsts * block, (firsts + counts) * block)
        pieces = join(cut(rest.transposed, k_edges)[0].transposed, (block, block))
        return cls(block, lengths, owners, firsts, counts, pieces)

    @property
    def cost(self) -> float:
        return TILE_COSTS[self.block] * (int(self.counts.sum()) + _MASKED_COST * self.pieces.size)

    def lower(self) -> tuple[Lists, Lists]:
        """Rows and columns."""
        block, pieces = self.block, self.pieces
        runs, full_keys = expand(self.firsts, self.counts)
        queries = torch.cat([self.owners[runs], pieces.q_start // block])
        keys = torch.cat([full_keys, pieces.k_start // block])
        start, stop = pieces.shared_keys
        masked = (pieces.heights < block) | (stop - start < block)  # joining may have filled one
        cuts = torch.cat([torch.full_like(runs, -1), (masked.cumsum(0) - 1).where(masked, -1)])
        pieces = pieces.pick(masked)
        blank = runs.new_zeros(0 if pieces.size else 1, 6)  # kernels need one record to point at
        rows, columns = (count_blocks(tokens, block) for tokens in self.lengths)
        return (
            from_pairs(queries, keys, cuts, rows, torch.cat([pieces.records, blank])),
            from_pairs(keys, queries, cuts, columns, torch.cat([pieces.transposed.records, blank])),
        )


def fitted(lists: Lists, owners: int) -> Lists:
    """The lists, with an empty one for each owner past the last range."""
    missing = owners - lists.entries.shape[2]
    if not torch.compiler.is_compiling() and missing == 0:  # the test would cost a recompilation
        return lists
    entries, ends = (torch.nn.functional.pad(x, (0, 0, 0, missing)) for x in lists[:2])
    cuts = None if lists.cuts is None else torch.nn.functional.pad(lists.cuts, (0, 0, 0, missing))
    return Lists(entries, ends, cuts, lists.records)
