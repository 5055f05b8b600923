"""A ragged batch, request by request. It reads the lengths on the host, and gathers the keys."""

import itertools
import math
from collections.abc import Iterator

import torch

from sparge_rocm._core.block_mask import hide_unseen_keys
from sparge_rocm._core.options import Window
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv, warn_once
from sparge_rocm._core.varlen import VarlenProblem
from sparge_rocm._validate.settings import keeping_all
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import block_fwd, common
from sparge_rocm.backends.torch.common import unsupported as unsupported


def plan(problem: VarlenProblem) -> Plan:
    return common.plan_of(_run)


def _run(problem: VarlenProblem, out: torch.Tensor, lse: torch.Tensor) -> None:
    common.refuse_capture(problem.q)
    requests, runs = list(_requests(problem)), list(_heads_of_one_scale(problem))
    out.zero_()
    lse.fill_(-math.inf)
    for number, rows, keys in requests:
        cached = _keys_and_values(problem, number, rows.stop - rows.start, keys)
        if cached is None:
            warn_once("block_table names a page that the cache lacks, so a request's rows are NaN")
            out[rows], lse[rows] = math.nan, math.nan
            continue
        for heads, scale in runs:
            _attend(problem, rows, heads, scale, cached, out, lse)
    if problem.v_scale is not None:
        out.unflatten(1, (problem.heads_k, -1)).mul_(problem.v_scale[:, None, None])


def _requests(problem: VarlenProblem) -> Iterator[tuple[int, slice, range]]:
    """The number, the rows and the keys of those that have both. Paged keys count from 0."""
    queries = _spans("cu_seqlens_q", problem.cu_seqlens_q, problem.tokens, "q")
    keys = None
    if problem.cu_seqlens_k is not None:
        keys = _spans("cu_seqlens_k", problem.cu_seqlens_k, len(problem.k), "k")
    used = None if problem.seqused_k is None else problem.seqused_k.tolist()
    for number, rows in enumerate(queries):
        if not rows:
            continue
        own = range(2**31) if keys is None else keys[number]
        if used is not None:
            if not 0 <= used[number] <= len(own):
                raise ValueError(
                    f"seqused_k[{number}] = {used[number]} must be at least 0"
                    + f", and at most the {len(own)} keys that cu_seqlens_k gives" * bool(keys)
                )
            own = own[: used[number]]
        for count, most, what in (
            (len(rows), problem.max_seq_q, "queries, but max_seqlen_q is"),
            (len(own), problem.max_seq_k, "keys, but max_seqlen_k and any block_table allow"),
        ):
            if count > most:
                raise ValueError(f"request {number} has {count} {what} {most}")
        if own:
            yield number, slice(rows.start, rows.stop), own


def _spans(name: str, bounds: torch.Tensor, tokens: int, tensor: str) -> list[range]:
    values = bounds.tolist()
    for place, (before, value) in enumerate(itertools.pairwise([0, *values])):
        if not before <= value <= tokens:
            raise ValueError(
                f"{name}[{place}] = {value}; {name} must not fall, "
                f"and must lie between 0 and {tensor}'s {tokens} tokens"
            )
    return list(itertools.starmap(range, itertools.pairwise(values)))


def _heads_of_one_scale(problem: VarlenProblem) -> Iterator[tuple[slice, float]]:
    """Runs of KV heads, each with its factor on the scores."""
    scales = [1.0] * problem.heads_k if problem.k_scale is None else problem.k_scale.tolist()
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"k_scale holds {scales}; it must be positive and finite")
    first = 0
    for scale, run in itertools.groupby(scales):
        stop = first + len(list(run))
        yield slice(first, stop), problem.options.scale * scale
        first = stop


def _keys_and_values(
    problem: VarlenProblem, number: int, seq_q: int, keys: range
) -> list[torch.Tensor] | None:
    """As [Sk, Hk, D] in q's dtype, or None if a key that a query sees is on a missing page."""
    if problem.block_table is None:
        return [x[keys.start : keys.stop].to(problem.q.dtype) for x in problem[1:3]]
    (count, page), options = problem.k.shape[:2], problem.options
    pages = problem.block_table[number, : cdiv(len(keys), page)]
    window = Window.of(seq_q, len(keys), options.left, options.right, bottom_right=True)
    present = pages.clamp(0, count - 1)
    if (present != pages)[max(window.min_offset, 0) // page :].any():
        return None
    return [x[present].flatten(0, 1)[: len(keys)].to(problem.q.dtype) for x in problem[1:3]]


def _attend(
    problem: VarlenProblem,
    rows: slice,
    kv_heads: slice,
    scale: float,
    cached: list[torch.Tensor],
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    group = problem.heads_q // problem.heads_k
    heads = slice(kv_heads.start * group, kv_heads.stop * group)
    options = problem.options._replace(scale=scale)
    for name in ("threshold", "sim_threshold", "pv_threshold"):
        if len(values := getattr(options, name)) > 1:
            options = options._replace(**{name: values[heads]})
    q = problem.q[None, rows, heads].transpose(1, 2)
    k, v = (x[None, :, kv_heads].transpose(1, 2) for x in cached)
    if not problem.break_even.is_reached(q.shape[2], k.shape[2]):
        options = keeping_all(options)
    alone = hide_unseen_keys(BlockProblem(q, k, v, None, None, options, bshd=True))
    block_mask = q.new_empty(alone.map_shape, dtype=torch.bool)
    block_fwd.run(alone, out[None, rows, heads], lse[None, rows, heads].mT, block_mask)
