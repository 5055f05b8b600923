"""Block selection: statistics first, then the rules that choose by them."""

import math
from typing import NamedTuple

import torch

from sparge_rocm import _blocks
from sparge_rocm._call import Call, rounds_up
from sparge_rocm.backends import _constants
from sparge_rocm.backends.torch._probe import probe_scores
from sparge_rocm.backends.torch._tokens import centred_keys, in_blocks, real_tokens


class BlockStats(NamedTuple):
    """What selection needs from Q and K, in fp32. No amount changes it."""

    scores: torch.Tensor  # [B, Hq, Nq, Nk]; their softmax over a row's candidates is its mass
    q_similarity: torch.Tensor  # [B, Hq, Nq]; 1 unless some head has a sim_threshold
    k_similarity: torch.Tensor  # [B, Hq, Nk]


def block_stats(call: Call) -> BlockStats:
    options = call.options
    similarity = max(options.sim_threshold) >= 0
    if options.predictor == "probe" and not similarity:
        scores = probe_scores(call)
        return BlockStats(scores, torch.ones_like(scores[..., 0]), torch.ones_like(scores[:, :, 0]))
    q = in_blocks(call.q, options.block_m).float()
    q_mean, q_similarity = _pool(q, real_tokens(call.q, options.block_m), similarity)
    real_keys = real_tokens(call.k, options.block_n, call.key_mask)
    k_mean, k_similarity = (
        pooled.repeat_interleave(call.heads_q // call.heads_k, 1)
        for pooled in _pool(centred_keys(call, torch.float32)[0], real_keys, similarity)
    )
    if options.predictor == "probe":
        return BlockStats(probe_scores(call), q_similarity, k_similarity)
    return BlockStats(options.scale * q_mean @ k_mean.mT, q_similarity, k_similarity)


def select_blocks(call: Call, stats: BlockStats, keep: torch.Tensor) -> None:
    """Write `keep`, a bool [B, Hq, Nq, Nk] tensor."""
    threshold = _per_head(call, call.options.sim_threshold)
    diverse_q = stats.q_similarity[..., None] <= threshold
    diverse_k = stats.k_similarity[:, :, None] <= threshold

    for rows in _blocks.row_chunks(call):
        visible, _ = _blocks.classify(call, rows)
        scores = stats.scores[:, :, rows].masked_fill(~visible | diverse_k, -math.inf)
        forced = diverse_q[:, :, rows] | diverse_k | _forced(call, rows)
        kept = (_best(call, scores, visible) | forced) & visible
        if call.options.round_up:
            kept |= visible & rounds_up(kept.sum(-1), visible.sum(-1))[..., None]
        keep[:, :, rows] = kept


def _per_head(call: Call, values: list[float]) -> torch.Tensor:
    return _constants.table(tuple(values), torch.float32, call.q.device)[:, None, None]


def _pool(
    blocks: torch.Tensor, real: torch.Tensor, similarity: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's mean, and the mean cosine between its tokens (1 unless asked for)."""
    count = real.sum(3).clamp(min=1)
    mean = blocks.sum(3) / count
    if not similarity:
        return mean, torch.ones_like(mean[..., 0])
    units = torch.nn.functional.normalize(blocks, dim=-1, eps=1e-30)
    return mean, (units.sum(3) / count).square().sum(-1).clamp(max=1)


def _best(call: Call, scores: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    amount = _per_head(call, call.options.amount)
    if call.options.by_mass:
        budget = (ranked.softmax(-1).cumsum(-1) < amount).sum(-1, keepdim=True) + 1
    else:
        budget = (amount * visible.sum(-1, keepdim=True)).floor().clamp(min=1)
    within = (torch.arange(call.blocks_k, device=scores.device) < budget) | (amount >= 1)
    return (
        torch.empty_like(within).expand(order.shape).scatter(-1, order, within.expand(order.shape))
    )


def _forced(call: Call, rows: slice) -> torch.Tensor:
    """bool [rows, Nk]: the sink, the diagonal and the dense tokens."""
    options, device = call.options, call.q.device
    first_q, last_q = (
        bound[rows, None] for bound in _blocks.block_bounds(call.seq_q, options.block_m, device)
    )
    first_k, last_k = _blocks.block_bounds(call.seq_k, options.block_n, device)
    forced = (first_k == 0) & options.attention_sink
    if options.keep_diagonal:
        start = first_q + call.band.diagonal - options.block_n * call.causal
        stop = last_q + call.band.diagonal
        forced = forced | ((first_k + options.block_n > start) & (first_k <= stop))
    for bounds in zip(options.dense_tokens[::2], options.dense_tokens[1::2], strict=True):
        for tokens, first, last in ((call.seq_q, first_q, last_q), (call.seq_k, first_k, last_k)):
            if span := range(tokens)[slice(*bounds)]:
                forced = forced | ((first < span.stop) & (last >= span.start))
    return forced
