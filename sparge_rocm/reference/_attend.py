"""Attention over the kept blocks, with fill and PV-skip as biases of the scores."""

import math
from collections.abc import Iterator

import torch

from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm.reference._call import Call
from sparge_rocm.reference._fill import FILL_GROUP
from sparge_rocm.reference._select import select_blocks
from sparge_rocm.reference._tensors import finite, in_blocks


def attend(
    scores: torch.Tensor, bias: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    cells = bias > -math.inf
    scores = (scores + bias).where(cells, -math.inf)
    weights, (largest, top) = scores.softmax(-1), scores.max(-1, keepdim=True)
    lse = largest - weights.gather(-1, top).log()  # logsumexp takes four times as long
    lse = lse[..., 0].where(cells.any(-1), -math.inf)
    weights = weights.where(cells, 0)
    if v.sum().isfinite():
        return weights @ v.double(), lse
    spoilt = cells.double() @ (~v.isfinite()).double() > 0  # the rows that see it, and no others
    return (weights @ finite(v)).masked_fill(spoilt, math.nan), lse


def biases(
    call: Call,
    pattern: BlockPattern | None,
    k: torch.Tensor,
    pooled_bias: torch.Tensor,
    warp_rows: int,
) -> Iterator[tuple[slice, torch.Tensor]]:
    """For each query block: its rows, and what they add to their scores with `k` (-inf hides)."""
    keep, block_n = select_blocks(call)[0], call.config.block_n

    def by_key(blocks: torch.Tensor) -> torch.Tensor:
        return blocks.repeat_interleave(block_n, -1)[..., : call.seq_k]

    for i, rows in enumerate(call.query_blocks()):
        times = _times_counted(call, pattern, rows)
        seen = call.seen(rows) & (times > 0)
        cells = seen & by_key(keep[:, :, i, None])
        if call.config.pv_skip != "none":
            scores = call.scores(rows, k[:, :, : call.seq_k]).where(cells, -math.inf)
            cells = cells & ~by_key(_skipped(call, scores, seen, warp_rows))
        bias = times.log().where(cells, -math.inf)
        if call.config.fill:
            uncut = in_blocks(call.in_window(rows).all(0), block_n, True).all(-1)
            filled = by_key(uncut & ~keep[:, :, i])[..., ::FILL_GROUP]
            pooled = pooled_bias.where(filled, -math.inf)[:, :, None]
            bias = torch.cat([bias, pooled.expand(*cells.shape[:3], -1)], -1)
        yield rows, bias


def _times_counted(call: Call, pattern: BlockPattern | None, rows: slice) -> torch.Tensor:
    """[B, Hq, rows, Sk], or 1: how often FlexAttention's lists and `mask_mod` count each cell."""
    if pattern is None or pattern._flex_blocks is None:
        return call.q.new_ones((), dtype=torch.float64)
    from torch.nn.attention.flex_attention import create_mask

    full, partial, mask_mod = pattern._flex_blocks
    cells = create_mask(
        lambda b, h, query, key: mask_mod(b, h, query + rows.start, key),
        call.q.shape[0],
        call.q.shape[1],
        rows.stop - rows.start,
        call.seq_k,
        full.device,
    )
    block_m, block_n = pattern.block_size
    row = torch.arange(rows.start, rows.stop)[:, None] // block_m
    columns = torch.arange(call.seq_k) // block_n
    times = full[:, :, row, columns] + partial[:, :, row, columns] * cells
    return times.to(call.q.device, torch.float64)


def _skipped(call: Call, scores: torch.Tensor, seen: torch.Tensor, warp_rows: int) -> torch.Tensor:
    """PV-skip for one query block: bool [B, Hq, rows, Nk].

    Kernels visit the tiles that need no masking first, then the others, each in ascending order.
    """
    config = call.config
    top = in_blocks(scores, config.block_n, -math.inf).amax(-1) * math.log2(math.e)
    masked = ~in_blocks(seen.all(2, keepdim=True), config.block_n).all(-1)
    order = masked.argsort(dim=-1, stable=True).expand(top.shape)
    threshold = call.per_head(config.pv_threshold)
    skipped = torch.zeros_like(top, dtype=torch.bool)
    group = warp_rows if config.pv_skip == "warp" else config.block_m
    for start in range(0, top.shape[2], group):
        rows = slice(start, start + group)
        visited = top[:, :, rows].gather(-1, order[:, :, rows])
        before = torch.nn.functional.pad(visited.cummax(-1).values, (1, -1), value=-math.inf)
        agrees = (visited == -math.inf) | (visited - before + threshold <= 0)
        votes = agrees.all(2, keepdim=True).expand(visited.shape)
        skipped[:, :, rows].scatter_(-1, order[:, :, rows], votes)
    return skipped
