"""A *sequence* is one head's queries or keys. This lists which of its tokens move, and to where."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._core import regrouping
from sparge_rocm._core.device import token_spans
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton.block.plan import BlockRecorder
from sparge_rocm.backends.triton.common import meets_span

SIZES = ("items", "heads_q", "heads_k", "seq_q", "seq_k")
"""Kernel arguments that are never specialised, so that a new length compiles nothing.

Each kernel lists them one by one: Triton specialises the members of a tuple regardless.
"""

_CHUNK = tl.constexpr(2048)
_JITTER, _PERIOD = tl.constexpr(regrouping.JITTER), tl.constexpr(regrouping.JITTER_PERIOD)


class Sequence(NamedTuple):
    """All sequences of queries come before those of keys."""

    is_keys: Any
    batch: Any
    head: Any
    length: Any
    count: Any  # of the tokens to sort; `find_directions` makes it 0 for a local head
    first: Any  # in a table with a row for each token of each sequence
    listed: Any  # in "movable" and "ranks"


def count(problem: BlockProblem) -> int:
    return problem.batch * (problem.heads_q + problem.heads_k)


def longest(problem: BlockProblem) -> int:
    return max(problem.seq_q, problem.seq_k)


def sizes(recorder: BlockRecorder) -> tuple[Any, ...]:
    """The last arguments of a kernel that calls `sequence_of`."""
    problem = recorder.problem
    lengths = problem.seq_q, problem.seq_k
    return recorder.buffers["counts"], problem.batch, problem.heads_q, problem.heads_k, *lengths


def list_movable(recorder: BlockRecorder) -> None:
    problem, options = recorder.problem, recorder.problem.options
    recorder.launch(
        list_tokens,
        2 * problem.batch,
        recorder.buffers["movable"],
        recorder.buffers["ranks"],
        problem.key_mask,
        recorder.stride(problem.key_mask, 0),
        token_spans(options.dense_tokens, problem.q.device),
        len(options.dense_tokens) // 2,
        int(options.attention_sink),
        *sizes(recorder),
        BLOCK_M=options.block_m,
        BLOCK_N=options.block_n,
    )


def write_orders(recorder: BlockRecorder, members: torch.Tensor) -> None:
    chunks = cdiv(longest(recorder.problem), _CHUNK.value)
    recorder.launch(
        place_tokens,
        count(recorder.problem) * chunks,
        members,
        recorder.buffers["movable"],
        recorder.buffers["ranks"],
        *recorder.results,
        chunks,
        *sizes(recorder),
    )


@triton.jit
def sequence_of(
    number: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
) -> Sequence:
    is_keys = number >= items * heads_q
    before = tl.where(is_keys, items * heads_q, 0)
    heads, length = tl.where(is_keys, heads_k, heads_q), tl.where(is_keys, seq_k, seq_q)
    batch, head = (number - before) // heads, (number - before) % heads
    first = before.to(tl.int64) * seq_q + (number - before).to(tl.int64) * length
    listed = batch.to(tl.int64) * (seq_q + seq_k) + tl.where(is_keys, seq_q, 0)
    return Sequence(is_keys, batch, head, length, tl.load(counts + number), first, listed)


@triton.jit
def spread(parts: tl.tensor, among: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """A place in each of these, of COUNT equal parts of range(among)."""
    fractions = (parts * _PERIOD + parts * _JITTER % _PERIOD).to(tl.uint64)
    return (fractions * among.to(tl.uint64) // (_PERIOD * COUNT)).to(tl.int32)


@triton.jit(do_not_specialize=("mask_stride", "span_count", "sink", *SIZES))
def list_tokens(
    movable: tl.tensor,
    ranks: tl.tensor,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    sink: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program for the queries of each batch item, and one for its keys."""
    batch, is_keys = (tl.program_id(0) // 2).to(tl.int64), tl.program_id(0) % 2 == 1
    length, block = tl.where(is_keys, seq_k, seq_q), tl.where(is_keys, BLOCK_N, BLOCK_M)
    row, listed = batch * (seq_q + seq_k) + tl.where(is_keys, seq_q, 0), 0
    for padding in tl.static_range(1 if key_mask is None else 2):
        places = 0
        for start in range(0, length, _CHUNK):
            tokens = start + tl.arange(0, _CHUNK)
            first = tokens & -block
            free = (tokens < length) & ~(is_keys & (sink != 0) & (first == 0))
            if spans is not None:
                for i in range(span_count):
                    free &= ~meets_span(spans + 2 * i, length, first, first + block - 1)
            if padding == 0:
                rank = tl.where(free, places + tl.cumsum(free.to(tl.int32)) - 1, -1)
                tl.store(ranks + row + tokens, rank, tokens < length)
                places += tl.sum(free.to(tl.int32))
            if key_mask is not None:
                masked = free & (is_keys | (seq_q == seq_k))
                real = tl.load(key_mask + batch * mask_stride + tokens, masked, 1) != 0
                free &= real != (padding == 1)
            tl.store(movable + row + listed + tl.cumsum(free.to(tl.int32)) - 1, tokens, free)
            listed += tl.sum(free.to(tl.int32))
        if padding == 0:
            heads = tl.where(is_keys, heads_k, heads_q)
            for head in range(heads):
                tl.store(
                    counts + tl.where(is_keys, items * heads_q, 0) + batch * heads + head, listed
                )


@triton.jit(do_not_specialize=("chunks", *SIZES))
def place_tokens(
    members: tl.tensor,
    movable: tl.tensor,
    ranks: tl.tensor,
    q_order: tl.tensor,
    k_order: tl.tensor,
    chunks: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
) -> None:
    own = sequence_of(tl.program_id(0) // chunks, counts, items, heads_q, heads_k, seq_q, seq_k)
    places = tl.program_id(0) % chunks * _CHUNK + tl.arange(0, _CHUNK)
    inside = places < own.length
    rank = tl.load(ranks + own.listed + places, inside, -1)
    is_sorted, is_listed = (rank >= 0) & (rank < own.count), rank >= own.count
    tokens = tl.where(is_sorted, tl.load(members + own.first + rank, is_sorted), places)
    tokens = tl.where(is_listed, tl.load(movable + own.listed + rank, is_listed), tokens)
    if own.is_keys:
        tl.store(
            k_order + (own.first - (items * heads_q).to(tl.int64) * seq_q) + places, tokens, inside
        )
    else:
        tl.store(q_order + own.first + places, tokens, inside)
