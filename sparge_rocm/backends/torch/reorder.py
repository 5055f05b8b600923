"""Copy Q, K, V and the key mask into their regrouped order."""

import torch

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.regrouping import reordered
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import common
from sparge_rocm.backends.torch.common import unsupported as unsupported


def plan(problem: BlockProblem) -> Plan:
    return common.plan_of(_reorder)


def _reorder(problem: BlockProblem, *results: torch.Tensor) -> None:
    copies = (x for x in reordered(problem) if x is not None)
    for result, x in zip(results, copies, strict=True):
        result.copy_(x)
