"""The role that gathers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparge_rocm.backends.triton._common import token_pointer
from sparge_rocm.backends.triton._gather import _copying, _walk
from sparge_rocm.backends.triton._gather._hopper_lists._layout import (
    TILE,
    Slots,
    Work,
    after,
    share_at,
)
from sparge_rocm.backends.triton._gather._walk import Job, Stream
from sparge_rocm.backends.triton._hopper import _rings
from sparge_rocm.backends.triton._plan import Operand


@gluon.jit
def _copy_scored(
    slots: Slots,
    slot: gl.tensor,
    x: Operand,
    x_extra: Operand,
    batch: gl.tensor,
    heads: gl.tensor,
    tokens: gl.tensor,
    real: gl.tensor,
    TAIL: gl.constexpr,
) -> None:
    """Rows of Q or of K. With TAIL, their extra channels follow the others in memory."""
    DIM: gl.constexpr = slots.k.shape[2]
    rows = token_pointer(x, batch, heads, tokens)
    _copying.copy(slots.k.index(slot), rows, real, DIM)
    if TAIL:
        _copying.copy(slots.extra.index(slot), rows + DIM, real, TILE)
    if x_extra is not None:
        rows = token_pointer(x_extra, batch, heads, tokens)
        _copying.copy(slots.extra.index(slot), rows, real, TILE)


@gluon.jit
def _fetch(first: gl.tensor, job: Job, p: Stream) -> tuple[gl.tensor, gl.tensor]:
    """A tile's entries and cuts. Nothing here uses them, so nothing waits for them."""
    columns = gl.arange(0, TILE, _copying.ROWS)
    listed, cuts = columns < job.slots - first, 0
    if p.cuts is not None:
        cuts = gl.load(p.cuts + job.offset + first + columns, listed, 0)
    return gl.load(p.starts + job.offset + first + columns, listed, -1), cuts


@gluon.jit
def load(
    work: Work,
    ring: _rings.Ring,
    q: Operand,
    k: Operand,
    v: Operand,
    q_extra: Operand,
    k_extra: Operand,
    TAIL: gl.constexpr,
    V_IS_K: gl.constexpr,
) -> None:
    """Entries are fetched a tile ahead, or they would queue behind the copies."""
    slots, n = ring.data, 0
    for index in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job, _item = share_at(index, work)
        entries, cuts = _fetch(0, job, work.stream)
        queries, heads, real = _walk.rows_at(gl.arange(0, TILE, _copying.ROWS), job, work.stream)
        _rings.wait_for_room(ring, n)
        slot = _rings.slot_of(ring, n)
        _copy_scored(slots, slot, q, q_extra, job.batch, heads, queries, real, TAIL)
        _copying.publish(ring, n)
        for first in range(0, gl.maximum(job.slots, 1), TILE):
            keys, live = entries.to(gl.int32), (entries >= 0) & (entries < job.limit)
            masks = gl.where(live, 0.0, float("-inf")) if work.stream.cuts is None else cuts
            entries, cuts = _fetch(first + TILE, job, work.stream)
            n = after(ring, n)
            slot = _rings.slot_of(ring, n)
            _rings.wait_for_room(ring, n)
            _copy_scored(slots, slot, k, k_extra, job.batch, job.kv_head, keys, live, TAIL)
            if not V_IS_K:
                rows = token_pointer(v, job.batch, job.kv_head, keys)
                _copying.copy(slots.v.index(slot), rows, live, slots.v.shape[2])
            slots.masks.index(slot).store(masks)
            _copying.publish(ring, n)
        n = after(ring, n)
    _copying.drain()
