"""Which blocks a call keeps."""

import math
from dataclasses import replace

import torch

from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm.reference._call import Call
from sparge_rocm.reference._fill import FILL_GROUP, pool_groups
from sparge_rocm.reference._tensors import finite, in_blocks, middles

_PROBE_ROWS = 4
_SURVEY_ROWS, _SURVEY_WEIGHT = 32, 2.5
_MASS_FLOOR = 2.0**-64
_EXACT_ROWS = 128
_DEFAULT_LEAST_KEYS, _FLAT = 3328, 0.9


def select_blocks(call: Call, margin: float = 0.0) -> tuple[torch.Tensor, torch.Tensor]:
    """(kept, visible) as bool [B, Hq, Nq, Nk]."""
    if call.is_empty:
        none = call.q.new_zeros(call.map_shape, dtype=torch.bool)
        return none, none
    config, real = call.config, call.real_keys
    rows = [in_blocks(call.seen(r).any(2), config.block_n).any(-1) for r in call.query_blocks()]
    visible = torch.stack(rows, 2).expand(call.map_shape)
    if call.given is not None:
        return _given_blocks(call, call.given) & visible, visible

    q, k = finite(call.q), call.real_keys_only(call.k.double())
    spoilt = call.for_query_heads(in_blocks(~k.isfinite().all(-1), config.block_n).any(-1))
    if config.smooth_k:
        sums = finite(in_blocks(k.mT, config.block_n).sum(-1)).sum(-1)[:, :, None]
        k = k - sums / real.sum(-1).clamp(min=1)[..., None, None]
    q_mean, q_similarity = _pool(q, real.new_ones(1, 1, call.seq_q), config.block_m)
    k_mean, k_similarity = (call.for_query_heads(x) for x in _pool(k, real, config.block_n))
    threshold = call.per_head(-1 if config.sim_threshold is None else config.sim_threshold)
    diverse_q = q_similarity[..., None] <= threshold
    diverse_k = k_similarity[:, :, None] <= threshold

    candidate = visible & ~diverse_k
    scores = call.capped(call.scale * q_mean @ k_mean.mT)
    scores = _probe(call) if config.predictor == "probe" else scores
    count = visible.sum(-1, keepdim=True)
    can_rank = call.orders is not None and config.fill and config.predictor == "probe"
    if config.fidelity is not None or (config.topk is not None and can_rank):
        mass = scores.exp().where(visible, 0) / _PROBE_ROWS
        chosen = _neediest(call, mass, candidate, count, margin)
    else:
        chosen = _best(call, scores.masked_fill(~candidate, -math.inf), count, margin)
    dense = diverse_q | (visible & spoilt[:, :, None]).any(-1, keepdim=True)
    if config.predictor == "probe" and call.right == 0:
        dense = dense | _last_rows(call)
    keep = (chosen | dense | diverse_k | _forced(call)) & visible
    if call.rounds_up:
        keep = keep | (visible & (count - keep.sum(-1, keepdim=True) <= 2 + count // 8))
    return keep, visible


def _given_blocks(call: Call, pattern: BlockPattern) -> torch.Tensor:
    """The pattern in tiles: those that hold a cell of a kept block."""
    kept, (block_m, block_n) = pattern.to_mask(), pattern.block_size
    rows = [
        kept[:, :, r.start // block_m : (r.stop - 1) // block_m + 1] for r in call.query_blocks()
    ]
    by_key = (x.any(2)[..., torch.arange(call.seq_k) // block_n] for x in rows)
    return torch.stack([in_blocks(x, call.config.block_n).any(-1) for x in by_key], 2)


def _pool(x: torch.Tensor, real: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's mean [B, H, N, D] and mean cosine between its tokens [B, H, N]."""
    x = torch.where(real[..., None], x, 0)
    units = x / x.norm(dim=-1, keepdim=True).clamp(min=1e-300)
    count = in_blocks(real, block).sum(-1).clamp(min=1)[..., None]
    mean, mean_unit = (in_blocks(y.mT, block).sum(-1).mT / count for y in (x, units))
    return mean, mean_unit.square().sum(-1)


def _last_rows(call: Call) -> torch.Tensor:
    """bool [B, 1, Nq, 1]: the blocks of the last queries, counted with and without padding."""
    last = torch.zeros(len(call.q), 1, call.seq_q, dtype=torch.bool, device="cpu")
    last[..., -_EXACT_ROWS:] = True
    for item, real in enumerate(call.real_keys[:, 0].tolist()):
        padded = {key - call.diagonal for key, is_real in enumerate(real) if not is_real}
        last[item, 0, [r for r in range(call.seq_q) if r not in padded][-_EXACT_ROWS:]] = True
    return in_blocks(last, call.config.block_m).any(-1, keepdim=True).to(call.q.device)


def _probe_rows(call: Call) -> list[list[int]]:
    offsets = middles(_PROBE_ROWS, call.config.block_m)
    return [[min(x.start + offset, x.stop - 1) for offset in offsets] for x in call.query_blocks()]


def _pooled_masses(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    """[B, Hq, Nq, Nk]: the mean mass of each block's pooled keys.

    First for the probe rows, out of their true total. Then for the survey rows, among pooled keys,
    with each weighted by its spread.
    """
    call, k = replace(call, q=finite(call.q)), call.real_keys_only(call.k.double())
    pooled_k, _, bias, spread = (call.for_query_heads(x) for x in pool_groups(call, k, k))
    k, step, masses = call.for_query_heads(k), call.config.block_m // _SURVEY_ROWS, []
    for block, rows in zip(call.query_blocks(), _probe_rows(call), strict=True):
        lse = call.scores(rows, k).where(call.seen(rows), -math.inf).logsumexp(-1, keepdim=True)
        filled = (call.scores(rows, pooled_k) + bias[:, :, None] - lse).exp()
        surveyed = [min(block.start + i * step, block.stop - 1) for i in range(_SURVEY_ROWS)]
        shares = (call.scores(surveyed, pooled_k) + bias[:, :, None]).softmax(-1)
        both = torch.stack([filled.mean(2), shares.mean(2) * spread])
        masses.append(in_blocks(both, call.config.block_n // FILL_GROUP).sum(-1))
    filled, shares = torch.stack(masses, 3)
    return filled, shares


def _neediest(
    call: Call, mass: torch.Tensor, candidate: torch.Tensor, visible: torch.Tensor, margin: float
) -> torch.Tensor:
    """The blocks that fill stands in for worst, given the probe rows' mean `mass`."""
    filled, shares = _pooled_masses(call)
    need = (mass - filled + _SURVEY_WEIGHT * shares).where(candidate, -math.inf)
    own, others = need + margin * (mass + shares), need - margin * (mass + shares)
    ahead = need.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    if margin:
        ahead = torch.searchsorted((-others).sort(-1).values, -own) - int(margin < 0)
    if call.config.fidelity is None:
        return _within_topk(call, ahead, visible)
    fidelity = call.per_head(call.config.fidelity)
    allowed = 2 * (1 - fidelity) * (1 - margin) * filled.sum(-1, keepdim=True).sqrt() / visible
    least = _DEFAULT_LEAST_KEYS // call.config.block_n if call.rounds_up else 1
    flat = 1 / mass.square().sum(-1, keepdim=True) >= (_FLAT - margin) * visible
    return (own > allowed) | (ahead < least) | flat | (fidelity >= 1)


def _probe(call: Call) -> torch.Tensor:
    """[B, Hq, Nq, Nk]: the log of the softmax mass that a few rows of a query block give."""
    call, k = replace(call, q=finite(call.q)), call.for_query_heads(call.k.double())
    masses = []
    for rows in _probe_rows(call):
        weights = call.scores(rows, k).where(call.seen(rows), -math.inf).softmax(-1)
        masses.append(in_blocks(weights.nan_to_num(), call.config.block_n).sum((2, 4)))
    return torch.stack(masses, 2).clamp(min=_MASS_FLOOR).log()


def _best(call: Call, scores: torch.Tensor, visible: torch.Tensor, margin: float) -> torch.Tensor:
    """A block is chosen if those ranked ahead of it do not fill the budget."""
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    ahead = order.argsort(-1)
    if margin:
        ahead = torch.searchsorted(-ranked, -(scores + margin)) - int(margin < 0)
    if call.config.topk is not None:
        return _within_topk(call, ahead, visible)
    cdf = call.per_head(call.config.cdf)
    mass = torch.nn.functional.pad(ranked.softmax(-1).nan_to_num().cumsum(-1), (1, 0))
    return (mass.gather(-1, ahead.clamp(min=0)) < cdf + margin) | (ahead == 0) | (cdf >= 1)


def _within_topk(call: Call, ahead: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    topk = call.per_head(call.config.topk)
    return (ahead < (topk.float() * visible.float()).floor()) | (ahead == 0) | (topk >= 1)


def _forced(call: Call) -> torch.Tensor:
    """bool [Nq, Nk]: the blocks kept whatever their scores."""
    config, diagonal = call.config, call.diagonal
    forced = call.q.new_zeros(call.map_shape[2:], dtype=torch.bool)
    forced[:, 0] = config.attention_sink
    for i, rows in enumerate(call.query_blocks() if config.keep_diagonal else []):
        first = (rows.start + diagonal) // config.block_n - (call.right == 0)
        last = (rows.stop - 1 + diagonal) // config.block_n
        forced[i, max(first, 0) : max(last + 1, 0)] = True
    dense_q, dense_k = forced.new_zeros(call.seq_q), forced.new_zeros(call.seq_k)
    for start, stop in config.dense_tokens:
        dense_q[start:stop] = dense_k[start:stop] = True
    dense_rows = in_blocks(dense_q, config.block_m).any(-1)
    return forced | dense_rows[:, None] | in_blocks(dense_k, config.block_n).any(-1)
