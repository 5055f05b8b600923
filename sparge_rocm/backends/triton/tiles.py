"""Tiles of a request's tokens, from a batch item, a packed tensor or a paged cache.

A tile for the product of Q and K is a tuple of parts: its first 128 channels, and any others. So
192 channels are not padded to 256, and no part of 128 keys takes more than half of gfx942's LDS.
A Radeon has no room for wide tiles, and `stepped_products` works from their addresses instead.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparge_rocm.backends.triton import fp8
from sparge_rocm.backends.triton.common import (
    Operand,
    finite_or_zero,
    load_cells,
    load_rows,
    real_keys,
    rolled,
    tile_pointers,
    token_pointer,
)
from sparge_rocm.backends.triton.request import Request, first_seen

_MAIN = tl.constexpr(128)


class Cache(NamedTuple):
    """K or V of a ragged batch. A kernel tells it from an `Operand` by its length."""

    data: Any
    page_stride: Any
    head_stride: Any
    token_stride: Any
    page: tl.constexpr  # tokens in a page, or 0 if they are packed


@triton.jit
def readable(
    x: Operand | Cache,
    request: Request,
    keys: tl.tensor,
    length: tl.tensor,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
) -> tl.tensor:
    """Which of these positions hold a key of the request's that is not padding."""
    first = first_seen(request) if len(x) == 5 else None
    return real_keys(keys, length, key_mask, request.batch, mask_stride, first)


@triton.jit
def page_of(request: Request, key: tl.tensor, PAGE: tl.constexpr, SEEN: tl.constexpr) -> tl.tensor:
    """A key that is not known to be SEEN gets the page of the nearest that is."""
    if not SEEN:
        key = tl.maximum(tl.minimum(key, request.seq_k - 1), first_seen(request))
    table = request.k_start.to(tl.pointer_type(tl.int32))
    return tl.load(table + (key.to(tl.uint32) // PAGE).to(tl.int32))


@triton.jit
def _paged_pointers(
    x: Cache,
    request: Request,
    head: tl.tensor,
    first: tl.tensor,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    SEEN: tl.constexpr,
) -> tl.tensor:
    """`first` is a multiple of TOKENS. A piece lies in one page, which takes one scalar load."""
    PIECE: tl.constexpr = min(TOKENS, x.page & -x.page)
    rows = tl.arange(0, TOKENS)[:, None]
    starts = tl.zeros([TOKENS, 1], tl.int64)
    for piece in tl.static_range(TOKENS // PIECE):
        key = first + piece * PIECE
        start = page_of(request, key, x.page, SEEN).to(tl.int64) * x.page_stride
        if x.page > PIECE:
            start += (key.to(tl.uint32) % x.page).to(tl.int64) * x.token_stride
        starts = tl.where(rows >= piece * PIECE, start, starts)
    within = (rows % PIECE).to(tl.int64) * x.token_stride + tl.arange(0, DIM)[None, :]
    return x.data + head.to(tl.int64) * x.head_stride + (within + starts)


@triton.jit
def tile_addresses(
    x: Operand | Cache,
    request: Request,
    head: tl.tensor,
    first: tl.tensor,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    SEEN: tl.constexpr = False,
) -> tl.tensor:
    """Of a tile's first DIM channels. See `page_of` for SEEN."""
    if len(x) == 4:
        pointers = tile_pointers(x, request.batch, head, first, TOKENS, DIM)
    elif x.page == 0:
        packed = Operand(x.data, 0, x.head_stride, x.token_stride)
        pointers = tile_pointers(packed, request.batch, head, request.k_start + first, TOKENS, DIM)
    else:
        pointers = _paged_pointers(x, request, head, first, TOKENS, DIM, SEEN)
    return pointers


@triton.jit
def load_tile(
    x: Operand | Cache,
    request: Request,
    head: tl.tensor,
    first: tl.tensor,
    real: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    START: tl.constexpr = 0,
) -> tl.tensor:
    """As `load_tokens`, for DIM channels from START on. What is fp8 has yet to be widened."""
    pointers = tile_addresses(x, request, head, first, TOKENS, DIM, real is None)
    return load_cells(pointers + START if START else pointers, real, CHANNELS - START)


@triton.jit
def load_parts(
    x: Operand | Cache,
    request: Request,
    head: tl.tensor,
    first: tl.tensor,
    real: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    REST: tl.constexpr = 64 if CHANNELS <= _MAIN + 64 else 128
    parts: tl.tuple = (load_tile(x, request, head, first, real, TOKENS, CHANNELS, min(DIM, _MAIN)),)
    if CHANNELS > _MAIN:
        parts += (load_tile(x, request, head, first, real, TOKENS, CHANNELS, REST, _MAIN),)
    return parts


@triton.jit
def load_queries(
    q: Operand,
    request: Request,
    heads: tl.tensor,
    queries: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    FINITE: tl.constexpr,
) -> tl.tuple:
    """The parts of scattered queries. If FINITE, what is not finite is read as 0."""
    tokens = request.q_start + queries
    REST: tl.constexpr = 64 if CHANNELS <= _MAIN + 64 else 128
    parts: tl.tuple = (load_rows(q, request.batch, heads, tokens, CHANNELS, min(DIM, _MAIN)),)
    if CHANNELS > _MAIN:
        rest = Operand(q.data + _MAIN, q.batch_stride, q.head_stride, q.token_stride)
        parts += (load_rows(rest, request.batch, heads, tokens, CHANNELS - _MAIN, REST),)
    if FINITE:
        parts = [finite_or_zero(part) for part in parts]
    return parts


@triton.jit
def query_addresses(
    q: Operand, request: Request, heads: tl.tensor, queries: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Of the first DIM channels of scattered queries."""
    starts = token_pointer(q, request.batch, heads, request.q_start + queries)
    return starts[:, None] + tl.arange(0, DIM)[None, :]


@triton.jit
def products(rows: tl.tuple, columns: tl.tuple, scores: tl.tensor = None) -> tl.tensor:
    """`scores + rows @ columns.T`, from their parts. Columns from an fp8 cache are widened."""
    for i in tl.static_range(len(rows)):
        part = columns[i]
        if part.dtype != rows[i].dtype:
            part = fp8.widen(part, rows[i].dtype)
        scores = tl.dot(rows[i], part.T, scores, out_dtype=_sum_type(part.dtype))
    return scores


@triton.constexpr_function
def _sum_type(dtype: tl.dtype) -> tl.dtype:
    return tl.int32 if dtype.is_int() else tl.float32


@triton.jit
def stepped_products(
    rows: tl.tensor,
    real_rows: tl.tensor,
    columns: tl.tensor,
    real_columns: tl.tensor,
    CHANNELS: tl.constexpr,
    FINITE: tl.constexpr = False,
) -> tl.tensor:
    """`products`, from the addresses of both tiles' first channels, and that many at a step.

    The masks are those of `load_cells`. If FINITE, what is not finite in `rows` is read as 0.
    """
    scores = tl.zeros([rows.shape[0], columns.shape[0]], _sum_type(rows.dtype.element_ty))
    for start in range(0, rolled(CHANNELS), rows.shape[1]):
        left = _load_step(rows, real_rows, start, CHANNELS)
        right = _load_step(columns, real_columns, start, CHANNELS)
        scores = products((finite_or_zero(left) if FINITE else left,), (right,), scores)
    return scores


@triton.jit
def _load_step(
    pointers: tl.tensor, real: tl.tensor, start: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    DEPTH: tl.constexpr = pointers.shape[1]
    if CHANNELS % DEPTH:
        inside = start + tl.arange(0, DEPTH)[None, :] < CHANNELS
        step = tl.load(pointers + start, inside if real is None else inside & real[:, None], 0.0)
    else:
        step = load_cells(pointers + start, real, DEPTH)
    return step
