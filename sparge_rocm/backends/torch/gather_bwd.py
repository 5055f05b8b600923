"""The backward pass over a `KeyIndex`."""

import math

import torch

from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import common
from sparge_rocm.backends.torch.common import add_rows
from sparge_rocm.backends.torch.common import unsupported as unsupported
from sparge_rocm.backends.torch.gather_batches import (
    Batch,
    as_matrix,
    batches,
    load_rows,
    masked,
    operands,
    precise,
    product,
    scores_of,
    softmax_of,
    store_rows,
    with_dense_keys,
)


def plan(problem: GatherProblem) -> Plan:
    return common.plan_of(_run)


def _run(problem: GatherProblem, *results: torch.Tensor) -> None:
    """Always deterministic. The softmax is taken afresh, since `out` and `lse` are rounded."""
    assert problem.grads is not None
    d_out, d_lse, *gradients = map(problem.heads_first, (*problem.grads[2:], *results))
    problem, (d_q, d_k, d_v, *d_pe) = with_dense_keys(problem), gradients
    dim = d_q.shape[3]
    widths = sum(x.shape[3] for x in gradients[::3]), d_v.shape[3]
    k_sums, v_sums = (d_q.new_zeros(*problem.k.shape[:3], n, dtype=precise(d_q)) for n in widths)
    for batch in batches(problem):
        q, k, v = operands(problem, batch)
        scores, d_rows = (
            scores_of(problem, q, k),
            load_rows(problem, batch, d_out),
        )
        weights, row_lse = softmax_of(scores, batch)
        d_scores = masked(d_rows @ v.mT, batch, 0)
        d_scores -= (weights * d_scores).sum(-1, keepdim=True)
        d_scores += load_rows(problem, batch, d_lse[..., None]).where(row_lse > -math.inf, 0)
        d_scores *= weights * problem.options.scale
        if problem.options.softcap:
            d_scores *= 1 - (scores / problem.options.softcap).square()
        parts = product(d_scores, k, batch).tensor_split([dim], 2)
        for target, part in zip(gradients[::3], parts, strict=False):
            store_rows(problem, batch, target, part)
        _scatter_add(k_sums, batch, product(d_scores, q, batch, by_key=True))
        _scatter_add(v_sums, batch, product(weights, d_rows, batch, by_key=True))
    d_k.copy_(k_sums[..., :dim])
    d_v.copy_(v_sums)
    if d_pe:
        d_pe[1].copy_(k_sums[..., dim:].sum_to_size(d_pe[1].shape))


def _scatter_add(sums: torch.Tensor, batch: Batch, terms: torch.Tensor) -> None:
    matrix, rows = as_matrix(batch, sums)
    add_rows(matrix, rows, terms.flatten(0, 1).index_fill_(0, batch.dead, 0))
