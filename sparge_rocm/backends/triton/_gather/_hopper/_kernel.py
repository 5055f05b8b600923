"""The kernel's entry, the role that gathers, and what the attending roles do around a stream."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._common import token_pointer
from sparge_rocm.backends.triton._gather import _copying, _walk
from sparge_rocm.backends.triton._gather._walk import GEOMETRY, Job, Stream
from sparge_rocm.backends.triton._hopper import _consume, _rings, _warpgroup
from sparge_rocm.backends.triton._hopper._consume import Mode
from sparge_rocm.backends.triton._hopper._feed import BLOCK, HALF
from sparge_rocm.backends.triton._hopper._rings import Ring
from sparge_rocm.backends.triton._plan import Operand

_WORDS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_HIDDEN = gl.constexpr(float("-inf"))


class Rings(NamedTuple):
    q: Any  # slot s has tiles 2s and 2s + 1, one for each attending warpgroup
    k: Any
    v: Any
    viewers: Any  # for each key of a masked tile: the first row that sees it + 2^16 * how many do


class Sizes(NamedTuple):
    run: gl.constexpr
    channels: gl.constexpr


class Steps(NamedTuple):
    listed: Any


class Row(NamedTuple):
    """The first three are as in `_consume.Row`."""

    job: Any
    q: Any
    received: Any
    scale: Any
    softcap: Any
    stream: Any  # its `Job`
    first: Any  # this warpgroup's first row in the tile
    viewers: Any


@gluon.jit(do_not_specialize=(*GEOMETRY, "jobs"))
def attend_groups(
    q: Operand,
    k: Operand,
    v: Operand,
    q_extra: Operand,
    k_extra: Operand,
    starts: gl.tensor,
    spans: gl.tensor,
    cuts: gl.tensor,
    records: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    groups: gl.tensor,
    queries: gl.tensor,
    tile_rows: gl.tensor,
    width: gl.tensor,
    diagonal: gl.tensor,
    starts_batch: gl.tensor,
    starts_group: gl.tensor,
    starts_head: gl.tensor,
    lse_batch: gl.tensor,
    lse_head: gl.tensor,
    lse_token: gl.tensor,
    jobs: gl.tensor,
    out: Operand,
    lse: gl.tensor,
    RUN: gl.constexpr,
    CHANNELS: gl.constexpr,
) -> None:
    p = Stream(
        *(starts, spans, cuts, records, seq_q, seq_k, kv_heads, group, groups, queries, tile_rows),
        *(width, diagonal, starts_batch, starts_group, starts_head),
    )
    DIM: gl.constexpr = 64 if CHANNELS <= 64 else 128
    SLOTS: gl.constexpr = 256 // DIM  # 64 KiB a ring; more gains nothing
    DTYPE: gl.constexpr = q.data.dtype.element_ty
    rings = Rings(
        _make_ring(2, 2, HALF, DIM, DTYPE),
        _make_ring(SLOTS, 1, BLOCK, DIM, DTYPE),
        _make_ring(SLOTS, 1, BLOCK, DIM, DTYPE),
        # A warpgroup masks a tile after it has released its keys, so this has one more slot.
        gl.allocate_shared_memory(gl.int32, [SLOTS + 1, BLOCK], _WORDS),
    )
    lses, scale = Operand(lse, lse_batch, lse_head, lse_token), scale * _softmax.LOG2_E
    gl.warp_specialize(
        [
            (_attend, (p, jobs, rings, scale, softcap, out, lses, 0, Sizes(RUN, CHANNELS))),
            (_attend, (p, jobs, rings, scale, softcap, out, lses, 1, Sizes(RUN, CHANNELS))),
            (_load, (p, jobs, rings, q, k, v, Sizes(RUN, CHANNELS))),
        ],
        [4, 4],
        [224, 56],
    )


@gluon.jit
def _make_ring(
    SLOTS: gl.constexpr,
    TILES: gl.constexpr,
    ROWS: gl.constexpr,
    DIM: gl.constexpr,
    DTYPE: gl.constexpr,
) -> Ring:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=4)
    tiles = gl.allocate_shared_memory(DTYPE, [SLOTS * TILES, 1, 1, ROWS, DIM], layout)
    return _copying.make_ring(tiles, SLOTS, 2)


@gluon.jit
def _job_index(n: gl.tensor) -> gl.tensor:
    """Streams come longest first, so turning back after each round evens out the programs."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return n * programs + gl.where(n & 1 == 0, program, programs - 1 - program)


@gluon.jit
def _tokens(x: Operand, job: Job, heads: gl.tensor, tokens: gl.tensor) -> gl.tensor:
    return x.data + _walk.offsets_of(x, job.batch, heads, tokens, 8)


@gluon.jit
def _q_tile(rings: Rings, n: gl.tensor, half: gl.tensor) -> gl.shared_memory_descriptor:
    return _rings.as_matrix(rings.q.data.index(2 * _rings.slot_of(rings.q, n) + half))


@gluon.jit
def _post_viewers(
    rings: Rings, n: gl.tensor, slot: gl.tensor, job: Job, p: Stream, S: Sizes
) -> None:
    columns = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    first, last = _walk.viewers(slot, columns, job, p, S.run)
    first, stop = _row_of(first, job, p), _row_of(gl.minimum(last, job.stop) + 1, job, p)
    _rings.wait_for_room(rings.k, n)
    rings.viewers.index(n % rings.viewers.shape[0]).store(first | gl.maximum(stop - first, 0) << 16)


@gluon.jit
def _row_of(queries: gl.tensor, job: Job, p: Stream) -> gl.tensor:
    """Each query's first row, held to the tile."""
    within = gl.minimum(gl.maximum(queries, job.first), job.stop) - job.first
    return gl.minimum(gl.maximum(within * p.group - job.top, 0), BLOCK)


@gluon.jit
def _gather(ring: Ring, n: gl.tensor, x: Operand, keys: gl.tensor, job: Job, S: Sizes) -> None:
    _rings.wait_for_room(ring, n)
    tile = _rings.as_matrix(ring.data.index(_rings.slot_of(ring, n)))
    _copying.copy(tile, _tokens(x, job, job.kv_head, keys), keys >= 0, S.channels)
    _copying.publish(ring, n)


@gluon.jit
def _load(
    p: Stream, jobs: gl.tensor, rings: Rings, q: Operand, k: Operand, v: Operand, S: Sizes
) -> None:
    """K runs one tile ahead of V, which is the order in which the warpgroups free them."""
    n, sent = gl.to_tensor(0), 0
    while _job_index(n) < jobs:
        job = _walk.job_at(_job_index(n), p, S.run)
        _rings.wait_for_room(rings.q, n)
        for half in range(2):
            rows = _walk.rows_at(half * HALF + gl.arange(0, HALF, _copying.ROWS), job, p)
            tokens = _tokens(q, job, rows.heads, rows.queries)
            _copying.copy(_q_tile(rings, n, half), tokens, rows.real, S.channels)
        _copying.publish(rings.q, n)
        steps, columns = gl.cdiv(job.slots, BLOCK), gl.arange(0, BLOCK, _copying.ROWS)
        previous = columns
        for i in range(steps + 1):
            keys, live = _walk.keys_at(i * BLOCK, columns, job, p, S.run)
            keys = gl.where(live, keys, -1)
            if i < steps:
                if p.records is not None and (i + 1) * BLOCK > job.full:
                    _post_viewers(rings, sent + i, i * BLOCK, job, p, S)
                _gather(rings.k, sent + i, k, keys, job, S)
            if i > 0:
                _gather(rings.v, sent + i - 1, v, previous, job, S)
            previous = keys
        n, sent = n + 1, sent + steps
    _copying.drain()


@gluon.jit
def _look_up(p: Stream, row: Row, i: gl.tensor) -> gl.tensor:
    return i * BLOCK


@gluon.jit
def _mask(
    p: Stream, row: Row, i: gl.tensor, slot: gl.tensor, scores: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    if row.softcap is not None:
        scores = _softmax.cap(scores, row.scale, row.softcap)[0]
    peak, job = _softmax.peak_of(scores), row.stream
    if slot + BLOCK > job.full:
        COLUMNS: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
        if p.records is None:
            seen = (gl.arange(0, BLOCK, COLUMNS) < job.slots - slot)[None, :]
        else:
            words = row.viewers.index((row.received + i) % row.viewers.shape[0]).load(COLUMNS)
            rows = row.first + gl.arange(0, HALF, peak.type.layout)
            past_first = rows[:, None] - (words & 0xFFFF)[None, :]
            seen = past_first.to(gl.uint32) < (words >> 16).to(gl.uint32)[None, :]
        scores = gl.where(seen, scores, _HIDDEN)
        peak = _softmax.peak_of(scores)
    return scores, row.scale, peak


@gluon.jit
def _attend(
    p: Stream,
    jobs: gl.tensor,
    rings: Rings,
    scale: gl.tensor,
    softcap: gl.tensor,
    out: Operand,
    lse: Operand,
    WHICH: gl.constexpr,
    S: Sizes,
) -> None:
    n, received = gl.to_tensor(0), 0
    if WHICH == 1:
        _warpgroup.pass_turn(WHICH)
    while _job_index(n) < jobs:
        job = _walk.job_at(_job_index(n), p, S.run)
        steps = Steps(gl.cdiv(job.slots, BLOCK))
        _rings.wait_for_item(rings.q, n)
        fence_async_shared()
        q = _q_tile(rings, n, WHICH)
        acc, top, total = _consume.walk(
            p,
            Row(steps, q, received, scale, softcap, job, WHICH * HALF, rings.viewers),
            rings.k,
            rings.v,
            Mode(WHICH, 0, 0, _look_up, _mask),
        )
        result, row_lse = _softmax.finish(acc, top, total, 0)
        q.store(result.to(q.dtype))  # Q's tile turns the result into whole rows
        rows = _walk.rows_at(WHICH * HALF + gl.arange(0, HALF, row_lse.type.layout), job, p)
        gl.store(token_pointer(lse, job.batch, rows.heads, rows.queries), row_lse, rows.real)
        rows = _walk.rows_at(WHICH * HALF + gl.arange(0, HALF, _copying.ROWS), job, p)
        tokens = _tokens(out, job, rows.heads, rows.queries)
        targets, inside = _copying.cells(tokens, rows.real, q.shape[1], S.channels)
        gl.thread_barrier()
        gl.store(targets, q.load(_copying.COPY), inside)
        _rings.release(rings.q, n)
        n, received = n + 1, received + steps.listed
