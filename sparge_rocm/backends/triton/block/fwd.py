"""The portable forward kernel: one program walks the list of one tile of queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.options import Options, TileConfig
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import fp8, predict, softmax
from sparge_rocm.backends.triton.block.plan import (
    GEOMETRY,
    LUT_STRIDES,
    ROW_BUFFERS,
    BlockRecorder,
    forward_buffers,
    lut_arguments,
    padded,
)
from sparge_rocm.backends.triton.block.plan import unsupported as unsupported
from sparge_rocm.backends.triton.block.tiling import (
    depth_of,
    launch_options,
    narrow_tiles,
    pairs_waves,
    tile_config,
)
from sparge_rocm.backends.triton.common import (
    Operand,
    lut_index,
    lut_row,
    of_head,
    store_tokens,
    token_pointer,
)
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.launch import Launches
from sparge_rocm.backends.triton.predict.visible import reach_of
from sparge_rocm.backends.triton.request import (
    FIRST_TILE,
    Ragged,
    Request,
    longest_first,
    request_at,
    row_index,
    scale_of,
    split_ragged,
)
from sparge_rocm.backends.triton.tiles import (
    Cache,
    load_parts,
    load_queries,
    load_tile,
    products,
    query_addresses,
    readable,
    stepped_products,
    tile_addresses,
)


def plan(problem: BlockProblem) -> Plan:
    device = device_for(problem.q)
    return Launches(device, forward_buffers(problem, device), attend_listed, BlockRecorder).plan


def attend_listed(recorder: BlockRecorder) -> None:
    """Each tile of queries visits the list of its block."""
    predict.prepare(recorder)
    options = recorder.problem.options
    tile = tile_config(recorder, options, listed=True)
    programs, lead = recorder.attention_order(tile.tile_m)
    _launch(recorder, programs, options, tile, recorder.ragged, recorder.q_to_kv, lead)


def attend_visible(
    recorder: BlockRecorder, programs: int, options: Options, tile: TileConfig, ragged: Ragged
) -> None:
    """Exact attention for these requests, with no lists. Heads that share keys share tiles."""
    _launch(recorder, programs, options._replace(block_n=tile.tile_n), tile, ragged, None, None)


def _launch(
    recorder: BlockRecorder,
    programs: int,
    options: Options,
    tile: TileConfig,
    ragged: Ragged | None,
    lut: BlockLut | None,
    lead: int | None,
) -> None:
    problem = recorder.problem
    buffers = {} if lut is None else recorder.buffers
    masked_tile_n, pooled_tile_n = narrow_tiles(recorder, options, tile)

    def source(pooled: bool) -> tuple[object, ...]:
        k, v, k_scales = recorder.source(pooled)
        return recorder.operand(k), recorder.operand(v), k_scales

    shape = Shape(
        block_m=options.block_m,
        block_n=options.block_n,
        tile_m=tile.tile_m,
        tile_n=tile.tile_n,
        masked_tile_n=masked_tile_n,
        pooled_tile_n=pooled_tile_n,
        channels=problem.head_dim,
        dim=recorder.dim,
        channels_v=recorder.channels_v,
        dim_v=padded(recorder.channels_v),
        depth=depth_of(recorder, options),
        boost=recorder.weight_boost,
        prefetches=pairs_waves(recorder, options),
        hoists=recorder.device.hoists(listed=lut is not None),
        rounds_by_hand=recorder.device.is_gfx942,
    )
    recorder.launch(
        block_fwd,
        programs,
        recorder.operand(buffers.get("q_int8", problem.q)),
        *source(pooled=False),
        *(source(pooled=True) if "filled" in buffers else (None, None, None)),
        *lut_arguments(lut),
        *map(buffers.get, ROW_BUFFERS),
        Operand.of(recorder.out),
        recorder.results[1],
        ragged,
        problem.key_mask,
        recorder.per_head(options.pv_threshold) if options.skips else None,
        recorder.softcap,
        options.scale,
        lead,
        *recorder.geometry,
        Shape(*map(tl.constexpr, shape)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **launch_options(recorder, options),
    )


class Shape(NamedTuple):
    """Compile-time sizes and choices."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    tile_m: tl.constexpr
    tile_n: tl.constexpr
    masked_tile_n: tl.constexpr
    pooled_tile_n: tl.constexpr
    channels: tl.constexpr
    dim: tl.constexpr
    channels_v: tl.constexpr
    dim_v: tl.constexpr
    depth: tl.constexpr  # see `Device.depth`
    boost: tl.constexpr
    prefetches: tl.constexpr  # a full tile's V and the next one's K load while it computes
    hoists: tl.constexpr  # see `Device.hoists`
    rounds_by_hand: tl.constexpr


class Row(NamedTuple):
    """What stays the same along a list."""

    q: Any  # in parts, or with a depth as one part of addresses
    queries: Any
    scale: Any
    request: Any
    kv_head: Any
    flat_kv_head: Any
    entries: Any  # the address of the list's indices, or else a `Span`
    list_start: Any
    mask_stride: Any


class Span(NamedTuple):
    """The list of all visible blocks, as a `BlockLut` would order it."""

    start: Any
    full_start: Any
    full: Any  # how many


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


@triton.jit(do_not_specialize=(*GEOMETRY, *LUT_STRIDES, "lead"))
def block_fwd(
    q: Operand,
    k: Operand | Cache,
    v: Operand | Cache,
    k_scales: tl.tensor,
    pooled_k: Operand,
    pooled_v: Operand,
    pooled_k_scales: tl.tensor,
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
    out: Operand,
    lse: tl.tensor,
    ragged: Ragged,
    key_mask: tl.tensor,
    pv_thresholds: tl.tensor,
    softcap: tl.tensor,
    scale: tl.tensor,
    lead: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    S: Shape,
) -> None:
    """Without `indices`, a tile's rows are those of `request.find_rows`, and visit all they see."""
    if indices is None:
        batch, kv_head, tile, tiles = split_ragged(
            ragged, tl.program_id(0), heads // group, 0, FIRST_TILE
        )
        first, sharing = (tiles - 1 - tile) * S.tile_m, group
    else:
        batch, head, tile = longest_first(
            *(ragged, tl.program_id(0), tl.num_programs(0), heads, tl.cdiv(seq_q, S.tile_m), lead),
            S.block_m // S.tile_m,
        )
        first, sharing, kv_head = tile * S.tile_m, 1, head // group
    request = request_at(ragged, batch, seq_q, seq_k, min_offset, max_offset)
    if ragged is not None and (first < 0) | (first >= request.seq_q * sharing):
        return
    flat_kv_head = (batch * heads // group + kv_head).to(tl.int64)
    row_scale = scale_of(ragged, kv_head, scale) * softmax.LOG2_E
    queries = first + tl.arange(0, S.tile_m)
    if indices is None:
        head, queries = kv_head * group + queries % group, queries // group
        q_parts = _load_q(q, request, head, queries, None, S.channels, S)
        reach = reach_of(
            request, first // group, tl.cdiv(first + S.tile_m, group), None, 0, S.block_n
        )
        full, kept = tl.maximum(reach.full_stop - reach.full_start, 0), reach.stop - reach.start
        entries, list_start = Span(reach.start, reach.full_start, full), 0
    else:
        flat_head, inside = (batch * heads + head).to(tl.int64), queries < request.seq_q
        if ragged is None:
            flat_row = lut_index(batch, head, first // S.block_m, lut_batch, lut_head)
        else:
            blocks_q = tl.cdiv(request.seq_q, S.block_m)
            flat_row = row_index(ragged, batch, head, first // S.block_m, heads, blocks_q)
        if q_scales is not None:
            row_scale *= tl.load(q_scales + flat_head * seq_q + queries, inside, 1.0)
        Q_CHANNELS: tl.constexpr = S.channels if q_scales is None else S.dim
        q_parts = _load_q(q, request, head, queries, first, Q_CHANNELS, S)
        row_counts, list_start = counts + 3 * flat_row, lut_row(flat_row, starts) * width
        entries, full, kept = indices + list_start, tl.load(row_counts), tl.load(row_counts + 1)
    row = Row(
        q_parts,
        queries,
        row_scale,
        request,
        kv_head,
        flat_kv_head,
        entries,
        list_start,
        mask_stride,
    )
    state = State(
        tl.zeros([S.tile_m, S.dim_v], tl.float32),
        tl.full([S.tile_m], softmax.LOWEST, tl.float32),
        tl.full([S.tile_m], softmax.LOWEST, tl.float32),
        tl.zeros([S.tile_m], tl.float32),
    )
    threshold = None if pv_thresholds is None else of_head(pv_thresholds, head)
    state = _walk(row, k, v, k_scales, request.seq_k, 0, full, state, S, False, threshold, softcap)
    row_sum = softmax.after_full_tiles(state.row_sum, full)
    state = State(state.acc, state.row_max, state.base, row_sum)
    state = _walk(
        row,
        k,
        v,
        k_scales,
        request.seq_k,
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
        groups = tl.cdiv(request.seq_k, S.block_n) * (S.block_n // 32)
        words = tl.cdiv(tl.cdiv(seq_k, S.block_n), 32)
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
            softcap=softcap,
            fill=fill,
        )

    result, row_lse = softmax.finish(
        state.acc, state.base if S.boost else state.row_max, state.row_sum, S.boost
    )
    channels, inside = tl.arange(0, S.dim_v)[None, :], queries < request.seq_q
    if v_scales is not None:
        result *= tl.load(v_scales + flat_kv_head * S.dim_v + channels)
    if ragged is not None:
        result *= tl.load(ragged.v_scales + kv_head)
    if q_biases is not None:
        row_lse += scale * tl.load(q_biases + flat_head * seq_q + queries, inside, 0.0)
    if ragged is None:
        store_tokens(out, batch, head, first, seq_q, result, S.channels_v)
        tl.store(lse + flat_head * seq_q + queries, row_lse, inside)
    else:
        tokens = request.q_start + queries
        targets = token_pointer(out, batch, head, tokens)[:, None] + channels
        tl.store(targets, result, inside[:, None] & (channels < S.channels_v))
        tl.store(lse + tokens.to(tl.int64) * heads + head, row_lse, inside)


@triton.jit
def _load_q(
    q: Operand,
    request: Request,
    head: tl.tensor,
    queries: tl.tensor,
    first: tl.tensor,
    CHANNELS: tl.constexpr,
    S: Shape,
) -> tl.tuple:
    """`Row.q`. The queries are consecutive from `first`, or scattered if that is None."""
    held = tl.minimum(queries, request.seq_q - 1)
    if S.depth:
        parts = (query_addresses(q, request, head, held, S.depth),)
    elif first is None:
        parts = load_queries(q, request, head, held, CHANNELS, S.dim, False)
    else:
        start, inside = request.q_start + first, queries < request.seq_q
        parts = load_parts(q, request, head, start, inside, S.tile_m, CHANNELS, S.dim)
    return parts


@triton.jit
def _block_at(row: Row, entry: tl.tensor, listed: tl.tensor = None) -> tl.tensor:
    """An entry that may not be `listed` gives any block that is not negative."""
    if isinstance(row.entries, tl.tensor):
        block = (
            tl.load(row.entries + entry)
            if listed is None
            else tl.load(row.entries + entry, listed, 0)
        )
    else:
        start, full_start, full = row.entries
        entry = tl.cast(entry, tl.int32)
        masked = start + entry - full
        block = tl.where(
            entry < full, full_start + entry, masked + tl.where(masked < full_start, 0, full)
        )
    return block


@triton.jit
def _walk(
    row: Row,
    k: Operand | Cache,
    v: Operand | Cache,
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
    TILE: tl.constexpr = (
        S.pooled_tile_n if fill is not None else S.masked_tile_n if MASKED else S.tile_n
    )
    SPLIT: tl.constexpr = S.block_n // TILE
    FULL_INT8: tl.constexpr = k_scales is not None and not MASKED
    PREFETCH: tl.constexpr = S.prefetches and not MASKED
    acc, row_max, base, row_sum = state
    request = row.request
    columns = tl.arange(0, TILE)
    if PREFETCH:
        block = _block_at(row, start, start < stop)
        listed = tl.full([TILE], start < stop, tl.int1)
        keys = _load_keys(row, k, block * S.block_n, listed, TILE, K_CHANNELS, S)
    for step in tl.range(start * SPLIT, stop * SPLIT, disable_licm=not S.hoists):
        if PREFETCH:  # the last step loads from its own block again
            next_block = _block_at(row, tl.minimum((step + 1) // SPLIT, stop - 1))
        else:
            block = _block_at(row, step // SPLIT)
        part = tl.cast(step, tl.int32) % SPLIT
        first = block * S.block_n + part * TILE
        real = None
        if MASKED:
            real = readable(k, request, first + columns, tokens, key_mask, row.mask_stride)
        if PREFETCH:
            values = _load_values(row, v, block, part, real, TILE, S)
        if S.depth:
            sources = tile_addresses(k, request, row.kv_head, first, TILE, S.depth, not MASKED)
            scores = stepped_products(row.q[0], None, sources, real, K_CHANNELS)
        else:
            if not PREFETCH:
                keys = _load_keys(row, k, first, real, TILE, K_CHANNELS, S)
            scores = products(row.q, keys)
        scale = row.scale
        if PREFETCH:
            next_first = next_block * S.block_n + (part + 1) % SPLIT * TILE
            keys = _load_keys(row, k, next_first, None, TILE, K_CHANNELS, S)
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
                request.min_offset,
                request.max_offset,
                None if mask_ids is None else tl.load(mask_ids + row.list_start + step // SPLIT),
                boxes,
                bitmasks,
                S.block_m,
                S.block_n,
            )
        tile_max, needed = softmax.max_of(scores, FULL_INT8, threshold is not None), True
        if threshold is not None:
            votes = softmax.needs_tile(
                tile_max, scale, row_max, threshold, row.queries < request.seq_q
            )
            needed = tl.max(votes.to(tl.int32)) != 0
        if threshold is None or needed:
            weights, rescale, row_max, base = softmax.block_softmax(
                scores, tile_max, scale, row_max, base, S.boost
            )
            row_sum, acc = row_sum * rescale + tl.sum(weights, 1), acc * rescale[:, None]
            if not PREFETCH:
                values = _load_values(row, v, block, part, real, TILE, S)
            if len(v) == 5:  # a `Cache`
                values = fp8.widen(values, row.q[0].dtype.element_ty if S.depth else row.q[0].dtype)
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
def _load_keys(
    row: Row,
    x: Operand | Cache,
    first: tl.tensor,
    real: tl.tensor,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
    S: Shape,
) -> tl.tuple:
    return load_parts(x, row.request, row.kv_head, first, real, TILE, CHANNELS, S.dim)


@triton.jit
def _load_values(
    row: Row,
    v: Operand | Cache,
    block: tl.tensor,
    part: tl.tensor,
    real: tl.tensor,
    TILE: tl.constexpr,
    S: Shape,
) -> tl.tensor:
    """[keys, dim_v]. The blocks of a quantised V are stored as [dim_v, block_n]."""
    if S.boost:
        keys = part * TILE + tl.arange(0, TILE)
        offsets = keys[:, None] + tl.arange(0, S.dim_v)[None, :] * S.block_n
        values = tl.load(
            token_pointer(v, row.request.batch, row.kv_head, block * S.dim_v) + offsets
        )
    else:
        first = block * S.block_n + part * TILE
        values = load_tile(v, row.request, row.kv_head, first, real, TILE, S.channels_v, S.dim_v)
    return values
