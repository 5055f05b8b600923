"""The consumer that turns keys into weights. Q stays in its registers, which frees a tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_wait,
)

from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import Operand, token_pointer
from sparge_rocm.backends.triton.gather import common as gather
from sparge_rocm.backends.triton.sm90 import ring_buffer
from sparge_rocm.backends.triton.sm90.mla_fwd import pv_consumer
from sparge_rocm.backends.triton.sm90.mla_fwd.layout import (
    MAX_STRIPS,
    TILE,
    Work,
    after,
    is_wide,
    split_at,
)
from sparge_rocm.backends.triton.sm90.ring_buffer import Ring
from sparge_rocm.backends.triton.sm90.warpgroup import accumulator, by_row, sum_by_thread

_SCORES = gl.constexpr(accumulator(TILE, gl.float16))
_IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))


class Queries(NamedTuple):
    q: Any
    pe: Any  # in shared memory
    bits: Any  # each row's bit in a key's query bits
    scale: Any


class State(NamedTuple):
    """The fourth strip of the output so far is rescale * acc + weights @ V, both of item n."""

    n: Any
    acc: Any
    rescale: Any
    row_max: Any
    row_sum: Any
    viewers: Any  # for each column of a tile, the query bits of all its keys so far


@gluon.jit
def _publish(ring: Ring, n: gl.tensor) -> None:
    fence_async_shared()
    gl.thread_barrier()
    mbarrier.arrive(ring.filled.index(ring_buffer.slot_of(ring, n)))


@gluon.jit
def _start_scores(
    queries: Queries, loaded: Ring, n: gl.tensor, HAS_PE: gl.constexpr
) -> warpgroup_mma_accumulator:
    """A skipped key is all zeros, so a finite query's score stays at the -inf where it starts."""
    slots, slot = loaded.data, ring_buffer.slot_of(loaded, n)
    BIASED: gl.constexpr = slots.masks.dtype.is_floating()
    ring_buffer.wait_for_item(loaded, n)
    fence_async_shared()  # threads wrote the tile, and the tensor cores read it
    scores = gl.zeros([TILE, TILE], gl.float32, _SCORES)
    if BIASED:
        biases = slots.masks.index(slot).load(gl.SliceLayout(0, _SCORES))
        scores = biases[None, :].broadcast_to(TILE, TILE)
    keys = slots.k.index(slot).permute((1, 0))
    token = warpgroup_mma(queries.q, keys, scores, use_acc=BIASED, is_async=True)
    if HAS_PE:
        keys = slots.pe.index(slot).permute((1, 0))
        token = warpgroup_mma(queries.pe, keys, token, is_async=True)
    return token


@gluon.jit
def _step(
    queries: Queries,
    loaded: Ring,
    weighed: Ring,
    state: State,
    HAS_PE: gl.constexpr,
    OWES: gl.constexpr,
) -> State:
    """Score the next tile, and take its exponentials while the last tile's values are added.

    The last weights are handed over only once the scores are under way. Any earlier, their
    product would hold up the scores, and leave the tensor cores idle during the exponentials.
    """
    last, acc, rescale, row_max, row_sum, viewers = state
    slots, n = loaded.data, after(loaded, last)
    slot = ring_buffer.slot_of(loaded, n)
    WIDE: gl.constexpr = is_wide(slots.v.shape[2])
    scores_token = _start_scores(queries, loaded, n, HAS_PE)
    _publish(weighed, last)
    if WIDE and OWES:
        acc *= by_row(rescale, acc)[:, None]
        values_token = pv_consumer.start_strip(loaded, last, acc, MAX_STRIPS)
    elif WIDE:
        ring_buffer.release(loaded, last)
    masks = slots.masks.index(slot).load(_IN_EVERY_WARP)
    viewers |= masks if masks.dtype.is_int() else gl.where(masks == 0, -1, 0)
    scores = warpgroup_mma_wait(1 if WIDE and OWES else 0, deps=[scores_token])
    if slots.masks.dtype.is_int():
        query_bits = slots.masks.index(slot).load(gl.SliceLayout(0, _SCORES))
        scores = gl.where(query_bits[None, :] & queries.bits[:, None] != 0, scores, float("-inf"))
    weights, rescale, row_max = softmax.online_softmax(
        scores, softmax.max_of(scores), queries.scale, row_max, 0
    )
    row_sum = row_sum * by_row(rescale, row_sum)[:, None] + sum_by_thread(weights)
    if HAS_PE:
        gl.thread_barrier()  # every warp has read the extra channels
    slots.pe.index(slot).store(weights.to(slots.pe.dtype))
    slots.rescales.index(slot).store(rescale)
    if WIDE and OWES:
        ring_buffer.wait_for_item(
            loaded, n
        )  # a loop, above which the assembler cannot move the wait
        acc = warpgroup_mma_wait(0, deps=[values_token])
        ring_buffer.release(loaded, last)
    return State(n, acc, rescale, row_max, row_sum, viewers)


@gluon.jit
def score(
    work: Work,
    loaded: Ring,
    weighed: Ring,
    sums: Ring,
    q_pe: gl.shared_memory_descriptor,
    scale: gl.tensor,
    out: Operand,
    lse: Operand,
    HAS_PE: gl.constexpr,
) -> None:
    """`sums` takes each job's `row_max` and `row_sum` to the PV consumer."""
    slots, n, done = loaded.data, 0, 0
    within = gl.arange(0, TILE, gl.SliceLayout(1, _SCORES))
    for index in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job, item = split_at(index, work)
        bits = 1 << (gather.rows_at(within, job, work.params).queries - job.first & 31)
        ring_buffer.wait_for_item(loaded, n)
        if HAS_PE:
            q_pe.store(slots.pe.index(ring_buffer.slot_of(loaded, n)).load(ring_buffer.COPY))
            fence_async_shared()
            gl.thread_barrier()
        q = slots.k.index(ring_buffer.slot_of(loaded, n)).load(gl.DotOperandLayout(0, _SCORES, 2))
        queries = Queries(q, q_pe, bits, scale * softmax.LOG2_E)
        row_max = gl.full([TILE], softmax.LOWEST, gl.float32, within.type.layout)
        row_sum = sum_by_thread(gl.zeros([TILE, TILE], gl.float32, _SCORES))
        nobody = gl.zeros([TILE], gl.int32, _IN_EVERY_WARP)
        state = State(n, pv_consumer.empty_strip(), row_max, row_max, row_sum, nobody)
        state = _step(queries, loaded, weighed, state, HAS_PE, False)
        for _ in range(TILE, job.slots, TILE):
            state = _step(queries, loaded, weighed, state, HAS_PE, True)
        n, acc = state.n, state.acc * by_row(state.rescale, state.acc)[:, None]
        _publish(weighed, n)
        row_max, row_sum = by_row(state.row_max, acc), by_row(gl.sum(state.row_sum, 1), acc)
        sees = by_row(gl.reduce_or(state.viewers, 0) & bits, acc) != 0
        row_sum = gather.checked_sum(row_sum, sees)
        ring_buffer.wait_for_room(sums, done)
        sums.data.index(0).store(row_max)
        sums.data.index(1).store(row_sum)
        _publish(sums, done)
        if is_wide(slots.v.shape[2]):
            acc = warpgroup_mma_wait(0, deps=[pv_consumer.start_strip(loaded, n, acc, MAX_STRIPS)])
        result, row_lse = gather.finish(acc, row_max, row_sum)
        if is_wide(slots.v.shape[2]):
            pv_consumer.store_strip(work, index, loaded, n, result, out, MAX_STRIPS)
            ring_buffer.release(loaded, n)
        rows = gather.rows_at(gl.arange(0, TILE, row_lse.type.layout), job, work.params)
        gl.store(token_pointer(lse, item, rows.heads, rows.queries), row_lse, rows.real)
        n, done = after(loaded, n), done + 1
