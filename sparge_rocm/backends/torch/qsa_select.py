"""Score the blocks of QSA's indexer, and find each query's best."""

import torch

from sparge_rocm._core.problem import NOT_FINITE, IndexerProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import common
from sparge_rocm.backends.torch.common import unsupported as unsupported


def plan(problem: IndexerProblem) -> Plan:
    return common.plan_of(_run)


def _run(problem: IndexerProblem, best: torch.Tensor) -> None:
    q, keys, firsts, stops, _ = problem
    pooled = keys.float().T
    scores = (q[:, 0].float() @ pooled).relu_()
    for head in range(1, q.shape[1]):
        scores += (q[:, head].float() @ pooled).relu_()
    block = torch.arange(len(keys), device=q.device)
    bits = (scores.view(torch.int32) & 0x7FFFFFFF).clamp_(max=NOT_FINITE)
    ranks = bits.long().bitwise_left_shift_(32)
    ranks += 0x7FFFFFFF - block
    ranks.masked_fill_((block < firsts[:, None]) | (block >= stops[:, None]), -1)
    found = min(best.shape[1], len(keys))
    best[:, :found], best[:, found:] = ranks.topk(found, sorted=False).values, -1
