"""Which request a program works for, and that request's geometry.

A request is a batch item of `attn`, whose lengths are kernel arguments, or one of a ragged batch,
whose record the schedule has written. A kernel's `ragged` is None for the first kind.

Either way, a request has whole rows of the buffers that go with K: `batch` is their index, and
they are as wide as the kernel's `seq_k` makes them. Rows of Q blocks follow on without gaps.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparge_rocm.backends.triton.common import split_index


class Request(NamedTuple):
    batch: Any
    q_start: Any  # its first token in Q
    k_start: Any  # the same in a packed K, or else the address of its row of the block table
    seq_q: Any
    seq_k: Any
    min_offset: Any
    max_offset: Any


class Ragged(NamedTuple):
    """A list of requests in the workspace.

    `records` is int64: their number, a record for each, and a last one for an empty request, which
    is what an idle program finds. A record has a `Request`'s fields from `q_start` on, and then how
    many blocks of queries, tiles of rows and tiles of pooled keys all earlier ones have.
    """

    records: Any
    k_scales: Any  # fp32 [Hk], which are 1 unless the cache is fp8
    v_scales: Any


FIRST_BLOCK, FIRST_TILE, FIRST_POOLED, FIELDS = (tl.constexpr(n) for n in range(6, 10))


@triton.jit
def record_of(records: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return records + (batch + 1) * FIELDS


@triton.jit
def _count(ragged: Ragged) -> tl.tensor:
    return tl.load(ragged.records).to(tl.int32)


@triton.jit
def _field(ragged: Ragged, batch: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(record_of(ragged.records, batch) + FIELD).to(tl.int32)


@triton.jit
def request_at(
    ragged: Ragged,
    batch: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    min_offset: tl.tensor = 0,
    max_offset: tl.tensor = 0,
) -> Request:
    """The lengths and the window that are passed count only without `ragged`."""
    if ragged is None:
        request = Request(batch, 0, 0, seq_q, seq_k, min_offset, max_offset)
    else:
        at = tl.minimum(batch, _count(ragged))
        request = Request(
            batch,
            _field(ragged, at, 0),
            tl.load(record_of(ragged.records, at) + 1),
            _field(ragged, at, 2),
            _field(ragged, at, 3),
            _field(ragged, at, 4),
            _field(ragged, at, 5),
        )
    return request


@triton.jit
def first_seen(request: Request) -> tl.tensor:
    """The keys before this one are outside every query's window, and may hold anything."""
    return tl.maximum(request.min_offset, 0)


@triton.jit
def scale_of(ragged: Ragged, kv_head: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The factor of a head's products with K as it is stored."""
    if ragged is not None:
        scale *= tl.load(ragged.k_scales + kv_head)
    return scale


@triton.jit
def row_index(
    ragged: Ragged,
    batch: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
) -> tl.tensor:
    """The place of a row of blocks among all. `blocks` is the request's number of Q blocks."""
    first = batch * blocks if ragged is None else _field(ragged, batch, FIRST_BLOCK)
    return first.to(tl.int64) * heads + head * blocks + block


@triton.jit
def total_of(ragged: Ragged, FIELD: tl.constexpr) -> tl.tensor:
    return _field(ragged, _count(ragged), FIELD)


@triton.jit
def _extent(ragged: Ragged, batch: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    after = tl.minimum(batch + 1, _count(ragged))
    return _field(ragged, after, FIELD) - _field(ragged, batch, FIELD)


@triton.jit
def split_ragged(
    ragged: Ragged,
    index: tl.tensor,
    heads: tl.tensor,
    count: tl.tensor,
    FIELD: tl.constexpr,
    PARTS: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A flat [B, H, N] index as (batch, head, item, N), where N is `count` without `ragged`.

    With it, N is PARTS for each of the request's blocks or tiles, and 0 past the last request.
    """
    if ragged is None:
        batch, head, item = split_index(index, heads, count)
    else:
        batch, last, wanted = index * 0, _count(ragged), index // (heads * PARTS)
        while batch < last:
            middle = (batch + last + 1) // 2
            reached = _field(ragged, middle, FIELD) <= wanted
            batch, last = tl.where(reached, middle, batch), tl.where(reached, last, middle - 1)
        within = index - _field(ragged, batch, FIELD) * heads * PARTS
        count = _extent(ragged, batch, FIELD) * PARTS
        _, head, item = split_index(within, heads, tl.maximum(count, 1))
    return batch, head, item, count


@triton.jit
def find_rows(
    ragged: Ragged,
    tile: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    blocks: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch, the KV head and the first row of a tile of ROWS rows that share their keys.

    Row n is block (or query) `n // group` of the KV head's query head `n % group`. So a few blocks
    fill a tile, and a causal mask hides about the same from all of its rows.
    """
    tiles = tl.cdiv(blocks * group, ROWS)
    batch, kv_head, tile, _ = split_ragged(ragged, tile, heads // group, tiles, FIRST_TILE)
    return batch, kv_head, tile * ROWS


@triton.jit
def longest_first(
    ragged: Ragged,
    index: tl.tensor,
    programs: tl.tensor,
    heads: tl.tensor,
    count: tl.tensor,
    lead: tl.tensor,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch, head and tile of queries that are attended in place `index`.

    Heads go one by one, which keeps K and V in cache, and each from its last tile to its first, so
    under a causal mask all programs finish together. The last `lead` tiles of every head go ahead
    of the rest, since prediction may leave them dense. `lead` may be None.

    With `ragged`, those take `lead` more programs for each head of each request, and the tile is
    negative for a program that has nothing to do. Without, `lead` is below `count`.
    """
    if lead is None:
        batch, head, from_end, count = split_ragged(ragged, index, heads, count, FIRST_BLOCK, PARTS)
    else:
        lists = programs // count if ragged is None else _count(ragged) * heads
        later = index - lists * lead
        if later < 0:
            batch, head, from_end = index % lists // heads, index % heads, index // lists
            if ragged is not None:
                count = _extent(ragged, batch, FIRST_BLOCK) * PARTS
        elif ragged is None:
            batch, head, from_end = split_index(later, heads, count - lead)
            from_end += lead
        else:
            batch, head, from_end, count = split_ragged(ragged, later, heads, 0, FIRST_BLOCK, PARTS)
            from_end = tl.where(from_end < lead, count, from_end)
    return batch, head, count - 1 - from_end
