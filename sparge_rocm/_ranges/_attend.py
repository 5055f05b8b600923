"""`range_attn`: validate, hand over to the plan's op, then add the sink."""

import torch

from sparge_rocm import _checks
from sparge_rocm._merge import shares
from sparge_rocm._packed import check_packed
from sparge_rocm._ranges import _read, _unplanned
from sparge_rocm._ranges._plan import RangePlan
from sparge_rocm._ranges._read import MaskTypes, Ranges
from sparge_rocm._typing import Result, attention


@attention
def range_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_ranges: Ranges | None = None,
    k_ranges: Ranges | None = None,
    mask_types: MaskTypes | None = None,
    *,
    plan: RangePlan | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sink: torch.Tensor | None = None,
    deterministic: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
) -> Result:
    """Attention over slices of the matrix, which all heads share. It is differentiable.

    All slices that touch a query feed one softmax, and a cell that two of them cover counts twice.

    Args:
        q: [Tq, Hq, D], where Hq is a multiple of Hkv.
        k: [Tk, Hkv, D].
        v: [Tk, Hkv, Dv].
        q_ranges: With `k_ranges` and `mask_types`, what `RangePlan` takes. They are then planned
            in every call, which waits for the device.
        plan: The slices, planned once. Give this or the ranges.
        scale: The factor on the scores; by default D ** -0.5.
        softcap: Unless it is 0, a scaled score s becomes `softcap * tanh(s / softcap)`.
        sink: Logits that only add to the softmax's denominator, and so to lse: [Hq], [n, Hq] or
            [Tq, n, Hq]. They are neither scaled nor capped.
        deterministic: Make the gradients the same in every run, at some cost in time.
            `torch.use_deterministic_algorithms(True)` does so too.
        backend: "triton", "torch", or "auto" for the first that supports the call.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [Tq, Hq].

    Returns:
        A contiguous [Tq, Hq, Dv] tensor. A row that sees no key is 0; without a sink, its lse is
        -inf.
    """
    q, k, v = check_packed(
        q, k, v, deterministic=deterministic, backend=backend, return_lse=return_lse
    )
    scale, q = _checks.positive_scale(scale, q)
    settings = (
        scale,
        _checks.number("softcap", softcap, 0, _checks.LARGEST),
        deterministic,
        backend,
    )
    sinks = None if sink is None else _sink_logits(sink, q)
    if plan is not None:
        _check_plan(plan, q_ranges=q_ranges, k_ranges=k_ranges, mask_types=mask_types)
        out, lse = plan._attend(q, k, v, *settings)
    elif q_ranges is None or k_ranges is None:
        raise ValueError(
            f"{'q' if q_ranges is None else 'k'}_ranges=None and plan=None; "
            "give q_ranges and k_ranges, or plan=RangePlan(q_ranges, k_ranges)"
        )
    else:
        out, lse = _unplanned.attend(
            q, k, v, *_read.tables(q_ranges, k_ranges, mask_types), *settings
        )
    if sinks is not None:
        weights, lse = shares(torch.cat([lse[None], sinks]))
        out = (out * weights[0, ..., None]).to(out.dtype)
    return (out, lse.float().contiguous()) if return_lse else out


def _check_plan(plan: object, **ranges: object) -> None:
    if not isinstance(plan, RangePlan):
        raise TypeError(f"plan must be a RangePlan, not {type(plan).__name__}")
    for name, value in ranges.items():
        if value is not None:
            raise ValueError(f"{name} has no effect with plan=, which fixes the slices; give one")


def _sink_logits(sink: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """An [n, Tq, Hq] view."""
    _checks.tensor("sink", sink)
    if not sink.is_floating_point():
        raise TypeError(f"sink has dtype {sink.dtype}; use float32 or another floating type")
    _checks.beside_q("sink", sink, q)
    (tokens, heads, _), shape = q.shape, sink.shape
    if not 1 <= len(shape) <= 3 or shape[-1] != heads or (len(shape) == 3 and shape[0] != tokens):
        raise ValueError(
            f"sink has shape {tuple(shape)}; it must be [Hq], [n, Hq] or [Tq, n, Hq], "
            f"with q's Tq = {tokens} and Hq = {heads}"
        )
    sink = sink[(None,) * (3 - len(shape))].to(torch.promote_types(q.dtype, torch.float32))
    return sink.transpose(0, 1).expand(-1, tokens, -1)
