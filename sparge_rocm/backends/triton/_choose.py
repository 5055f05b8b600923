"""From block statistics to a map of kept blocks, and from a map to lists of tiles."""

import torch
import triton
import triton.language as tl

from sparge_rocm._call import count_blocks
from sparge_rocm.backends import _constants
from sparge_rocm.backends.triton import _probe
from sparge_rocm.backends.triton._common import of_head, split_index
from sparge_rocm.backends.triton._plan import GEOMETRY, Buffers, Plan
from sparge_rocm.backends.triton._reach import Reach, classify, in_band, reach_of
from sparge_rocm.backends.triton._select import CHUNK, EXCLUDED, Scores, find_cut, load_chunk, weigh

_SCORE_TILE = 64
_LARGEST_SCORE = tl.constexpr(1e38)
_KEEP_STRIDES = ("keep_batch", "keep_head", "keep_row")


def predict(plan: Plan, buffers: Buffers) -> None:
    """Write the visible part of `buffers["keep"]`."""
    call, options = plan.call, plan.call.options
    scores = buffers["tiles"].view(torch.float32)
    (_probe.score if plan.probes else _score_means)(plan, buffers)
    # Blocks that overlap keys r + diagonal - before .. r + diagonal are forced; -1 forces none.
    before = options.block_n * call.causal if options.keep_diagonal else -1
    plan.device.launch(
        choose_blocks,
        plan.rows,
        scores,
        buffers["keep"],
        buffers.get("q_similarity"),
        buffers.get("k_similarity"),
        call.key_mask,
        buffers.get("key_counts"),
        plan.per_head(options.amount),
        plan.per_head(options.sim_threshold),
        _constants.token_spans(options.dense_tokens, call.q.device),
        len(options.dense_tokens) // 2,
        int(options.round_up),
        int(options.attention_sink),
        call.band.diagonal,
        before,
        *plan.geometry,
        BY_MASS=options.by_mass,
        BLOCK_M=options.block_m,
        BLOCK_N=options.block_n,
        num_warps=1,
    )


def _score_means(plan: Plan, buffers: Buffers) -> None:
    call = plan.call
    tiles = count_blocks(call.blocks_q, _SCORE_TILE) * count_blocks(call.blocks_k, _SCORE_TILE)
    plan.device.launch(
        score_blocks,
        call.batch * call.heads_q * tiles,
        buffers["q_mean"],
        buffers["k_mean"],
        buffers["tiles"].view(torch.float32),
        call.options.scale,
        call.blocks_q,
        call.blocks_k,
        call.heads_q // call.heads_k,
        TILE=_SCORE_TILE,
        DIM=plan.dim,
    )


def list_kept(plan: Plan, buffers: Buffers) -> None:
    call = plan.call
    if call.rows is not None:
        if plan.on_hopper:
            plan.device.launch(reset_counter, 1, buffers["next_row"], num_warps=1)
        return
    keep = buffers.get("keep", call.keep)
    plan.device.launch(
        list_tiles,
        plan.rows,
        keep,
        *((0, 0, 0) if keep is None else keep.stride()[:3]),
        buffers["tiles"],
        buffers["counts"],
        buffers.get("filled"),
        buffers["next_row"],
        call.key_mask,
        buffers.get("key_counts"),
        *plan.geometry,
        BLOCK_M=call.options.block_m,
        BLOCK_N=call.options.block_n,
        num_warps=1,
    )


@triton.jit
def reset_counter(counter: tl.tensor) -> None:
    tl.store(counter, 0)


@triton.jit(do_not_specialize=("blocks_q", "blocks_k", "group"))
def score_blocks(
    q_means: tl.tensor,
    k_means: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    blocks_q: tl.tensor,
    blocks_k: tl.tensor,
    group: tl.tensor,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 32
    head, i, j = split_index(tl.program_id(0), tl.cdiv(blocks_q, TILE), tl.cdiv(blocks_k, TILE))
    head = head.to(tl.int64)
    rows = (i * TILE + tl.arange(0, TILE))[:, None]
    columns = (j * TILE + tl.arange(0, TILE))[None, :]
    q = q_means + (head * blocks_q + rows) * DIM + tl.arange(0, STEP)[None, :]
    k = k_means + (head // group * blocks_k + columns) * DIM + tl.arange(0, STEP)[:, None]
    products = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, DIM, STEP):
        left = tl.load(q + start, rows < blocks_q, 0.0)
        right = tl.load(k + start, columns < blocks_k, 0.0)
        products = tl.dot(left, right, products, input_precision="ieee")
    inside = (rows < blocks_q) & (columns < blocks_k)
    tl.store(scores + (head * blocks_q + rows) * blocks_k + columns, products * scale, inside)


@triton.jit
def _is_diverse(
    similarities: tl.tensor, index: tl.tensor, visible: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    if similarities is None:
        diverse = tl.zeros_like(visible)
    else:
        diverse = tl.load(similarities + index, visible, 2.0) <= threshold
    return diverse


@triton.jit
def _overlaps(bounds: tl.tensor, tokens: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Whether tokens first..last meet the slice whose two bounds are stored at `bounds`."""
    start, stop = tl.load(bounds), tl.load(bounds + 1)
    start = tl.where(start < 0, tl.maximum(start + tokens, 0), start)
    stop = tl.where(stop < 0, stop + tokens, tl.minimum(stop, tokens))
    return (start < stop) & (first < stop) & (last >= start)


@triton.jit(do_not_specialize=(*GEOMETRY, "span_count", "round_up", "sink", "diagonal", "before"))
def choose_blocks(
    all_scores: tl.tensor,
    keep: tl.tensor,
    q_similarities: tl.tensor,
    k_similarities: tl.tensor,
    key_mask: tl.tensor,
    key_counts: tl.tensor,
    amounts: tl.tensor,
    sim_thresholds: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    round_up: tl.tensor,
    sink: tl.tensor,
    diagonal: tl.tensor,
    before: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program for each row of blocks."""
    blocks_k = tl.cdiv(seq_k, BLOCK_N)
    batch, head, block = split_index(tl.program_id(0), heads, tl.cdiv(seq_q, BLOCK_M))
    reach = reach_of(batch, block, seq_q, seq_k, low, high, key_mask, mask_stride, BLOCK_M, BLOCK_N)
    amount, threshold = of_head(amounts, head), of_head(sim_thresholds, head)
    row_start = tl.program_id(0).to(tl.int64) * blocks_k
    k_start = ((batch * heads + head) // group).to(tl.int64) * blocks_k
    row = all_scores + row_start

    # Exclude what is no candidate. A NaN score ranks first, so that the NaN reaches the output.
    tops, visibles = tl.full([CHUNK], -_LARGEST_SCORE, tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(reach.start, reach.stop, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        visible, _ = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
        diverse = _is_diverse(k_similarities, k_start + columns, visible, threshold)
        values = tl.load(row + columns, visible, 0.0)
        values = tl.where(values < _LARGEST_SCORE, values, _LARGEST_SCORE)
        values = tl.where(visible & ~diverse, tl.maximum(values, -_LARGEST_SCORE), EXCLUDED)
        tl.store(row + columns, values, columns < reach.stop)
        tops, visibles = tl.maximum(tops, values), visibles + visible.to(tl.int32)
    tl.debug_barrier()

    scores = Scores(row, reach.start, reach.stop, tl.max(tops))
    whole = weigh(scores, EXCLUDED, BY_MASS, False)
    if BY_MASS:
        budget = tl.maximum(amount * whole, 0.5)  # the best block weighs 1
    else:
        budget = tl.minimum(tl.maximum(tl.floor(amount * tl.sum(visibles)), 1.0), whole)
    cut, ties_left = find_cut(scores, budget, BY_MASS)

    dense_row, dropped = amount >= 1, 0
    if q_similarities is not None:
        dense_row |= tl.load(q_similarities + tl.program_id(0)) <= threshold
    for start in range(reach.start, reach.stop, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        visible, _ = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
        values = load_chunk(scores, start)
        ties = (values == cut).to(tl.float32)
        chosen = (values > cut) | ((values == cut) & (tl.cumsum(ties) <= ties_left))
        ties_left -= tl.sum(ties)
        forced = (values == EXCLUDED) | dense_row | (columns < sink)  # visible, so not similar
        forced |= _is_anchored(
            reach, columns, diagonal, before, spans, span_count, seq_q, seq_k, BLOCK_N
        )
        tl.store(keep + row_start + columns, (chosen | forced) & visible, columns < reach.stop)
        dropped += tl.sum((visible & ~(chosen | forced)).to(tl.int32))

    if (round_up != 0) & (dropped <= 2 + tl.sum(visibles) // 8):  # as _call.rounds_up
        tl.debug_barrier()
        for start in range(reach.start, reach.stop, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            visible, _ = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
            tl.store(keep + row_start + columns, visible, columns < reach.stop)


@triton.jit
def _is_anchored(
    reach: Reach,
    columns: tl.tensor,
    diagonal: tl.tensor,
    before: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """The blocks on the diagonal and those that hold dense tokens."""
    first, last = columns * BLOCK_N, columns * BLOCK_N + BLOCK_N - 1
    near = (last >= reach.first_query + diagonal - before) & (first <= reach.last_query + diagonal)
    anchored = near & (before >= 0)
    if spans is not None:
        for i in range(span_count):
            anchored |= _overlaps(spans + 2 * i, seq_q, reach.first_query, reach.last_query)
            anchored |= _overlaps(spans + 2 * i, seq_k, first, last)
    return anchored


@triton.jit(do_not_specialize=(*GEOMETRY, *_KEEP_STRIDES))
def list_tiles(
    keep: tl.tensor,
    keep_batch: tl.int64,
    keep_head: tl.int64,
    keep_row: tl.int64,
    tiles: tl.tensor,
    counts: tl.tensor,
    filled: tl.tensor,
    next_row: tl.tensor,
    key_mask: tl.tensor,
    key_counts: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A row's kept full tiles, its kept masked ones, then pooled ones. `keep=None` keeps all."""
    index, blocks_k = tl.program_id(0).to(tl.int64), tl.cdiv(seq_k, BLOCK_N)
    batch, head, block = split_index(tl.program_id(0), heads, tl.cdiv(seq_q, BLOCK_M))
    reach = reach_of(batch, block, seq_q, seq_k, low, high, key_mask, mask_stride, BLOCK_M, BLOCK_N)
    if keep is not None:
        row = keep + batch * keep_batch + head * keep_head + block * keep_row
    entries, listed = tiles + index * blocks_k, 0
    for masked in range(2):
        for start in range(reach.start, reach.stop, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            visible, full = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
            wanted = visible & (full != (masked == 1))
            if keep is not None:
                wanted = tl.load(row + columns, wanted, 0) != 0
            listed = _append(entries, listed, columns, wanted)
        tl.store(counts + 3 * index + masked, listed)
    if filled is not None:
        # A listed pooled tile holds a dropped block, so the row has room for it.
        for start in range(reach.start // 32 * 32, reach.stop, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            visible, _ = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
            wanted = (
                visible
                & (columns >= reach.start)
                & in_band(reach, columns, seq_k, low, high, BLOCK_N)
            )
            dropped = (tl.load(row + columns, wanted, 1) == 0).to(tl.int32)
            words = tl.sum((dropped << columns % 32).reshape(CHUNK // 32, 32), 1)
            pooled = start // 32 + tl.arange(0, CHUNK // 32)
            tl.store(filled + index * tl.cdiv(blocks_k, 32) + pooled, words, words != 0)
            listed = _append(entries, listed, pooled, words != 0)
    tl.store(counts + 3 * index + 2, listed)
    tl.store(next_row, 0, index == 0)


@triton.jit
def _append(
    entries: tl.tensor, length: tl.tensor, items: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    tl.store(entries + length + tl.cumsum(wanted.to(tl.int32)) - 1, items, wanted)
    return length + tl.sum(wanted.to(tl.int32))
