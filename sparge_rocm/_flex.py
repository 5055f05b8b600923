"""Block tables to and from FlexAttention's `BlockMask`."""

import torch
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from sparge_rocm import _blocks
from sparge_rocm._call import count_blocks


def block_mask(
    mask: torch.Tensor, block_size: tuple[int, int], seq_lengths: tuple[int, int] | None
) -> BlockMask:
    block_m, block_n = block_size

    # Eager flex_attention ignores the block lists, so the predicate repeats the selection.
    def kept(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return mask[b % mask.shape[0], h % mask.shape[1], q // block_m, k // block_n]

    counts, columns = mask.sum(-1, dtype=torch.int32), _blocks.true_first(mask).int()
    return BlockMask.from_kv_blocks(
        torch.zeros_like(counts),
        torch.zeros_like(columns),
        counts,
        columns,
        BLOCK_SIZE=block_size,
        mask_mod=kept,
        seq_lengths=seq_lengths,
    )


def whole_blocks(flex: BlockMask) -> torch.Tensor:
    """The listed blocks as bool [B|1, H|1, Nq, Nk], if `mask_mod` keeps all of each."""
    if not isinstance(flex, BlockMask):
        raise TypeError(f"block_mask must be a FlexAttention BlockMask, not {type(flex).__name__}")
    width = count_blocks(flex.seq_lengths[1], flex.BLOCK_SIZE[1])
    listed = _blocks.lists_to_mask(flex.kv_indices, flex.kv_num_blocks, width)
    listed = listed.reshape((1,) * (4 - listed.dim()) + listed.shape)
    if flex.mask_mod is not noop_mask:
        for block in listed.nonzero():
            _require_whole(flex, block)
    if flex.full_kv_indices is not None and flex.full_kv_num_blocks is not None:
        listed = listed | _blocks.lists_to_mask(
            flex.full_kv_indices, flex.full_kv_num_blocks, width
        )
    return listed


def _require_whole(flex: BlockMask, block: torch.Tensor) -> None:
    queries, keys = (
        torch.arange(index * size, min((index + 1) * size, length), device=block.device)
        for index, size, length in zip(
            block[2:].tolist(), flex.BLOCK_SIZE, flex.seq_lengths, strict=True
        )
    )
    over_keys = torch.vmap(flex.mask_mod, in_dims=(None, None, None, 0))
    cells = torch.vmap(over_keys, in_dims=(None, None, 0, None))(block[0], block[1], queries, keys)
    if not cells.all():
        raise NotImplementedError(
            f"block_mask's mask_mod hides part of block {block.tolist()}, and a BlockPattern holds "
            "whole blocks. Use BlockPattern.from_mask(block_mask.to_dense().bool()), and give attn "
            "the finer mask as is_causal, window or a key-padding attn_mask."
        )
