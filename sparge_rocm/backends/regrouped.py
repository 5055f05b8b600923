"""The plan of a regrouped call: sort, copy, run any back end's kernel, and restore the order."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from sparge_rocm._core.block_mask import hide_unseen_keys
from sparge_rocm._core.problem import BlockProblem, Orders, RestoreProblem
from sparge_rocm._core.regrouping import inner_problem, within_blocks
from sparge_rocm._core.workspace import Buffer, Carver, total_bytes
from sparge_rocm.backends.kernel import Plan, Problem

LookUp = Callable[[str, Problem], tuple[str, Plan]]
"""The back end and the plan for an operation and its problem."""

_Step = tuple[str, Any, Sequence[Any]]  # an operation, its problem and its results
_COPIES = ("q", "k", "v", "key_mask")


def plan(operation: str, problem: BlockProblem, look_up: LookUp) -> tuple[str, Plan]:
    """For "predict" or "block_fwd". The steps take turns with the end of the workspace."""
    buffers, options = _buffers(problem), within_blocks(problem.options)
    own_bytes, carver = total_bytes(buffers), Carver(buffers)

    def steps(
        problem: BlockProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> Iterator[_Step]:
        """Each is made after the last was queued, since making it may read that one's results."""
        views: dict[str, Any] = carver.carve(workspace)
        if (orders := problem.orders) is None:
            orders = Orders(views["q_order"], views["k_order"])
            yield "regroup", problem, orders
            problem = BlockProblem(*problem[:-1], orders)
        copies: list[Any] = list(map(views.get, _COPIES))
        yield "reorder", problem, [x for x in copies if x is not None]
        inner = hide_unseen_keys(inner_problem(problem, options, *copies))
        if problem.v is None:
            yield operation, inner, results
            return
        out, lse, rows = views["out"], views["lse"], inner.q.shape[:3]
        yield operation, inner, (out.view(*rows, -1), lse.view(rows))
        yield "restore", RestoreProblem(out, lse, orders.q, options, problem.bshd), results

    # Plans depend on how tensors are laid out, never on what they hold.
    outline = list(steps(problem, (), problem.q.new_empty(own_bytes, dtype=torch.uint8)))
    backend, _ = next(look_up(name, part) for name, part, _ in outline if name == operation)
    plans = [look_up(name, part)[1] for name, part, _ in outline]

    def run(
        problem: BlockProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        rest = workspace[own_bytes:]
        for each, (_, part, written) in zip(plans, steps(problem, results, workspace), strict=True):
            each.run(part, written, rest)

    return backend, Plan(own_bytes + max(each.workspace_bytes for each in plans), run)


def _buffers(problem: BlockProblem) -> dict[str, Buffer]:
    q, k, v = problem[:3]
    queries, keys = tuple(q.shape[:3]), tuple(k.shape[:3])
    buffers = {"q": Buffer(tuple(q.shape), q.dtype), "k": Buffer(tuple(k.shape), k.dtype)}
    if problem.orders is None:
        buffers |= {"q_order": Buffer(queries, torch.int32), "k_order": Buffer(keys, torch.int32)}
    if problem.key_mask is not None:
        buffers["key_mask"] = Buffer(keys, torch.bool)
    if v is not None:
        buffers["v"] = Buffer(tuple(v.shape), v.dtype)
        buffers["out"] = Buffer((*queries, v.shape[3]), q.dtype)
        buffers["lse"] = Buffer(queries, torch.promote_types(q.dtype, torch.float32))
    return buffers
