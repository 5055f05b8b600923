"""What every back end must compute, in float64 and without regard for speed.

Each function takes the arguments of its namesake in `sparge_rocm`. Quantisation is not modelled.

This is the oracle, so it shares no arithmetic with the product: it reads the caller's arguments
itself, and states every constant again. It calls the validator only to have bad input refused.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._validate import parse
from sparge_rocm.reference._regroup import find_orders

__all__ = ["attn", "predict", "tolerance"]

_PROBE_ROWS = 4
_MASS_FLOOR = 2.0**-64
_EXACT_ROWS = 128
_FILL_GROUP = 32
_MEAN_QUERY_ROWS = 32
_DEFAULT_CDF, _DEFAULT_CAUSAL_CDF = 0.94, 0.99
_CPU_MIN_TOKENS, _GPU_MIN_TOKENS = 4096, 8192
_DEFAULT_FIDELITY, _DEFAULT_LEAST_KEYS, _FLAT = 0.55, 3328, 0.9
_REGROUP_FROM, _REGROUP_FROM_CHANNELS = 6144, 32

_Rows = slice | list[int]


def predict(
    q: torch.Tensor,
    k: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    *,
    margin: float = 0.0,
    orders: tuple[torch.Tensor, torch.Tensor] | None = None,
    **options: Any,
) -> BlockPattern:
    """The kept blocks. A positive `margin` also keeps near-ties; a negative one drops them.

    A call that regroups takes a back end's `orders`, if given: one near-tie changes every cluster
    below it.
    """
    call = _read(q, k, None, attn_mask, is_causal, None, orders, **options)
    keep, visible = _select(call, margin)
    block_size = (call.config.block_m, call.config.block_n)
    found = call.orders and (call.orders[0].int(), call.orders[1].int())
    return BlockPattern(keep, block_size, (call.seq_q, call.seq_k), visible.sum(), None, found)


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
    leaves fill on. Its own orders apply, if it has any, and no others.
    """
    call = _read(q, k, v, attn_mask, is_causal, chosen, **options)
    pattern = options.get("pattern") if chosen is None else None
    k, v, pooled_bias = _keys_and_values(call)
    parts = [
        _attend(_scores(call, rows, k), bias, v)
        for rows, bias in _biases(call, pattern, k, pooled_bias, warp_rows)
    ]
    out, lse = (torch.cat(column, 2) for column in zip(*parts, strict=True))
    if call.orders is not None:
        out, lse = (_in_order(x, call.orders[0].argsort(-1)) for x in (out, lse))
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
    call = _read(q, k, v, attn_mask, is_causal, chosen, **options)
    pattern = options.get("pattern") if chosen is None else None
    k, v, pooled_bias = _keys_and_values(call)
    keys, values = k.to(q.dtype), v.to(q.dtype)
    error = largest = 0.0
    sign = math.copysign(1, call.scale)  # not all of SDPA's kernels take a negative scale
    for rows, bias in _biases(call, pattern, k, pooled_bias, warp_rows):
        bias = bias.to(q.dtype)  # for both sides, so that this rounding does not count as error
        exact, lse = _attend(_scores(call, rows, k), bias, v)
        own = torch.nn.functional.scaled_dot_product_attention(
            call.q[:, :, rows] * sign, keys, values, bias, scale=abs(call.scale)
        )
        own = torch.where(lse[..., None] > -math.inf, own, 0)
        error = max(error, float((own - exact).abs().max()))
        largest = max(largest, float(exact.abs().max()))
    return 2 * error + torch.finfo(q.dtype).eps * largest


@dataclass(frozen=True)
class _Call:
    """The caller's arguments, with every default filled in."""

    q: torch.Tensor  # [B, H, S, D]
    k: torch.Tensor
    v: torch.Tensor | None
    real_keys: torch.Tensor  # bool [B, 1|Hk, Sk]: not padding, and in some query's window
    scale: float
    left: float  # keys that a query sees on each side of its diagonal; may be infinite
    right: float
    diagonal: int  # query 0's diagonal key
    config: SpargeConfig  # with its rule and its tile size
    rounds_up: bool
    given: BlockPattern | None
    orders: tuple[torch.Tensor, torch.Tensor] | None = None  # in which the tensors now are

    @property
    def seq_q(self) -> int:
        return self.q.shape[2]

    @property
    def seq_k(self) -> int:
        return self.k.shape[2]

    @property
    def map_shape(self) -> tuple[int, ...]:
        rows, columns = self.seq_q / self.config.block_m, self.seq_k / self.config.block_n
        return *self.q.shape[:2], math.ceil(rows), math.ceil(columns)


def _read(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    chosen: BlockPattern | None = None,
    orders: tuple[torch.Tensor, torch.Tensor] | None = None,
    **options: Any,
) -> _Call:
    problem = parse(q, k, v, attn_mask, is_causal=is_causal, **options).problem
    if attn_mask is not None and problem.key_mask is None:
        raise NotImplementedError("attn_mask must be key padding: a bool [B, 1, 1, Sk] mask")
    if options.get("layout") == "bshd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), None if v is None else v.transpose(1, 2)
    if chosen is not None:
        parse(q, k, None, pattern=chosen)
    real_keys = q.new_ones(len(q), 1, k.shape[2], dtype=torch.bool)
    if attn_mask is not None:
        real_keys = attn_mask.expand(*q.shape[:3], k.shape[2])[:, :1, 0]
    left, right = (
        math.inf if side is None or side == -1 else int(side)
        for side in options.get("window") or (None, None)
    )
    right = 0 if is_causal else right
    scale = options.get("scale")
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)
    diagonal = k.shape[2] - q.shape[2] if options.get("align") == "bottom_right" else 0
    ahead = torch.arange(k.shape[2], device=q.device).double() - diagonal  # of the first query
    real_keys = real_keys & (ahead >= -left) & (ahead < q.shape[2] + right)
    may_regroup = v is not None and left == right == math.inf
    config, rounds_up = _settle_config(q, k, right == 0, may_regroup, options)
    given = options.get("pattern") if chosen is None else chosen
    call = _Call(q, k, v, real_keys, scale, left, right, diagonal, config, rounds_up, given)
    if given is not None:
        orders = given.orders
    elif not config.regroup or q.numel() == 0 or k.numel() == 0:
        orders = None
    elif orders is None:
        orders = find_orders(q, k, real_keys[:, 0], scale, config)
    return call if orders is None else _regrouped(call, orders)


def _regrouped(call: _Call, orders: tuple[torch.Tensor, torch.Tensor]) -> _Call:
    q_order, k_order = orders
    return replace(
        call,
        q=_in_order(call.q, q_order),
        k=_in_order(call.k, k_order),
        v=None if call.v is None else _in_order(call.v, k_order),
        real_keys=_in_order(call.real_keys.expand(k_order.shape), k_order),
        config=replace(call.config, keep_diagonal=False),
        orders=orders,
    )


def _in_order(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return x.take_along_dim(order[..., None] if x.dim() == 4 else order, 2)


def _settle_config(
    q: torch.Tensor, k: torch.Tensor, causal: bool, may_regroup: bool, options: dict[str, Any]
) -> tuple[SpargeConfig, bool]:
    """The config that the call runs with, and whether nearly full rows are rounded up."""
    config = options.get("config") or SpargeConfig()
    if (pattern := options.get("pattern")) is not None:
        block_m, block_n = (
            128 if size % 64 else math.gcd(size, 128) for size in pattern.block_size
        )
        if pattern.block_size == (256, 64) and pattern._flex_blocks is None:
            block_m = max(config.block_m, 128)  # only a PV-skip vote shows the difference
        fill = options.get("fill", False)
        return replace(config, fidelity=None, fill=fill, block_m=block_m, block_n=block_n), False
    topk, cdf = options.get("topk"), options.get("cdf")
    if topk is not None or cdf is not None:
        config = replace(config, topk=topk, cdf=cdf, fidelity=None)
    rules = [x for x in (config.topk, config.cdf, config.fidelity) if x is not None]
    has_rule, min_tokens = bool(rules), config.min_tokens
    if min_tokens is None:
        min_tokens = 0 if has_rule else _CPU_MIN_TOKENS if q.is_cpu else _GPU_MIN_TOKENS
    if min(q.shape[2], k.shape[2]) < min_tokens:
        dense = replace(config, topk=1.0, cdf=None, fidelity=None, fill=False, pv_skip="none")
        return replace(dense, regroup=False), False
    probes_and_fills = config.predictor == "probe" and config.fill
    if config.regroup is None:
        drops = not has_rule or bool((torch.tensor(rules[0], dtype=torch.float64) < 1).any())
        large = (
            min(q.shape[2], k.shape[2]) >= _REGROUP_FROM and q.shape[3] >= _REGROUP_FROM_CHANNELS
        )
        config = replace(config, regroup=may_regroup and probes_and_fills and drops and large)
    if has_rule:
        return config, False
    if config.regroup and probes_and_fills:
        return replace(config, fidelity=_DEFAULT_FIDELITY), True
    cdf = _DEFAULT_CAUSAL_CDF if causal else _DEFAULT_CDF
    return replace(config, cdf=cdf), config.predictor == "probe"


def _middles(parts: int, tokens: int) -> list[int]:
    return [math.floor((part + 0.5) * tokens / parts) for part in range(parts)]


def _query_blocks(call: _Call) -> list[slice]:
    block = call.config.block_m
    return [slice(start, min(start + block, call.seq_q)) for start in range(0, call.seq_q, block)]


def _real_keys_only(call: _Call, x: torch.Tensor) -> torch.Tensor:
    return torch.where(call.real_keys[..., None], x, 0)


def _in_window(call: _Call, rows: _Rows) -> torch.Tensor:
    """bool [rows, Sk]"""
    queries, keys = (torch.arange(n, device=call.q.device) for n in (call.seq_q, call.seq_k))
    ahead = keys - (queries[rows, None] + call.diagonal)
    return (-ahead.double() <= float(call.left)) & (ahead.double() <= float(call.right))


def _seen(call: _Call, rows: _Rows) -> torch.Tensor:
    """bool [B, 1|Hq, rows, Sk]: the pairs that the masks allow."""
    real = call.real_keys if call.orders is None else _for_query_heads(call, call.real_keys)
    return _in_window(call, rows) & real[:, :, None]


def _scores(call: _Call, rows: _Rows, k: torch.Tensor) -> torch.Tensor:
    return call.scale * call.q[:, :, rows].double() @ k.mT


def _for_query_heads(call: _Call, x: torch.Tensor) -> torch.Tensor:
    return x.repeat_interleave(call.q.shape[1] // call.k.shape[1], 1)


def _per_head(call: _Call, values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device=call.q.device).reshape(-1, 1, 1)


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


def _select(call: _Call, margin: float = 0.0) -> tuple[torch.Tensor, torch.Tensor]:
    """(kept, visible) as bool [B, Hq, Nq, Nk]."""
    config, real = call.config, call.real_keys
    rows = [_in_blocks(_seen(call, r).any(2), config.block_n).any(-1) for r in _query_blocks(call)]
    visible = torch.stack(rows, 2).expand(call.map_shape)
    if call.given is not None:
        return _given_blocks(call, call.given) & visible, visible

    q, k = _finite(call.q), _real_keys_only(call, call.k.double())
    spoilt = _for_query_heads(call, _in_blocks(~k.isfinite().all(-1), config.block_n).any(-1))
    if config.smooth_k:
        sums = _finite(_in_blocks(k.mT, config.block_n).sum(-1)).sum(-1)[:, :, None]
        k = k - sums / real.sum(-1).clamp(min=1)[..., None, None]
    q_mean, q_similarity = _pool(q, real.new_ones(1, 1, call.seq_q), config.block_m)
    k_mean, k_similarity = (_for_query_heads(call, x) for x in _pool(k, real, config.block_n))
    threshold = _per_head(call, -1 if config.sim_threshold is None else config.sim_threshold)
    diverse_q = q_similarity[..., None] <= threshold
    diverse_k = k_similarity[:, :, None] <= threshold

    candidate = visible & ~diverse_k
    scores = _probe(call) if config.predictor == "probe" else call.scale * q_mean @ k_mean.mT
    count = visible.sum(-1, keepdim=True)
    if config.fidelity is None:
        chosen = _best(call, scores.masked_fill(~candidate, -math.inf), count, margin)
    else:
        mass = scores.exp().where(visible, 0) / _PROBE_ROWS
        chosen = _most_missed(call, mass, candidate, count, margin)
    dense = diverse_q | (visible & spoilt[:, :, None]).any(-1, keepdim=True)
    if config.predictor == "probe" and call.right == 0:
        dense = dense | _last_rows(call)
    keep = (chosen | dense | diverse_k | _forced(call)) & visible
    if call.rounds_up:
        keep = keep | (visible & (count - keep.sum(-1, keepdim=True) <= 2 + count // 8))
    return keep, visible


def _finite(x: torch.Tensor) -> torch.Tensor:
    """Prediction reads NaN and infinity as 0."""
    return x.double().where(x.isfinite(), 0)


def _last_rows(call: _Call) -> torch.Tensor:
    """bool [B, 1, Nq, 1]: the blocks of the last queries, counted with and without padding."""
    last = torch.zeros(len(call.q), 1, call.seq_q, dtype=torch.bool, device="cpu")
    last[..., -_EXACT_ROWS:] = True
    for item, real in enumerate(call.real_keys[:, 0].tolist()):
        padded = {key - call.diagonal for key, is_real in enumerate(real) if not is_real}
        last[item, 0, [r for r in range(call.seq_q) if r not in padded][-_EXACT_ROWS:]] = True
    return _in_blocks(last, call.config.block_m).any(-1, keepdim=True).to(call.q.device)


def _probe_rows(call: _Call) -> list[list[int]]:
    offsets = _middles(_PROBE_ROWS, call.config.block_m)
    return [[min(x.start + offset, x.stop - 1) for offset in offsets] for x in _query_blocks(call)]


def _most_missed(
    call: _Call, mass: torch.Tensor, candidate: torch.Tensor, visible: torch.Tensor, margin: float
) -> torch.Tensor:
    """The blocks where fill misses most of the probe rows' mean `mass`; all of a flat row."""
    call, k = replace(call, q=_finite(call.q)), _real_keys_only(call, call.k.double())
    pooled_k, _, bias = (_for_query_heads(call, x) for x in _pool_groups(call, k, k))
    k, filled = _for_query_heads(call, k), []
    for rows in _probe_rows(call):
        lse = _scores(call, rows, k).where(_seen(call, rows), -math.inf).logsumexp(-1, keepdim=True)
        weights = (_scores(call, rows, pooled_k) + bias[:, :, None] - lse).exp().mean(2)
        filled.append(_in_blocks(weights, call.config.block_n // _FILL_GROUP).sum(-1))
    fidelity = _per_head(call, call.config.fidelity)
    pooled = torch.stack(filled, 2)
    missed = (mass - pooled).where(candidate, -math.inf)
    allowed = (1 - fidelity) * (1 - margin) * pooled.sum(-1, keepdim=True) / visible
    own, others = missed + margin * mass, missed - margin * mass
    ahead = missed.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    if margin:
        ahead = torch.searchsorted((-others).sort(-1).values, -own) - int(margin < 0)
    least = _DEFAULT_LEAST_KEYS // call.config.block_n if call.rounds_up else 1
    flat = 1 / mass.square().sum(-1, keepdim=True) >= (_FLAT - margin) * visible
    return (own > allowed) | (ahead < least) | flat | (fidelity >= 1)


def _probe(call: _Call) -> torch.Tensor:
    """[B, Hq, Nq, Nk]: the log of the softmax mass that a few rows of a query block give."""
    call, k = replace(call, q=_finite(call.q)), _for_query_heads(call, call.k.double())
    masses = []
    for rows in _probe_rows(call):
        weights = _scores(call, rows, k).where(_seen(call, rows), -math.inf).softmax(-1)
        masses.append(_in_blocks(weights.nan_to_num(), call.config.block_n).sum((2, 4)))
    return torch.stack(masses, 2).clamp(min=_MASS_FLOOR).log()


def _best(call: _Call, scores: torch.Tensor, visible: torch.Tensor, margin: float) -> torch.Tensor:
    """A block is chosen if those ranked ahead of it do not fill the budget."""
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    ahead = order.argsort(-1)
    if margin:
        ahead = torch.searchsorted(-ranked, -(scores + margin)) - int(margin < 0)
    topk, cdf = call.config.topk, call.config.cdf
    amount = _per_head(call, cdf if topk is None else topk)
    if topk is None:
        mass = torch.nn.functional.pad(ranked.softmax(-1).nan_to_num().cumsum(-1), (1, 0))
        within = mass.gather(-1, ahead.clamp(min=0)) < amount + margin
    else:
        within = ahead < (amount.float() * visible.float()).floor()
    return within | (ahead == 0) | (amount >= 1)


def _forced(call: _Call) -> torch.Tensor:
    """bool [Nq, Nk]: the blocks kept whatever their scores."""
    config, diagonal = call.config, call.diagonal
    forced = call.q.new_zeros(call.map_shape[2:], dtype=torch.bool)
    forced[:, 0] = config.attention_sink
    for i, rows in enumerate(_query_blocks(call) if config.keep_diagonal else []):
        first = (rows.start + diagonal) // config.block_n - (call.right == 0)
        last = (rows.stop - 1 + diagonal) // config.block_n
        forced[i, max(first, 0) : max(last + 1, 0)] = True
    dense_q, dense_k = forced.new_zeros(call.seq_q), forced.new_zeros(call.seq_k)
    for start, stop in config.dense_tokens:
        dense_q[start:stop] = dense_k[start:stop] = True
    dense_rows = _in_blocks(dense_q, config.block_m).any(-1)
    return forced | dense_rows[:, None] | _in_blocks(dense_k, config.block_n).any(-1)


def _skipped(call: _Call, scores: torch.Tensor, seen: torch.Tensor, warp_rows: int) -> torch.Tensor:
    """PV-skip for one query block: bool [B, Hq, rows, Nk].

    Kernels visit the tiles that need no masking first, then the others, each in ascending order.
    """
    config = call.config
    top = _in_blocks(scores, config.block_n, -math.inf).amax(-1) * math.log2(math.e)
    masked = ~_in_blocks(seen.all(2, keepdim=True), config.block_n).all(-1)
    order = masked.argsort(dim=-1, stable=True).expand(top.shape)
    threshold = _per_head(call, config.pv_threshold)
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


def _pool_groups(call: _Call, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """Fill's keys and values [B, Hk, groups, D], and the log of their weights [B, Hk, groups].

    A group's keys are averaged by the softmax that the mean query gives them, and its weight is
    the exponential of their entropy. That is exact for the mean query, and for equal keys.
    """
    sample = _finite(call.q[:, :, _middles(_MEAN_QUERY_ROWS, call.seq_q)])
    mean_q = sample.unflatten(1, (call.k.shape[1], -1)).mean((2, 3))
    scale = 0 if call.right == 0 else call.scale  # the mean query knows later tokens
    scores = (scale * k @ mean_q[..., None])[..., 0].where(call.real_keys, -math.inf)
    weights = _in_blocks(scores, _FILL_GROUP, -math.inf).softmax(-1).nan_to_num()
    means = [(_in_blocks(x.mT, _FILL_GROUP) * weights[:, :, None]).sum(-1).mT for x in (k, v)]
    entropy = torch.special.entr(weights).sum(-1).where(weights.any(-1), -math.inf)
    return [*(x.to(call.q.dtype).double() for x in means), entropy]


def _keys_and_values(call: _Call) -> list[torch.Tensor]:
    """For each query head: K and V, each followed by any pooled groups; and those groups' bias."""
    assert call.v is not None
    k, v = (_real_keys_only(call, x.double()) for x in (call.k, call.v))
    bias = k[:, :, :0, 0]
    if call.config.fill:
        pooled_k, pooled_v, bias = _pool_groups(call, k, v)
        k, v = torch.cat([k, pooled_k], 2), torch.cat([v, pooled_v], 2)
    return [_for_query_heads(call, x) for x in (k, v, bias)]


def _given_blocks(call: _Call, pattern: BlockPattern) -> torch.Tensor:
    """The pattern in tiles: those that hold a cell of a kept block."""
    kept, (block_m, block_n) = pattern.to_mask(), pattern.block_size
    rows = [
        kept[:, :, r.start // block_m : (r.stop - 1) // block_m + 1] for r in _query_blocks(call)
    ]
    by_key = (x.any(2)[..., torch.arange(call.seq_k) // block_n] for x in rows)
    return torch.stack([_in_blocks(x, call.config.block_n).any(-1) for x in by_key], 2)


def _times_counted(call: _Call, pattern: BlockPattern | None, rows: slice) -> torch.Tensor:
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


def _biases(
    call: _Call,
    pattern: BlockPattern | None,
    k: torch.Tensor,
    pooled_bias: torch.Tensor,
    warp_rows: int,
) -> Iterator[tuple[slice, torch.Tensor]]:
    """For each query block: its rows, and what they add to their scores with `k` (-inf hides)."""
    keep, block_n = _select(call)[0], call.config.block_n

    def by_key(blocks: torch.Tensor) -> torch.Tensor:
        return blocks.repeat_interleave(block_n, -1)[..., : call.seq_k]

    for i, rows in enumerate(_query_blocks(call)):
        times = _times_counted(call, pattern, rows)
        seen = _seen(call, rows) & (times > 0)
        cells = seen & by_key(keep[:, :, i, None])
        if call.config.pv_skip != "none":
            scores = _scores(call, rows, k[:, :, : call.seq_k]).where(cells, -math.inf)
            cells = cells & ~by_key(_skipped(call, scores, seen, warp_rows))
        bias = times.log().where(cells, -math.inf)
        if call.config.fill:
            uncut = _in_blocks(_in_window(call, rows).all(0), block_n, True).all(-1)
            filled = by_key(uncut & ~keep[:, :, i])[..., ::_FILL_GROUP]
            pooled = pooled_bias.where(filled, -math.inf)[:, :, None]
            bias = torch.cat([bias, pooled.expand(*cells.shape[:3], -1)], -1)
        yield rows, bias


def _attend(
    scores: torch.Tensor, bias: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    cells = bias > -math.inf
    scores = (scores + bias).where(cells, -math.inf)
    lse = scores.logsumexp(-1)
    lse = lse.where(lse.isfinite() | ~cells.any(-1), math.nan)
    out = (scores - lse[..., None]).exp().where(cells, 0) @ _finite(v)
    if not v.isfinite().all():  # it shows in the rows that see it, and in no others
        out = out.where(cells.double() @ (~v.isfinite()).double() == 0, math.nan)
    return out, lse
