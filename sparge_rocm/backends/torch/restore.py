"""Copy a regrouped call's out and lse back into the caller's order."""

import torch

from sparge_rocm._core.problem import RestoreProblem
from sparge_rocm._core.regrouping import put_back
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import common
from sparge_rocm.backends.torch.common import unsupported as unsupported


def plan(problem: RestoreProblem) -> Plan:
    return common.plan_of(_restore)


def _restore(problem: RestoreProblem, out: torch.Tensor, lse: torch.Tensor) -> None:
    (out.transpose(1, 2) if problem.bshd else out).copy_(put_back(problem.out, problem.order))
    lse.copy_(put_back(problem.lse, problem.order))
