"""The role that turns keys into weights. Q stays in its registers, which frees a tile of memory."""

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

from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._common import token_pointer
from sparge_rocm.backends.triton._gather import _copying, _walk
from sparge_rocm.backends.triton._gather._hopper_lists import _accumulate
from sparge_rocm.backends.triton._gather._hopper_lists._layout import (
    MAX_STRIPS,
    TILE,
    Work,
    after,
    is_wide,
    share_at,
)
from sparge_rocm.backends.triton._hopper import _rings
from sparge_rocm.backends.triton._hopper._registers import accumulator, by_row, sum_by_thread
from sparge_rocm.backends.triton._hopper._rings import Ring
from sparge_rocm.backends.triton._plan import Operand

_SCORES = gl.constexpr(accumulator(TILE, gl.float16))


class Queries(NamedTuple):
    q: Any
    extra: Any  # in shared memory
    bits: Any  # each row's bit in a cut
    scale: Any


class State(NamedTuple):
    """The fourth strip of the output so far is decay * acc + weights @ V, both of item n."""

    n: Any
    acc: Any
    decay: Any
    top: Any
    total: Any


@gluon.jit
def _publish(ring: Ring, n: gl.tensor) -> None:
    fence_async_shared()
    gl.thread_barrier()
    mbarrier.arrive(ring.filled.index(_rings.slot_of(ring, n)))


@gluon.jit
def _start_scores(
    queries: Queries, loaded: Ring, n: gl.tensor, EXTRA: gl.constexpr
) -> warpgroup_mma_accumulator:
    """A skipped key is all zeros, so its score stays at the -inf from which it starts."""
    slots, slot = loaded.data, _rings.slot_of(loaded, n)
    BIASED: gl.constexpr = slots.masks.dtype.is_floating()
    _rings.wait_for_item(loaded, n)
    fence_async_shared()  # threads wrote the tile, and the tensor cores read it
    scores = gl.zeros([TILE, TILE], gl.float32, _SCORES)
    if BIASED:
        biases = slots.masks.index(slot).load(gl.SliceLayout(0, _SCORES))
        scores = biases[None, :].broadcast_to(TILE, TILE)
    keys = slots.k.index(slot).permute((1, 0))
    token = warpgroup_mma(queries.q, keys, scores, use_acc=BIASED, is_async=True)
    if EXTRA:
        keys = slots.extra.index(slot).permute((1, 0))
        token = warpgroup_mma(queries.extra, keys, token, is_async=True)
    return token


@gluon.jit
def _step(
    queries: Queries,
    loaded: Ring,
    weighed: Ring,
    state: State,
    EXTRA: gl.constexpr,
    OWES: gl.constexpr,
) -> State:
    """Score the next tile, and take its exponentials while the last tile's values are added.

    The last weights are handed over only once the scores are under way. Any earlier, their
    product would hold up the scores, and leave the tensor cores idle during the exponentials.
    """
    last, acc, decay, top, total = state
    slots, n = loaded.data, after(loaded, last)
    slot = _rings.slot_of(loaded, n)
    WIDE: gl.constexpr = is_wide(slots.v.shape[2])
    scores_token = _start_scores(queries, loaded, n, EXTRA)
    _publish(weighed, last)
    if WIDE and OWES:
        acc *= by_row(decay, acc)[:, None]
        values_token = _accumulate.start_strip(loaded, last, acc, MAX_STRIPS)
    elif WIDE:
        _rings.release(loaded, last)
    scores = warpgroup_mma_wait(1 if WIDE and OWES else 0, deps=[scores_token])
    if slots.masks.dtype.is_int():
        cuts = slots.masks.index(slot).load(gl.SliceLayout(0, _SCORES))
        scores = gl.where(cuts[None, :] & queries.bits[:, None] != 0, scores, float("-inf"))
    weights, decay, top = _softmax.absorb(scores, _softmax.peak_of(scores), queries.scale, top, 0)
    total = total * by_row(decay, total)[:, None] + sum_by_thread(weights)
    if EXTRA:
        gl.thread_barrier()  # every warp has read the extra channels
    slots.extra.index(slot).store(weights.to(slots.extra.dtype))
    slots.decays.index(slot).store(decay)
    if WIDE and OWES:
        _rings.wait_for_item(loaded, n)  # a loop, above which the assembler cannot move the wait
        acc = warpgroup_mma_wait(0, deps=[values_token])
        _rings.release(loaded, last)
    return State(n, acc, decay, top, total)


@gluon.jit
def weigh(
    work: Work,
    loaded: Ring,
    weighed: Ring,
    sums: Ring,
    q_extra: gl.shared_memory_descriptor,
    scale: gl.tensor,
    out: Operand,
    lse: Operand,
    EXTRA: gl.constexpr,
) -> None:
    """`sums` takes each job's `top` and `total` to the role that accumulates."""
    slots, n, done = loaded.data, 0, 0
    within = gl.arange(0, TILE, gl.SliceLayout(1, _SCORES))
    for index in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job, item = share_at(index, work)
        bits = 1 << (_walk.rows_at(within, job, work.stream).queries - job.first & 31)
        _rings.wait_for_item(loaded, n)
        if EXTRA:
            q_extra.store(slots.extra.index(_rings.slot_of(loaded, n)).load(_copying.COPY))
            fence_async_shared()
            gl.thread_barrier()
        q = slots.k.index(_rings.slot_of(loaded, n)).load(gl.DotOperandLayout(0, _SCORES, 2))
        queries = Queries(q, q_extra, bits, scale * _softmax.LOG2_E)
        top = gl.full([TILE], _softmax.LOWEST, gl.float32, within.type.layout)
        total = sum_by_thread(gl.zeros([TILE, TILE], gl.float32, _SCORES))
        state = State(n, _accumulate.empty_strip(), top, top, total)
        state = _step(queries, loaded, weighed, state, EXTRA, False)
        for _ in range(TILE, job.slots, TILE):
            state = _step(queries, loaded, weighed, state, EXTRA, True)
        n, acc = state.n, state.acc * by_row(state.decay, state.acc)[:, None]
        _publish(weighed, n)
        top, total = by_row(state.top, acc), by_row(gl.sum(state.total, 1), acc)
        _rings.wait_for_room(sums, done)
        sums.data.index(0).store(top)
        sums.data.index(1).store(total)
        _publish(sums, done)
        if is_wide(slots.v.shape[2]):
            acc = warpgroup_mma_wait(0, deps=[_accumulate.start_strip(loaded, n, acc, MAX_STRIPS)])
        result, row_lse = _softmax.finish(acc, top, total, 0)
        if is_wide(slots.v.shape[2]):
            _accumulate.store_strip(work, index, loaded, n, result, out, MAX_STRIPS)
            _rings.release(loaded, n)
        rows = _walk.rows_at(gl.arange(0, TILE, row_lse.type.layout), job, work.stream)
        gl.store(token_pointer(lse, item, rows.heads, rows.queries), row_lse, rows.real)
        n, done = after(loaded, n), done + 1
