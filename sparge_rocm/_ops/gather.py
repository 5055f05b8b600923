"""The ops over a `KeyIndex`: attention and its backward pass."""

import math
from collections.abc import Callable

import torch

from sparge_rocm._core.ds_mla import with_rows_split
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.options import GatherOptions
from sparge_rocm._core.problem import GatherProblem, Grads, with_unit_stride, with_unit_strides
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


def attend(problem: GatherProblem, repeat: Repeat | None) -> Tensors:
    """As `attn`. `repeat` is the call's, if every query has a list."""
    if repeat is not None and problem.k.itemsize == 1:
        problem = with_rows_split(problem)
    if repeat is None or (
        repeat.options is None and (not problem.covered or _kernel_problem(problem) is not problem)
    ):
        return attn(problem)
    return repeat.run("gather_fwd", problem, _empty_results(problem))


def attend_packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    index: KeyIndex,
    options: GatherOptions,
    repeat: Repeat | None = None,
    complete: Callable[[GatherProblem], GatherProblem] | None = None,
) -> Tensors:
    """out [T, H, Dv] and lse [T, H], from [T, H, D] operands. `complete` amends their problem."""
    q, k, v = unpacked(q, k, v) if repeat is None else map(_unpacked_unobserved, (q, k, v))
    problem = GatherProblem(q, k, v, None, None, index, options, True)
    out, lse = attend(problem if complete is None else complete(problem), repeat)
    return out.squeeze(0), lse.squeeze(0)  # indexing would copy the gradient


def unpacked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """[T, H, D] operands as [1, H, T, D] views."""
    keys = k.unsqueeze(0).transpose(1, 2)
    return q.unsqueeze(0).transpose(1, 2), keys, keys if v is k else v.unsqueeze(0).transpose(1, 2)


def _unpacked_unobserved(x: torch.Tensor) -> torch.Tensor:
    """One view takes half the time of two, but this one's backward pass would be slow."""
    (tokens, heads, channels), (token, head, channel) = x.shape, x.stride()
    return x.as_strided((1, heads, tokens, channels), (tokens * token, head, token, channel))


def _empty_results(problem: GatherProblem) -> Tensors:
    q, (batch, heads, seq_q, _) = problem.q, problem.q.shape
    rows = (batch, seq_q, heads) if problem.bshd else (batch, heads, seq_q)
    return q.new_empty(*rows, problem.v.shape[3]), q.new_empty(*rows, dtype=lse_dtype(q))


def _kernel_problem(problem: GatherProblem) -> GatherProblem:
    if problem.q_pe is not None and not problem.q_pe.shape[3]:
        problem = problem._replace(q_pe=None, k_pe=None)
    index = problem.key_index
    if index.indices.stride()[-1] != 1:
        problem = problem._replace(
            key_index=index._replace(indices=with_unit_stride(index.indices))
        )
    return with_unit_strides(problem)


def _attend(problem: GatherProblem) -> Tensors:
    problem = with_rows_split(problem)  # inside the op, since Inductor would copy such views
    results, covered = _empty_results(problem), problem.covered
    if covered != problem.q.shape[2]:
        out, lse = map(problem.heads_first, results)
        out[:, :, covered:], lse[:, :, covered:] = 0, -math.inf
    if covered:
        dispatch.run("gather_fwd", _kernel_problem(problem), results)
    return results


def _differentiate(problem: GatherProblem, grads: Grads) -> list[torch.Tensor]:
    return [problem.heads_first(x) for x in _attn_backward(problem._replace(grads=grads))]


def _empty_gradients(problem: GatherProblem) -> list[torch.Tensor]:
    return [empty_like_tokens(x, x.shape[3], problem.bshd) for x in problem[:5] if x is not None]


def _backward(problem: GatherProblem) -> list[torch.Tensor]:
    gradients, covered, options = _empty_gradients(problem), problem.covered, problem.options
    if not covered:
        return [x.zero_() for x in gradients]
    if covered != problem.q.shape[2]:
        for d_q in gradients[::3]:
            problem.heads_first(d_q)[:, :, covered:] = 0
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    assert problem.grads is not None
    problem = _kernel_problem(
        problem._replace(options=options, grads=as_kernels_read(problem.grads))
    )
    dispatch.run("gather_bwd", problem, gradients[:3] if problem.q_pe is None else gradients)
    return gradients


attn = define_op(
    "gather_attn",
    GatherProblem,
    "(Tensor, Tensor)",
    _attend,
    lambda problem: _empty_results(with_rows_split(problem)),
    backward=_differentiate,
)
"""(out, lse), both contiguous and differentiable."""

_attn_backward = define_backward_op(
    "gather_attn_backward", GatherProblem, _backward, _empty_gradients
)
