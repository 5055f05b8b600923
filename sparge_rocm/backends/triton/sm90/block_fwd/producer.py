"""The two producers: the scheduler, and the K and V loader."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sparge_rocm.backends.triton.common import lut_index, lut_row
from sparge_rocm.backends.triton.request import (
    Ragged,
    Request,
    longest_first,
    request_at,
    row_index,
)
from sparge_rocm.backends.triton.sm90 import ring_buffer
from sparge_rocm.backends.triton.sm90.common import BLOCK, HALF
from sparge_rocm.backends.triton.sm90.ring_buffer import Ring
from sparge_rocm.backends.triton.tiles import page_of

JOB_SLOTS = gl.constexpr(2)
_LONG_LIST = gl.constexpr(256)
"""Where rows are uneven, none is claimed behind one so long, which may outlast all the others."""

STRIP = gl.constexpr(64)
"""In shared memory a tile of 16-bit tokens is strips of so many channels, one after another."""


class Job(NamedTuple):
    """One row of blocks. A negative `row` means that none is left."""

    row: Any  # the `lut_row` of its list
    batch: Any
    head: Any
    block: Any
    unmasked: Any  # where the list's full tiles end,
    kept: Any  # its masked ones,
    listed: Any  # and its pooled ones


_FIELDS = gl.constexpr(len(Job._fields))


class Jobs(NamedTuple):
    """Slot s holds a `Job` in `fields`, and its Q in tiles 2s and 2s + 1 of the ring."""

    ring: Any
    fields: Any


@gluon.jit
def make_jobs(q: tma.tensor_descriptor) -> Jobs:
    fields = ring_buffer.allocate_words(JOB_SLOTS * _FIELDS)
    return Jobs(
        ring_buffer.make_ring(ring_buffer.allocate_tiles(q, 2 * JOB_SLOTS), JOB_SLOTS, 3), fields
    )


@gluon.jit
def _read(jobs: Jobs, n: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return ring_buffer.read_word(jobs.fields, ring_buffer.slot_of(jobs.ring, n) * _FIELDS + INDEX)


@gluon.jit
def get_job(jobs: Jobs, n: gl.tensor) -> Job:
    ring_buffer.wait_for_item(jobs.ring, n)
    return Job(
        _read(jobs, n, 0),
        _read(jobs, n, 1),
        _read(jobs, n, 2),
        _read(jobs, n, 3),
        _read(jobs, n, 4),
        _read(jobs, n, 5),
        _read(jobs, n, 6),
    )


@gluon.jit
def _post(jobs: Jobs, n: gl.tensor, job: Job) -> None:
    ring_buffer.write_words(jobs.fields, ring_buffer.slot_of(jobs.ring, n), job)


@gluon.jit
def schedule(
    jobs: Jobs,
    q: tma.tensor_descriptor,
    counts: gl.tensor,
    starts: gl.tensor,
    work_counter: gl.tensor,
    ragged: Ragged,
    rows: gl.tensor,
    lead: gl.tensor,
    seq_q: gl.tensor,
    heads: gl.tensor,
    lut_batch: gl.tensor,
    lut_head: gl.tensor,
) -> None:
    """Rows go out in the order of `longest_first`."""
    blocks_q, n, claim = gl.cdiv(seq_q, BLOCK), 0, gl.program_id(0)
    while claim < rows:
        batch, head, block = longest_first(ragged, claim, rows, heads, blocks_q, lead, 1)
        if ragged is None or block >= 0:
            request = request_at(ragged, batch, seq_q, 0)
            if ragged is None:
                index, item = lut_index(batch, head, block, lut_batch, lut_head), batch
            else:
                own_blocks = gl.cdiv(request.seq_q, BLOCK)
                index, item = row_index(ragged, batch, head, block, heads, own_blocks), 0
            row, row_counts = lut_row(index, starts), counts + 3 * index
            unmasked, kept, listed = (
                gl.load(row_counts),
                gl.load(row_counts + 1),
                gl.load(row_counts + 2),
            )
            _post(jobs, n, Job(row.to(gl.int32), batch, head, block, unmasked, kept, listed))
            slot = ring_buffer.slot_of(jobs.ring, n)
            filled = jobs.ring.filled.index(slot)
            mbarrier.expect(filled, 2 * q.block_type.nbytes)
            for half in gl.static_range(2):
                corner = [item, head, request.q_start + block * BLOCK + half * HALF, 0]
                tma.async_copy_global_to_shared(
                    q, corner, filled, jobs.ring.data.index(2 * slot + half)
                )
            n += 1
            ring_buffer.wait_for_room(jobs.ring, n)
            if lead is not None and listed >= _LONG_LIST:
                ring_buffer.wait_for_room(jobs.ring, n + 1)  # that is, until this job is done
        claim = gl.num_programs(0) + gl.atomic_add(work_counter, 1, sem="relaxed")
    _post(jobs, n, Job(-1, 0, 0, 0, 0, 0, 0))
    mbarrier.arrive(jobs.ring.filled.index(ring_buffer.slot_of(jobs.ring, n)))


@gluon.jit
def load(
    jobs: Jobs,
    keys: Ring,
    values: Ring,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    pooled_k: tma.tensor_descriptor,
    pooled_v: tma.tensor_descriptor,
    indices: gl.tensor,
    width: gl.tensor,
    group: gl.tensor,
    ragged: Ragged,
    PAGE: gl.constexpr,
) -> None:
    """K runs one tile ahead of V, which is the order in which the warpgroups free them."""
    n, sent = 0, 0
    job = get_job(jobs, n)
    while job.row >= 0:
        ring_buffer.release(jobs.ring, n)
        row_indices, head = indices + job.row.to(gl.int64) * width, job.head // group
        previous, request = 0, None if ragged is None else request_at(ragged, job.batch, 0, 0)
        for i in range(job.listed + 1):
            block = gl.load(row_indices + i, i < job.listed, 0)
            if i < job.listed:
                _put(keys, sent, i, k, pooled_k, job, head, block, request, PAGE)
            if i > 0:
                _put(values, sent, i - 1, v, pooled_v, job, head, previous, request, PAGE)
            previous = block
        n, sent = n + 1, sent + job.listed
        job = get_job(jobs, n)


@gluon.jit
def _put(
    ring: Ring,
    sent: gl.tensor,
    i: gl.tensor,
    tokens: tma.tensor_descriptor,
    pooled: tma.tensor_descriptor,
    job: Job,
    head: gl.tensor,
    block: gl.tensor,
    request: Request,
    PAGE: gl.constexpr,
) -> None:
    if pooled is None or i < job.kept:
        if request is None:
            ring_buffer.put_tile(ring, sent + i, tokens, job.batch, head, block)
        else:
            _put_pieces(ring, sent + i, tokens, request, head, block * BLOCK, PAGE)
    else:
        ring_buffer.put_tile(ring, sent + i, pooled, job.batch, head, block)


@gluon.jit
def _put_pieces(
    ring: Ring,
    n: gl.tensor,
    cache: tma.tensor_descriptor,
    request: Request,
    head: gl.tensor,
    first: gl.tensor,
    PAGE: gl.constexpr,
) -> None:
    """A tile of a ragged batch, in one copy for each strip of each piece that lies in one page.

    Rows that the request does not see arrive as anything.
    """
    PIECE: gl.constexpr = cache.block_shape[2]
    PIECES: gl.constexpr = BLOCK // PIECE
    BOXES: gl.constexpr = PIECES * ring.data.shape[4] // STRIP
    pages: gl.tuple = ()
    for piece in gl.static_range(PIECES):  # ahead of the wait, which hides these loads
        pages += (page_of(request, first + piece * PIECE, PAGE, False) if PAGE else 0,)
    ring_buffer.wait_for_room(ring, n)
    slot = ring_buffer.slot_of(ring, n)
    filled = ring.filled.index(slot)
    boxes = ring.data.index(slot)._reinterpret(
        cache.dtype, [BOXES, 1, 1, PIECE, STRIP], cache.layout
    )
    mbarrier.expect(filled, BOXES * cache.block_type.nbytes)
    for box in gl.static_range(BOXES):
        key = first + box % PIECES * PIECE
        if PAGE:
            token = 0 if PAGE == PIECE else (key.to(gl.uint32) % PAGE).to(gl.int32)
        else:
            token = request.k_start.to(gl.int32) + key
        corner = [pages[box % PIECES], head, token, box // PIECES * STRIP]
        tma.async_copy_global_to_shared(cache, corner, filled, boxes.index(box))
