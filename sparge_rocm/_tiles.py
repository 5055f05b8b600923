"""Lists of tiles: the form in which the backward pass, ranges and `mask_mod` reach the kernels."""

from typing import NamedTuple

import torch

WORD = 32
"""Cells in each int32 of a bit record."""


class Lists(NamedTuple):
    """For each tile of one side, its *owner*, the tiles of the other side that it meets.

    Query tiles own a call's *rows*, and key tiles its *columns*. Both hold the same cells. A tile
    has `block_m` queries or `block_n` keys. It may be listed twice, and then counts twice.

    A list starts with its full entries, which keep every cell: the tiles lie within the band and
    the sequences, and hold no padding. (A row's own tile may be ragged all the same.) Masked
    entries follow. Such an entry keeps the cells that the sequences' ends, the band, the key mask
    and its record all allow. A record is seen from the owner, and is of one of two kinds:

    - Limits, [M, 6]: `own_start <= own < own_stop`, `other_start <= other < other_stop` and
      `low <= other - own <= high`, in that order, as positions in the sequences.
    - Bits, [M, own, other / 32]: bit `other % 32` of word `other // 32`, as positions in the tiles.

    All tensors are contiguous int32.
    """

    entries: torch.Tensor  # [B|1, Hq|1, owners, W >= 1]; what follows a list's end is not read
    ends: torch.Tensor  # [B|1, Hq|1, owners, 3]: the end of the full entries, then the list's twice
    cuts: torch.Tensor | None = None  # like `entries`: the record of each masked entry
    records: torch.Tensor | None = None

    @property
    def limits(self) -> torch.Tensor | None:
        return self.records if self.records is not None and self.records.dim() == 2 else None

    @property
    def bits(self) -> torch.Tensor | None:
        return self.records if self.records is not None and self.records.dim() == 3 else None

    @property
    def strides(self) -> tuple[int, int, int]:
        """Lists from one batch item to the next and from one head to the next; and W."""
        batch, heads, owners, width = self.entries.shape
        return heads * owners * (batch > 1), owners * (heads > 1), width


def from_pairs(
    owners: torch.Tensor,
    others: torch.Tensor,
    cuts: torch.Tensor,
    count: int,
    records: torch.Tensor,
) -> Lists:
    """`count` lists that all heads share, from pairs of tiles. A negative cut is a full entry.

    This waits for the device.
    """
    order = (2 * owners.long() + (cuts >= 0)).argsort(stable=True)
    owners, others, cuts = owners[order].long(), others[order], cuts[order]
    full, listed = (x.bincount(minlength=count) for x in (owners[cuts < 0], owners))
    position = torch.arange(len(owners), device=owners.device) - (listed.cumsum(0) - listed)[owners]
    width = int(position.max()) + 1 if len(owners) else 1

    def table(values: torch.Tensor) -> torch.Tensor:
        blank = values.new_zeros(count, width, dtype=torch.int32)
        return blank.index_put_((owners, position), values.int())[None, None]

    ends = torch.stack([full, listed, listed], -1).int()[None, None]
    return Lists(table(others), ends, table(cuts), records.int().contiguous())


def from_table(listed: torch.Tensor, full: torch.Tensor, cuts: torch.Tensor | None = None) -> Lists:
    """From [B|1, H|1, owners, layers, others] tables. A pair counts once for each layer."""
    full = listed & full
    rank = 2 - listed.to(torch.int8) - full.to(torch.int8)
    order = rank.flatten(3).argsort(dim=-1, stable=True)
    ends = torch.stack([x.sum((3, 4), dtype=torch.int32) for x in (full, listed, listed)], -1)
    if cuts is not None:
        cuts = cuts.expand(listed.shape).flatten(3).gather(-1, order).contiguous()
    return Lists((order.int() % listed.shape[4]).contiguous(), ends.contiguous(), cuts)


def within_limits(records: torch.Tensor, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Which cells [..., 6] limit records keep. The positions broadcast against them."""
    own_start, own_stop, other_start, other_stop, low, high = records.unbind(-1)
    inside = (own >= own_start) & (own < own_stop) & (other >= other_start) & (other < other_stop)
    return inside & (other >= own + low) & (other <= own + high)


def pack_bits(cells: torch.Tensor) -> torch.Tensor:
    """bool [..., n] as int32 [..., n / 32]."""
    places = torch.arange(WORD, dtype=torch.int32, device=cells.device)
    return (cells.unflatten(-1, (-1, WORD)).int() << places).sum(-1, dtype=torch.int32)


def unpack_bits(words: torch.Tensor) -> torch.Tensor:
    places = torch.arange(WORD, dtype=torch.int32, device=words.device)
    return (words[..., None] >> places & 1).bool().flatten(-2)
