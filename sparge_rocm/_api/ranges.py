"""`range_attn`: attention over slices of the matrix, with sinks."""

import torch

from sparge_rocm._api.sinks import add_sinks, sink_logits
from sparge_rocm._core import checks
from sparge_rocm._core.options import GatherOptions
from sparge_rocm._core.util import Result, attention
from sparge_rocm._ops.ranges import Unplanned, attend_plan, attend_ranges
from sparge_rocm._patterns import range_arguments
from sparge_rocm._patterns.range_arguments import MaskTypes, Ranges
from sparge_rocm._patterns.range_plan import RangePlan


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
            [Tq, n, Hq]. They are neither scaled nor capped, and may be infinite.
        deterministic: Make the gradients the same in every run, at some cost in time.
            `torch.use_deterministic_algorithms(True)` does so too.
        backend: "ck", "triton", "torch", or "auto" for the first that supports the call.
        return_lse: Also return the natural log-sum-exp of each row, as fp32 [Tq, Hq].

    Returns:
        A contiguous [Tq, Hq, Dv] tensor. A row that sees no key is 0; without a sink, its lse is
        -inf.
    """
    checks.settings(backend, deterministic=deterministic, return_lse=return_lse)
    q, k, v = checks.packed_operands(q, k, v)
    scale, sign = checks.split_scale(scale, q.shape[2])
    q = q if sign == 1 else q * sign
    softcap = checks.number("softcap", softcap, 0, checks.LARGEST)
    options = GatherOptions(backend, scale, softcap, deterministic)
    sinks = None if sink is None else sink_logits(sink, q)
    if plan is not None:
        _check_plan(plan, q_ranges=q_ranges, k_ranges=k_ranges, mask_types=mask_types)
        out, lse = attend_plan(q, k, v, plan, options)
    elif q_ranges is None or k_ranges is None:
        raise ValueError(
            f"{'q' if q_ranges is None else 'k'}_ranges=None and plan=None; "
            "give q_ranges and k_ranges, or plan=RangePlan(q_ranges, k_ranges)"
        )
    else:
        tables = range_arguments.tables(q_ranges, k_ranges, mask_types)
        out, lse = attend_ranges(Unplanned(q, k, v, *tables, options))
    if sinks is not None:
        out, lse = add_sinks(out, lse, sinks)
    return (out, lse.float().contiguous()) if return_lse else out


def _check_plan(plan: object, **ranges: object) -> None:
    if not isinstance(plan, RangePlan):
        raise TypeError(f"plan must be a RangePlan, not {type(plan).__name__}")
    for name, value in ranges.items():
        if value is not None:
            raise ValueError(f"{name} has no effect with plan=, which fixes the slices; give one")
