"""A consumer: one warpgroup, and 64 queries of each row of blocks."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_wait,
)

from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import of_head, real_keys, token_pointer
from sparge_rocm.backends.triton.request import Request, first_seen, request_at, scale_of
from sparge_rocm.backends.triton.sm90 import ring_buffer, warpgroup
from sparge_rocm.backends.triton.sm90.block_fwd.producer import Job, Jobs, get_job
from sparge_rocm.backends.triton.sm90.common import BLOCK, HALF, clear_padding
from sparge_rocm.backends.triton.sm90.ring_buffer import Ring
from sparge_rocm.backends.triton.sm90.warpgroup import (
    accumulator,
    as_left,
    by_row,
    interleave_keys,
    sum_by_thread,
)


class Params(NamedTuple):
    """V's ring, and the kernel's arguments of the same names."""

    v: Any
    lse: Any
    ragged: Any
    out_rows: Any
    indices: Any
    mask_ids: Any
    boxes: Any
    bitmasks: Any
    width: Any
    key_mask: Any
    filled: Any
    pooled_biases: Any
    q_scales: Any
    k_scales: Any
    pooled_k_scales: Any
    v_scales: Any
    q_biases: Any
    pv_thresholds: Any
    softcap: Any
    scale: Any
    seq_q: Any
    seq_k: Any
    min_offset: Any
    max_offset: Any
    heads: Any
    group: Any
    mask_stride: Any


class Mode(NamedTuple):
    """Compile-time settings. Assigning a tuple to a name in a kernel would make them run-time."""

    half: gl.constexpr  # which 64 queries
    voters: gl.constexpr  # warpgroups that share a PV-skip vote; 0 never skips
    boost: gl.constexpr
    look_up: gl.constexpr  # `look_up` and `mask`, or what another kind of tile needs in their place
    mask: gl.constexpr


class Row(NamedTuple):
    """What stays the same along a list."""

    job: Any
    q: Any
    first: Any  # the first query
    scale: Any
    threshold: Any
    indices: Any
    flat_kv_head: Any
    received: Any  # tiles that came through the rings before this row


class State(NamedTuple):
    """The output so far is acc + weights @ V, where V is the last tile's."""

    acc: Any
    rescale: Any  # with fp8, acc has yet to be multiplied by this
    weights: Any
    row_max: Any
    base: Any  # see `softmax.block_softmax`
    row_sum: Any
    needed: Any  # False if the last tile was skipped; `rescale` and `weights` are then void


@gluon.jit
def _request(p: Params, job: Job) -> Request:
    """Read where it is needed, since the loop has no registers to keep it in."""
    return request_at(p.ragged, job.batch, p.seq_q, p.seq_k, p.min_offset, p.max_offset)


@gluon.jit
def _start_scores(row: Row, keys: Ring, i: gl.tensor) -> warpgroup_mma_accumulator:
    dtype: gl.constexpr = gl.int32 if keys.data.dtype.is_int() else gl.float32
    unused = gl.zeros([HALF, BLOCK], dtype, accumulator(BLOCK, keys.data.dtype))
    k = ring_buffer.get_tile(keys, row.received + i).permute((1, 0))
    return warpgroup_mma(row.q, k, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_values(row: Row, values: Ring, i: gl.tensor, state: State) -> warpgroup_mma_accumulator:
    weights, acc = warpgroup.from_words(state.weights, values.data.dtype), state.acc
    v = ring_buffer.get_tile(values, row.received + i)
    if values.data.dtype.is_fp8():
        # The tensor cores add fp8 products in reduced precision, so each tile starts from zero.
        unused = gl.zeros_like(acc)
        token = warpgroup_mma(weights, v.permute((1, 0)), unused, use_acc=False, is_async=True)
    else:
        token = warpgroup_mma(weights, v, acc, is_async=True)
    return token


@gluon.jit
def _finish_values(
    row: Row, values: Ring, i: gl.tensor, state: State, token: warpgroup_mma_accumulator
) -> gl.tensor:
    acc = warpgroup_mma_wait(0, deps=[token])
    ring_buffer.release(values, row.received + i)
    if values.data.dtype.is_fp8():
        acc += state.acc * by_row(state.rescale, acc)[:, None]
    return acc


@gluon.jit
def _as_operand(weights: gl.tensor, values: Ring, acc: gl.tensor) -> gl.tensor:
    """The weights in V's dtype and the tensor cores' layout, as words."""
    dtype: gl.constexpr = values.data.dtype
    if dtype.is_fp8():
        weights = interleave_keys(weights)
    return warpgroup.to_words(as_left(weights, acc, dtype))


@gluon.jit
def look_up(p: Params, row: Row, i: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Entry i's block, its mask id and the scale of its scores."""
    mask_id = 0
    if p.mask_ids is not None:
        mask_id = gl.load(
            p.mask_ids + row.job.row.to(gl.int64) * p.width + i, i >= row.job.unmasked, 0
        )
    if p.k_scales is None:
        block, scale = gl.load(row.indices + i, i >= row.job.unmasked, 0), row.scale
    else:
        block = gl.load(row.indices + i)
        scales = p.k_scales + row.flat_kv_head * gl.cdiv(p.seq_k, BLOCK)
        if p.filled is not None and i >= row.job.kept:
            scales = p.pooled_k_scales + row.flat_kv_head * gl.cdiv(p.seq_k, 32 * BLOCK)
        scale = row.scale * gl.load(scales + block)
    # Done here, while no scores take up registers. An fp8 V was cleared when it was quantised.
    if (
        (p.key_mask is not None or p.ragged is not None)
        and p.v_scales is None
        and (i >= row.job.unmasked) & (i < row.job.kept)
    ):
        n, first, request = row.received + i, block * BLOCK, _request(p, row.job)
        first_real = None if p.ragged is None else first_seen(request)
        clear_padding(
            p.v, n, first, request.seq_k, p.key_mask, row.job.batch, p.mask_stride, first_real
        )
    return block, mask_id, scale


@gluon.jit
def mask(
    p: Params, row: Row, i: gl.tensor, entry: gl.tuple, scores: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The scores of a full, masked or pooled tile, their scale and each row's largest.

    Taking the maximum ahead of the branch keeps it ahead of the wait for P @ V, which the assembler
    would otherwise move above it.
    """
    block, mask_id, scale = entry
    if p.softcap is not None:
        scores = softmax.cap(scores, scale, p.softcap)[0]
    VOTES: gl.constexpr = p.pv_thresholds is not None
    tile_max = softmax.max_of(scores, scores.dtype.is_int(), VOTES)
    if i >= row.job.unmasked:
        columns = gl.arange(0, BLOCK, gl.SliceLayout(0, scores.type.layout))
        if p.filled is None or i < row.job.kept:
            queries = row.first + gl.arange(0, HALF, gl.SliceLayout(1, scores.type.layout))
            first, request = block * BLOCK, _request(p, row.job)
            real = None
            if p.key_mask is not None:
                real = real_keys(first + columns, p.seq_k, p.key_mask, row.job.batch, p.mask_stride)
            scores, scale = softmax.apply_mask(
                scores,
                scale,
                queries,
                first,
                columns,
                real,
                request.seq_k,
                request.min_offset,
                request.max_offset,
                mask_id,
                p.boxes,
                p.bitmasks,
            )
        else:
            words = gl.cdiv(p.seq_k, 32 * BLOCK)
            word = gl.load(p.filled + row.job.row.to(gl.int64) * words + block)
            biases = p.pooled_biases + (row.flat_kv_head * words + block) * BLOCK
            scores, scale = softmax.add_fill_bias(scores, scale, columns, word, biases, BLOCK)
        tile_max = softmax.max_of(scores, False, VOTES)
    return scores, scale, tile_max


@gluon.jit
def _step(
    p: Params,
    row: Row,
    keys: Ring,
    values: Ring,
    i: gl.tensor,
    state: State,
    M: Mode,
    OWES: gl.constexpr,
) -> State:
    """Multiply for tile i's scores and, if that is owed, tile i - 1's values; then the softmax."""
    acc, rescale, weights, row_max, base, row_sum, _ = state
    entry = M.look_up(p, row, i)
    if M.voters < 2:  # a joint vote keeps the warpgroups together instead
        warpgroup.wait_for_turn(M.half)
    scores_token = _start_scores(row, keys, i)
    if OWES:
        values_token = _start_values(row, values, i - 1, state)
    if M.voters < 2:
        warpgroup.pass_turn(M.half)
    scores = warpgroup_mma_wait(1 if OWES else 0, deps=[scores_token])
    ring_buffer.release(keys, row.received + i)
    scores, scale, tile_max = M.mask(p, row, i, entry, scores)
    needed = gl.to_tensor(True)
    if M.voters > 0:
        real = row.first + gl.arange(0, HALF, tile_max.type.layout) < _request(p, row.job).seq_q
        votes = softmax.needs_tile(tile_max, scale, row_max, row.threshold, real)
        needed = warpgroup.any_row(votes | (i >= row.job.kept), M.half, M.voters)
    if OWES:
        acc = _finish_values(row, values, i - 1, state, values_token)
    if M.voters == 0 or needed:
        tile, rescale, row_max, base = softmax.block_softmax(
            scores, tile_max, scale, row_max, base, M.boost
        )
        weights = _as_operand(tile, values, acc)
        row_sum = row_sum * by_row(rescale, row_sum)[:, None] + sum_by_thread(tile)
        if not values.data.dtype.is_fp8():
            acc *= by_row(rescale, acc)[:, None]
    return State(acc, rescale, weights, row_max, base, row_sum, needed)


@gluon.jit
def walk(
    p: Params, row: Row, keys: Ring, values: Ring, M: Mode
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    SCORES: gl.constexpr = accumulator(BLOCK, keys.data.dtype)
    DIM: gl.constexpr = keys.data.shape[4]
    acc = gl.zeros([HALF, DIM], gl.float32, accumulator(DIM, values.data.dtype))
    row_max = gl.full([HALF], softmax.LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    nothing = gl.zeros([HALF, BLOCK], gl.float32, SCORES)
    row_sum = sum_by_thread(nothing)
    if row.job.listed > 0:
        state = State(
            acc, row_max, _as_operand(nothing, values, acc), row_max, row_max, row_sum, False
        )
        state = _step(p, row, keys, values, 0, state, M, False)
        for i in range(1, row.job.listed):
            if M.voters == 0 or state.needed:
                state = _step(p, row, keys, values, i, state, M, True)
            else:
                ring_buffer.pass_over(values, row.received + i - 1)
                state = _step(p, row, keys, values, i, state, M, False)
        last, acc, row_sum = row.job.listed - 1, state.acc, state.row_sum
        row_max = state.base if M.boost else state.row_max
        if M.voters == 0 or state.needed:
            token = _start_values(row, values, last, state)
            acc = _finish_values(row, values, last, state, token)
        else:
            ring_buffer.pass_over(values, row.received + last)
    return acc, by_row(row_max, acc), by_row(gl.sum(row_sum, 1), acc)


@gluon.jit
def consume(
    p: Params,
    jobs: Jobs,
    keys: Ring,
    values: Ring,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    M: Mode,
) -> None:
    n, received = 0, 0
    if M.half == 1 and M.voters < 2:
        warpgroup.pass_turn(M.half)
    job = get_job(jobs, n)
    while job.row >= 0:
        first = job.block * BLOCK + M.half * HALF
        flat_head = (job.batch * p.heads + job.head).to(gl.int64)
        kv_head = ((job.batch * p.heads + job.head) // p.group).to(gl.int64)
        scale = scale_of(p.ragged, job.head // p.group, p.scale) * softmax.LOG2_E
        if p.q_scales is not None:
            queries = first + gl.arange(
                0, HALF, gl.SliceLayout(1, accumulator(BLOCK, keys.data.dtype))
            )
            scale *= gl.load(p.q_scales + flat_head * p.seq_q + queries, queries < p.seq_q, 1.0)
        row = Row(
            job,
            ring_buffer.as_matrix(
                jobs.ring.data.index(2 * ring_buffer.slot_of(jobs.ring, n) + M.half)
            ),
            first,
            scale,
            0.0 if M.voters == 0 else of_head(p.pv_thresholds, job.head),
            p.indices + job.row.to(gl.int64) * p.width,
            kv_head,
            received,
        )
        acc, row_max, row_sum = walk(p, row, keys, values, M)
        ring_buffer.release(jobs.ring, n)
        row_sum = softmax.after_full_tiles(row_sum, job.unmasked)
        result, lse = softmax.finish(acc, row_max, row_sum, M.boost)
        if p.ragged is None:
            _store(p, job, first, flat_head, kv_head, result, lse, out, staging.index(M.half))
        else:
            _store_ragged(p, job, first, result, lse, out, staging.index(M.half))
        n, received = n + 1, received + job.listed
        job = get_job(jobs, n)
    tma.store_wait(0)


@gluon.jit
def _store(
    p: Params,
    job: Job,
    first: gl.tensor,
    flat_head: gl.tensor,
    kv_head: gl.tensor,
    result: gl.tensor,
    lse: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
) -> None:
    DIM: gl.constexpr = result.shape[1]
    if p.v_scales is not None:
        channels = gl.arange(0, DIM, gl.SliceLayout(0, result.type.layout))
        result *= gl.load(p.v_scales + kv_head * DIM + channels)[None, :]
    ring_buffer.stage(staging, result)
    tma.async_copy_shared_to_global(out, [job.batch, job.head, first, 0], staging)
    queries = first + gl.arange(0, HALF, lse.type.layout)
    if p.q_biases is not None:
        lse += p.scale * gl.load(p.q_biases + flat_head * p.seq_q + queries, queries < p.seq_q, 0.0)
    gl.store(p.lse + flat_head * p.seq_q + queries, lse, queries < p.seq_q)


@gluon.jit
def _store_ragged(
    p: Params,
    job: Job,
    first: gl.tensor,
    result: gl.tensor,
    lse: gl.tensor,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
) -> None:
    """The copy engine would write on into the next request, so threads store a last tile."""
    request = _request(p, job)
    result *= gl.load(p.ragged.v_scales + job.head // p.group)
    queries = first + gl.arange(0, HALF, lse.type.layout)
    tokens, inside = request.q_start + queries, queries < request.seq_q
    if first + HALF <= request.seq_q:
        ring_buffer.stage(staging, result)
        tma.async_copy_shared_to_global(out, [0, job.head, request.q_start + first, 0], staging)
    else:
        channels = gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
        targets = token_pointer(p.out_rows, job.batch, job.head, tokens)[:, None] + channels
        gl.store(targets, result.to(out.dtype), inside[:, None] & (channels < out.shape[3]))
    gl.store(p.lse + tokens.to(gl.int64) * p.heads + job.head, lse, inside)
