"""The problem that kernels see once its tokens are regrouped, and the way back."""

from typing import Any

import torch

from sparge_rocm._core.options import Options
from sparge_rocm._core.problem import BlockProblem

SKETCH_SIZE = 16
"""Numbers that stand for a token while it is sorted."""

SKETCH_SAMPLES = 512
SKETCH_STEPS = 2
RIDGE = 1e-4
"""Keeps the sketch's directions finite where the scores have a lower rank than it."""

LOCAL_BAND, LOCAL_SHARE = 32, 0.65
"""A KV head keeps its tokens' order if so much of its samples' mass is within so many places."""

SPLIT_SAMPLES = 256
POWER_STEPS = 2
MEANS_STEPS = 2

JITTER, JITTER_PERIOD = 159, 256
"""The golden ratio. Evenly spaced samples could all fall in one column of a picture."""


def within_blocks(options: Options) -> Options:
    """For tokens in their new places, where the diagonal means nothing."""
    return options._replace(regroup=False, clustered=True, keep_diagonal=False)


def inner_problem(
    problem: BlockProblem,
    options: Options,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    key_mask: torch.Tensor | None,
) -> BlockProblem:
    """Takes contiguous, reordered tensors, and a key mask for each head: [B, Hk, Sk].

    Regrouping puts padding in the same places in all heads. A given pattern may have been made for
    other padding, so each KV head then becomes a batch item with a mask of its own.
    """
    block_mask = problem.block_mask
    if key_mask is None or block_mask is None:
        key_mask = None if key_mask is None else key_mask[:, 0]
        return BlockProblem(q, k, v, key_mask, block_mask, options)
    assert v is not None
    items = k.shape[0] * k.shape[1]
    q, k, v, block_mask = [x.reshape(items, -1, *x.shape[2:]) for x in (q, k, v, block_mask)]
    return BlockProblem(q, k, v, key_mask.flatten(0, 1), block_mask, options)


def as_sorted(problem: BlockProblem) -> BlockProblem:
    """With the padding where any orders put it, which is enough to count visible blocks."""
    if problem.orders is None or problem.key_mask is None:
        return problem
    return problem._replace(key_mask=problem.key_mask.gather(1, problem.orders.k[:, 0].long()))


def take(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """[B, H, S, ...] with token `order[b, h, i]` in place i."""
    batch, head = (torch.arange(n, device=x.device) for n in order.shape[:2])
    return x[batch[:, None, None], head[:, None], order].contiguous()


def put_back(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Undoes `take`."""
    places = torch.arange(order.shape[2], device=order.device).expand(order.shape)
    return take(x, torch.empty_like(places).scatter(2, order.long(), places))


def regrouped(problem: BlockProblem) -> BlockProblem:
    """The inner problem of one with orders, in new tensors that autograd follows."""
    return inner_problem(problem, within_blocks(problem.options), *reordered(problem))


def reordered(problem: BlockProblem) -> list[Any]:
    """The tensors that `inner_problem` takes."""
    q, k, v, key_mask, orders = *problem[:4], problem.orders
    assert orders is not None
    masks = None if key_mask is None else key_mask[:, None].expand(k.shape[:3])
    return [take(q, orders.q), *(None if x is None else take(x, orders.k) for x in (k, v, masks))]
