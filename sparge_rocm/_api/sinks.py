"""Sinks: logits that join a row's softmax without a value."""

import math

import torch

from sparge_rocm._api.merge import softmax_and_lse
from sparge_rocm._core import checks


def sink_logits(sink: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """The `sink` argument of a call on packed tokens, checked, as [n, Tq or 1, Hq]."""
    checks.tensor("sink", sink)
    if not sink.is_floating_point():
        raise TypeError(f"sink has dtype {sink.dtype}; use float32 or another floating type")
    checks.beside_q("sink", sink, q)
    (tokens, heads, _), shape = q.shape, sink.shape
    if not 1 <= len(shape) <= 3 or shape[-1] != heads or (len(shape) == 3 and shape[0] != tokens):
        raise ValueError(
            f"sink has shape {tuple(shape)}; it must be [Hq], [n, Hq] or [Tq, n, Hq], "
            f"with q's Tq = {tokens} and Hq = {heads}"
        )
    return sink[(None,) * (3 - len(shape))].transpose(0, 1)


def add_sinks(
    out: torch.Tensor, lse: torch.Tensor, logits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The (out, lse) with sinks, from those without. `logits` broadcasts to [n, *lse.shape]."""
    share, lse = _share_of_keys(lse, logits)
    return (out * share[..., None]).to(out.dtype), lse


def add_sinks_in_place(out: torch.Tensor, lse: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """As `add_sinks`, without a copy of `out`. Returns the new lse."""
    share, lse = _share_of_keys(lse, logits)
    out.mul_(share[..., None])
    return lse


def _share_of_keys(lse: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight that the sinks leave to each row's keys, and its lse with them.

    A sink of -inf is none. One of +inf takes all the weight, which leaves 0 with an lse of +inf.
    """
    logits = logits.to(lse.dtype)
    infinite = logits == math.inf
    bounded = logits.masked_fill(infinite, torch.finfo(lse.dtype).max)
    weights, total = softmax_and_lse(torch.cat([lse[None], bounded.expand(-1, *lse.shape)]))
    # This is 0 or +inf, and shares lse's gradient among the infinite sinks.
    excess = logits.where(infinite, 0).sum(0) / infinite.sum(0).clamp(min=1)
    share = weights[0].where(lse != -math.inf, 0)  # an empty row's d_out may hold anything
    return share, total + excess
