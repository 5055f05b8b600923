"""QSA's ops: the indexer over packed documents, and the union of neighbouring queries' keys."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from sparge_rocm._core.options import GatherOptions
from sparge_rocm._core.problem import (
    MAX_SCORES,
    NOT_FINITE,
    IndexerProblem,
    UnionProblem,
    with_unit_stride,
)
from sparge_rocm._core.torch_internals import assert_async
from sparge_rocm._core.util import SymInt, warn_once
from sparge_rocm._ops.library import define_op
from sparge_rocm.backends import dispatch

_CELLS = {"cpu": 2**21, "gpu": MAX_SCORES}
"""The most scores, or entries of q or of the result, that are worked on at a time."""

_MIXED = 512
"""The most queries in a chunk of several documents on the CPU, which scores all their pairs."""

_FEW = 8
"""So few documents whose boundaries only the GPU knows are cut into chunks as if they were one."""


class Indexer(NamedTuple):
    """`qsa_select`'s arguments, with `rope` taken apart."""

    q: torch.Tensor
    k: torch.Tensor
    block_size: SymInt
    budget: SymInt
    dtype: torch.dtype
    cu_seqlens: torch.Tensor | None
    q_weight: torch.Tensor | None
    k_weight: torch.Tensor | None
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    rope_theta: float | None
    rotary_dim: SymInt
    eps: float
    backend: str


class Listed(NamedTuple):
    problem: UnionProblem
    cu_seqlens: torch.Tensor | None  # only checked: no value of it can change the result


class _Grid(NamedTuple):
    """Complete blocks are numbered through all documents. Every field is int64 [T]."""

    positions: torch.Tensor  # each token's place in its document
    firsts: torch.Tensor  # its document's first block
    stops: torch.Tensor  # the number of blocks that end at this token or before


def _check_boundaries(cu_seqlens: torch.Tensor, tokens: int) -> None:
    """On a GPU the check runs there, since reading the values would make the host wait."""
    rule = f"it must start at 0, never fall, and end at the number of tokens, {tokens}"
    rises = (cu_seqlens[1:] >= cu_seqlens[:-1]).all()
    valid = rises & (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens)
    if not cu_seqlens.is_cpu:
        assert_async(valid, f"cu_seqlens is malformed; {rule}")
    elif not valid:
        raise ValueError(f"cu_seqlens is {cu_seqlens.numpy()}; {rule}")


def _grid_of(
    tokens: int, block_size: int, cu_seqlens: torch.Tensor | None, device: torch.device
) -> _Grid:
    positions = torch.arange(tokens, device=device)
    if cu_seqlens is not None:
        starts = cu_seqlens.to(device, torch.int64, non_blocking=True).contiguous()
        positions = positions - starts[torch.searchsorted(starts, positions, right=True) - 1]
    stops = ((positions + 1) % block_size == 0).cumsum(0)
    return _Grid(positions, stops - (positions + 1) // block_size, stops)


def _empty_rows(given: Indexer) -> torch.Tensor:
    q, size = given.q, given.block_size
    kept = torch.sym_min(given.budget, q.shape[0]) // size
    return q.new_empty(q.shape[0], (kept + 1) * size, dtype=given.dtype)


def _select(given: Indexer) -> torch.Tensor:
    q, k, block_size, _, _, cu_seqlens, q_weight, k_weight, cos, sin, rope_theta = given[:11]
    tokens, device, options = len(q), q.device, GatherOptions(given.backend, 1.0)
    # A back end that cannot serve is refused even where there is nothing to rank.
    backend = dispatch.backend_for("qsa_select", IndexerProblem(q, k, k, k, options))
    if cu_seqlens is not None:
        _check_boundaries(cu_seqlens, tokens)
    rows = _empty_rows(given).fill_(-1)
    slots = rows.unflatten(1, (-1, block_size))
    kept = slots.shape[1] - 1
    grid = _grid_of(tokens, block_size, cu_seqlens, device)
    within = torch.arange(block_size, device=device)
    slots[:, kept] = _tails(grid, within)
    if kept == 0:
        return rows

    def embed(x: torch.Tensor, weight: torch.Tensor | None, at: Any) -> torch.Tensor:
        """[n, H, d] normalised, and rotated as the tokens `at` are."""
        gain = None if weight is None else 1 + weight.float()
        x = torch.nn.functional.rms_norm(x.float(), x.shape[2:], gain, given.eps)
        if cos is not None and sin is not None:
            x = _rotate(x, cos[at], sin[at])
        elif rope_theta is not None:
            x = _rotate(x, *_rope_tables(grid.positions[at], rope_theta, given.rotary_dim))
        return x.to(q.dtype).contiguous()

    with torch.autocast(device.type, enabled=False):
        # Tails leave fewer blocks than this. The spare ones repeat the last tokens, unseen.
        numbers = torch.arange(1, tokens // block_size + 1, device=device)
        starts = torch.searchsorted(grid.stops, numbers).clamp_max(tokens - 1) - (block_size - 1)
        means = k[starts[:, None] + within].mean(1, dtype=torch.float32)
        keys = embed(means, k_weight, starts)[:, 0]
        for chunk, visible in _chunks(given, backend, max(q[0].numel(), rows.shape[1])):
            queries = embed(q[chunk], q_weight, chunk)
            firsts, stops = (x[chunk] - visible.start for x in (grid.firsts, grid.stops))
            problem = IndexerProblem(queries, keys[visible], firsts, stops, options)
            ranks = q.new_empty(len(queries), kept, dtype=torch.int64)
            dispatch.run("qsa_select", problem, (ranks,))
            ranks = ranks.sort(descending=True).values
            if q.is_cpu and ranks[:, 0].max() >> 32 == NOT_FINITE:
                warn_once(
                    "qsa_select met scores that are not finite, and ranked their blocks first"
                )
            picks = starts[visible][~ranks & 0x7FFFFFFF, None] + within
            slots[chunk, :kept] = picks.where(ranks[..., None] >= 0, -1)
    return rows


def _chunks(given: Indexer, backend: str, width: int) -> Iterator[tuple[slice, slice]]:
    """Queries to rank together, each of `width` entries, and the blocks that they choose from.

    Reading boundaries on a GPU makes the host wait, and a graph may replay with others. So the
    Triton kernel is left to follow them. PyTorch cannot, and waits where that saves much work.
    """
    q, size, cu_seqlens = given.q, given.block_size, given.cu_seqlens
    tokens, cells = len(q), _CELLS["cpu" if q.is_cpu else "gpu"]
    bounds, followed = [0, tokens], False
    if cu_seqlens is not None:
        captured = q.is_cuda and torch.cuda.is_current_stream_capturing()
        many = len(cu_seqlens) - 1 > _FEW and tokens**2 > cells * size
        if not captured and (cu_seqlens.is_cpu or (many and backend == "torch")):
            bounds = cu_seqlens.tolist()
        else:
            followed = many and backend != "torch"
    before = [0, *itertools.accumulate((b - a) // size for a, b in itertools.pairwise(bounds))]
    first = 0
    while first < tokens:
        document = bisect.bisect_right(bounds, first) - 1
        # n queries have n * (behind + n) / size scores.
        behind = first - bounds[document]
        fitting = tokens if followed else (math.isqrt(behind**2 + 4 * cells * size) - behind) // 2
        if q.is_cpu:
            fitting = min(fitting, max(bounds[document + 1] - first, _MIXED))
        stop = min(first + max(1, min(fitting, cells // width)), tokens)
        last = bisect.bisect_left(bounds, stop) - 1
        end = before[last] + (stop - bounds[last]) // size
        if end > before[document]:
            yield slice(first, stop), slice(before[document], end)
        first = stop


def _tails(grid: _Grid, within: torch.Tensor) -> torch.Tensor:
    """[T, block_size]: the tokens after each one's last complete block, up to itself, then -1."""
    length = (grid.positions[:, None] + 1) % len(within)
    after = torch.arange(1, len(length) + 1, device=within.device)[:, None]
    return (after - length + within).where(within < length, -1)


def _rope_tables(
    positions: torch.Tensor, theta: float, channels: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """In fp32, as the models are trained: at far positions its rounding is part of the angle."""
    exponents = torch.arange(0, channels, 2, device=positions.device).float() / channels
    angles = (positions[:, None].float() * (1 / theta**exponents)).repeat(1, 2)
    return angles.cos(), angles.sin()


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Channel i pairs with channel i + r / 2, for the first r channels. x is changed in place."""
    rotary = x[..., : cos.shape[1]]
    front, back = rotary.chunk(2, -1)
    rotary.copy_(rotary * cos[:, None] + torch.cat((-back, front), -1) * sin[:, None])
    return x


def _empty_union(given: Listed) -> list[torch.Tensor]:
    indices, seq_k, size, _ = given.problem
    groups, width = (
        (indices.shape[0] + size - 1) // size,
        torch.sym_min(size * indices.shape[1], seq_k),
    )
    return [indices.new_empty(groups, n, dtype=torch.int32) for n in (width, 5, width)]


def unobserved_union(given: Listed) -> list[torch.Tensor]:
    """As `union`, for a call that nothing traces or records."""
    problem, cu_seqlens = given
    if cu_seqlens is not None and cu_seqlens.is_cpu:
        _check_boundaries(cu_seqlens, problem.seq_k)
    keys, groups, _ = results = _empty_union(given)
    if keys.numel() == 0:
        groups.zero_()
        return results
    if (indices := with_unit_stride(problem.indices)) is not problem.indices:
        problem = problem._replace(indices=indices)
    dispatch.run("qsa_union", problem, results)
    return results


select = define_op("qsa_select", Indexer, "Tensor", _select, _empty_rows)

union = define_op("qsa_union", Listed, "Tensor[]", unobserved_union, _empty_union)
"""The `indices`, `groups` and `query_bits` of a `KeyIndex` that holds each group's keys once."""
