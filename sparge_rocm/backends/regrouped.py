"""The plan of a regrouped call: sort, copy, run any back end's kernel, and restore the order."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparge_rocm._core.block_mask import hide_unseen_keys
from sparge_rocm._core.problem import BlockProblem, Orders, RestoreProblem
from sparge_rocm._core.regrouping import inner_problem, within_blocks
from sparge_rocm._core.workspace import Buffer, Carver, carve, total_bytes
from sparge_rocm.backends.kernel import Plan, Problem

LookUp = Callable[[str, Problem], tuple[str, Plan]]
"""The back end and the plan for an operation and its problem."""

_Step = tuple[str, Any, Sequence[Any]]  # an operation, its problem and its results
_COPIES = ("q", "k", "v", "key_mask")


def plan(operation: str, problem: BlockProblem, look_up: LookUp) -> tuple[str, Plan]:
    """For "predict" or "block_fwd". The steps take turns with the end of the workspace."""
    buffers, options = _buffers(problem), within_blocks(problem.options)
    own_bytes, carver = total_bytes(buffers), Carver(buffers)
    copies_of = operator.itemgetter(*(name for name in _COPIES if name in buffers))

    def steps(
        problem: BlockProblem, results: Sequence[torch.Tensor], views: dict[str, Any]
    ) -> list[_Step]:
        found: list[_Step] = []
        if (orders := problem.orders) is None:
            orders = Orders(views["q_order"], views["k_order"])
            found.append(("regroup", problem, orders))
            problem = BlockProblem(*problem[:-1], orders)
        found.append(("reorder", problem, copies_of(views)))
        inner = inner_problem(
            problem, options, views["q"], views["k"], views.get("v"), views.get("key_mask")
        )
        if problem.v is None:
            return [*found, (operation, inner, results)]
        out, lse, rows = views["out"], views["lse"], inner.q.shape[:3]
        found.append((operation, inner, (out.view(*rows, -1), lse.view(rows))))
        restore = RestoreProblem(out, lse, orders.q, options, problem.bshd)
        return [*found, ("restore", restore, results)]

    outline = [
        (name, hide_unseen_keys(part) if name == operation else part)
        for name, part, _ in steps(problem, (), _stand_ins(buffers, problem.q))
    ]
    backend, _ = look_up(operation, dict(outline)[operation])  # first, since it may refuse
    plans = [look_up(*step)[1] for step in outline]

    def run(
        problem: BlockProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        chain, rest = steps(problem, results, carver.carve(workspace)), workspace[own_bytes:]
        for each, (name, part, written) in zip(plans, chain, strict=True):
            # Only now, since that reads the key mask which the last step wrote.
            each.run(hide_unseen_keys(part) if name == operation else part, written, rest)

    return backend, Plan(own_bytes + max(each.workspace_bytes for each in plans), run)


def _stand_ins(buffers: dict[str, Buffer], beside: torch.Tensor) -> dict[str, torch.Tensor]:
    """Plans depend on how tensors are laid out, never on what they hold, so these overlap."""
    memory = beside.new_empty(max(x.nbytes for x in buffers.values()), dtype=torch.uint8)
    return {name: carve(memory, {name: x})[name] for name, x in buffers.items()}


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
