"""The backward pass over a LUT. A step holds whole rows, so it repeats their softmax."""

import math

import torch

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import block_batches, common
from sparge_rocm.backends.torch.common import unsupported as unsupported


def plan(problem: BlockProblem) -> Plan:
    return common.plan_of(_run)


def _run(problem: BlockProblem, *gradients: torch.Tensor) -> None:
    grads, options = problem.grads, problem.options
    assert problem.v is not None and problem.q_to_kv is not None and grads is not None
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    q, d_out, d_lse, out, lse = (
        common.in_blocks(x, options.block_m).flatten(0, 2)
        for x in (
            problem.q,
            problem.heads_first(grads.d_out),
            grads.d_lse[..., None],
            problem.heads_first(grads.out),
            grads.lse[..., None],
        )
    )
    k, v = (
        common.in_blocks(x, options.block_n, problem.key_mask).flatten(0, 2)
        for x in (problem.k, problem.v)
    )
    dq, dk, dv = (x.new_zeros(x.shape, dtype=dtype) for x in (q, k, v))
    for step in block_batches.steps(problem, problem.q_to_kv):
        queries, upstream = q[step.rows].to(dtype), d_out[step.rows].to(dtype)
        keys, values = step.gather(k).to(dtype), step.gather(v).to(dtype)
        scores, slope = block_batches.scores_of(problem, step, queries, keys)
        d_weights = block_batches.apply_mask(step, upstream @ values.mT, 0)
        if options.is_part:  # the rest of the row is elsewhere
            weights = (scores - lse[step.rows]).clamp_(max=0).exp_()
            weights.masked_fill_(scores == -math.inf, 0)
            delta = (upstream * out[step.rows]).sum(-1, keepdim=True)
        else:
            weights = scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)
            delta = (weights * d_weights).sum(-1, keepdim=True)
        if (spoilt := lse[step.rows].isnan()).any():  # a cap, or -inf, can hide the cause
            weights.masked_fill_(spoilt, math.nan)
        delta -= d_lse[step.rows]
        d_scores = d_weights.sub_(delta).mul_(weights).mul_(options.scale)
        d_scores = block_batches.apply_mask(
            step, d_scores if slope is None else d_scores.mul_(slope), 0
        )
        dq[step.rows] = d_scores @ keys
        for total, terms in ((dk, d_scores.mT @ queries), (dv, weights.mT @ upstream)):
            common.add_rows(total, step.source, terms.view(-1, *total.shape[1:]))
    for target, tiles in zip(map(problem.heads_first, gradients), (dq, dk, dv), strict=True):
        target.copy_(tiles.view(*target.shape[:2], -1, target.shape[3])[:, :, : target.shape[2]])
