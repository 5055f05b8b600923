"""Block selection: statistics first, by block means or probe rows, then the rules that choose."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparge_rocm._core.block_mask import (
    block_bounds,
    classify,
    exact_queries,
    row_chunks,
    rows_holding,
)
from sparge_rocm._core.device import constant_table
from sparge_rocm._core.options import (
    FILL_GROUP,
    FLAT,
    MASS_FLOOR,
    PROBE_ROWS,
    SURVEY_ROWS,
    SURVEY_WEIGHT,
    evenly_spaced,
    rounds_up,
)
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv, finite_or_zero
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import common
from sparge_rocm.backends.torch.common import unsupported as unsupported
from sparge_rocm.backends.torch.fill import pool_groups


class BlockStats(NamedTuple):
    """What selection needs from Q and K, in fp32. No threshold changes it."""

    # Their softmax over a row's candidates is its mass. A key that is not finite makes them so too.
    scores: torch.Tensor  # [B, Hq, Nq, Nk]
    q_similarity: torch.Tensor  # [B, Hq, Nq]; 1 unless some head has a sim_threshold
    k_similarity: torch.Tensor  # [B, Hq, Nk]
    need: torch.Tensor | None = None  # [B, Hq, Nq, Nk], in the unit of `fidelity`'s bar


def plan(problem: BlockProblem) -> Plan:
    return common.plan_of(
        lambda problem, block_mask: select_blocks(problem, block_stats(problem), block_mask)
    )


def block_stats(problem: BlockProblem) -> BlockStats:
    options = problem.options
    similarity = max(options.sim_threshold) >= 0
    if options.predictor == "probe":
        scores, lse = _probe(problem)
        need = _need(problem, scores.exp(), lse) if options.ranks_by_need else None
        if not similarity:
            q_ones, k_ones = torch.ones_like(scores[..., 0]), torch.ones_like(scores[:, :, 0])
            return BlockStats(scores, q_ones, k_ones, need)
    q = finite_or_zero(common.in_blocks(problem.q, options.block_m).float())
    q_mean, q_similarity = _pool(q, common.real_tokens(problem.q, options.block_m), similarity)
    real_keys = common.real_tokens(problem.k, options.block_n, problem.key_mask)
    k_mean, k_similarity = (
        x.repeat_interleave(problem.heads_q // problem.heads_k, 1)
        for x in _pool(common.centred_keys(problem, torch.float32)[0], real_keys, similarity)
    )
    if options.predictor == "probe":
        return BlockStats(scores, q_similarity, k_similarity, need)
    scores = options.scale * q_mean @ k_mean.mT
    return BlockStats(
        common.capped(scores, problem).where(scores.isfinite(), scores), q_similarity, k_similarity
    )


def select_blocks(problem: BlockProblem, stats: BlockStats, block_mask: torch.Tensor) -> None:
    """Write `block_mask`, a bool [B, Hq, Nq, Nk] tensor."""
    sim_threshold = _per_head(problem, problem.options.sim_threshold)
    diverse_q = stats.q_similarity[..., None] <= sim_threshold
    diverse_k = stats.k_similarity[:, :, None] <= sim_threshold

    exact = rows_holding(exact_queries(problem), problem.options.block_m)

    for rows in row_chunks(problem):
        visible, _ = classify(problem, rows)
        scores = stats.scores[:, :, rows]
        poisoned = (visible & ~scores.isfinite()).any(-1, keepdim=True)
        dense = diverse_q[:, :, rows] | exact[:, :, rows] | poisoned
        if problem.options.rule == "fidelity":
            dense = dense | _is_flat(scores.exp().where(visible, 0), visible)
        forced = dense | diverse_k | _forced(problem, rows)
        ranked = scores if stats.need is None else stats.need[:, :, rows]
        chosen = _best(problem, ranked.masked_fill(~visible | diverse_k, -math.inf), visible)
        kept = (chosen | forced) & visible
        if problem.options.round_up:
            kept |= visible & rounds_up(kept.sum(-1), visible.sum(-1))[..., None]
        block_mask[:, :, rows] = kept


def _per_head(problem: BlockProblem, values: Sequence[float]) -> torch.Tensor:
    return constant_table(tuple(values), torch.float32, problem.q.device)[:, None, None]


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


def _best(problem: BlockProblem, scores: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    threshold = _per_head(problem, problem.options.threshold)
    if problem.options.rule == "cdf":
        budget = (ranked.softmax(-1).cumsum(-1) < threshold).sum(-1, keepdim=True) + 1
    elif problem.options.rule == "fidelity":
        over = scores * visible.sum(-1, keepdim=True) > 1 - threshold
        budget = over.sum(-1, keepdim=True).clamp(min=problem.options.least_kept)
    else:
        budget = (threshold * visible.sum(-1, keepdim=True)).floor().clamp(min=1)
    within = (torch.arange(problem.blocks_k, device=scores.device) < budget) | (threshold >= 1)
    return (
        torch.empty_like(within).expand(order.shape).scatter(-1, order, within.expand(order.shape))
    )


def _is_flat(mass: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    return (mass.sum(-1).square() >= FLAT * visible.sum(-1) * mass.square().sum(-1))[..., None]


def _forced(problem: BlockProblem, rows: slice) -> torch.Tensor:
    """bool [rows, Nk]: the sink, the diagonal and the dense tokens."""
    options, device = problem.options, problem.q.device
    first_q, last_q = (
        bound[rows, None] for bound in block_bounds(problem.seq_q, options.block_m, device)
    )
    first_k, last_k = block_bounds(problem.seq_k, options.block_n, device)
    forced = (first_k == 0) & options.attention_sink
    if options.keep_diagonal:
        start = first_q + problem.window.diagonal - options.block_n * problem.causal
        stop = last_q + problem.window.diagonal
        forced = forced | ((first_k + options.block_n > start) & (first_k <= stop))
    for bounds in zip(options.dense_tokens[::2], options.dense_tokens[1::2], strict=True):
        for tokens, first, last in (
            (problem.seq_q, first_q, last_q),
            (problem.seq_k, first_k, last_k),
        ):
            if span := range(tokens)[slice(*bounds)]:
                forced = forced | ((first < span.stop) & (last >= span.start))
    return forced


def _sampled_queries(
    problem: BlockProblem, offsets: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The numbers [Nq, n] of these queries of each block, and the queries, scaled and in fp32."""
    first, last = block_bounds(problem.seq_q, problem.options.block_m, problem.q.device)
    places = first[:, None] + constant_table(tuple(offsets), first.dtype, first.device)
    places = places.minimum(last[:, None])
    return places, finite_or_zero(problem.q[:, :, places].float()) * problem.options.scale


def _probe(problem: BlockProblem) -> tuple[torch.Tensor, torch.Tensor]:
    """fp32 [B, Hq, Nq, Nk]: the log of the mass that a query block's probe rows give, summed.

    Also those rows' lse, if blocks are ranked by need.
    """
    options, device, block = problem.options, problem.q.device, problem.options.block_n
    probes, q = _sampled_queries(problem, evenly_spaced(PROBE_ROWS, options.block_m))
    k = common.in_blocks(problem.k, block, problem.key_mask).float()
    finite = k.sum((3, 4)).isfinite().repeat_interleave(problem.heads_q // problem.heads_k, 1)
    k = k.flatten(2, 3)
    real = common.real_tokens(problem.k, block, problem.key_mask).flatten(1)
    keys = torch.arange(k.shape[2], device=device)

    mass, lse = q.new_zeros(problem.map_shape), q.new_zeros(q.shape[:4])
    for item, heads, kv_heads, rows in common.pieces(problem, PROBE_ROWS * len(keys)):
        some, every = common.reach(problem, rows)
        if not some:
            continue
        start, stop = some.start // block * block, cdiv(some.stop, block) * block
        queries, head_keys = q[item, heads, rows], k[item, kv_heads, start:stop]
        scores = queries.reshape(len(head_keys), -1, problem.head_dim) @ head_keys.mT
        scores = common.capped(scores, problem).view(*queries.shape[:3], -1)
        edges = [(start, min(every.start, stop)), (max(every.stop, start), stop)]
        for left, right in edges if problem.key_mask is None else [(start, stop)]:
            seen = problem.window.holds(probes[rows, :, None], keys[left:right])
            hidden = ~(seen & real[item, left:right])
            scores[..., left - start : right - start].masked_fill_(hidden, -math.inf)
        weights = scores.softmax(-1)
        by_block = weights.unflatten(-1, (-1, block)).sum(-1)
        # A probe that sees nothing gives NaN.
        mass[item, heads, rows, start // block : stop // block] = by_block.nansum(2)
        if options.ranks_by_need:
            lse[item, heads, rows] = scores.amax(-1) - weights.amax(-1).log()
    return mass.clamp_(min=MASS_FLOOR).log_().masked_fill_(~finite[:, :, None], math.nan), lse


def _need(problem: BlockProblem, mass: torch.Tensor, lse: torch.Tensor) -> torch.Tensor:
    """The probes' mass that fill would miss, plus the survey rows' mass on spread-out groups."""
    options, groups, need = problem.options, pool_groups(problem), torch.empty_like(mass)
    assert groups.spread is not None
    weights = SURVEY_WEIGHT * groups.spread.repeat_interleave(problem.heads_q // problem.heads_k, 1)
    _, q = _sampled_queries(problem, range(0, options.block_m, options.block_m // SURVEY_ROWS))
    probes = slice(SURVEY_ROWS // PROBE_ROWS // 2, None, SURVEY_ROWS // PROBE_ROWS)
    for item, heads, kv_heads, rows in common.pieces(problem, SURVEY_ROWS * groups.k.shape[2]):
        queries, keys = q[item, heads, rows], groups.k[item, kv_heads].float()
        scores = queries.reshape(len(keys), -1, problem.head_dim) @ keys.mT
        scores = scores.add_(groups.bias[item, kv_heads, None]).view(*queries.shape[:3], -1)
        filled = (scores[:, :, probes] - lse[item, heads, rows, :, None]).exp().mean(2)
        change = weights[item, heads, None] * scores.softmax(-1).mean(2) - filled
        change = common.in_blocks(change[..., None], options.block_n // FILL_GROUP).sum((3, 4))
        unit = 2 * filled.sum(-1, keepdim=True).clamp(min=MASS_FLOOR).sqrt()
        need[item, heads, rows] = (mass[item, heads, rows] / PROBE_ROWS + change) / unit
    return need
