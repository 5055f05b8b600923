"""From block statistics to a block mask, and from a block mask to a LUT."""

import torch
import triton
import triton.language as tl

from sparge_rocm._core.device import token_spans
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton.block.plan import GEOMETRY, BlockRecorder
from sparge_rocm.backends.triton.common import of_head, split_index
from sparge_rocm.backends.triton.predict import probe
from sparge_rocm.backends.triton.predict.topk import (
    CHUNK,
    EXCLUDED,
    Scores,
    find_cut,
    load_chunk,
    mass_above,
)
from sparge_rocm.backends.triton.predict.visible import Reach, classify, in_window, reach_of

_SCORE_TILE = 64
_LARGEST_SCORE = tl.constexpr(1e38)
_MAP_STRIDES = ("map_batch", "map_head", "map_row")


def select_blocks(recorder: BlockRecorder, block_mask: torch.Tensor) -> None:
    """Write the visible part of `block_mask`."""
    problem, options = recorder.problem, recorder.problem.options
    scores = recorder.buffers["indices"].view(torch.float32)
    (probe.score if recorder.stages.probes else _score_means)(recorder)
    # Blocks that overlap keys r + diagonal - before .. r + diagonal are forced; -1 forces none.
    before = options.block_n * problem.causal if options.keep_diagonal else -1
    recorder.launch(
        choose_blocks,
        recorder.rows,
        scores,
        block_mask,
        recorder.buffers.get("q_similarity"),
        recorder.buffers.get("k_similarity"),
        problem.key_mask,
        recorder.buffers.get("key_counts"),
        recorder.per_head(options.threshold),
        recorder.per_head(options.sim_threshold),
        token_spans(options.dense_tokens, problem.q.device),
        len(options.dense_tokens) // 2,
        int(options.round_up),
        int(options.attention_sink),
        recorder.late("window").item(2),
        before,
        *recorder.geometry,
        USE_CDF=options.use_cdf,
        BLOCK_M=options.block_m,
        BLOCK_N=options.block_n,
        num_warps=1,
    )


def _score_means(recorder: BlockRecorder) -> None:
    problem = recorder.problem
    indices = cdiv(problem.blocks_q, _SCORE_TILE) * cdiv(problem.blocks_k, _SCORE_TILE)
    recorder.launch(
        score_blocks,
        problem.batch * problem.heads_q * indices,
        recorder.buffers["q_mean"],
        recorder.buffers["k_mean"],
        recorder.buffers["indices"].view(torch.float32),
        problem.options.scale,
        problem.blocks_q,
        problem.blocks_k,
        problem.heads_q // problem.heads_k,
        TILE=_SCORE_TILE,
        DIM=recorder.dim,
    )


def list_blocks(recorder: BlockRecorder) -> None:
    problem = recorder.problem
    block_mask = recorder.buffers.get("block_mask", problem.block_mask)
    recorder.launch(
        build_lut,
        recorder.rows,
        block_mask,
        *((0, 0, 0) if block_mask is None else block_mask.stride()[:3]),
        recorder.buffers["indices"],
        recorder.buffers["counts"],
        recorder.buffers.get("filled"),
        recorder.buffers.get("work_counter"),
        problem.key_mask,
        recorder.buffers.get("key_counts"),
        *recorder.geometry,
        BLOCK_M=problem.options.block_m,
        BLOCK_N=problem.options.block_n,
        num_warps=1,
    )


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
    similarities: tl.tensor, index: tl.tensor, visible: tl.tensor, sim_threshold: tl.tensor
) -> tl.tensor:
    if similarities is None:
        diverse = tl.zeros_like(visible)
    else:
        diverse = tl.load(similarities + index, visible, 2.0) <= sim_threshold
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
    block_mask: tl.tensor,
    q_similarities: tl.tensor,
    k_similarities: tl.tensor,
    key_mask: tl.tensor,
    key_counts: tl.tensor,
    thresholds: tl.tensor,
    sim_thresholds: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    round_up: tl.tensor,
    sink: tl.tensor,
    diagonal: tl.tensor,
    before: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    USE_CDF: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program for each row of blocks."""
    blocks_k = tl.cdiv(seq_k, BLOCK_N)
    batch, head, block = split_index(tl.program_id(0), heads, tl.cdiv(seq_q, BLOCK_M))
    reach = reach_of(
        batch, block, seq_q, seq_k, min_offset, max_offset, key_mask, mask_stride, BLOCK_M, BLOCK_N
    )
    threshold, sim_threshold = of_head(thresholds, head), of_head(sim_thresholds, head)
    row_start = tl.program_id(0).to(tl.int64) * blocks_k
    k_start = ((batch * heads + head) // group).to(tl.int64) * blocks_k
    row = all_scores + row_start

    # Exclude what is no candidate. A NaN score ranks first, so that the NaN reaches the output.
    maxima, visibles = tl.full([CHUNK], -_LARGEST_SCORE, tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(reach.start, reach.stop, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        visible, _ = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
        diverse = _is_diverse(k_similarities, k_start + columns, visible, sim_threshold)
        values = tl.load(row + columns, visible, 0.0)
        values = tl.where(values < _LARGEST_SCORE, values, _LARGEST_SCORE)
        values = tl.where(visible & ~diverse, tl.maximum(values, -_LARGEST_SCORE), EXCLUDED)
        tl.store(row + columns, values, columns < reach.stop)
        maxima, visibles = tl.maximum(maxima, values), visibles + visible.to(tl.int32)
    tl.debug_barrier()

    scores = Scores(row, reach.start, reach.stop, tl.max(maxima))
    whole = mass_above(scores, EXCLUDED, USE_CDF, False)
    if USE_CDF:
        budget = tl.maximum(threshold * whole, 0.5)  # the best block weighs 1
    else:
        budget = tl.minimum(tl.maximum(tl.floor(threshold * tl.sum(visibles)), 1.0), whole)
    cut, ties_left = find_cut(scores, budget, USE_CDF)

    dense_row, dropped = threshold >= 1, 0
    if q_similarities is not None:
        dense_row |= tl.load(q_similarities + tl.program_id(0)) <= sim_threshold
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
        tl.store(
            block_mask + row_start + columns, (chosen | forced) & visible, columns < reach.stop
        )
        dropped += tl.sum((visible & ~(chosen | forced)).to(tl.int32))

    if (round_up != 0) & (dropped <= 2 + tl.sum(visibles) // 8):  # as options.rounds_up
        tl.debug_barrier()
        for start in range(reach.start, reach.stop, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            visible, _ = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
            tl.store(block_mask + row_start + columns, visible, columns < reach.stop)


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


@triton.jit(do_not_specialize=(*GEOMETRY, *_MAP_STRIDES))
def build_lut(
    block_mask: tl.tensor,
    map_batch: tl.int64,
    map_head: tl.int64,
    map_row: tl.int64,
    indices: tl.tensor,
    counts: tl.tensor,
    filled: tl.tensor,
    work_counter: tl.tensor,
    key_mask: tl.tensor,
    key_counts: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A row's full tiles, its masked ones, then pooled ones. `block_mask=None` keeps all."""
    index, blocks_k = tl.program_id(0).to(tl.int64), tl.cdiv(seq_k, BLOCK_N)
    batch, head, block = split_index(tl.program_id(0), heads, tl.cdiv(seq_q, BLOCK_M))
    reach = reach_of(
        batch, block, seq_q, seq_k, min_offset, max_offset, key_mask, mask_stride, BLOCK_M, BLOCK_N
    )
    if block_mask is not None:
        row = block_mask + batch * map_batch + head * map_head + block * map_row
    entries, listed = indices + index * blocks_k, 0
    for masked in range(2):
        for start in range(reach.start, reach.stop, CHUNK):
            columns = start + tl.arange(0, CHUNK)
            visible, full = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
            wanted = visible & (full != (masked == 1))
            if block_mask is not None:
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
                & in_window(reach, columns, seq_k, min_offset, max_offset, BLOCK_N)
            )
            dropped = (tl.load(row + columns, wanted, 1) == 0).to(tl.int32)
            words = tl.sum((dropped << columns % 32).reshape(CHUNK // 32, 32), 1)
            pooled = start // 32 + tl.arange(0, CHUNK // 32)
            tl.store(filled + index * tl.cdiv(blocks_k, 32) + pooled, words, words != 0)
            listed = _append(entries, listed, pooled, words != 0)
    tl.store(counts + 3 * index + 2, listed)
    if work_counter is not None:  # of a persistent forward kernel, which saves it a launch
        tl.store(work_counter, 0, index == 0)


@triton.jit
def _append(
    entries: tl.tensor, length: tl.tensor, items: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    tl.store(entries + length + tl.cumsum(wanted.to(tl.int32)) - 1, items, wanted)
    return length + tl.sum(wanted.to(tl.int32))
