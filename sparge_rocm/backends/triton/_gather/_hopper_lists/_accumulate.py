"""The role that multiplies weights by values, and what it shares with the role that weighs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_wait,
)

from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._common import token_pointer
from sparge_rocm.backends.triton._gather import _copying, _walk
from sparge_rocm.backends.triton._gather._hopper_lists._layout import (
    MAX_STRIPS,
    STRIP,
    TILE,
    Work,
    after,
    share_at,
)
from sparge_rocm.backends.triton._hopper import _rings
from sparge_rocm.backends.triton._hopper._registers import accumulator
from sparge_rocm.backends.triton._hopper._rings import Ring
from sparge_rocm.backends.triton._plan import Operand


@gluon.jit
def empty_strip() -> gl.tensor:
    return gl.zeros([TILE, STRIP], gl.float32, accumulator(STRIP, gl.float16))


@gluon.jit
def _values(ring: Ring, n: gl.tensor, WHICH: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.data.strips.index(_rings.slot_of(ring, n) * (ring.data.v.shape[2] // STRIP) + WHICH)


@gluon.jit
def start_strip(
    ring: Ring, n: gl.tensor, acc: gl.tensor, WHICH: gl.constexpr
) -> warpgroup_mma_accumulator:
    weights = ring.data.extra.index(_rings.slot_of(ring, n))
    return warpgroup_mma(weights, _values(ring, n, WHICH), acc, is_async=True)


@gluon.jit
def store_strip(
    work: Work,
    index: gl.tensor,
    ring: Ring,
    n: gl.tensor,
    result: gl.tensor,
    out: Operand,
    WHICH: gl.constexpr,
) -> None:
    """The strip of values that was read last turns the result into whole rows."""
    if out.data.dtype.element_ty == ring.data.v.dtype:  # an fp32 share would not fit
        gl.thread_barrier()
        _values(ring, n, WHICH).store(result.to(ring.data.v.dtype))
        gl.thread_barrier()
        result = _values(ring, n, WHICH).load(_copying.COPY)
    job, item = share_at(index, work)
    within = gl.arange(0, TILE, gl.SliceLayout(1, result.type.layout))
    queries, heads, real = _walk.rows_at(within, job, work.stream)
    channels = WHICH * STRIP + gl.arange(0, STRIP, gl.SliceLayout(0, result.type.layout))
    targets = token_pointer(out, item, heads, queries)[:, None] + channels[None, :]
    gl.store(targets, result, real[:, None])


@gluon.jit
def accumulate(work: Work, weighed: Ring, sums: Ring, out: Operand) -> None:
    n, done = 0, 0
    STRIPS: gl.constexpr = min(weighed.data.v.shape[2] // STRIP, MAX_STRIPS)
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator(STRIP, gl.float16))
    for index in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        length = gl.maximum(share_at(index, work)[0].slots, 1)
        _rings.pass_over(weighed, n)
        accs: gl.tuple = ()
        for _ in gl.static_range(STRIPS):
            accs += (empty_strip(),)
        for left in range(length, 0, -TILE):
            n = after(weighed, n)
            _rings.wait_for_item(weighed, n)
            decay = weighed.data.decays.index(_rings.slot_of(weighed, n)).load(ROWS)[:, None]
            accs = [acc * decay for acc in accs]
            tokens: gl.tuple = ()
            for i in gl.static_range(STRIPS):
                tokens += (start_strip(weighed, n, accs[i], i),)
            accs = [warpgroup_mma_wait(0, deps=[token]) for token in tokens]
            if left > TILE:
                _rings.release(weighed, n)
        _rings.wait_for_item(sums, done)
        top, total = sums.data.index(0).load(ROWS), sums.data.index(1).load(ROWS)
        _rings.release(sums, done)
        for i in gl.static_range(STRIPS):
            store_strip(work, index, weighed, n, _softmax.finish(accs[i], top, total, 0)[0], out, i)
        _rings.release(weighed, n)
        n, done = after(weighed, n), done + 1
