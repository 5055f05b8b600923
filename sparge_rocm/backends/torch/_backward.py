"""The backward pass over lists of tiles. A step holds whole rows, so it repeats their softmax."""

import math

import torch

from sparge_rocm._call import Backward
from sparge_rocm.backends.torch import _tokens, _walk


def differentiate_blocks(problem: Backward) -> None:
    call, options = problem.call, problem.call.options
    assert call.v is not None and call.rows is not None
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    q, d_out, d_lse, out, lse = (
        _tokens.in_blocks(x, options.block_m).flatten(0, 2)
        for x in (
            call.q,
            problem.d_out,
            problem.d_lse[..., None],
            problem.out,
            problem.lse[..., None],
        )
    )
    k, v = (
        _tokens.in_blocks(x, options.block_n, call.key_mask).flatten(0, 2) for x in (call.k, call.v)
    )
    dq, dk, dv = (x.new_zeros(x.shape, dtype=dtype) for x in (q, k, v))
    for step in _walk.steps(call, call.rows):
        queries, upstream = q[step.rows].to(dtype), d_out[step.rows].to(dtype)
        keys, values = step.gather(k).to(dtype), step.gather(v).to(dtype)
        scores, slope = _walk.scores_of(call, step, queries, keys)
        d_weights = _walk.hide(step, upstream @ values.mT, 0)
        if options.is_part:  # the rest of the row is elsewhere
            weights = (scores - lse[step.rows]).clamp_(max=0).exp_()
            weights.masked_fill_(scores == -math.inf, 0)
            delta = (upstream * out[step.rows]).sum(-1, keepdim=True)
        else:
            weights = scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)
            delta = (weights * d_weights).sum(-1, keepdim=True)
        delta -= d_lse[step.rows]
        d_scores = d_weights.sub_(delta).mul_(weights).mul_(options.scale)
        d_scores = _walk.hide(step, d_scores if slope is None else d_scores.mul_(slope), 0)
        dq[step.rows] = d_scores @ keys
        for total, terms in ((dk, d_scores.mT @ queries), (dv, weights.mT @ upstream)):
            _tokens.add_rows(total, step.source, terms.view(-1, *total.shape[1:]))
    for target, tiles in ((problem.dq, dq), (problem.dk, dk), (problem.dv, dv)):
        target.copy_(tiles.view(*target.shape[:2], -1, target.shape[3])[:, :, : target.shape[2]])
