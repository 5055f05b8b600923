"""Attention over the slices of a `RangePlan`, through the block or the gather op.

Planning reads the ranges' values, which `torch.compile` cannot trace, so a call that brings ranges
rather than a plan hides in an op of its own. An op can save only tensors: its backward pass plans
again, and repeats the forward pass.
"""

from typing import NamedTuple

import torch

from sparge_rocm._core.options import EXACT, GatherOptions
from sparge_rocm._core.problem import BlockProblem, Grads
from sparge_rocm._ops import block, gather
from sparge_rocm._ops.library import define_backward_op, define_op, lse_dtype
from sparge_rocm._patterns.lowering import fitted
from sparge_rocm._patterns.range_plan import RangePlan

Tensors = tuple[torch.Tensor, torch.Tensor]

_WAITS = (torch.Tag.cudagraph_unsafe,)


class Unplanned(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_ranges: torch.Tensor
    k_ranges: torch.Tensor
    mask_types: torch.Tensor
    options: GatherOptions
    grads: Grads | None = None


def attend_plan(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: RangePlan, options: GatherOptions
) -> Tensors:
    """(out, lse) of checked [T, H, D] operands."""
    plan._check_lengths(q.shape[0], k.shape[0])
    q_to_kv, kv_to_q, index, coverage = plan._on(q.device)
    if index is not None and plan._gathers(q.shape[1] // k.shape[1] if q.shape[1] else 1):
        return gather.attend_packed(q, k, v, index, options)
    assert q_to_kv is not None and kv_to_q is not None and coverage is not None
    size = plan._block
    luts = fitted(q_to_kv, q.shape[0], size), fitted(kv_to_q, k.shape[0], size)
    exact = EXACT._replace(
        backend=options.backend,
        scale=options.scale,
        block_m=size,
        block_n=size,
        softcap=options.softcap,
        deterministic=options.deterministic,
        empty_rows=bool(q.shape[0] > coverage.clean_queries),
    )
    key_mask = coverage.key_mask(k.shape[0])
    q, k, v = gather.unpacked(q, k, v)
    out, lse = block.attn(BlockProblem(q, k, v, key_mask, None, exact, True, *luts))
    return out.squeeze(0), lse.squeeze(0).T  # indexing would copy the gradient


def attend_ranges(given: Unplanned) -> Tensors:
    return _attn(given) if torch.compiler.is_compiling() else _attend(given)


def _attend(given: Unplanned) -> Tensors:
    q, k, v, q_ranges, k_ranges, mask_types, options, _ = given
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "q_ranges and k_ranges cannot be planned under graph capture. Pass plan=RangePlan(...) "
            "instead, and make the same call once as a warmup before capturing."
        )
    plan = RangePlan.__new__(RangePlan)
    plan._build(q_ranges, k_ranges, mask_types, tokens=(len(q), len(k)))
    out, lse = attend_plan(q, k, v, plan, options)
    return out, lse.contiguous()


def _backward(given: Unplanned) -> list[torch.Tensor]:
    assert given.grads is not None
    with torch.inference_mode(False):  # unlike enable_grad, this brings autograd back inside an op
        q, k, v = (x.detach().requires_grad_() for x in given[:3])
        results = _attend(given._replace(q=q, k=k, v=v))
        gradients = torch.autograd.grad(results, (q, k, v), given.grads[2:])
    return [x.contiguous() for x in gradients]


def _empty_results(given: Unplanned) -> Tensors:
    q = given.q
    lse = q.new_empty(q.shape[:2], dtype=lse_dtype(q))
    return q.new_empty(*lse.shape, given.v.shape[2]), lse


_attn_backward = define_backward_op(
    "range_attn_backward",
    Unplanned,
    _backward,
    lambda given: [x.new_empty(x.shape) for x in given[:3]],
    tags=_WAITS,
)
_attn = define_op(
    "range_attn",
    Unplanned,
    "(Tensor, Tensor)",
    _attend,
    _empty_results,
    backward=lambda given, grads: _attn_backward(given._replace(grads=grads)),
    tags=_WAITS,
)
