"""The producer, which claims columns and moves what they need into shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sparge_rocm.backends.triton.common import lut_index, lut_row, split_index
from sparge_rocm.backends.triton.sm90 import ring_buffer
from sparge_rocm.backends.triton.sm90.common import BLOCK


class Column(NamedTuple):
    """A tile of keys, which meets one split of the query heads in its group."""

    number: Any  # among this program's columns; negative when none is left
    start: Any  # its steps, likewise
    stop: Any
    batch: Any
    split: Any  # counted through all groups
    block: Any


class Step(NamedTuple):
    """The queries of a list's entry, or half of them."""

    flat: Any  # counted through all heads, each padded to whole tiles
    first: Any  # the first query
    mask_id: Any  # negative for a full entry


_COLUMN_FIELDS = gl.constexpr(len(Column._fields))
_STEP_FIELDS = gl.constexpr(len(Step._fields))


class Inbox(NamedTuple):
    """What the loader fills. Each ring also guards the members that follow it."""

    k: Any
    v: Any
    column: Any
    q: Any
    d_out: Any
    terms: Any  # a slot's shifts, then its deltas
    step: Any


class Source(NamedTuple):
    """The kernel's arguments of the same names."""

    q: Any
    k: Any
    v: Any
    d_out: Any
    shifts: Any
    deltas: Any
    indices: Any
    counts: Any
    mask_ids: Any
    starts: Any
    lut_batch: Any
    lut_head: Any
    width: Any
    seq_q: Any
    seq_k: Any
    heads: Any
    group: Any
    head_splits: Any


@gluon.jit
def make_inbox(source: Source) -> Inbox:
    QUERIES: gl.constexpr = source.q.block_shape[2]
    SLOTS: gl.constexpr = 3 if QUERIES < BLOCK else 2  # as many as fit
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Inbox(
        ring_buffer.make_ring(ring_buffer.allocate_tiles(source.k, 1), 1, 2),
        ring_buffer.make_ring(ring_buffer.allocate_tiles(source.v, 1), 1, 2),
        ring_buffer.allocate_words(_COLUMN_FIELDS),
        ring_buffer.make_ring(ring_buffer.allocate_tiles(source.q, SLOTS), SLOTS, 2),
        ring_buffer.allocate_tiles(source.d_out, SLOTS),
        gl.allocate_shared_memory(gl.float32, [2 * SLOTS, QUERIES], plain),
        ring_buffer.allocate_words(SLOTS * _STEP_FIELDS),
    )


@gluon.jit
def read_column(inbox: Inbox) -> Column:
    """Reading these words anew at each use saves the registers that would hold them."""
    return Column(
        ring_buffer.read_word(inbox.column, 0),
        ring_buffer.read_word(inbox.column, 1),
        ring_buffer.read_word(inbox.column, 2),
        ring_buffer.read_word(inbox.column, 3),
        ring_buffer.read_word(inbox.column, 4),
        ring_buffer.read_word(inbox.column, 5),
    )


@gluon.jit
def read_step(inbox: Inbox, slot: gl.tensor) -> Step:
    return Step(
        ring_buffer.read_word(inbox.step, slot * _STEP_FIELDS),
        ring_buffer.read_word(inbox.step, slot * _STEP_FIELDS + 1),
        ring_buffer.read_word(inbox.step, slot * _STEP_FIELDS + 2),
    )


@gluon.jit
def _announce(inbox: Inbox, n: gl.tensor, column: Column) -> None:
    ring_buffer.wait_for_room(inbox.v, n)
    ring_buffer.write_words(inbox.column, 0, column)


@gluon.jit
def _put_column(inbox: Inbox, s: Source, n: gl.tensor, column: Column) -> None:
    _announce(inbox, n, column)
    head = column.split // s.head_splits
    ring_buffer.put_tile(inbox.v, n, s.v, column.batch, head, column.block)
    ring_buffer.put_tile(inbox.k, n, s.k, column.batch, head, column.block)


@gluon.jit
def _put_step(
    inbox: Inbox, s: Source, n: gl.tensor, batch: gl.tensor, head: gl.tensor, step: Step
) -> None:
    QUERIES: gl.constexpr = s.q.block_shape[2]
    layout: gl.constexpr = gl.BlockedLayout([QUERIES // 32], [32], [1], [0])
    terms = step.flat.to(gl.int64) * QUERIES + gl.arange(0, QUERIES, layout)
    shifts, deltas = gl.load(s.shifts + terms), gl.load(s.deltas + terms)
    ring_buffer.wait_for_room(inbox.q, n)
    slot = ring_buffer.slot_of(inbox.q, n)
    inbox.terms.index(2 * slot).store(shifts)
    inbox.terms.index(2 * slot + 1).store(deltas)
    ring_buffer.write_words(inbox.step, slot, step)
    filled, corner = inbox.q.filled.index(slot), [batch, head, step.first, 0]
    mbarrier.expect(filled, 2 * s.q.block_type.nbytes)
    tma.async_copy_global_to_shared(s.q, corner, filled, inbox.q.data.index(slot))
    tma.async_copy_global_to_shared(s.d_out, corner, filled, inbox.d_out.index(slot))


@gluon.jit
def load(inbox: Inbox, s: Source, work_counter: gl.tensor, columns: gl.tensor) -> None:
    """Columns go out head by head, which keeps Q, dO and dQ in L2, and in the order of their keys.

    So under a causal mask the short ones come last. A column's first entry is sent ahead of its K
    and V, which have to wait for the last column to end.
    """
    QUERIES: gl.constexpr = s.q.block_shape[2]
    SPLIT: gl.constexpr = BLOCK // QUERIES
    members = s.group // s.head_splits
    n, sent, claim = 0, 0, gl.program_id(0)
    while claim < columns:
        batch, split, block = split_index(claim, s.heads // members, gl.cdiv(s.seq_k, BLOCK))
        stop = sent
        for head in range(split * members, (split + 1) * members):
            index = lut_index(batch, head, block, s.lut_batch, s.lut_head)
            stop += SPLIT * gl.load(s.counts + 3 * index + 1)
        column = Column(n, sent, stop, batch, split, block)
        for head in range(split * members, (split + 1) * members):
            index = lut_index(batch, head, block, s.lut_batch, s.lut_head)
            full, row = gl.load(s.counts + 3 * index), lut_row(index, s.starts)
            for i in range(SPLIT * gl.load(s.counts + 3 * index + 1)):
                at = row * s.width + i // SPLIT
                part = SPLIT * gl.load(s.indices + at) + i % SPLIT
                mask_id = gl.where(i // SPLIT < full, -1, 0)
                if s.mask_ids is not None:
                    mask_id = gl.load(s.mask_ids + at, i // SPLIT >= full, -1)
                flat = (batch * s.heads + head) * SPLIT * gl.cdiv(s.seq_q, BLOCK) + part
                _put_step(inbox, s, sent, batch, head, Step(flat, part * QUERIES, mask_id))
                sent += 1
                if sent == column.start + SPLIT:
                    _put_column(inbox, s, n, column)
        if sent == column.start:
            _put_column(inbox, s, n, column)
        n += 1
        claim = gl.num_programs(0) + gl.atomic_add(work_counter, 1, sem="relaxed")
    _announce(inbox, n, Column(-1, 0, 0, 0, 0, 0))
    mbarrier.arrive(inbox.v.filled.index(0))
