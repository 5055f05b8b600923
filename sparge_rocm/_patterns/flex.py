"""FlexAttention's `BlockMask`: its lists, and its `mask_mod` evaluated once into bitmasks."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from sparge_rocm._core.block_lut import pack_bits, unpack_bits
from sparge_rocm._core.block_mask import count_listed, true_first
from sparge_rocm._core.util import cdiv
from sparge_rocm._patterns.element_masks import ABSENT, WHOLE, ElementMasks

if TYPE_CHECKING:  # importing it takes a second
    from torch.nn.attention.flex_attention import BlockMask

MaskMod = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Pair = tuple[int, int]

_TILES_AT_ONCE = 256


class FlexBlocks(NamedTuple):
    """A pattern as FlexAttention holds it. The tables count how often a block is listed."""

    full: torch.Tensor  # [B|1, H|1, Nq, Nk]
    partial: torch.Tensor
    mask_mod: MaskMod


def tile_size(block_size: Pair) -> Pair:
    """The compute tile. It subdivides a multiple of 64, and element masks cut it to other sizes."""
    return 64 if block_size[0] % 128 == 64 else 128, 64 if block_size[1] % 128 == 64 else 128


def in_tiles(table: torch.Tensor, block_size: Pair, lengths: Pair | None) -> torch.Tensor:
    """A table of blocks as one of tiles, each with the greatest entry that it overlaps.

    Without `lengths`, tiles of a ragged last block may lie past the end.
    """
    for side, (block, tile) in enumerate(zip(block_size, tile_size(block_size), strict=True)):
        if block != tile:
            dim = 2 + side
            tokens = table.shape[dim] * block if lengths is None else lengths[side]
            first = torch.arange(0, tokens, tile, device=table.device)[:, None]
            last = (first + tile - 1).clamp(max=tokens - 1)
            steps = torch.arange(0, tile + block - 1, block, device=table.device)
            overlapped = (first + steps).minimum(last) // block
            table = table[(slice(None),) * dim + (overlapped,)].amax(dim + 1)
    return table


def open_axes(blocks: FlexBlocks) -> tuple[bool, bool]:
    """Whether `mask_mod` reads the batch index, and the head, where the tables broadcast."""
    if not blocks.partial.any():
        return False, False
    indices = blocks.partial.new_zeros(4, dtype=torch.int64).unbind()
    with _Reads() as reads:
        blocks.mask_mod(*indices)
    batch, heads = (blocks.full.shape[i] == 1 and id(indices[i]) in reads.ids for i in (0, 1))
    return batch, heads


class _Reads(TorchFunctionMode):
    """Notes the arguments of every torch function, bar those that only lend their device."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.Tensor.new_ones, torch.Tensor.new_zeros):
            map_aggregate((args, kwargs), lambda x: self.ids.add(id(x)))
        return func(*args, **(kwargs or {}))


def evaluate(
    blocks: FlexBlocks, block_size: Pair, lengths: Pair, shape: Pair
) -> ElementMasks | None:
    """The cells of `shape` batch items and heads, or None if each tile counts once and whole."""
    tile = tile_size(block_size)
    most, least = (
        (sign * in_tiles(sign * x, block_size, lengths)).expand(*shape, -1, -1)
        for sign, x in ((1, blocks.full + blocks.partial), (-1, blocks.full))
    )
    layers = int(most.max()) if most.numel() else 0
    listed = torch.arange(layers, device=most.device)[:, None] < most[..., None, :]
    mask_ids = torch.where(listed, WHOLE, ABSENT).int()
    whole = most.new_ones(1, *tile, dtype=torch.bool)
    by_query, by_key = [pack_bits(whole)], [pack_bits(whole.mT)]
    uneven = (most > least).nonzero()
    for where in uneven.split(_TILES_AT_ONCE) if len(uneven) else ():
        batch, head, row, column = where.unbind(1)
        for layer, cells in enumerate(_layers_of(blocks, where, block_size, lengths, layers)):
            # Tiles repeat along a diagonal, so equal ones share a bitmask.
            words, index = pack_bits(cells).unique(dim=0, return_inverse=True)
            index = (index + sum(map(len, by_query))).masked_fill(cells.flatten(1).all(1), WHOLE)
            index = index.masked_fill(~cells.flatten(1).any(1), ABSENT)
            mask_ids[batch, head, row, layer, column] = index.int()
            by_query.append(words)
            by_key.append(pack_bits(unpack_bits(words).mT))
    if layers <= 1 and torch.equal(mask_ids == WHOLE, listed):
        return None
    return ElementMasks.of(mask_ids, torch.cat(by_query), torch.cat(by_key), lengths)


def _layers_of(
    blocks: FlexBlocks, where: torch.Tensor, block_size: Pair, lengths: Pair, layers: int
) -> Iterator[torch.Tensor]:
    """bool [n, *tile] for n (batch, head, row, column): the cells that count once, twice, ...

    Cells past the end repeat the last.
    """
    batch, head, *corner = where.unbind(1)
    tokens, indices = [], []
    for index, tile, block, length in zip(
        corner, tile_size(block_size), block_size, lengths, strict=True
    ):
        first = index[:, None] * tile
        tokens.append((first + torch.arange(tile, device=where.device)).clamp(max=length - 1))
        indices.append((tokens[-1] if block % tile else first) // block)
    items, heads = (
        x[:, None, None] % n for x, n in zip((batch, head), blocks.full.shape, strict=False)
    )
    full, partial = (
        x[items, heads, indices[0][..., None], indices[1][:, None]] for x in blocks[:2]
    )
    cells = _cells_of(blocks.mask_mod, batch, head, *tokens)
    for layer in range(layers):
        yield (full > layer) | (cells & (full + partial > layer))


def _cells_of(mask_mod: MaskMod, *indices: torch.Tensor) -> torch.Tensor:
    """For [n] batch items and heads, [n, rows] queries and [n, columns] keys."""
    over_keys = torch.vmap(mask_mod, in_dims=(None, None, None, 0))
    cells = torch.vmap(torch.vmap(over_keys, (None, None, 0, None)))(*indices)
    if cells.dtype != torch.bool or cells.dim() != 3:
        raise TypeError(
            f"block_mask's mask_mod returns {cells.dtype} of shape {tuple(cells.shape[3:])}; "
            "it must return one bool"
        )
    return cells


def to_block_mask(
    mask: torch.Tensor, blocks: FlexBlocks | None, block_size: Pair, seq_lengths: Pair | None
) -> "BlockMask":
    """`blocks` is None for a pattern of whole blocks."""
    from torch.nn.attention.flex_attention import BlockMask

    block_m, block_n = block_size
    full = mask if blocks is None else (blocks.full != 0).to(mask.device)
    if blocks is not None and (blocks.full + blocks.partial > 1).any():
        raise NotImplementedError(
            "this pattern lists a block twice, which FlexAttention counts twice when compiled and "
            "once when not; export a pattern that lists each block once"
        )

    axes = [axis for axis in (0, 1) if mask.shape[axis] != 1]
    any_kept, all_kept = (x.squeeze((0, 1)) for x in (mask, full))

    # Eager flex_attention ignores the block lists, so the predicate repeats the selection.
    def kept(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        block = (*((b, h)[axis] for axis in axes), q // block_m, k // block_n)
        if blocks is None:
            return any_kept[block]
        return all_kept[block] | (any_kept[block] & blocks.mask_mod(b, h, q, k))

    def lists(listed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return listed.sum(-1, dtype=torch.int32), true_first(listed).int()

    return BlockMask.from_kv_blocks(
        *lists(mask & ~full),
        *lists(full),
        BLOCK_SIZE=block_size,
        mask_mod=kept,
        seq_lengths=seq_lengths,
    )


def blocks_of(flex: "BlockMask") -> FlexBlocks:
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    if not isinstance(flex, BlockMask):
        raise TypeError(f"block_mask must be a FlexAttention BlockMask, not {type(flex).__name__}")
    shape = tuple(map(cdiv, flex.seq_lengths, flex.BLOCK_SIZE))
    partial = _times_listed("kv", flex.kv_indices, flex.kv_num_blocks, *shape)
    full = torch.zeros_like(partial)
    if flex.full_kv_indices is not None and flex.full_kv_num_blocks is not None:
        full = _times_listed("full_kv", flex.full_kv_indices, flex.full_kv_num_blocks, *shape)
    full, partial = torch.broadcast_tensors(full, partial)
    if flex.mask_mod is noop_mask:
        return FlexBlocks(full + partial, torch.zeros_like(partial), noop_mask)
    return FlexBlocks(full, partial, flex.mask_mod)


def _times_listed(
    name: str, indices: torch.Tensor, counts: torch.Tensor, rows: int, width: int
) -> torch.Tensor:
    live = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    if ((counts < 0) | (counts > indices.shape[-1])).any():
        raise ValueError(f"block_mask.{name}_num_blocks must lie in 0..{indices.shape[-1]}")
    if (stray := live & ((indices < 0) | (indices >= width))).any():
        raise ValueError(
            f"block_mask.{name}_indices lists block {int(indices.expand_as(stray)[stray][0])}; "
            f"its seq_lengths have blocks 0..{width - 1}"
        )
    table = count_listed(indices, counts, width)
    table = table[(None,) * (4 - table.dim())]
    return table.expand(-1, -1, rows, -1) if table.shape[2] == 1 else table
