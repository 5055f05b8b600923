"""The plan of a call whose blocks one back end chooses, and another attends over.

Back ends break near-ties differently. So a timing that moves attention leaves prediction in place.
"""

from collections.abc import Callable, Sequence

import torch

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.workspace import Buffer, Carver
from sparge_rocm.backends.kernel import Plan


def with_blocks(problem: BlockProblem, block_mask: torch.Tensor | None = None) -> BlockProblem:
    """What the attending kernel gets. To plan for it, the mask's values do not matter."""
    if block_mask is None:
        block_mask = problem.q.new_empty(problem.map_shape, dtype=torch.bool)
    return problem._replace(block_mask=block_mask)


def plan(
    problem: BlockProblem,
    plan_prediction: Callable[[BlockProblem], Plan],
    plan_attention: Callable[[BlockProblem], Plan],
) -> Plan:
    predict = plan_prediction(problem._replace(v=None))
    attend = plan_attention(with_blocks(problem))
    buffer = Buffer(problem.map_shape, torch.bool)
    carver = Carver({"block_mask": buffer})

    def run(
        problem: BlockProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        block_mask, rest = carver.carve(workspace)["block_mask"], workspace[buffer.span :]
        predict.run(problem._replace(v=None), (block_mask.zero_(),), rest)
        attend.run(with_blocks(problem, block_mask), results, rest)

    return Plan(buffer.span + max(predict.workspace_bytes, attend.workspace_bytes), run)
