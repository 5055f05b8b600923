"""The portable attention kernel: one program walks the list of one tile of queries."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._call import count_blocks
from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._common import (
    list_index,
    load_tokens,
    of_head,
    real_keys,
    split_index,
    store_tokens,
    token_pointer,
)
from sparge_rocm.backends.triton._plan import (
    GEOMETRY,
    LIST_STRIDES,
    ROW_BUFFERS,
    Buffers,
    Operand,
    Plan,
    list_arguments,
)


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def tiling(plan: Plan) -> Tiling:
    """Compute tiles subdivide the pattern's blocks. A tile's rows vote on PV-skip together."""
    options, device = plan.call.options, plan.device
    if plan.dim > 128:
        return Tiling(64, 32, 4, 1 if device.is_amd else 2)
    if device.is_amd:  # 64 KiB of LDS; more than four waves would halve each one's registers
        if not plan.skips:  # a soft cap on 128 rows would need scratch
            return Tiling(64 if options.softcap else options.block_m, 64, 4, 1)
        return Tiling(options.block_m if plan.dim == 64 else 64, options.block_n, 4, 1)
    if plan.skips:
        return Tiling(options.block_m, options.block_n, options.block_m // 16, 1 + device.is_hopper)
    if plan.dim == 64 or plan.int8:
        return Tiling(options.block_m, 64, 4, 2)
    if device.is_hopper and options.block_m == 128:
        return Tiling(128, options.block_n, 8, 3)
    return Tiling(64, 64, 4, 2 + device.is_hopper)  # other cards may have under 100 KiB


def weight_boost(plan: Plan) -> int:
    """log2 of the factor that lifts weights of at most 1 to the top of fp8's range."""
    fp8 = plan.device.fp8
    return int(math.log2(torch.finfo(fp8).max)) if plan.fp8 and fp8 else 0


def run(plan: Plan, buffers: Buffers, out: torch.Tensor, lse: torch.Tensor) -> None:
    call, options, tile = plan.call, plan.call.options, tiling(plan)

    def source(pooled: bool) -> tuple[object, ...]:
        k, v, k_scales = plan.source(buffers, pooled)
        return Operand.of(k), Operand.of(v), k_scales

    sizes = (options.block_m, options.block_n, tile.rows, tile.keys, call.head_dim, plan.dim)
    plan.device.launch(
        attend_tiles,
        call.batch * call.heads_q * count_blocks(call.seq_q, tile.rows),
        Operand.of(buffers.get("q_int8", call.q)),
        *source(pooled=False),
        *(source(pooled=True) if plan.fills else (None, None, None)),
        Operand.of(out),
        lse,
        call.key_mask,
        *list_arguments(plan.lists(buffers)),
        *map(buffers.get, ROW_BUFFERS),
        plan.per_head(options.pv_threshold) if plan.skips else None,
        options.softcap or None,
        options.scale,
        *plan.geometry,
        Shape(*map(tl.constexpr, (*sizes, weight_boost(plan)))),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


class Shape(NamedTuple):
    """Compile-time sizes."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    rows: tl.constexpr
    keys: tl.constexpr
    channels: tl.constexpr
    dim: tl.constexpr
    boost: tl.constexpr


class Row(NamedTuple):
    """What stays the same along a list."""

    q: Any
    queries: Any
    scale: Any
    batch: Any
    kv_head: Any
    flat_kv_head: Any
    entries: Any
    list_start: Any
    seq_q: Any
    seq_k: Any
    low: Any
    high: Any
    mask_stride: Any


class State(NamedTuple):
    acc: Any
    top: Any
    total: Any


class Fill(NamedTuple):
    """A row's words of filled-in blocks, and its KV head's biases."""

    words: Any
    biases: Any


@triton.jit(do_not_specialize=(*GEOMETRY, *LIST_STRIDES))
def attend_tiles(
    q: Operand,
    k: Operand,
    v: Operand,
    k_scales: tl.tensor,
    pooled_k: Operand,
    pooled_v: Operand,
    pooled_k_scales: tl.tensor,
    out: Operand,
    lse: tl.tensor,
    key_mask: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    cuts: tl.tensor,
    limits: tl.tensor,
    bits: tl.tensor,
    list_batch: tl.tensor,
    list_head: tl.tensor,
    width: tl.tensor,
    filled: tl.tensor,
    pooled_biases: tl.tensor,
    q_scales: tl.tensor,
    v_scales: tl.tensor,
    q_biases: tl.tensor,
    pv_thresholds: tl.tensor,
    softcap: tl.tensor,
    scale: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    S: Shape,
) -> None:
    batch, head, index = split_index(tl.program_id(0), heads, tl.cdiv(seq_q, S.rows))
    first = (tl.cdiv(seq_q, S.rows) - 1 - index) * S.rows  # causal rows: the longest start first
    queries = first + tl.arange(0, S.rows)
    flat_head, blocks_k = (batch * heads + head).to(tl.int64), tl.cdiv(seq_k, S.block_n)
    flat_row = list_index(batch, head, first // S.block_m, list_batch, list_head)
    row_scale = scale * _softmax.LOG2_E
    if q_scales is not None:
        row_scale *= tl.load(q_scales + flat_head * seq_q + queries, queries < seq_q, 1.0)
    Q_CHANNELS: tl.constexpr = S.channels if q_scales is None else S.dim
    row = Row(
        load_tokens(q, batch, head, first, queries < seq_q, S.rows, Q_CHANNELS, S.dim),
        queries,
        row_scale,
        batch,
        head // group,
        flat_head // group,
        tiles + flat_row * width,
        flat_row * width,
        seq_q,
        seq_k,
        low,
        high,
        mask_stride,
    )
    state = State(
        tl.zeros([S.rows, S.dim], tl.float32),
        tl.full([S.rows], _softmax.LOWEST, tl.float32),
        tl.zeros([S.rows], tl.float32),
    )
    threshold = None if pv_thresholds is None else of_head(pv_thresholds, head)
    ends = counts + 3 * flat_row
    full, kept = tl.load(ends), tl.load(ends + 1)
    state = _walk(row, k, v, k_scales, seq_k, 0, full, state, S, False, threshold, softcap)
    state = _walk(
        row,
        k,
        v,
        k_scales,
        seq_k,
        full,
        kept,
        state,
        S,
        True,
        threshold,
        softcap,
        key_mask,
        cuts,
        limits,
        bits,
    )
    if filled is not None:
        groups, words = blocks_k * (S.block_n // 32), tl.cdiv(blocks_k, 32)
        fill = Fill(filled + flat_row * words, pooled_biases + row.flat_kv_head * words * S.block_n)
        listed = tl.load(ends + 2)
        state = _walk(
            row,
            pooled_k,
            pooled_v,
            pooled_k_scales,
            groups,
            kept,
            listed,
            state,
            S,
            True,
            fill=fill,
        )

    result, row_lse = _softmax.finish(state.acc, state.top, state.total, S.boost)
    channels = tl.arange(0, S.dim)[None, :]
    if v_scales is not None:
        result *= tl.load(v_scales + row.flat_kv_head * S.dim + channels)
    if q_biases is not None:
        row_lse += scale * tl.load(q_biases + flat_head * seq_q + queries, queries < seq_q, 0.0)
    store_tokens(out, batch, head, first, seq_q, result, S.channels)
    tl.store(lse + flat_head * seq_q + queries, row_lse, queries < seq_q)


@triton.jit
def _walk(
    row: Row,
    k: Operand,
    v: Operand,
    k_scales: tl.tensor,
    tokens: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    state: State,
    S: Shape,
    MASKED: tl.constexpr,
    threshold: tl.tensor = None,
    softcap: tl.tensor = None,
    key_mask: tl.tensor = None,
    cuts: tl.tensor = None,
    limits: tl.tensor = None,
    bits: tl.tensor = None,
    fill: Fill | None = None,
) -> State:
    """Attend over entries start..stop of the list. `threshold=None` never skips."""
    K_CHANNELS: tl.constexpr = S.channels if k_scales is None else S.dim
    SPLIT: tl.constexpr = S.block_n // S.keys
    acc, top, total = state
    columns = tl.arange(0, S.keys)
    for step in range(start * SPLIT, stop * SPLIT):
        block, part = tl.load(row.entries + step // SPLIT), tl.cast(step, tl.int32) % SPLIT
        first = block * S.block_n + part * S.keys
        real = None
        if MASKED:
            real = real_keys(first + columns, tokens, key_mask, row.batch, row.mask_stride)
        keys = load_tokens(k, row.batch, row.kv_head, first, real, S.keys, K_CHANNELS, S.dim)
        scores, scale = tl.dot(row.q, keys.T), row.scale
        if k_scales is not None:
            scale *= tl.load(k_scales + row.flat_kv_head * tl.cdiv(tokens, S.block_n) + block)
        if softcap is not None:
            scores = _softmax.cap(scores, scale, softcap)[0]
        if fill is not None:
            word, biases = tl.load(fill.words + block), fill.biases + block * S.block_n
            within = part * S.keys + columns
            scores, scale = _softmax.weigh(scores, scale, within, word, biases, S.block_n)
        elif MASKED:
            scores, scale = _softmax.hide(
                scores,
                scale,
                row.queries,
                first,
                columns,
                real,
                tokens,
                row.low,
                row.high,
                None if cuts is None else tl.load(cuts + row.list_start + step // SPLIT),
                limits,
                bits,
                S.block_m,
                S.block_n,
            )
        peak, needed = _softmax.peak_of(scores), True
        if threshold is not None:
            votes = _softmax.needs_tile(peak, scale, top, threshold, row.queries < row.seq_q)
            needed = tl.max(votes.to(tl.int32)) != 0
        if threshold is None or needed:
            weights, decay, top = _softmax.absorb(scores, peak, scale, top, S.boost)
            total, acc = total * decay + tl.sum(weights, 1), acc * decay[:, None]
            if S.boost:
                values = _load_transposed(v, row.batch, row.kv_head, block, part, S)
                # Hopper adds fp8 products in reduced precision, so sums leave it after a tile.
                acc = tl.dot(weights.to(values.dtype), values, acc, max_num_imprecise_acc=S.keys)
            else:
                values = load_tokens(
                    v, row.batch, row.kv_head, first, real, S.keys, S.channels, S.dim
                )
                acc = tl.dot(weights.to(values.dtype), values, acc)
    return State(acc, top, total)


@triton.jit
def _load_transposed(
    v: Operand, batch: tl.tensor, head: tl.tensor, block: tl.tensor, part: tl.tensor, S: Shape
) -> tl.tensor:
    """[keys, dim] from fp8 V, whose blocks are stored as [dim, block_n]."""
    keys = part * S.keys + tl.arange(0, S.keys)
    offsets = keys[:, None] + tl.arange(0, S.dim)[None, :] * S.block_n
    return tl.load(token_pointer(v, batch, head, block * S.dim) + offsets)
