"""Pooled keys and values that stand in for the dropped blocks."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from sparge_rocm._core.block_mask import uncut
from sparge_rocm._core.options import (
    FILL_GROUP,
    MEAN_QUERY_ROWS,
    MOST_SPREAD,
    SPREAD_SHARE,
    evenly_spaced,
)
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv, finite_or_zero
from sparge_rocm.backends.torch import common


class Groups(NamedTuple):
    k: torch.Tensor  # [B, Hk, groups, D], in at least fp32 but rounded to the input's dtype
    v: torch.Tensor
    bias: torch.Tensor  # [B, Hk, groups]; -inf with no real key, and NaN if the group is not finite
    spread: torch.Tensor | None = None  # likewise, if the call has a use for it


def pool_groups(problem: BlockProblem) -> Groups:
    """Averages under the softmax that the mean query gives a group's keys, and its entropy."""
    values = problem.k if problem.v is None else problem.v  # prediction needs the keys alone
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    sample = problem.q[:, :, evenly_spaced(MEAN_QUERY_ROWS, problem.seq_q)].to(dtype)
    sample = finite_or_zero(sample).unflatten(1, (problem.heads_k, -1)).flatten(2, 3)
    mean_q = finite_or_zero(sample.mean(2))
    k, v = (
        common.in_blocks(x, FILL_GROUP, problem.key_mask).to(dtype) for x in (problem.k, values)
    )
    real = common.real_tokens(problem.k, FILL_GROUP, problem.key_mask)[..., 0]
    scores = (k.flatten(2, 3) @ (problem.mean_query_scale * mean_q)[..., None]).view(k.shape[:4])
    weights = scores.where(real, -math.inf).softmax(-1).where(real, 0)
    means = [weights[..., None, :] @ x for x in (k, v)]
    bias = torch.special.entr(weights).sum(-1).where(real.any(-1), -math.inf)
    spread = None
    if problem.options.clustered or problem.options.ranks_by_need:
        deviation = finite_or_zero(problem.mean_query_scale * sample.std(2, correction=0))
        apart = (k - means[0]).mul_(deviation[:, :, None, None]).square_().sum(-1)
        spread = (SPREAD_SHARE * (weights * apart).sum(-1)).fmin(bias.new_full((), MOST_SPREAD))
        bias += spread * problem.options.clustered
    k, v = (x[..., 0, :].to(problem.q.dtype).to(dtype) for x in means)
    # Only the rows that fill a group may notice that it is not finite: 0 x NaN would tell all.
    finite = k.isfinite().all(-1) & v.isfinite().all(-1)
    return Groups(finite_or_zero(k), finite_or_zero(v), bias.where(finite, math.nan), spread)


def _quantised(problem: BlockProblem, groups: Groups) -> Groups:
    """Rounded like any keys and values, with the centre and V's scales of those."""
    assert problem.v is not None
    block, count = problem.options.block_n, groups.bias.shape[2]
    k, v, usable = (
        common.in_blocks(x, block) for x in (groups.k, groups.v, groups.bias.isfinite()[..., None])
    )
    _, mean = common.centred_keys(problem, k.dtype)
    k = common.through_int8((k - mean) * usable, (3, 4)) + mean
    if problem.options.quant == "int8_fp8":
        v = common.through_fp8(v, common.in_blocks(problem.v, block, problem.key_mask))
    return Groups(k.flatten(2, 3)[:, :, :count], v.flatten(2, 3)[:, :, :count], groups.bias)


def fill_in(
    problem: BlockProblem,
    q: torch.Tensor,
    block_mask: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    """Merge the dropped blocks' groups into `out` and `lse`, which hold the kept blocks' result.

    `q` and `out` are [B, Hq, Nq, block_m, D], and `lse` is [B, Hq, Nq, block_m].
    """
    options, groups = problem.options, pool_groups(problem)
    if options.quant != "none":
        groups = _quantised(problem, groups)
    count = groups.bias.shape[2]
    for item, heads, kv_heads, rows in common.pieces(problem, options.block_m * count):
        filled = uncut(problem, rows) & ~block_mask[item, heads, rows]
        if not filled.any():
            continue
        some, _ = common.reach(problem, rows)
        span = slice(some.start // FILL_GROUP, cdiv(some.stop, FILL_GROUP))
        k, v, bias = (x[item, kv_heads, span] for x in groups[:3])
        filled = filled.repeat_interleave(options.block_n // FILL_GROUP, -1)[..., span]
        bias = bias[:, None].where(filled.reshape(len(k), -1, k.shape[1]), -math.inf)
        queries = q[item, heads, rows].reshape(len(k), -1, problem.head_dim).to(k.dtype)
        scores = common.capped(queries @ (options.scale * k).mT, problem)
        scores.unflatten(1, (-1, options.block_m)).add_(bias[:, :, None])
        rounding = None
        if options.quant == "int8_fp8":
            rounding = partial(common.weights_through_fp8, block=options.block_n, first=span.start)
        _merge(scores, v, out[item, heads, rows], lse[item, heads, rows], rounding)


def _merge(
    scores: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    rounding: Callable[[torch.Tensor], torch.Tensor] | None,
) -> None:
    """One more step of an online softmax, in place. `scores` is [KV heads, queries, groups]."""
    limits = torch.finfo(scores.dtype)
    before = lse.reshape(len(v), -1, 1)
    row_max = scores.amax(-1, keepdim=True).maximum(before).clamp(min=limits.min)
    weights, kept = scores.sub_(row_max).exp_(), (before - row_max).exp()
    row_sum = weights.sum(-1, keepdim=True) + kept
    if rounding:
        weights = rounding(weights)
    merged = (weights @ v).addcmul_(out.reshape(len(v), -1, v.shape[-1]), kept)
    out.copy_(merged.div_(row_sum.clamp(min=limits.tiny)).view(out.shape))
    lse.copy_((row_max + row_sum.log()).view(lse.shape))
