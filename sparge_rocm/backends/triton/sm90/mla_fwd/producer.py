"""The producer, which gathers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparge_rocm.backends.triton.common import Operand, token_pointer
from sparge_rocm.backends.triton.gather import common as gather
from sparge_rocm.backends.triton.gather.common import Job, Params
from sparge_rocm.backends.triton.sm90 import ring_buffer
from sparge_rocm.backends.triton.sm90.mla_fwd.layout import TILE, Slots, Work, after, split_at


@gluon.jit
def _copy_scored(
    slots: Slots,
    slot: gl.tensor,
    x: Operand,
    x_pe: Operand,
    batch: gl.tensor,
    heads: gl.tensor,
    tokens: gl.tensor,
    real: gl.tensor,
    TAIL: gl.constexpr,
) -> None:
    """Rows of Q or of K. With TAIL, their extra channels follow the others in memory."""
    DIM: gl.constexpr = slots.k.shape[2]
    rows = token_pointer(x, batch, heads, tokens)
    ring_buffer.copy(slots.k.index(slot), rows, real, DIM)
    if TAIL:
        ring_buffer.copy(slots.pe.index(slot), rows + DIM, real, TILE)
    if x_pe is not None:
        rows = token_pointer(x_pe, batch, heads, tokens)
        ring_buffer.copy(slots.pe.index(slot), rows, real, TILE)


@gluon.jit
def _fetch(first: gl.tensor, job: Job, p: Params) -> tuple[gl.tensor, gl.tensor]:
    """A tile's entries and query bits. Nothing here uses them, so nothing waits for them."""
    columns = gl.arange(0, TILE, ring_buffer.ROWS)
    listed, query_bits = columns < job.slots - first, 0
    if p.query_bits is not None:
        query_bits = gl.load(p.query_bits + job.offset + first + columns, listed, 0)
    return gl.load(p.indices + job.offset + first + columns, listed, -1), query_bits


@gluon.jit
def load(
    work: Work,
    ring: ring_buffer.Ring,
    q: Operand,
    k: Operand,
    v: Operand,
    q_pe: Operand,
    k_pe: Operand,
    TAIL: gl.constexpr,
    V_IS_K: gl.constexpr,
) -> None:
    """Entries are fetched a tile ahead, or they would queue behind the copies."""
    slots, n = ring.data, 0
    for index in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job, _item = split_at(index, work)
        entries, query_bits = _fetch(0, job, work.params)
        queries, heads, real = gather.rows_at(
            gl.arange(0, TILE, ring_buffer.ROWS), job, work.params
        )
        ring_buffer.wait_for_room(ring, n)
        slot = ring_buffer.slot_of(ring, n)
        _copy_scored(slots, slot, q, q_pe, job.batch, heads, queries, real, TAIL)
        ring_buffer.publish(ring, n)
        for first in range(0, gl.maximum(job.slots, 1), TILE):
            keys, live = entries.to(gl.int32), (entries >= 0) & (entries < job.limit)
            masks = (
                gl.where(live, 0.0, float("-inf")) if work.params.query_bits is None else query_bits
            )
            entries, query_bits = _fetch(first + TILE, job, work.params)
            n = after(ring, n)
            slot = ring_buffer.slot_of(ring, n)
            ring_buffer.wait_for_room(ring, n)
            _copy_scored(slots, slot, k, k_pe, job.batch, job.kv_head, keys, live, TAIL)
            if not V_IS_K:
                rows = token_pointer(v, job.batch, job.kv_head, keys)
                ring_buffer.copy(slots.v.index(slot), rows, live, slots.v.shape[2])
            slots.masks.index(slot).store(masks)
            ring_buffer.publish(ring, n)
        n = after(ring, n)
    ring_buffer.drain()
