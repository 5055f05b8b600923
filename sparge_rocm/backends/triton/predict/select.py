"""From block scores to a row of the block mask, and in the same kernel to its list."""

import torch
import triton
import triton.language as tl

from sparge_rocm._core.device import token_spans
from sparge_rocm._core.options import FLAT, PROBE_ROWS
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.block.plan import (
    GEOMETRY,
    MEAN_BLOCKS,
    PROBE_BLOCKS,
    BlockRecorder,
    probe_round,
    scored_tiles,
)
from sparge_rocm.backends.triton.common import is_finite, meets_span, of_head
from sparge_rocm.backends.triton.predict import probe, survey
from sparge_rocm.backends.triton.predict.lut import lut_buffers, write_list
from sparge_rocm.backends.triton.predict.topk import (
    CHUNK,
    EXCLUDED,
    Scores,
    find_cut,
    load_chunk,
    mass_above,
)
from sparge_rocm.backends.triton.predict.visible import Reach, classify, reach_of
from sparge_rocm.backends.triton.request import (
    FIRST_BLOCK,
    Ragged,
    find_rows,
    request_at,
    row_index,
    scale_of,
    split_ragged,
)

_LARGEST_SCORE = tl.constexpr(1e38)
_FLAT = tl.constexpr(FLAT)
_PROBE_BLOCKS, _PROBE_ROWS = tl.constexpr(PROBE_BLOCKS), tl.constexpr(PROBE_ROWS)
_SETTINGS = ("first_tile", "span_count", "round_up", "sink", "diagonal", "before", "exact_rows")


def select_blocks(recorder: BlockRecorder, block_mask: torch.Tensor) -> None:
    """Write the visible part of `block_mask`, and the LUT if the problem attends."""
    if not recorder.stages.probes:
        _score_means(recorder)
        _choose(recorder, block_mask, recorder.rows, 0)
        return
    count, at_once = scored_tiles(recorder.problem), probe_round(recorder.problem)
    for first in range(0, count, at_once):
        tiles = min(at_once, count - first)
        probe.score_tiles(recorder, first, tiles)
        if recorder.stages.surveys:
            survey.run(recorder, first, tiles)
        _choose(recorder, block_mask, tiles * PROBE_BLOCKS, first)


def _choose(recorder: BlockRecorder, block_mask: torch.Tensor, rows: int, first_tile: int) -> None:
    problem, options = recorder.problem, recorder.problem.options
    # Blocks that overlap keys r + diagonal - before .. r + diagonal are forced; -1 forces none.
    before = options.block_n * problem.causal if options.keep_diagonal else -1
    recorder.launch(
        choose_blocks,
        rows,
        recorder.ragged,
        recorder.buffers.get("probe_lse"),
        recorder.buffers.get("survey"),
        recorder.buffers["pooled_mass"] if options.rule == "fidelity" else None,
        first_tile,
        recorder.buffers["indices"].view(torch.float32),
        block_mask,
        *lut_buffers(recorder),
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
        recorder.window[2],
        before,
        options.exact_rows,
        float(options.least_kept),
        *recorder.geometry,
        USE_CDF=options.rule == "cdf",
        BLOCK_M=options.block_m,
        BLOCK_N=options.block_n,
        num_warps=1,
    )


def _score_means(recorder: BlockRecorder) -> None:
    problem = recorder.problem
    recorder.launch(
        score_blocks,
        scored_tiles(problem) * cdiv(problem.blocks_k, MEAN_BLOCKS),
        recorder.ragged,
        recorder.buffers["q_mean"],
        recorder.buffers["k_mean"],
        recorder.buffers["indices"].view(torch.float32),
        recorder.softcap,
        problem.options.scale,
        problem.seq_q,
        problem.blocks_k,
        problem.heads_q,
        problem.heads_q // problem.heads_k,
        BLOCK_M=problem.options.block_m,
        TILE=MEAN_BLOCKS,
        num_warps=16 if recorder.device.is_radeon else 4,
        DIM=recorder.dim,
    )


@triton.jit(do_not_specialize=("seq_q", "blocks_k", "heads", "group"))
def score_blocks(
    ragged: Ragged,
    q_means: tl.tensor,
    k_means: tl.tensor,
    scores: tl.tensor,
    softcap: tl.tensor,
    scale: tl.tensor,
    seq_q: tl.tensor,
    blocks_k: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    BLOCK_M: tl.constexpr,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 32
    tile, part = (
        tl.program_id(0) // tl.cdiv(blocks_k, TILE),
        tl.program_id(0) % tl.cdiv(blocks_k, TILE),
    )
    batch, kv_head, top = find_rows(ragged, tile, heads, group, tl.cdiv(seq_q, BLOCK_M), TILE)
    blocks_q = tl.cdiv(request_at(ragged, batch, seq_q, 0).seq_q, BLOCK_M)
    if blocks_q == 0:
        return
    numbers, columns = top + tl.arange(0, TILE)[:, None], part * TILE + tl.arange(0, TILE)[None, :]
    blocks = numbers // group
    rows = row_index(ragged, batch, kv_head * group + numbers % group, blocks, heads, blocks_q)
    k_start = (batch * heads // group + kv_head).to(tl.int64) * blocks_k
    q = q_means + rows * DIM + tl.arange(0, STEP)[None, :]
    k = k_means + (k_start + columns) * DIM + tl.arange(0, STEP)[:, None]
    products = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, DIM, STEP):
        left = tl.load(q + start, blocks < blocks_q, 0.0)
        right = tl.load(k + start, columns < blocks_k, 0.0)
        products = tl.dot(left, right, products, input_precision="ieee")
    scale = scale_of(ragged, kv_head, scale)
    if softcap is not None:
        products = softmax.cap(products, scale * softmax.LOG2_E, softcap)[0]
    inside = (blocks < blocks_q) & (columns < blocks_k)
    tl.store(scores + rows * blocks_k + columns, products * scale, inside)


@triton.jit
def _is_diverse(
    similarities: tl.tensor, index: tl.tensor, visible: tl.tensor, sim_threshold: tl.tensor
) -> tl.tensor:
    if similarities is None:
        diverse = tl.zeros_like(visible)
    else:
        diverse = tl.load(similarities + index, visible, 2.0) <= sim_threshold
    return diverse


@triton.jit(do_not_specialize=(*GEOMETRY, *_SETTINGS))
def choose_blocks(
    ragged: Ragged,
    probe_lse: tl.tensor,
    surveyed: tl.tensor,
    pooled_masses: tl.tensor,
    first_tile: tl.tensor,
    all_scores: tl.tensor,
    block_mask: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    filled: tl.tensor,
    work_counter: tl.tensor,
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
    exact_rows: tl.tensor,
    least_kept: tl.tensor,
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
    """One program for each row of blocks; with `probe_lse`, of the tiles from `first_tile` on.

    `all_scores` is the memory of `indices`: a row's list replaces its scores. With
    `pooled_masses`, the rule is `fidelity`.
    """
    blocks_q, blocks_k = tl.cdiv(seq_q, BLOCK_M), tl.cdiv(seq_k, BLOCK_N)
    if probe_lse is None:
        batch, head, block, _n = split_ragged(
            ragged, tl.program_id(0), heads, blocks_q, FIRST_BLOCK
        )
    else:
        tile = first_tile + tl.program_id(0) // _PROBE_BLOCKS
        batch, kv_head, top = find_rows(ragged, tile, heads, group, blocks_q, _PROBE_BLOCKS)
        number = top + tl.program_id(0) % _PROBE_BLOCKS
        head, block = kv_head * group + number % group, number // group
    request = request_at(ragged, batch, seq_q, seq_k, min_offset, max_offset)
    seq_q, seq_k = request.seq_q, request.seq_k
    if block * BLOCK_M >= seq_q:
        return
    if ragged is not None:
        diagonal = seq_k - seq_q
    index = row_index(ragged, batch, head, block, heads, tl.cdiv(seq_q, BLOCK_M))
    reach = reach_of(
        request, block * BLOCK_M, (block + 1) * BLOCK_M, key_mask, mask_stride, BLOCK_N
    )
    threshold, sim_threshold = of_head(thresholds, head), of_head(sim_thresholds, head)
    row_start = index * blocks_k
    k_start = ((batch * heads + head) // group).to(tl.int64) * blocks_k
    row = all_scores + row_start
    if probe_lse is not None:
        spread = probe.write_masses(probe_lse, surveyed, row, reach, blocks_k)
        tl.debug_barrier()

    # Exclude what is no candidate. A score that is not finite comes from such a key, and says
    # nothing about any block, so the row keeps them all and the key shows in the output.
    spoilt = tl.zeros([CHUNK], tl.int32)
    maxima, visibles = tl.full([CHUNK], -_LARGEST_SCORE, tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(reach.start, reach.stop, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        visible, _ = classify(reach, columns, key_counts, batch, blocks_k, BLOCK_N)
        diverse = _is_diverse(k_similarities, k_start + columns, visible, sim_threshold)
        values = tl.load(row + columns, visible, 0.0)
        spoilt |= (~is_finite(values)).to(tl.int32)
        values = tl.where(values < _LARGEST_SCORE, values, _LARGEST_SCORE)
        values = tl.where(visible & ~diverse, tl.maximum(values, -_LARGEST_SCORE), EXCLUDED)
        tl.store(row + columns, values, columns < reach.stop)
        maxima, visibles = tl.maximum(maxima, values), visibles + visible.to(tl.int32)
    tl.debug_barrier()

    scores = Scores(row, reach.start, reach.stop, tl.max(maxima))
    whole = mass_above(scores, EXCLUDED, USE_CDF, False)
    if pooled_masses is not None:  # like the scores, they are sums over the probe rows
        unit = 2 * tl.sqrt(_PROBE_ROWS * tl.load(pooled_masses + tl.program_id(0)))
        over = mass_above(scores, (1 - threshold) * unit / tl.sum(visibles), False, False)
        budget = tl.minimum(tl.maximum(over, least_kept), whole)
    elif USE_CDF:
        budget = tl.maximum(threshold * whole, 0.5)  # the best block weighs 1
    else:
        budget = tl.minimum(tl.maximum(tl.floor(threshold * tl.sum(visibles)), 1.0), whole)
    cut, ties_left = find_cut(scores, budget, USE_CDF)

    dense_row, dropped = (threshold >= 1) | (tl.max(spoilt) != 0), 0
    dense_row |= _holds_last_queries(
        reach, exact_rows, diagonal, key_mask, batch, mask_stride, seq_q, seq_k, BLOCK_M
    )
    if pooled_masses is not None:
        dense_row |= spread >= _FLAT * tl.sum(visibles)
    if q_similarities is not None:
        dense_row |= tl.load(q_similarities + index) <= sim_threshold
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
    if indices is not None:
        tl.debug_barrier()
        write_list(
            *(index, block_mask + row_start, indices, counts, filled, work_counter),
            *(reach, key_counts, request, blocks_k),
            BLOCK_N,
        )


@triton.jit
def _holds_last_queries(
    reach: Reach,
    count: tl.tensor,
    diagonal: tl.tensor,
    key_mask: tl.tensor,
    batch: tl.tensor,
    mask_stride: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """As `block_mask.exact_queries`, for a row of blocks."""
    holds = reach.last_query >= seq_q - count
    if key_mask is not None:
        mask, start = key_mask + batch.to(tl.int64) * mask_stride, reach.first_query
        any_real, later = _count_real(start, diagonal, mask, seq_q, seq_k, BLOCK_M) > 0, 0
        while any_real & (later < count) & (start + BLOCK_M < seq_q):
            start += BLOCK_M
            later += _count_real(start, diagonal, mask, seq_q, seq_k, BLOCK_M)
        holds |= any_real & (later < count)
    return holds


@triton.jit
def _count_real(
    first: tl.tensor,
    diagonal: tl.tensor,
    mask: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    queries = first + tl.arange(0, BLOCK_M)
    keys = queries + diagonal
    real = tl.load(mask + keys, (keys >= 0) & (keys < seq_k), 1) != 0
    return tl.sum((real & (queries < seq_q)).to(tl.int32))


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
            anchored |= meets_span(spans + 2 * i, seq_q, reach.first_query, reach.last_query)
            anchored |= meets_span(spans + 2 * i, seq_k, first, last)
    return anchored
