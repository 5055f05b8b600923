"""The union of the keys that a group of queries lists, by sorting."""

import torch

from sparge_rocm._core.problem import UnionProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import common
from sparge_rocm.backends.torch.common import unsupported as unsupported

_CELLS = 2**23  # entries sorted at a time


def plan(problem: UnionProblem) -> Plan:
    return common.plan_of(_run)


def _run(
    problem: UnionProblem, keys: torch.Tensor, groups: torch.Tensor, query_bits: torch.Tensor
) -> None:
    indices, seq_k, queries, _ = problem
    seq_q, listed = indices.shape
    first = torch.arange(0, seq_q, queries, device=indices.device)
    groups.zero_()
    groups[:, 0], groups[:, 1] = first, (first + queries).clamp_max(seq_q)
    member = torch.arange(queries, device=indices.device)[:, None]
    step = max(1, _CELLS // (queries * listed))
    for start in range(0, len(first), step):
        chunk = slice(start, start + step)
        rows = indices[start * queries : (start + step) * queries].long()
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % queries), value=-1)
        rows = rows.where((rows >= 0) & (rows < seq_k), seq_k).unflatten(0, (-1, queries))
        cells = (rows * queries + member).flatten(1).sort().values
        key = cells // queries
        real = key < seq_k
        slot = (real & _differs(key)).cumsum(1) - 1
        groups[chunk, 4] = slot[:, -1] + 1
        slot.clamp_min_(0)
        bit = (1 << cells % queries) * (real & _differs(cells))
        query_bits[chunk].zero_().scatter_add_(1, slot, bit.int())
        keys[chunk].fill_(-1).scatter_reduce_(1, slot, key.where(real, -1).int(), "amax")


def _differs(rows: torch.Tensor) -> torch.Tensor:
    """Which entries, none negative, differ from the one before them."""
    return rows != torch.nn.functional.pad(rows[:, :-1], (1, 0), value=-1)
