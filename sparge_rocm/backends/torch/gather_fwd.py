"""Attention over a `KeyIndex`."""

import torch

from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import common
from sparge_rocm.backends.torch.common import unsupported as unsupported
from sparge_rocm.backends.torch.gather_batches import (
    batches,
    operands,
    product,
    scores_of,
    softmax_of,
    store_rows,
    with_dense_keys,
)


def plan(problem: GatherProblem) -> Plan:
    return common.plan_of(_run)


def _run(problem: GatherProblem, out: torch.Tensor, lse: torch.Tensor) -> None:
    if not problem.is_fp8:
        problem = with_dense_keys(problem)
    out, lse = problem.heads_first(out), problem.heads_first(lse)
    for batch in batches(problem):
        q, k, v = operands(problem, batch)
        weights, row_lse = softmax_of(scores_of(problem, q, k), batch)
        store_rows(problem, batch, out, product(weights, v, batch))
        store_rows(problem, batch, lse[..., None], row_lse)
