"""Which tiles a row of blocks can see, and which of them need no masking."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparge_rocm.backends.triton.common import real_keys
from sparge_rocm.backends.triton.request import Request


class Reach(NamedTuple):
    first_query: Any
    last_query: Any
    start: Any  # no block before this one is visible,
    stop: Any  # nor this one, nor any after it
    full_start: Any  # the same for full tiles
    full_stop: Any


@triton.jit
def reach_of(
    request: Request,
    first_query: tl.tensor,
    stop_query: tl.tensor,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> Reach:
    batch, _, _, seq_q, seq_k, min_offset, max_offset = request
    last_query = tl.minimum(stop_query, seq_q) - 1
    first_key, end_key = (
        tl.maximum(first_query + min_offset, 0),
        tl.minimum(last_query + max_offset + 1, seq_k),
    )
    start = first_key // BLOCK_N
    stop = tl.where(first_key < end_key, tl.cdiv(end_key, BLOCK_N), start)
    if key_mask is not None:
        # The window covers only a part of the two outer blocks, and that part may be all padding.
        keys = tl.join(start, tl.maximum(stop - 1, 0))[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)
        seen = real_keys(keys, end_key, key_mask, batch, mask_stride) & (keys >= first_key)
        sees_first, sees_last = tl.split(tl.max(seen.to(tl.int32), 1))
        start, stop = start + 1 - sees_first, stop - 1 + sees_last
    full_start = tl.cdiv(tl.maximum(last_query + min_offset, 0), BLOCK_N)
    full_stop = tl.minimum(first_query + max_offset + 1, seq_k) // BLOCK_N
    return Reach(first_query, last_query, start, stop, full_start, full_stop)


@triton.jit
def classify(
    reach: Reach,
    columns: tl.tensor,
    key_counts: tl.tensor,
    batch: tl.tensor,
    blocks_k: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """(visible, full) for columns from `reach.start` on."""
    visible = columns < reach.stop
    full = (columns >= reach.full_start) & (columns < reach.full_stop)
    if key_counts is not None:
        counts = tl.load(key_counts + batch * blocks_k + columns, visible, 0)
        visible, full = counts > 0, full & (counts == BLOCK_N)
    return visible, full


@triton.jit
def in_window(
    reach: Reach, columns: tl.tensor, request: Request, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Whether the window holds all of each block, which may be ragged, for all of the queries."""
    first, last = columns * BLOCK_N, tl.minimum(columns * BLOCK_N + BLOCK_N, request.seq_k) - 1
    starts_within = first >= reach.last_query + request.min_offset
    return starts_within & (last <= reach.first_query + request.max_offset)
