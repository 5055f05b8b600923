"""The op over a ragged batch."""

import math
from typing import NamedTuple

import torch

from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm._core.workspace import require_apart, used_part, within_reach
from sparge_rocm._ops.library import define_op, lse_dtype
from sparge_rocm.backends import dispatch


class WithOutput(NamedTuple):
    out: torch.Tensor
    workspace: torch.Tensor | None
    problem: VarlenProblem


def kernel_problem(problem: VarlenProblem) -> VarlenProblem | None:
    """What a kernel gets, if one runs."""
    sizes = (
        problem.q.numel(),
        problem.k.numel(),
        problem.batch,
        problem.max_seq_q,
        problem.max_seq_k,
    )
    return problem if all(sizes) else None


def _empty_lse(given: WithOutput) -> torch.Tensor:
    q = given.problem.q
    return q.new_empty(q.shape[:2], dtype=lse_dtype(q))


def _attend(given: WithOutput) -> torch.Tensor:
    (out, workspace, _), lse = given, _empty_lse(given)
    if (problem := kernel_problem(given.problem)) is None:
        _without_work(given.problem, out, lse)
        return lse
    in_place = out.is_contiguous() and out.data_ptr() % 16 == 0
    result = out if in_place else out.new_empty(out.shape)
    inputs = {name: getattr(problem, name) for name in problem._fields[:9]}
    require_apart("out", out, within_reach(out, inputs))
    if workspace is not None and (near := within_reach(workspace, {**inputs, "out": out})):
        size = dispatch.workspace_size("varlen_fwd", problem)
        require_apart("workspace", used_part(workspace, size), near)
    dispatch.run("varlen_fwd", problem, (result, lse), workspace)
    if not in_place:
        out.copy_(result)
    return lse


def _without_work(problem: VarlenProblem, out: torch.Tensor, lse: torch.Tensor) -> None:
    """The sizes leave no room for a query or a key. If a request has both, they are wrong."""
    lengths = problem.seqused_k
    if lengths is None:
        assert problem.cu_seqlens_k is not None
        lengths = problem.cu_seqlens_k.diff()
    wrong = ((problem.cu_seqlens_q.diff() != 0) & (lengths != 0)).any()
    out.zero_().masked_fill_(wrong, math.nan)
    lse.fill_(-math.inf).masked_fill_(wrong, math.nan)


attend = define_op(
    "attn_varlen", WithOutput, "Tensor", _attend, _empty_lse, mutates=["out", "workspace"]
)
"""Writes `out`, and returns lse."""
