"""The ops over blocks: regrouping, prediction, attention and its backward pass."""

import math
from typing import Any, NamedTuple

import torch

from sparge_rocm._core.block_mask import count_visible, hide_unseen_keys
from sparge_rocm._core.options import Options
from sparge_rocm._core.problem import BlockProblem, Grads, Orders, with_unit_strides
from sparge_rocm._core.regrouping import as_sorted
from sparge_rocm._core.workspace import require_apart, used_part, within_reach
from sparge_rocm._ops.library import (
    as_kernels_read,
    define_backward_op,
    define_op,
    empty_like_tokens,
    lse_dtype,
)
from sparge_rocm._ops.repeat import Repeat
from sparge_rocm.backends import dispatch

Tensors = tuple[torch.Tensor, torch.Tensor]


class WithWorkspace(NamedTuple):
    workspace: torch.Tensor
    problem: BlockProblem


def forward_problem(problem: BlockProblem) -> BlockProblem:
    """What a forward kernel gets. LUTs beside a block mask are there for the backward pass."""
    if problem.kv_to_q is not None:
        q_to_kv = problem.q_to_kv if problem.block_mask is None else None
        problem = BlockProblem(*problem[:7], q_to_kv)
    return with_unit_strides(hide_unseen_keys(problem))


def require_exact(options: Options) -> None:
    if found := options.approximations:
        raise NotImplementedError(
            f"sparge_rocm.attn has no backward pass with {' and '.join(found)}, where it "
            f"approximates. Train with SpargeConfig({', '.join(found.values())})"
            f"{' or with pattern=' if options.fill and len(found) == 1 else ''}, "
            "or detach q, k and v, or use scaled_dot_product_attention."
        )


def _empty_orders(problem: BlockProblem) -> Tensors:
    q, k = (x.new_empty(x.shape[:3], dtype=torch.int32) for x in (problem.q, problem.k))
    return q, k


def _regroup(problem: BlockProblem) -> Tensors:
    orders = _empty_orders(problem)
    dispatch.run("regroup", with_unit_strides(problem), orders)
    return orders


def with_orders(problem: BlockProblem) -> BlockProblem:
    """A problem that regroups, with the orders that it would find."""
    if not problem.options.regroup or problem.orders is not None or problem.is_empty:
        return problem
    q, k, _, key_mask, _, options = problem[:6]
    orders = _find_orders(BlockProblem(q.detach(), k.detach(), None, key_mask, None, options))
    return problem._replace(orders=Orders(*orders))


def _empty_prediction(problem: BlockProblem) -> Tensors:
    q = problem.q
    return q.new_zeros(problem.map_shape, dtype=torch.bool), q.new_zeros((), dtype=torch.int64)


def _predict(problem: BlockProblem) -> Tensors:
    if problem.is_empty:
        return _empty_prediction(problem)
    problem = with_orders(forward_problem(problem))
    block_mask = problem.q.new_zeros(problem.map_shape, dtype=torch.bool)
    dispatch.run("predict", problem, (block_mask,))
    return block_mask, count_visible(as_sorted(problem))


def _empty_results(problem: BlockProblem) -> Tensors:
    q, v = problem.q, problem.v
    assert v is not None
    batch, heads, seq_q, _ = q.shape  # as separate numbers, torch parses them fastest
    lse = q.new_empty(batch, heads, seq_q, dtype=lse_dtype(q))
    return empty_like_tokens(q, v.shape[3], problem.bshd), lse


def _attend(
    problem: BlockProblem, workspace: torch.Tensor | None = None, repeat: Repeat | None = None
) -> Tensors:
    out, lse = results = _empty_results(problem)
    if problem.is_empty:
        return out.zero_(), lse.fill_(-math.inf)
    ready = forward_problem(problem)
    if repeat is not None and ready is problem:
        return repeat.run("block_fwd", problem, results)
    dispatch.run("block_fwd", ready, results, workspace)
    return results


def attend_plainly(problem: BlockProblem, repeat: Repeat) -> Tensors:
    """As `attn`, for a call that `repeat.look_up` took."""
    if repeat.options is None:
        return _attend(problem, None, repeat)
    return repeat.run("block_fwd", problem, _empty_results(problem))


def _attend_in_workspace(given: WithWorkspace) -> Tensors:
    workspace, problem = given
    inputs = dict(zip(("q", "k", "v", "attn_mask", "pattern"), problem[:5], strict=True))
    if (near := within_reach(workspace, inputs)) and not problem.is_empty:
        used = used_part(workspace, dispatch.workspace_size("block_fwd", forward_problem(problem)))
        require_apart("workspace", used, near)
    return _attend(problem, workspace)


def _saved(problem: BlockProblem) -> BlockProblem:
    """Without LUTs the call approximates, and its backward pass only raises."""
    if problem.kv_to_q is None:
        nothing: Any = None
        return BlockProblem(nothing, nothing, None, None, None, problem.options)
    return problem._replace(block_mask=None)


def differentiate(problem: BlockProblem, grads: Grads) -> list[torch.Tensor]:
    """dq, dk and dv, with the shapes of q, k and v."""
    require_exact(problem.options)
    gradients = _attn_backward(problem._replace(block_mask=None, grads=grads))
    return [problem.heads_first(x) for x in gradients]


def _empty_gradients(problem: BlockProblem) -> list[torch.Tensor]:
    return [empty_like_tokens(x, x.shape[3], problem.bshd) for x in problem[:3] if x is not None]


def _without_empty_rows(problem: BlockProblem) -> BlockProblem:
    """A query that sees no key may hold anything, as may its gradient: 0 x NaN would spread it."""
    grads, (min_offset, max_offset, _) = problem.grads, problem.window
    assert grads is not None
    sees_keys = max_offset >= 0 and problem.seq_q - 1 + min_offset < problem.seq_k
    sees_keys = sees_keys and not problem.options.empty_rows
    if sees_keys and (problem.key_mask is None or not problem.options.has_window):
        return problem
    empty = (grads.lse == -math.inf)[..., None]
    d_out = grads.d_out.masked_fill(problem.heads_first(empty), 0)
    return problem._replace(q=problem.q.masked_fill(empty, 0), grads=grads._replace(d_out=d_out))


def _backward(problem: BlockProblem) -> list[torch.Tensor]:
    gradients, options = _empty_gradients(problem), problem.options
    if problem.is_empty:
        return [x.zero_() for x in gradients]
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    assert problem.grads is not None
    problem = problem._replace(options=options, grads=as_kernels_read(problem.grads))
    dispatch.run(
        "block_bwd", with_unit_strides(_without_empty_rows(hide_unseen_keys(problem))), gradients
    )
    return gradients


_find_orders = define_op("regroup", BlockProblem, "(Tensor, Tensor)", _regroup, _empty_orders)

predict = define_op("predict", BlockProblem, "(Tensor, Tensor)", _predict, _empty_prediction)
"""The block mask, and the number of visible blocks."""

attn = define_op(
    "attn",
    BlockProblem,
    "(Tensor, Tensor)",
    _attend,
    _empty_results,
    backward=differentiate,
    saves=_saved,
)
"""(out, lse)."""

attn_with_workspace = define_op(
    "attn_with_workspace",
    WithWorkspace,
    "(Tensor, Tensor)",
    _attend_in_workspace,
    lambda given: _empty_results(given.problem),
    mutates=["workspace"],
)
"""Autograd cannot record an op that writes to an input."""

_attn_backward = define_backward_op("attn_backward", BlockProblem, _backward, _empty_gradients)
