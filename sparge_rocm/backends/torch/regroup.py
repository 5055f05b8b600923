"""Sort each head's tokens into equal clusters. docs/internals/algorithm.md has the method."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from sparge_rocm._core import regrouping
from sparge_rocm._core.options import FILL_GROUP, evenly_spaced
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv, finite_or_zero
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.torch import common
from sparge_rocm.backends.torch.common import unsupported as unsupported


def plan(problem: BlockProblem) -> Plan:
    return common.plan_of(_regroup)


def _regroup(problem: BlockProblem, q_order: torch.Tensor, k_order: torch.Tensor) -> None:
    common.refuse_capture(problem.q)
    options, group = problem.options, problem.heads_q // problem.heads_k
    unit = max(options.block_m, options.block_n)
    q_places = _free_places(problem, problem.seq_q, options.block_m, False)
    k_places = _free_places(problem, problem.seq_k, options.block_n, options.attention_sink)
    rounds = torch.arange(regrouping.SKETCH_SAMPLES, device=q_order.device)
    for item, (q, k) in enumerate(zip(problem.q, problem.k, strict=True)):
        real = None if problem.key_mask is None else problem.key_mask[item]
        queries = _real_first(q_places, real if problem.seq_q == problem.seq_k else None)
        keys = _real_first(k_places, real)
        sampled_queries = keys[0] if problem.seq_q == problem.seq_k else queries[0]
        q_sample, k_sample = _sample(q, sampled_queries), _sample(k, keys[0])
        centred_keys = (k_sample - k_sample.mean(1, keepdim=True)).repeat_interleave(group, 0)
        mixed_queries = q_sample.unflatten(0, (-1, group))[:, rounds % group, rounds]
        local = _is_local(options.scale * mixed_queries @ k_sample.mT, len(keys[0]))
        for order, x, places, (tokens, padding), own, other in (
            (q_order[item], q, q_places, queries, q_sample, centred_keys),
            (k_order[item], k, k_places, keys, k_sample, mixed_queries),
        ):
            sketches = _sketch(x, own, other)[:, tokens]
            sketches[local.repeat_interleave(len(x) // len(local))] = 0  # so that none moves
            ranks = _bisect(sketches, unit)
            order[:] = torch.arange(order.shape[1], device=order.device)
            order[:, places] = torch.cat([tokens[ranks], padding.expand(len(x), -1)], 1).int()


def _free_places(problem: BlockProblem, tokens: int, block: int, sink: bool) -> torch.Tensor:
    """Those outside the blocks that hold the sink or a dense token."""
    free = problem.q.new_ones(tokens, dtype=torch.bool)
    free[:block] = not sink
    bounds = problem.options.dense_tokens
    for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
        if span := range(tokens)[start:stop]:
            free[span.start // block * block : cdiv(span.stop, block) * block] = False
    return free.nonzero()[:, 0]


def _real_first(places: torch.Tensor, real: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    """The tokens to sort, and the padding."""
    return (places, places[:0]) if real is None else (places[real[places]], places[~real[places]])


def _spread(count: int, among: int | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A place in each of `count` equal parts of range(among)."""
    parts, period = torch.arange(count, device=device), regrouping.JITTER_PERIOD
    return (parts * period + parts * regrouping.JITTER % period) * among // (period * count)


def _sample(x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    count = regrouping.SKETCH_SAMPLES
    if not len(tokens):
        return x.new_zeros(len(x), count, x.shape[2], dtype=torch.float32)
    return finite_or_zero(x[:, tokens[_spread(count, len(tokens), x.device)]].float())


def _is_local(scores: torch.Tensor, keys: int) -> torch.Tensor:
    """bool [Hk], from the samples' scores. A query's own key stands for no others."""
    scores.diagonal(0, 1, 2).sub_(math.log(max(keys / regrouping.SKETCH_SAMPLES, 1)))
    band = scores.softmax(2).triu(-regrouping.LOCAL_BAND).tril(regrouping.LOCAL_BAND)
    return band.sum(2).mean(1) >= regrouping.LOCAL_SHARE


def _sketch(x: torch.Tensor, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Unit vectors [H, S, SKETCH_SIZE]: the main components of each token's scores with `other`."""
    mean = own.mean(1, keepdim=True)
    directions = other[:, evenly_spaced(regrouping.SKETCH_SIZE, other.shape[1])].mT
    for sample in (own - mean, other) * regrouping.SKETCH_STEPS:
        scores = sample @ directions
        gram = scores.mT @ scores
        gram.diagonal(0, 1, 2).mul_(1 + regrouping.RIDGE).add_(1e-30)
        factor = torch.linalg.cholesky_ex(gram, upper=True).L
        directions = torch.linalg.solve_triangular(
            factor, sample.mT @ scores, upper=True, left=False
        )
    return finite_or_zero(F.normalize(x.float() @ directions - mean @ directions, dim=2, eps=1e-30))


def _levels(tokens: int, unit: int, device: torch.device) -> Iterator[torch.Tensor]:
    """The bounds of ever smaller clusters: of whole units at first, and then of their halves."""
    units = cdiv(tokens, unit)
    for level in range(1, max(units - 1, 0).bit_length() + 1):
        bounds = torch.arange(2**level + 1, device=device) * units // 2**level * unit
        yield bounds.clamp(max=tokens)
    for level in range(1, (unit // FILL_GROUP).bit_length() if tokens else 0):
        yield (torch.arange((units << level) + 1, device=device) * (unit >> level)).clamp(
            max=tokens
        )


def _bisect(sketches: torch.Tensor, unit: int) -> torch.Tensor:
    """int64 [H, S]: which token takes each place."""
    heads, tokens, _ = sketches.shape
    device = sketches.device
    order = torch.arange(tokens, device=device).repeat(heads, 1)
    head_starts = tokens * torch.arange(heads, device=device)[:, None, None]
    for bounds in _levels(tokens, unit, device):
        start, middle, stop = bounds[:-1:2, None], bounds[1::2, None], bounds[2::2, None]
        places = start + torch.arange(int((stop - start).max()), device=device)
        inside = places < stop
        members = order[:, places.clamp(max=tokens - 1)]
        points = F.embedding(members + head_starts, sketches.flatten(0, 1))
        axis = _find_axis(points, stop - start, middle - start)
        goes_left = _lowest((points @ axis)[..., 0], inside, middle - start)
        halves = (~goes_left).argsort(dim=2, stable=True)
        order = members.gather(2, halves)[:, inside]
    return order


def _lowest(values: torch.Tensor, inside: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Whether each of [H, clusters, n] values is among its cluster's so many lowest."""
    ranking = values.where(inside, math.inf).argsort(dim=2, stable=True)
    wanted = torch.arange(values.shape[2], device=values.device) < counts
    return torch.empty_like(values, dtype=torch.bool).scatter_(2, ranking, wanted.expand_as(values))


def _find_axis(points: torch.Tensor, sizes: torch.Tensor, left: torch.Tensor) -> torch.Tensor:
    """[H, clusters, SKETCH_SIZE, 1]: the principal direction, refined by balanced 2-means."""
    count = min(points.shape[2], regrouping.SPLIT_SAMPLES)
    rows, taken = torch.arange(count, device=points.device), sizes.clamp(min=1, max=count)
    picks = rows.where(sizes <= count, _spread(count, sizes, points.device))
    inside = rows < taken
    sample = points[:, torch.arange(len(sizes), device=points.device)[:, None], picks]
    sample *= inside[..., None]
    sample = (sample - sample.sum(2, keepdim=True) / taken[..., None]) * inside[..., None]
    axis = sample[:, :, :1].mT
    for _ in range(regrouping.POWER_STEPS):
        axis = F.normalize(sample.mT @ (sample @ axis), dim=2)
    for _ in range(regrouping.MEANS_STEPS):
        low = _lowest((sample @ axis)[..., 0], inside, left * taken // sizes.clamp(min=1))
        axis = sample.mT @ (~low)[..., None].float()
    return axis
