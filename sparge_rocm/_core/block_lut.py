"""The pattern that every block kernel reads, and its builders."""

from typing import NamedTuple

import torch

WORD = 32
"""Cells in each int32 of a bitmask."""


class BlockLut(NamedTuple):
    """For each block of one side, its *owner*, the list of the other side's blocks that it meets.

    Query blocks own a problem's `q_to_kv`, and key blocks its `kv_to_q`. Both hold the same cells.
    A block may be listed twice, and then counts twice.

    A list starts with its full entries, which keep every cell: the tiles lie within the window and
    the sequences, and hold no padding. (A query block may be ragged all the same.) Masked entries
    follow. Such an entry keeps the cells that the sequences' ends, the window, the key mask and
    its own element mask all allow. Last come the pooled tiles of fill.

    Element masks are seen from the owner, and are of at most one of two kinds:

    - `boxes`, [M, 6]: `own_start <= own < own_stop`, `other_start <= other < other_stop` and
      `min_offset <= other - own <= max_offset`, in that order, as positions in the sequences.
    - `bitmasks`, [M, own, other / 32]: bit `other % 32` of word `other // 32`, within the tile.

    Lists are padded to one width W, or else *ragged*: `indices` is then a vector, in which each
    list begins at its entry of `starts`. All tensors are contiguous int32.
    """

    indices: torch.Tensor  # [B|1, Hq|1, owners, W >= 1]; what follows a list's end is not read
    counts: torch.Tensor  # [B|1, Hq|1, owners, 3]: where the full, masked and pooled entries end
    mask_ids: torch.Tensor | None = None  # like `indices`: the element mask of each masked entry
    boxes: torch.Tensor | None = None
    bitmasks: torch.Tensor | None = None
    starts: torch.Tensor | None = None  # [B|1, Hq|1, owners]

    @property
    def strides(self) -> tuple[int, int, int]:
        """Lists from one batch item, and from one head, to the next; and W, or 1 if ragged."""
        batch, heads, owners, _ = self.counts.shape
        width = self.indices.shape[3] if self.starts is None else 1
        return heads * owners * (batch > 1), owners * (heads > 1), width

    @property
    def addresses(self) -> list[int]:
        """Of each table, or 0 where there is none."""
        return [0 if table is None else table.data_ptr() for table in self]


def lut_from_pairs(
    owners: torch.Tensor,
    others: torch.Tensor,
    mask_ids: torch.Tensor,
    count: int,
    boxes: torch.Tensor,
) -> BlockLut:
    """`count` ragged lists that all heads share, from pairs of tiles.

    A negative id is a full entry. This waits for the device.
    """
    sections = 2 * owners.int() + (mask_ids >= 0)
    full, masked = sections.bincount(minlength=2 * count).view(count, 2).unbind(1)
    order, listed = sections.argsort(stable=True), full + masked

    def vector(values: torch.Tensor) -> torch.Tensor:
        """Never empty, since kernels need an address."""
        return values.int()[order] if len(order) else values.new_zeros(1, dtype=torch.int32)

    counts = torch.stack([full, listed, listed], -1).int()[None, None]
    starts = (listed.cumsum(0) - listed).int()[None, None]
    return BlockLut(
        vector(others), counts, vector(mask_ids), boxes.int().contiguous(), None, starts
    )


def lut_from_table(
    listed: torch.Tensor, full: torch.Tensor, mask_ids: torch.Tensor | None = None
) -> BlockLut:
    """From [B|1, H|1, owners, layers, others] tables. A pair counts once for each layer."""
    full = listed & full
    rank = 2 - listed.to(torch.int8) - full.to(torch.int8)
    order = rank.flatten(3).argsort(dim=-1, stable=True)
    counts = torch.stack([x.sum((3, 4), dtype=torch.int32) for x in (full, listed, listed)], -1)
    if mask_ids is not None:
        mask_ids = mask_ids.expand(listed.shape).flatten(3).gather(-1, order).contiguous()
    return BlockLut((order.int() % listed.shape[4]).contiguous(), counts.contiguous(), mask_ids)


def within_boxes(boxes: torch.Tensor, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Which cells [..., 6] boxes keep. The positions broadcast against them."""
    own_start, own_stop, other_start, other_stop, min_offset, max_offset = boxes.unbind(-1)
    inside = (own >= own_start) & (own < own_stop) & (other >= other_start) & (other < other_stop)
    return inside & (other >= own + min_offset) & (other <= own + max_offset)


def pack_bits(cells: torch.Tensor) -> torch.Tensor:
    """bool [..., n] as int32 [..., n / 32]."""
    places = torch.arange(WORD, dtype=torch.int32, device=cells.device)
    return (cells.unflatten(-1, (-1, WORD)).int() << places).sum(-1, dtype=torch.int32)


def unpack_bits(words: torch.Tensor) -> torch.Tensor:
    places = torch.arange(WORD, dtype=torch.int32, device=words.device)
    return (words[..., None] >> places & 1).bool().flatten(-2)
