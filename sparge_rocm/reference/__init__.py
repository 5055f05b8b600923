"""What every back end must compute, in float64 and without regard for speed.

Each function takes the arguments of its namesake in `sparge_rocm`. Quantisation is not modelled.
They also take `softcap`, and so define one request of `attn_varlen`.

This is the oracle, so it shares no arithmetic with the product: it reads the caller's arguments
itself, and states every constant again. It calls the validator only to have bad input refused.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm.reference._attend import attend, biases
from sparge_rocm.reference._call import read_call
from sparge_rocm.reference._fill import keys_and_values
from sparge_rocm.reference._select import select_blocks
from sparge_rocm.reference._tensors import in_order

__all__ = ["attn", "predict", "tolerance"]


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
    call = read_call(q, k, None, attn_mask, is_causal, None, orders, **options)
    keep, visible = select_blocks(call, margin)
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
    call = read_call(q, k, v, attn_mask, is_causal, chosen, **options)
    if call.is_empty:
        lse = q.new_full(call.q.shape[:3], -math.inf, dtype=torch.float64)
        out = lse.new_zeros(*lse.shape, v.shape[3])
    else:
        pattern = options.get("pattern") if chosen is None else None
        k, v, pooled_bias = keys_and_values(call)
        parts = [
            attend(call.scores(rows, k), bias, v)
            for rows, bias in biases(call, pattern, k, pooled_bias, warp_rows)
        ]
        out, lse = (torch.cat(column, 2) for column in zip(*parts, strict=True))
    if call.orders is not None:
        out, lse = (in_order(x, call.orders[0].argsort(-1)) for x in (out, lse))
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
    call = read_call(q, k, v, attn_mask, is_causal, chosen, **options)
    if call.is_empty:
        return 0.0
    pattern = options.get("pattern") if chosen is None else None
    k, v, pooled_bias = keys_and_values(call)
    keys, values = k.to(q.dtype), v.to(q.dtype)
    error = largest = 0.0
    uncapped = replace(call, softcap=0.0)  # as SDPA is
    sign = math.copysign(1, call.scale)  # not all of SDPA's kernels take a negative scale
    for rows, bias in biases(call, pattern, k, pooled_bias, warp_rows):
        bias = bias.to(q.dtype)  # for both sides, so that this rounding does not count as error
        exact, lse = attend(uncapped.scores(rows, k), bias, v)
        own = torch.nn.functional.scaled_dot_product_attention(
            call.q[:, :, rows] * sign, keys, values, bias, scale=abs(call.scale)
        )
        own = torch.where(lse[..., None] > -math.inf, own, 0)
        error = max(error, float((own - exact).abs().max()))
        largest = max(largest, float(exact.abs().max()))
    return 2 * error + torch.finfo(q.dtype).eps * largest
