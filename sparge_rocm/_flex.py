"""Block tables to and from FlexAttention's `BlockMask`."""

import torch
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from sparge_rocm import _blocks
from sparge_rocm._call import count_blocks
from sparge_rocm._cells import Listing, Pair


def block_mask(
    mask: torch.Tensor, listing: Listing | None, block_size: Pair, seq_lengths: Pair | None
) -> BlockMask:
    """`listing` is None for a pattern of whole blocks."""
    block_m, block_n = block_size
    full = mask if listing is None else (listing.full != 0).to(mask.device)
    if listing is not None and (listing.full + listing.partial > 1).any():
        raise NotImplementedError(
            "this pattern lists a block twice, which FlexAttention counts twice when compiled and "
            "once when not; export a pattern that lists each block once"
        )

    axes = [axis for axis in (0, 1) if mask.shape[axis] != 1]
    any_kept, all_kept = (x.squeeze((0, 1)) for x in (mask, full))

    # Eager flex_attention ignores the block lists, so the predicate repeats the selection.
    def kept(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        block = (*((b, h)[axis] for axis in axes), q // block_m, k // block_n)
        if listing is None:
            return any_kept[block]
        return all_kept[block] | (any_kept[block] & listing.mask_mod(b, h, q, k))

    def lists(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return blocks.sum(-1, dtype=torch.int32), _blocks.true_first(blocks).int()

    return BlockMask.from_kv_blocks(
        *lists(mask & ~full),
        *lists(full),
        BLOCK_SIZE=block_size,
        mask_mod=kept,
        seq_lengths=seq_lengths,
    )


def listing_of(flex: BlockMask) -> Listing:
    if not isinstance(flex, BlockMask):
        raise TypeError(f"block_mask must be a FlexAttention BlockMask, not {type(flex).__name__}")
    shape = tuple(map(count_blocks, flex.seq_lengths, flex.BLOCK_SIZE))
    partial = _times_listed("kv", flex.kv_indices, flex.kv_num_blocks, *shape)
    full = torch.zeros_like(partial)
    if flex.full_kv_indices is not None and flex.full_kv_num_blocks is not None:
        full = _times_listed("full_kv", flex.full_kv_indices, flex.full_kv_num_blocks, *shape)
    full, partial = torch.broadcast_tensors(full, partial)
    if flex.mask_mod is noop_mask:
        return Listing(full + partial, torch.zeros_like(partial), noop_mask)
    return Listing(full, partial, flex.mask_mod)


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
    table = _blocks.count_listed(indices, counts, width)
    table = table[(None,) * (4 - table.dim())]
    return table.expand(-1, -1, rows, -1) if table.shape[2] == 1 else table
