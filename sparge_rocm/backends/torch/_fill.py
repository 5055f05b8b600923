"""Pooled keys and values that stand in for the dropped blocks."""

import math
from typing import NamedTuple

import torch

from sparge_rocm import _blocks
from sparge_rocm._call import FILL_GROUP, TILT_ROWS, Call, count_blocks, evenly_spaced
from sparge_rocm.backends.torch import _tokens


class Groups(NamedTuple):
    k: torch.Tensor  # [B, Hk, groups, D], in at least fp32 but rounded to the input's dtype
    v: torch.Tensor
    bias: torch.Tensor  # [B, Hk, groups]; -inf for a group with no real key


def pool_groups(call: Call) -> Groups:
    """Averages under the softmax that the mean query gives a group's keys, and its entropy."""
    assert call.v is not None
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    sample = call.q[:, :, evenly_spaced(TILT_ROWS, call.seq_q)].to(dtype)
    mean_q = sample.unflatten(1, (call.heads_k, -1)).mean((2, 3)).nan_to_num(0, 0, 0)
    k, v = (_tokens.in_blocks(x, FILL_GROUP, call.key_mask).to(dtype) for x in (call.k, call.v))
    real = _tokens.real_tokens(call.k, FILL_GROUP, call.key_mask)[..., 0]
    scores = (k.flatten(2, 3) @ (call.tilt_scale * mean_q)[..., None]).view(k.shape[:4])
    weights = scores.where(real, -math.inf).softmax(-1).where(real, 0)
    k, v = ((weights[..., None, :] @ x)[..., 0, :].to(call.q.dtype).to(dtype) for x in (k, v))
    return Groups(k, v, torch.special.entr(weights).sum(-1).where(real.any(-1), -math.inf))


def fill_in(
    call: Call, q: torch.Tensor, keep: torch.Tensor, out: torch.Tensor, lse: torch.Tensor
) -> None:
    """Merge the dropped blocks' groups into `out` and `lse`, which hold the kept blocks' result.

    `q` and `out` are [B, Hq, Nq, block_m, D], and `lse` is [B, Hq, Nq, block_m].
    """
    options, groups = call.options, pool_groups(call)
    count = groups.bias.shape[2]
    for item, heads, kv_heads, rows in _tokens.pieces(call, options.block_m * count):
        filled = _blocks.uncut(call, rows) & ~keep[item, heads, rows]
        if not filled.any():
            continue
        some, _ = _tokens.reach(call, rows)
        span = slice(some.start // FILL_GROUP, count_blocks(some.stop, FILL_GROUP))
        k, v, bias = (x[item, kv_heads, span] for x in groups)
        filled = filled.repeat_interleave(options.block_n // FILL_GROUP, -1)[..., span]
        bias = bias[:, None].where(filled.reshape(len(k), -1, k.shape[1]), -math.inf)
        queries = q[item, heads, rows].reshape(len(k), -1, call.head_dim).to(k.dtype)
        scores = queries @ (options.scale * k).mT
        scores.unflatten(1, (-1, options.block_m)).add_(bias[:, :, None])
        _merge(scores, v, out[item, heads, rows], lse[item, heads, rows])


def _merge(scores: torch.Tensor, v: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> None:
    """One more step of an online softmax, in place. `scores` is [KV heads, queries, groups]."""
    limits = torch.finfo(scores.dtype)
    before = lse.reshape(len(v), -1, 1)
    top = scores.amax(-1, keepdim=True).maximum(before).clamp(min=limits.min)
    weights, kept = scores.sub_(top).exp_(), (before - top).exp()
    total = weights.sum(-1, keepdim=True) + kept
    merged = (weights @ v).addcmul_(out.reshape(len(v), -1, v.shape[-1]), kept)
    out.copy_(merged.div_(total.clamp(min=limits.tiny)).view(out.shape))
    lse.copy_((top + total.log()).view(lse.shape))
