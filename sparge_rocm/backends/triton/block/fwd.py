"""The portable forward kernel: one program walks the list of one tile of queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import predict, softmax
from sparge_rocm.backends.triton.block.plan import (
    GEOMETRY,
    LUT_STRIDES,
    ROW_BUFFERS,
    BlockRecorder,
    forward_buffers,
    lut_arguments,
)
from sparge_rocm.backends.triton.block.plan import unsupported as unsupported
from sparge_rocm.backends.triton.common import (
    Operand,
    is_aligned,
    load_tokens,
    lut_index,
    lut_row,
    of_head,
    real_keys,
    split_index,
    store_tokens,
    token_pointer,
)
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.launch import Launches


def plan(problem: BlockProblem) -> Plan:
    device = device_for(problem.q)
    return Launches(device, forward_buffers(problem, device), _describe, BlockRecorder).plan


def _tile_config(recorder: BlockRecorder) -> TileConfig:
    """Compute tiles subdivide the pattern's blocks. A tile's rows vote on PV-skip together."""
    options, device = recorder.problem.options, recorder.device
    rows = min(options.block_m, 128)
    if recorder.dim > 128:
        return TileConfig(64, 32, 1, 4, 1 if device.is_amd else 2)
    if device.is_amd:  # 64 KiB of LDS; more than four waves would halve each one's registers
        if not options.skips:  # a soft cap on 128 rows would need scratch
            return TileConfig(64 if options.softcap else rows, 64, 1, 4, 1)
        return TileConfig(rows if recorder.dim == 64 else 64, options.block_n, 1, 4, 1)
    if options.skips:
        return TileConfig(rows, options.block_n, 1, rows // 16, 1 + device.is_hopper)
    if recorder.dim == 64 or recorder.stages.int8_qk:
        return TileConfig(rows, 64, 1, 4, 2)
    if device.is_hopper and rows == 128:
        return TileConfig(128, options.block_n, 1, 8, 3)
    return TileConfig(64, 64, 1, 4, 2 + device.is_hopper)  # other cards may have under 100 KiB


def _pairs_waves(recorder: BlockRecorder) -> bool:
    """Whether a wave can do with 256 registers, so that each SIMD of a gfx942 runs two."""
    problem, options = recorder.problem, recorder.problem.options
    is_lean = recorder.dim <= 128 and not (options.skips or options.softcap)
    return recorder.device.is_gfx942 and is_lean and all(map(is_aligned, problem[:3]))


def _describe(recorder: BlockRecorder) -> None:
    predict.prepare(recorder)
    problem, options, tile = recorder.problem, recorder.problem.options, _tile_config(recorder)
    out, lse = recorder.results

    def source(pooled: bool) -> tuple[object, ...]:
        k, v, k_scales = recorder.source(pooled)
        return Operand.of(k), Operand.of(v), k_scales

    paired = _pairs_waves(recorder)
    shape = Shape(
        block_m=options.block_m,
        block_n=options.block_n,
        tile_m=tile.tile_m,
        tile_n=tile.tile_n,
        masked_tile_n=32 if paired else tile.tile_n,  # a mask on more keys would need scratch
        channels=problem.head_dim,
        dim=recorder.dim,
        boost=recorder.weight_boost,
        prefetches=paired,
        rounds_by_hand=recorder.device.is_gfx942,
    )
    recorder.launch(
        block_fwd,
        problem.batch * problem.heads_q * cdiv(problem.seq_q, tile.tile_m),
        Operand.of(recorder.buffers.get("q_int8", problem.q)),
        *source(pooled=False),
        *(source(pooled=True) if recorder.stages.fills else (None, None, None)),
        Operand.of(problem.heads_first(out)),
        lse,
        problem.key_mask,
        *lut_arguments(recorder.q_to_kv),
        *map(recorder.buffers.get, ROW_BUFFERS),
        recorder.per_head(options.pv_threshold) if options.skips else None,
        options.softcap or None,
        options.scale,
        *recorder.geometry,
        Shape(*map(tl.constexpr, shape)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **({"waves_per_eu": 2, "kpack": 2} if paired else {}),
    )


class Shape(NamedTuple):
    """Compile-time sizes and choices."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    tile_m: tl.constexpr
    tile_n: tl.constexpr
    masked_tile_n: tl.constexpr
    channels: tl.constexpr
    dim: tl.constexpr
    boost: tl.constexpr
    prefetches: tl.constexpr  # a full tile's V and the next one's K load while it computes
    rounds_by_hand: tl.constexpr


class Row(NamedTuple):
    """What stays the same along a list."""

    q: Any
    queries: Any
    scale: Any
    batch: Any
    kv_head: Any
    flat_kv_head: Any
    indices: Any
    list_start: Any
    seq_q: Any
    seq_k: Any
    min_offset: Any
    max_offset: Any
    mask_stride: Any


class State(NamedTuple):
    """Of `softmax.block_softmax`."""

    acc: Any
    row_max: Any
    base: Any
    row_sum: Any


class Fill(NamedTuple):
    """A row's words of filled-in blocks, and its KV head's biases."""

    words: Any
    biases: Any


@triton.jit(do_not_specialize=(*GEOMETRY, *LUT_STRIDES))
def block_fwd(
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
    indices: tl.tensor,
    counts: tl.tensor,
    mask_ids: tl.tensor,
    boxes: tl.tensor,
    bitmasks: tl.tensor,
    starts: tl.tensor,
    lut_batch: tl.tensor,
    lut_head: tl.tensor,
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
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    S: Shape,
) -> None:
    batch, head, index = split_index(tl.program_id(0), heads, tl.cdiv(seq_q, S.tile_m))
    first = (
        tl.cdiv(seq_q, S.tile_m) - 1 - index
    ) * S.tile_m  # causal rows: the longest start first
    queries = first + tl.arange(0, S.tile_m)
    flat_head, blocks_k = (batch * heads + head).to(tl.int64), tl.cdiv(seq_k, S.block_n)
    flat_row = lut_index(batch, head, first // S.block_m, lut_batch, lut_head)
    list_start = lut_row(flat_row, starts) * width
    row_scale = scale * softmax.LOG2_E
    if q_scales is not None:
        row_scale *= tl.load(q_scales + flat_head * seq_q + queries, queries < seq_q, 1.0)
    Q_CHANNELS: tl.constexpr = S.channels if q_scales is None else S.dim
    row = Row(
        load_tokens(q, batch, head, first, queries < seq_q, S.tile_m, Q_CHANNELS, S.dim),
        queries,
        row_scale,
        batch,
        head // group,
        flat_head // group,
        indices + list_start,
        list_start,
        seq_q,
        seq_k,
        min_offset,
        max_offset,
        mask_stride,
    )
    state = State(
        tl.zeros([S.tile_m, S.dim], tl.float32),
        tl.full([S.tile_m], softmax.LOWEST, tl.float32),
        tl.full([S.tile_m], softmax.LOWEST, tl.float32),
        tl.zeros([S.tile_m], tl.float32),
    )
    threshold = None if pv_thresholds is None else of_head(pv_thresholds, head)
    row_counts = counts + 3 * flat_row
    full, kept = tl.load(row_counts), tl.load(row_counts + 1)
    state = _walk(row, k, v, k_scales, seq_k, 0, full, state, S, False, threshold, softcap)
    row_sum = softmax.after_full_tiles(state.row_sum, full)
    state = State(state.acc, state.row_max, state.base, row_sum)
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
        mask_ids,
        boxes,
        bitmasks,
    )
    if filled is not None:
        groups, words = blocks_k * (S.block_n // 32), tl.cdiv(blocks_k, 32)
        fill = Fill(filled + flat_row * words, pooled_biases + row.flat_kv_head * words * S.block_n)
        listed = tl.load(row_counts + 2)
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

    result, row_lse = softmax.finish(
        state.acc, state.base if S.boost else state.row_max, state.row_sum, S.boost
    )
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
    mask_ids: tl.tensor = None,
    boxes: tl.tensor = None,
    bitmasks: tl.tensor = None,
    fill: Fill | None = None,
) -> State:
    """Attend over entries start..stop of the list. `threshold=None` never skips."""
    K_CHANNELS: tl.constexpr = S.channels if k_scales is None else S.dim
    TILE: tl.constexpr = S.masked_tile_n if MASKED and fill is None else S.tile_n
    SPLIT: tl.constexpr = S.block_n // TILE
    FULL_INT8: tl.constexpr = k_scales is not None and not MASKED
    PREFETCH: tl.constexpr = S.prefetches and not MASKED
    acc, row_max, base, row_sum = state
    columns = tl.arange(0, TILE)
    if PREFETCH:
        block = tl.load(row.indices + start, start < stop, 0)
        listed = tl.full([TILE], start < stop, tl.int1)
        keys = _load_tile(row, k, block * S.block_n, listed, TILE, K_CHANNELS, S)
    for step in range(start * SPLIT, stop * SPLIT):
        if PREFETCH:  # the last step loads from its own block again
            next_block = tl.load(row.indices + tl.minimum((step + 1) // SPLIT, stop - 1))
        else:
            block = tl.load(row.indices + step // SPLIT)
        part = tl.cast(step, tl.int32) % SPLIT
        first = block * S.block_n + part * TILE
        real = None
        if MASKED:
            real = real_keys(first + columns, tokens, key_mask, row.batch, row.mask_stride)
        if PREFETCH:
            values = _load_values(row, v, block, part, real, TILE, S)
        else:
            keys = _load_tile(row, k, first, real, TILE, K_CHANNELS, S)
        scores, scale = tl.dot(row.q, keys.T), row.scale
        if PREFETCH:
            next_first = next_block * S.block_n + (part + 1) % SPLIT * TILE
            keys = _load_tile(row, k, next_first, None, TILE, K_CHANNELS, S)
        if k_scales is not None:
            scale *= tl.load(k_scales + row.flat_kv_head * tl.cdiv(tokens, S.block_n) + block)
        if softcap is not None:
            scores = softmax.cap(scores, scale, softcap)[0]
        if fill is not None:
            word, biases = tl.load(fill.words + block), fill.biases + block * S.block_n
            within = part * TILE + columns
            scores, scale = softmax.add_fill_bias(scores, scale, within, word, biases, S.block_n)
        elif MASKED:
            scores, scale = softmax.apply_mask(
                scores,
                scale,
                row.queries,
                first,
                columns,
                real,
                tokens,
                row.min_offset,
                row.max_offset,
                None if mask_ids is None else tl.load(mask_ids + row.list_start + step // SPLIT),
                boxes,
                bitmasks,
                S.block_m,
                S.block_n,
            )
        tile_max, needed = softmax.max_of(scores, FULL_INT8, threshold is not None), True
        if threshold is not None:
            votes = softmax.needs_tile(tile_max, scale, row_max, threshold, row.queries < row.seq_q)
            needed = tl.max(votes.to(tl.int32)) != 0
        if threshold is None or needed:
            weights, rescale, row_max, base = softmax.block_softmax(
                scores, tile_max, scale, row_max, base, S.boost
            )
            row_sum, acc = row_sum * rescale + tl.sum(weights, 1), acc * rescale[:, None]
            if not PREFETCH:
                values = _load_values(row, v, block, part, real, TILE, S)
            weights = _round(weights, values.dtype, S.rounds_by_hand)
            if S.boost:
                # Hopper adds fp8 products in reduced precision, so sums leave it after a tile.
                acc = tl.dot(weights, values, acc, max_num_imprecise_acc=TILE)
            else:
                acc = tl.dot(weights, values, acc)
        if PREFETCH:
            block = next_block
    return State(acc, row_max, base, row_sum)


@triton.jit
def _round(weights: tl.tensor, DTYPE: tl.constexpr, BY_HAND: tl.constexpr) -> tl.tensor:
    """gfx942 has no instruction that converts to bf16, and the compiler's stand-in is slow.

    By hand, ties round up. A NaN may be lost, but the row's sum keeps it.
    """
    if BY_HAND and tl.bfloat16 == DTYPE:
        bits = weights.to(tl.uint32, bitcast=True) + 0x8000
        rounded = (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        rounded = weights.to(DTYPE)
    return rounded


@triton.jit
def _load_tile(
    row: Row,
    x: Operand,
    first: tl.tensor,
    real: tl.tensor,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
    S: Shape,
) -> tl.tensor:
    return load_tokens(x, row.batch, row.kv_head, first, real, TILE, CHANNELS, S.dim)


@triton.jit
def _load_values(
    row: Row,
    v: Operand,
    block: tl.tensor,
    part: tl.tensor,
    real: tl.tensor,
    TILE: tl.constexpr,
    S: Shape,
) -> tl.tensor:
    """[keys, dim]. The blocks of fp8 V are stored as [dim, block_n]."""
    if S.boost:
        keys = part * TILE + tl.arange(0, TILE)
        offsets = keys[:, None] + tl.arange(0, S.dim)[None, :] * S.block_n
        values = tl.load(token_pointer(v, row.batch, row.kv_head, block * S.dim) + offsets)
    else:
        values = _load_tile(row, v, block * S.block_n + part * TILE, real, TILE, S.channels, S)
    return values
