"""A problem's lists of keys in batches: those of about one length are gathered together."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from sparge_rocm._core.block_lut import within_boxes
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends.torch.common import refuse_capture

_CPU_NUMBERS, _GPU_NUMBERS = 2**20, 2**26  # in a batch's scores, keys and values


class Batch(NamedTuple):
    """n lists, each of one batch item, KV head and group, padded to Q queries and L keys."""

    items: torch.Tensor  # [n, 1]
    heads: torch.Tensor  # [n, 1]
    queries: torch.Tensor  # [n, Q]; 0 where not `real`
    real: torch.Tensor  # [n, Q]
    keys: torch.Tensor  # [n, L]; 0 in a slot that nobody sees
    dead: torch.Tensor  # those slots, as positions in the flattened `keys`
    seen: torch.Tensor  # [n, Q, L]


def precise(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _groups(problem: GatherProblem) -> torch.Tensor:
    index = problem.key_index
    if index.groups is not None:
        return index.groups.long()
    first = torch.arange(0, problem.q.shape[2], index.group_size, device=problem.q.device)
    zero = torch.zeros_like(first)
    return torch.stack(
        [first, first + index.group_size, zero, zero, zero + index.indices.shape[-1]], 1
    )


def batches(problem: GatherProblem) -> Iterator[Batch]:
    refuse_capture(problem.q)
    table, (items, heads, _, dim) = _groups(problem), problem.k.shape
    lengths, order = (table[:, 4] - table[:, 2]).clamp(min=1).sort(descending=True, stable=True)
    longest, flat_heads = lengths.tolist(), items * heads
    budget = _CPU_NUMBERS if problem.q.is_cpu else _GPU_NUMBERS
    rows, channels = problem.key_index.group_size * problem.group, dim + problem.v.shape[3]
    done, row_sum = 0, len(longest) * flat_heads
    while done < row_sum:
        entries = longest[done // flat_heads]
        keys = entries * problem.key_index.run_length
        count = max(1, budget // (keys * rows + (keys + rows) * channels))
        units = torch.arange(done, min(done + count, row_sum), device=table.device)
        groups = order[units // flat_heads]
        yield _batch(problem, units // heads % items, units % heads, groups, table[groups], entries)
        done += count


def _batch(
    problem: GatherProblem,
    items: torch.Tensor,
    heads: torch.Tensor,
    groups: torch.Tensor,
    table: torch.Tensor,
    entries: int,
) -> Batch:
    index, seq_k = problem.key_index, problem.k.shape[2]
    first, stop, begin, full, end = table[..., None].unbind(1)
    within = torch.arange(index.group_size, device=table.device)
    queries = first + within
    real = queries < stop.clamp(max=problem.q.shape[2])
    slots = torch.arange(entries * index.run_length, device=table.device)
    places = begin + slots // index.run_length
    listed = places < end
    where = (items[:, None], groups[:, None], heads[:, None], places * listed)
    starts = index.indices.expand(problem.index_shape)[where].long().clamp(-1, seq_k)
    keys = starts + slots % index.run_length
    live = listed & (starts >= 0) & (keys < seq_k)
    if index.diagonal is not None:
        live &= keys <= first + index.diagonal
    seen = real[:, :, None] & live[:, None]
    if (masks := index.box_ids if index.query_bits is None else index.query_bits) is not None:
        cut = live & (places >= full)
        words = (masks.expand(problem.index_shape)[where] * cut)[:, None]
        if index.boxes is None:
            seen &= ~cut[:, None] | (words >> within[:, None] & 1).bool()
        elif len(index.boxes):
            allowed = within_boxes(index.boxes[words], queries[:, :, None], keys[:, None])
            seen &= ~cut[:, None] | allowed
        live = seen.any(1)
    dead = (~live).flatten().nonzero()[:, 0]
    return Batch(items[:, None], heads[:, None], queries * real, real, keys * live, dead, seen)


def _by_query(problem: GatherProblem, x: torch.Tensor) -> torch.Tensor:
    """[B, Hq, S, D] as [B, Hkv, S, G, D]."""
    return x.unflatten(1, (-1, problem.group)).transpose(2, 3)


def load_rows(problem: GatherProblem, batch: Batch, x: torch.Tensor) -> torch.Tensor:
    """[n, Q * G, D]."""
    rows = _by_query(problem, x)[batch.items, batch.heads, batch.queries]
    return rows.masked_fill_(~batch.real[..., None, None], 0).flatten(1, 2).to(precise(problem.q))


def store_rows(problem: GatherProblem, batch: Batch, x: torch.Tensor, rows: torch.Tensor) -> None:
    where = (i.expand_as(batch.real)[batch.real] for i in (batch.items, batch.heads, batch.queries))
    _by_query(problem, x)[tuple(where)] = rows.unflatten(1, (-1, problem.group))[batch.real].to(
        x.dtype
    )


def with_dense_keys(problem: GatherProblem) -> GatherProblem:
    """Only a matrix is gathered from at the speed of a copy. Either usual layout is one already."""

    def dense(x: torch.Tensor) -> torch.Tensor:
        return x if x.transpose(1, 2).is_contiguous() else x.contiguous()

    k, k_pe = dense(problem.k), problem.k_pe
    if k_pe is not None:
        k_pe = dense(k_pe.expand(*k.shape[:3], -1))
    v = k[..., : problem.v.shape[3]] if problem.v_is_k else dense(problem.v)
    return problem._replace(k=k, v=v, k_pe=k_pe)


def as_matrix(batch: Batch, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A dense [B, H, S, D] tensor as rows of D, and the row of each of the batch's slots."""
    dim = x.shape[3]
    offsets = batch.items * x.stride(0) + batch.heads * x.stride(1) + batch.keys * x.stride(2)
    return x.as_strided((x.numel() // dim, dim), (dim, 1)), offsets.flatten() // dim


def _load_keys(batch: Batch, x: torch.Tensor) -> torch.Tensor:
    """[n, L, D]. A dead slot is zeroed, because the key that stands in for it may hold NaN."""
    matrix, rows = as_matrix(batch, x)
    keys = matrix.index_select(0, rows).index_fill_(0, batch.dead, 0)
    return keys.unflatten(0, batch.keys.shape).to(precise(x))


def _load_cached(
    problem: GatherProblem, batch: Batch, x: torch.Tensor, scale: torch.Tensor | None
) -> torch.Tensor:
    """`_load_keys` for a part of an fp8 cache, which is read where it lies."""

    def gather(x: torch.Tensor) -> torch.Tensor:
        stored = x.view(torch.uint8) if x.itemsize == 1 else x  # not every device indexes fp8
        keys = stored.expand(*problem.k.shape[:3], -1)[batch.items, batch.heads, batch.keys]
        return keys.view(x.dtype).to(precise(problem.q))

    keys = gather(x)
    if scale is not None and x.dtype == problem.k.dtype:
        keys.unflatten(2, (scale.shape[3], -1)).mul_(gather(scale)[..., None])
        if problem.scales_by_token:
            keys = keys.to(problem.q.dtype).to(keys.dtype)
    return keys.flatten(0, 1).index_fill_(0, batch.dead, 0).view(keys.shape)


def operands(
    problem: GatherProblem, batch: Batch
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    def load(x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        return _load_cached(problem, batch, x, scale) if problem.is_fp8 else _load_keys(batch, x)

    q, k = load_rows(problem, batch, problem.q), load(problem.k, problem.k_scale)
    shared = problem.v_is_k and (problem.k_scale is problem.v_scale or problem.scales_by_token)
    v = k[..., : problem.v.shape[3]] if shared else load(problem.v, problem.v_scale)
    if problem.q_pe is not None and problem.k_pe is not None:
        q = torch.cat([q, load_rows(problem, batch, problem.q_pe)], -1)
        k = torch.cat([k, load(problem.k_pe, problem.k_scale)], -1)
    return q, k, v


def scores_of(problem: GatherProblem, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """An infinite score becomes NaN, so that neither a cap nor an empty row can absorb it."""
    scores = (q @ k.mT).nan_to_num_(math.nan, math.nan, math.nan).mul_(problem.options.scale)
    return (
        scores.div_(problem.options.softcap).tanh_().mul_(problem.options.softcap)
        if problem.options.softcap
        else scores
    )


def masked(cells: torch.Tensor, batch: Batch, filler: float) -> torch.Tensor:
    """[n, Q * G, L], with `filler` in the cells that do not count."""
    by_query = cells.unflatten(1, (batch.seen.shape[1], -1))
    return by_query.where(batch.seen[:, :, None], filler).flatten(1, 2)


def product(
    cells: torch.Tensor, tokens: torch.Tensor, batch: Batch, by_key: bool = False
) -> torch.Tensor:
    """cells @ tokens, or cells.mT @ tokens `by_key`, over only the cells that count.

    The others weigh 0, which is enough unless something is not finite.
    """
    result = (cells.mT if by_key else cells) @ tokens
    if result.sum().isfinite():
        return result
    cells, seen = masked(cells, batch, 0), masked(torch.ones_like(cells), batch, 0)
    if by_key:
        cells, seen = cells.mT, seen.mT
    finite = tokens.isfinite()
    spoiled = seen @ (~finite).to(seen.dtype) > 0
    return (cells @ tokens.where(finite, 0)).masked_fill_(spoiled, math.nan)


def softmax_of(scores: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, and lse as [n, Q * G, 1]."""
    scores = masked(scores, batch, -math.inf)
    row_max = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    weights = scores.sub_(row_max).exp_()
    row_sum = weights.sum(-1, keepdim=True)
    return weights.div_(row_sum.clamp(min=1)), row_max + row_sum.log()
