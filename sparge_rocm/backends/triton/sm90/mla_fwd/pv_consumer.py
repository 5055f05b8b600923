"""The consumer that multiplies weights by values, and what it shares with the other."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_wait,
)

from sparge_rocm.backends.triton.common import Operand, token_pointer
from sparge_rocm.backends.triton.gather import common as gather
from sparge_rocm.backends.triton.sm90 import ring_buffer
from sparge_rocm.backends.triton.sm90.mla_fwd.layout import (
    MAX_STRIPS,
    STRIP,
    TILE,
    Work,
    after,
    split_at,
)
from sparge_rocm.backends.triton.sm90.ring_buffer import Ring
from sparge_rocm.backends.triton.sm90.warpgroup import accumulator


@gluon.jit
def empty_strip() -> gl.tensor:
    return gl.zeros([TILE, STRIP], gl.float32, accumulator(STRIP, gl.float16))


@gluon.jit
def _values(ring: Ring, n: gl.tensor, WHICH: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.data.strips.index(
        ring_buffer.slot_of(ring, n) * (ring.data.v.shape[2] // STRIP) + WHICH
    )


@gluon.jit
def start_strip(
    ring: Ring, n: gl.tensor, acc: gl.tensor, WHICH: gl.constexpr
) -> warpgroup_mma_accumulator:
    weights = ring.data.pe.index(ring_buffer.slot_of(ring, n))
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
    if out.data.dtype.element_ty == ring.data.v.dtype:  # an fp32 partial would not fit
        gl.thread_barrier()
        _values(ring, n, WHICH).store(result.to(ring.data.v.dtype))
        gl.thread_barrier()
        result = _values(ring, n, WHICH).load(ring_buffer.COPY)
    job, item = split_at(index, work)
    within = gl.arange(0, TILE, gl.SliceLayout(1, result.type.layout))
    queries, heads, real = gather.rows_at(within, job, work.params)
    channels = WHICH * STRIP + gl.arange(0, STRIP, gl.SliceLayout(0, result.type.layout))
    targets = token_pointer(out, item, heads, queries)[:, None] + channels[None, :]
    gl.store(targets, result, real[:, None])


@gluon.jit
def accumulate(work: Work, weighed: Ring, sums: Ring, out: Operand) -> None:
    n, done = 0, 0
    STRIPS: gl.constexpr = min(weighed.data.v.shape[2] // STRIP, MAX_STRIPS)
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator(STRIP, gl.float16))
    for index in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        length = gl.maximum(split_at(index, work)[0].slots, 1)
        ring_buffer.pass_over(weighed, n)
        accs: gl.tuple = ()
        for _ in gl.static_range(STRIPS):
            accs += (empty_strip(),)
        for left in range(length, 0, -TILE):
            n = after(weighed, n)
            ring_buffer.wait_for_item(weighed, n)
            rescale = weighed.data.rescales.index(ring_buffer.slot_of(weighed, n)).load(ROWS)[
                :, None
            ]
            accs = [acc * rescale for acc in accs]
            tokens: gl.tuple = ()
            for i in gl.static_range(STRIPS):
                tokens += (start_strip(weighed, n, accs[i], i),)
            accs = [warpgroup_mma_wait(0, deps=[token]) for token in tokens]
            if left > TILE:
                ring_buffer.release(weighed, n)
        ring_buffer.wait_for_item(sums, done)
        row_max, row_sum = sums.data.index(0).load(ROWS), sums.data.index(1).load(ROWS)
        ring_buffer.release(sums, done)
        for i in gl.static_range(STRIPS):
            store_strip(
                work, index, weighed, n, gather.finish(accs[i], row_max, row_sum)[0], out, i
            )
        ring_buffer.release(weighed, n)
        n, done = after(weighed, n), done + 1
