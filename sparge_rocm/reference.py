"""What every back end must compute, in float64 and without regard for speed.

Each function takes the arguments of its namesake in `sparge_rocm`. Quantisation is not modelled.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from sparge_rocm._call import (
    FILL_GROUP,
    MASS_FLOOR,
    PROBE_ROWS,
    TILT_ROWS,
    Call,
    evenly_spaced,
    rounds_up,
)
from sparge_rocm._cells import ABSENT, Cells
from sparge_rocm._pattern import BlockPattern
from sparge_rocm._request import parse
from sparge_rocm._tiles import unpack_bits

__all__ = ["attn", "predict", "tolerance"]

Rows = slice | list[int]


def predict(
    q: torch.Tensor,
    k: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    *,
    margin: float = 0.0,
    **options: Any,
) -> BlockPattern:
    """The kept blocks. A positive `margin` also keeps near-ties; a negative one drops them."""
    call, _ = _call(q, k, None, attn_mask, is_causal, **options)
    keep, visible = _select(call, margin)
    block_size = (call.options.block_m, call.options.block_n)
    return BlockPattern(keep, block_size, (call.seq_q, call.seq_k), visible.sum())


def attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    chosen: BlockPattern | None = None,
    warp_rows: int = 32,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """(out, lse), both in float64. Under pv_skip="warp", `warp_rows` rows vote together.

    `chosen` replaces the prediction, to follow a back end through near-ties. Unlike `pattern`, it
    leaves fill on.
    """
    call, cut = _call(q, k, v, attn_mask, is_causal, chosen=chosen, **options)
    k, v, pooled_bias = _keys_and_values(call)
    parts = [
        _attend(_scores(call, rows, k), bias, v)
        for rows, bias in _biases(call, cut, k, pooled_bias, warp_rows)
    ]
    out, lse = (torch.cat(column, 2) for column in zip(*parts, strict=True))
    return out.transpose(1, 2) if options.get("layout") == "bshd" else out, lse


def tolerance(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    chosen: BlockPattern | None = None,
    warp_rows: int = 32,
    **options: Any,
) -> float:
    """The largest absolute error that an output may have.

    It is twice the error of PyTorch's own attention in the same dtype over the same cells, plus
    one rounding of the largest output.
    """
    call, cut = _call(q, k, v, attn_mask, is_causal, chosen=chosen, **options)
    k, v, pooled_bias = _keys_and_values(call)
    keys, values = k.to(q.dtype), v.to(q.dtype)
    error = largest = 0.0
    for rows, bias in _biases(call, cut, k, pooled_bias, warp_rows):
        bias = bias.to(q.dtype)  # for both sides, so that this rounding does not count as error
        exact, lse = _attend(_scores(call, rows, k), bias, v)
        own = torch.nn.functional.scaled_dot_product_attention(
            call.q[:, :, rows], keys, values, bias, scale=call.options.scale
        )
        own = torch.where(lse[..., None] > -math.inf, own, 0)
        error = max(error, float((own - exact).abs().max()))
        largest = max(largest, float(exact.abs().max()))
    return 2 * error + torch.finfo(q.dtype).eps * largest


def _call(
    *arguments: Any, chosen: BlockPattern | None = None, **options: Any
) -> tuple[Call, Cells | None]:
    request = parse(*arguments, **options)
    if request.general_mask is not None:
        raise NotImplementedError("attn_mask must be key padding: a bool [B, 1, 1, Sk] mask")
    if chosen is None:
        return request.call, request.cells
    return dataclasses.replace(request.call, keep=chosen._table_for(request.q, request.k)), None


def _query_blocks(call: Call) -> list[slice]:
    block = call.options.block_m
    return [slice(start, min(start + block, call.seq_q)) for start in range(0, call.seq_q, block)]


def _real_keys(call: Call) -> torch.Tensor:
    """bool [B, 1, Sk]"""
    if call.key_mask is None:
        return call.q.new_ones(call.batch, 1, call.seq_k, dtype=torch.bool)
    return call.key_mask[:, None]


def _real_keys_only(call: Call, x: torch.Tensor) -> torch.Tensor:
    return torch.where(_real_keys(call)[..., None], x, 0)


def _in_band(call: Call, rows: Rows) -> torch.Tensor:
    """bool [rows, Sk]"""
    queries, keys = (torch.arange(n, device=call.q.device) for n in (call.seq_q, call.seq_k))
    offset = keys - queries[rows, None]
    return (call.band.low <= offset) & (offset <= call.band.high)


def _seen(call: Call, rows: Rows) -> torch.Tensor:
    """bool [B, 1, rows, Sk]: the pairs that the masks allow."""
    return _in_band(call, rows) & _real_keys(call)[:, :, None]


def _scores(call: Call, rows: Rows, k: torch.Tensor) -> torch.Tensor:
    return call.options.scale * call.q[:, :, rows].double() @ k.mT


def _for_query_heads(call: Call, x: torch.Tensor) -> torch.Tensor:
    return x.repeat_interleave(call.heads_q // call.heads_k, 1)


def _per_head(call: Call, values: list[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device=call.q.device)[:, None, None]


def _in_blocks(x: torch.Tensor, block: int, padding: float = 0) -> torch.Tensor:
    """[..., S] as [..., N, block]."""
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % block), value=padding)
    return padded.unflatten(-1, (-1, block))


def _pool(x: torch.Tensor, real: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's mean [B, H, N, D] and mean cosine between its tokens [B, H, N]."""
    x = torch.where(real[..., None], x, 0)
    units = x / x.norm(dim=-1, keepdim=True).clamp(min=1e-300)
    count = _in_blocks(real, block).sum(-1).clamp(min=1)[..., None]
    mean, mean_unit = (_in_blocks(y.mT, block).sum(-1).mT / count for y in (x, units))
    return mean, mean_unit.square().sum(-1)


def _select(call: Call, margin: float = 0.0) -> tuple[torch.Tensor, torch.Tensor]:
    """(kept, visible) as bool [B, Hq, Nq, Nk]."""
    options, real = call.options, _real_keys(call)
    rows = [_in_blocks(_seen(call, r).any(2), options.block_n).any(-1) for r in _query_blocks(call)]
    visible = torch.stack(rows, 2).expand(call.map_shape)
    if call.keep is not None:
        return call.keep & visible, visible

    q, k = call.q.double(), _real_keys_only(call, call.k.double())
    if options.smooth_k:
        k = k - k.sum(2, keepdim=True) / real.sum(-1).clamp(min=1)[..., None, None]
    q_mean, q_similarity = _pool(q, real.new_ones(1, 1, call.seq_q), options.block_m)
    k_mean, k_similarity = (_for_query_heads(call, x) for x in _pool(k, real, options.block_n))
    threshold = _per_head(call, options.sim_threshold)
    diverse_q = q_similarity[..., None] <= threshold
    diverse_k = k_similarity[:, :, None] <= threshold

    candidate = visible & ~diverse_k
    scores = _probe(call) if options.predictor == "probe" else options.scale * q_mean @ k_mean.mT
    count = visible.sum(-1, keepdim=True)
    chosen = _best(call, scores.masked_fill(~candidate, -math.inf), count, margin)
    keep = (chosen | diverse_q | diverse_k | _forced(call)) & visible
    if options.round_up:
        keep = keep | (visible & rounds_up(keep.sum(-1, keepdim=True), count))
    return keep, visible


def _probe(call: Call) -> torch.Tensor:
    """[B, Hq, Nq, Nk]: the log of the softmax mass that a few rows of a query block give."""
    k = _for_query_heads(call, call.k.double())
    offsets, masses = evenly_spaced(PROBE_ROWS, call.options.block_m), []
    for block in _query_blocks(call):
        rows = [min(block.start + offset, block.stop - 1) for offset in offsets]
        weights = _scores(call, rows, k).where(_seen(call, rows), -math.inf).softmax(-1)
        masses.append(_in_blocks(weights.nan_to_num(), call.options.block_n).sum((2, 4)))
    return torch.stack(masses, 2).clamp(min=MASS_FLOOR).log()


def _best(call: Call, scores: torch.Tensor, visible: torch.Tensor, margin: float) -> torch.Tensor:
    """A block is chosen if those ranked ahead of it do not fill the budget."""
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    ahead = order.argsort(-1)
    if margin:
        ahead = torch.searchsorted(-ranked, -(scores + margin)) - int(margin < 0)
    amount = _per_head(call, call.options.amount)
    if call.options.by_mass:
        mass = torch.nn.functional.pad(ranked.softmax(-1).nan_to_num().cumsum(-1), (1, 0))
        within = mass.gather(-1, ahead.clamp(min=0)) < amount + margin
    else:
        within = ahead < (amount.float() * visible.float()).floor()
    return within | (ahead == 0) | (amount >= 1)


def _forced(call: Call) -> torch.Tensor:
    """bool [Nq, Nk]: the blocks kept whatever their scores."""
    options, diagonal = call.options, call.band.diagonal
    forced = call.q.new_zeros(call.blocks_q, call.blocks_k, dtype=torch.bool)
    forced[:, 0] = options.attention_sink
    for i, rows in enumerate(_query_blocks(call) if options.keep_diagonal else []):
        first = (rows.start + diagonal) // options.block_n - call.causal
        last = (rows.stop - 1 + diagonal) // options.block_n
        forced[i, max(first, 0) : max(last + 1, 0)] = True
    dense_q, dense_k = forced.new_zeros(call.seq_q), forced.new_zeros(call.seq_k)
    for start, stop in zip(options.dense_tokens[::2], options.dense_tokens[1::2], strict=True):
        dense_q[start:stop] = dense_k[start:stop] = True
    dense_rows = _in_blocks(dense_q, options.block_m).any(-1)
    return forced | dense_rows[:, None] | _in_blocks(dense_k, options.block_n).any(-1)


def _skipped(call: Call, scores: torch.Tensor, seen: torch.Tensor, warp_rows: int) -> torch.Tensor:
    """PV-skip for one query block: bool [B, Hq, rows, Nk].

    Kernels visit the tiles that need no masking first, then the others, each in ascending order.
    """
    options = call.options
    top = _in_blocks(scores, options.block_n, -math.inf).amax(-1) * math.log2(math.e)
    masked = ~_in_blocks(seen.all(2, keepdim=True), options.block_n).all(-1)
    order = masked.argsort(dim=-1, stable=True).expand(top.shape)
    threshold = _per_head(call, options.pv_threshold)
    skipped = torch.zeros_like(top, dtype=torch.bool)
    group = warp_rows if options.pv_skip == "warp" else options.block_m
    for start in range(0, top.shape[2], group):
        rows = slice(start, start + group)
        visited = top[:, :, rows].gather(-1, order[:, :, rows])
        before = torch.nn.functional.pad(visited.cummax(-1).values, (1, -1), value=-math.inf)
        agrees = (visited == -math.inf) | (visited - before + threshold <= 0)
        votes = agrees.all(2, keepdim=True).expand(visited.shape)
        skipped[:, :, rows].scatter_(-1, order[:, :, rows], votes)
    return skipped


def _pool_groups(call: Call, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """Fill's keys and values [B, Hk, groups, D], and the log of their weights [B, Hk, groups].

    A group's keys are averaged by the softmax that the mean query gives them, and its weight is
    the exponential of their entropy. That is exact for the mean query, and for equal keys.
    """
    sample = call.q[:, :, evenly_spaced(TILT_ROWS, call.seq_q)].double()
    mean_q = sample.unflatten(1, (call.heads_k, -1)).mean((2, 3)).nan_to_num(0, 0, 0)
    scores = (call.tilt_scale * k @ mean_q[..., None])[..., 0].where(_real_keys(call), -math.inf)
    weights = _in_blocks(scores, FILL_GROUP, -math.inf).softmax(-1).nan_to_num()
    means = [(_in_blocks(x.mT, FILL_GROUP) * weights[:, :, None]).sum(-1).mT for x in (k, v)]
    entropy = torch.special.entr(weights).sum(-1).where(weights.any(-1), -math.inf)
    return [*(x.to(call.q.dtype).double() for x in means), entropy]


def _keys_and_values(call: Call) -> list[torch.Tensor]:
    """For each query head: K and V, each followed by any pooled groups; and those groups' bias."""
    assert call.v is not None
    k, v = (_real_keys_only(call, x.double()) for x in (call.k, call.v))
    bias = k[:, :, :0, 0]
    if call.options.fill:
        pooled_k, pooled_v, bias = _pool_groups(call, k, v)
        k, v = torch.cat([k, pooled_k], 2), torch.cat([v, pooled_v], 2)
    return [_for_query_heads(call, x) for x in (k, v, bias)]


def _times_counted(call: Call, cut: Cells, block: int, rows: slice) -> torch.Tensor:
    """[B|1, H|1, rows, Sk]: how many of a tile's listings keep each cell."""
    cuts = cut.cuts[:, :, block]
    kept = unpack_bits(cut.by_query[cuts]) & (cuts != ABSENT)[..., None, None]
    times = kept.sum(2, dtype=torch.float64).transpose(2, 3).flatten(3)
    return times[:, :, : rows.stop - rows.start, : call.seq_k]


def _biases(
    call: Call, cut: Cells | None, k: torch.Tensor, pooled_bias: torch.Tensor, warp_rows: int
) -> Iterator[tuple[slice, torch.Tensor]]:
    """For each query block: its rows, and what they add to their scores with `k` (-inf hides)."""
    keep, block_n = _select(call)[0], call.options.block_n

    def by_key(blocks: torch.Tensor) -> torch.Tensor:
        return blocks.repeat_interleave(block_n, -1)[..., : call.seq_k]

    for i, rows in enumerate(_query_blocks(call)):
        times = k.new_ones(()) if cut is None else _times_counted(call, cut, i, rows)
        seen = _seen(call, rows) & (times > 0)
        cells = seen & by_key(keep[:, :, i, None])
        if call.options.pv_skip != "none":
            scores = _scores(call, rows, k[:, :, : call.seq_k]).where(cells, -math.inf)
            cells = cells & ~by_key(_skipped(call, scores, seen, warp_rows))
        bias = times.log().where(cells, -math.inf)
        if call.options.fill:
            uncut = _in_blocks(_in_band(call, rows).all(0), block_n, True).all(-1)
            filled = by_key(uncut & ~keep[:, :, i])[..., ::FILL_GROUP]
            pooled = pooled_bias.where(filled, -math.inf)[:, :, None]
            bias = torch.cat([bias, pooled.expand(*cells.shape[:3], -1)], -1)
        yield rows, bias


def _attend(
    scores: torch.Tensor, bias: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    cells = bias > -math.inf
    scores = (scores + bias).where(cells, -math.inf)
    lse = scores.logsumexp(-1)
    return (scores - lse[..., None]).exp().where(cells, 0) @ v, lse
