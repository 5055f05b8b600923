"""Patterns of slices, as (q_ranges, k_ranges, mask_types), and the cells that they keep."""

import functools
import itertools
import random

import torch

from sparge_rocm import RangePlan, range_attn
from support.gradients import assert_differentiates


def counts_of(slices, seq_q, seq_k):
    """How many slices keep each cell, written straight from the definition of the four types."""
    counts = torch.zeros(seq_q, seq_k, dtype=torch.int32)
    for (qs, qe), (ks, ke), kind in zip(*slices, strict=True):
        if kind == 0:
            counts[qs:qe, ks:ke] += 1
            continue
        offsets = torch.arange(ks, ke) - torch.arange(qs, qe)[:, None]
        causal, inverse = offsets <= ke - qe, offsets >= ks - qs
        counts[qs:qe, ks:ke] += (causal, inverse, causal & inverse)[kind - 1]
    return counts


def attended(seq_q, seq_k, *slices, heads=1, **options):
    """How often a call counts each cell: scores are equal, and each key has its own channel."""
    q, k = torch.zeros(seq_q, heads, 1), torch.zeros(seq_k, 1, 1)
    out, lse = range_attn(q, k, torch.eye(seq_k)[:, None], *slices, return_lse=True, **options)
    return (out * lse.exp()[..., None])[:, -1].round().int()


def random_slices(seq_q, seq_k, count, seed=0, step=1):
    """Of every type and scale, in no order, overlapping, and some empty. Ends lie on `step`."""
    rng = random.Random(seed)

    def span(tokens):
        start = rng.randint(0, tokens) // step * step
        length = rng.randint(0, rng.choice([2, 16, tokens // step, tokens // step])) * step
        start = max(0, start - length // (2 * step) * step)
        return start, min(start + length, tokens)

    q_ranges, k_ranges = ([span(tokens) for _ in range(count)] for tokens in (seq_q, seq_k))
    return q_ranges, k_ranges, [rng.choice([0, 0, 1, 2, 3]) for _ in range(count)]


def block_slices(seq_q, seq_k, block, kept, seed=0):
    """A random share of the blocks of a grid. A side of None has blocks of random sizes."""
    rng = random.Random(seed)

    def spans(tokens, size):
        edges = range(0, tokens, size) if size else rng.sample(range(tokens), tokens // 40)
        return list(itertools.pairwise(sorted({0, *edges, tokens})))

    blocks = itertools.product(spans(seq_q, block[0]), spans(seq_k, block[1]))
    chosen = [pair for pair in blocks if rng.random() < kept]
    return [q for q, _ in chosen], [k for _, k in chosen], [0] * len(chosen)


def packed_qkv(runner, seq_q, seq_k=None, dtype=torch.bfloat16, **options):
    """Strided [T, H, D] views, with NaN before and after each head."""
    return [x[0].transpose(0, 1) for x in runner.qkv(seq_q, seq_k, dtype=dtype, **options)]


def assert_ranges(runner, q, k, v, slices, loop, *, sink=None, deterministic=False, **settings):
    """Output, lse and all gradients against float64."""
    attend = functools.partial(
        range_attn,
        plan=RangePlan(*slices, loop=loop),
        deterministic=deterministic,
        backend=runner.backend,
        return_lse=True,
        **settings,
    )

    def function(q, k, v, logits=None):
        """The reference takes sink logits as [Hq, Tq|1, n]."""
        given = None if sink is None else logits.permute(1, 2, 0).reshape(sink.shape)
        return attend(q, k, v, sink=given)

    with runner.active():
        return assert_differentiates(
            function,
            *(q, k, v, counts_of(slices, len(q), len(k))),
            packed=True,
            sink=None if sink is None else sink[(None,) * (3 - sink.dim())].permute(2, 0, 1),
            **settings,
        )
