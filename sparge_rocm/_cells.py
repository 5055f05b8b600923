"""What a `mask_mod` keeps inside the blocks of a pattern, evaluated once into bit records."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sparge_rocm._call import count_blocks
from sparge_rocm._tiles import pack_bits, unpack_bits

MaskMod = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Pair = tuple[int, int]

ABSENT, WHOLE = -1, 0
"""Cuts of a tile that keeps no cell, and of one that keeps all. Record 0 is all ones."""

_TILES_AT_ONCE = 256


class Listing(NamedTuple):
    """A pattern as FlexAttention holds it. The tables count how often a block is listed."""

    full: torch.Tensor  # [B|1, H|1, Nq, Nk]
    partial: torch.Tensor
    mask_mod: MaskMod


class Cells(NamedTuple):
    cuts: torch.Tensor  # int32 [B|1, H|1, query tiles, layers, key tiles]; a layer per listing
    by_query: torch.Tensor  # bit records, as `Lists` holds them for rows
    by_key: torch.Tensor  # and for columns

    def to(self, device: torch.device) -> "Cells":
        return Cells(*(x.to(device) for x in self))


def tile_size(block_size: Pair) -> Pair:
    """The compute tile that subdivides a block."""
    return 64 if block_size[0] % 128 else 128, 64 if block_size[1] % 128 else 128


def in_tiles(table: torch.Tensor, block_size: Pair) -> torch.Tensor:
    """A table of blocks as one of tiles. Those of a ragged last block may lie past the end."""
    for dim, block, tile in zip((2, 3), block_size, tile_size(block_size), strict=True):
        if block != tile:
            table = table.repeat_interleave(block // tile, dim)
    return table


def open_axes(listing: Listing) -> tuple[bool, bool]:
    """Whether `mask_mod` reads the batch index, and the head, where the tables broadcast."""
    if not listing.partial.any():
        return False, False
    indices = listing.partial.new_zeros(4, dtype=torch.int64).unbind()
    with _Reads() as reads:
        listing.mask_mod(*indices)
    batch, heads = (listing.full.shape[i] == 1 and id(indices[i]) in reads.ids for i in (0, 1))
    return batch, heads


class _Reads(TorchFunctionMode):
    """Notes the arguments of every torch function, bar those that only lend their device."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.Tensor.new_ones, torch.Tensor.new_zeros):
            self.ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def evaluate(listing: Listing, block_size: Pair, lengths: Pair, shape: Pair) -> Cells | None:
    """The cells of `shape` batch items and heads, or None if each block counts once and whole."""
    tile = tile_size(block_size)
    rows, columns = map(count_blocks, lengths, tile)
    full, partial = (
        in_tiles(x, block_size)[..., :rows, :columns].expand(*shape, -1, -1) for x in listing[:2]
    )
    whole = partial.new_ones(1, *tile, dtype=torch.bool)
    by_query, by_key = [pack_bits(whole)], [pack_bits(whole.mT)]
    cuts = torch.full_like(partial, WHOLE, dtype=torch.int32)
    for where in partial.nonzero().split(_TILES_AT_ONCE) if partial.any() else ():
        cells = _cells_of(listing.mask_mod, where, tile, lengths)
        # Tiles repeat along a diagonal, so equal ones share a record.
        words, index = pack_bits(cells).unique(dim=0, return_inverse=True)
        index = (index + sum(map(len, by_query))).masked_fill(cells.flatten(1).all(1), WHOLE)
        cuts[where.unbind(1)] = index.masked_fill(~cells.flatten(1).any(1), ABSENT).int()
        by_query.append(words)
        by_key.append(pack_bits(unpack_bits(words).mT))
    layers = int((full + partial).max()) if cuts.numel() else 0
    if layers <= 1 and (cuts == WHOLE).all():
        return None
    layer = torch.arange(layers, device=cuts.device)[:, None]
    full, partial, cuts = (x[..., None, :] for x in (full, partial, cuts))
    cuts = cuts.where(layer < full + partial, ABSENT).masked_fill(layer < full, WHOLE)
    return Cells(cuts, torch.cat(by_query), torch.cat(by_key))


def _cells_of(mask_mod: MaskMod, where: torch.Tensor, tile: Pair, lengths: Pair) -> torch.Tensor:
    """bool [n, *tile] for n (batch, head, row, column). Cells past the end repeat the last."""
    batch, head, *corner = where.unbind(1)
    queries, keys = (
        (index[:, None] * size + torch.arange(size, device=where.device)).clamp(max=length - 1)
        for index, size, length in zip(corner, tile, lengths, strict=True)
    )
    over_keys = torch.vmap(mask_mod, in_dims=(None, None, None, 0))
    cells = torch.vmap(torch.vmap(over_keys, (None, None, 0, None)))(batch, head, queries, keys)
    if cells.dtype != torch.bool or cells.dim() != 3:
        raise TypeError(
            f"block_mask's mask_mod returns {cells.dtype} of shape {tuple(cells.shape[3:])}; "
            "it must return one bool"
        )
    return cells
