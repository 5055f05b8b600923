"""Sparse load on Hopper: a persistent Gluon kernel for groups of more than 64 rows.

It is the block-sparse kernel with another producer. The copy engine cannot gather, so a whole
warpgroup copies rows into the rings, from which two others attend.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from sparge_rocm._core.options import TileConfig
from sparge_rocm._core.problem import GatherProblem
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import Operand, is_aligned, token_pointer
from sparge_rocm.backends.triton.gather import common as gather
from sparge_rocm.backends.triton.gather import split_kv
from sparge_rocm.backends.triton.gather.common import GEOMETRY, GatherRecorder, Job, Params
from sparge_rocm.backends.triton.sm90 import ring_buffer, warpgroup
from sparge_rocm.backends.triton.sm90.block_fwd import consumer
from sparge_rocm.backends.triton.sm90.block_fwd.consumer import Mode
from sparge_rocm.backends.triton.sm90.common import BLOCK, HALF
from sparge_rocm.backends.triton.sm90.ring_buffer import Ring

_WORDS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_HIDDEN = gl.constexpr(float("-inf"))


class Rings(NamedTuple):
    q: Any  # slot s has tiles 2s and 2s + 1, one for each attending warpgroup
    k: Any
    v: Any
    viewers: Any  # for each key of a masked tile: the first row that sees it + 2^16 * how many do


class Sizes(NamedTuple):
    run_length: gl.constexpr
    channels: gl.constexpr


class Steps(NamedTuple):
    listed: Any


class Row(NamedTuple):
    """The first three are as in `consumer.Row`."""

    job: Any
    q: Any
    received: Any
    scale: Any
    softcap: Any
    gathered: Any  # its `Job`
    first: Any  # this warpgroup's first row in the tile
    viewers: Any


def unsupported(problem: GatherProblem) -> str | None:
    if reason := gather.unsupported_or_fp8(problem):
        return reason
    index = problem.key_index
    if problem.options.tile != TileConfig() or problem.q_pe is not None:
        return "it chooses its own tile, and takes no q_pe"
    if (
        index.groups is None
        or index.query_bits is not None
        or index.group_size * problem.group <= 64
    ):
        return "it takes ranges, in groups of more than 64 rows"
    aligned = all(is_aligned(x, 8) for x in problem[:3])
    if not (aligned and problem.q.shape[3] == problem.v.shape[3] <= 128):
        return "it takes aligned heads of one size, up to 128"
    return None


def plan(problem: GatherProblem) -> Plan:
    return split_kv.plan(problem, TileConfig(128, 128, num_splits=1), _launch)


def _launch(
    recorder: GatherRecorder, tile: TileConfig, out: torch.Tensor, lse: torch.Tensor
) -> None:
    problem = recorder.problem
    jobs = gather.count_programs(problem, tile)
    recorder.launch(
        gather_fwd_sm90,
        min(jobs, recorder.device.processors),
        *gather.arguments(recorder, tile, lse),
        jobs,
        Operand.of(out),
        lse,
        RUN_LENGTH=problem.key_index.run_length,
        CHANNELS=problem.q.shape[3],
        num_warps=4,
        maxnreg=168,
    )


@gluon.jit(do_not_specialize=(*GEOMETRY, "jobs"))
def gather_fwd_sm90(
    q: Operand,
    k: Operand,
    v: Operand,
    q_pe: Operand,
    k_pe: Operand,
    indices: gl.tensor,
    groups: gl.tensor,
    query_bits: gl.tensor,
    box_ids: gl.tensor,
    boxes: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    num_groups: gl.tensor,
    group_size: gl.tensor,
    tile_rows: gl.tensor,
    width: gl.tensor,
    diagonal: gl.tensor,
    indices_batch: gl.tensor,
    indices_group: gl.tensor,
    indices_head: gl.tensor,
    lse_batch: gl.tensor,
    lse_head: gl.tensor,
    lse_token: gl.tensor,
    jobs: gl.tensor,
    out: Operand,
    lse: gl.tensor,
    RUN_LENGTH: gl.constexpr,
    CHANNELS: gl.constexpr,
) -> None:
    p = Params(
        *(indices, groups, query_bits, box_ids, boxes, seq_q, seq_k, kv_heads, group, num_groups),
        *(group_size, tile_rows, width, diagonal, indices_batch, indices_group, indices_head),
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
    lses, scale = Operand(lse, lse_batch, lse_head, lse_token), scale * softmax.LOG2_E
    gl.warp_specialize(
        [
            (_attend, (p, jobs, rings, scale, softcap, out, lses, 0, Sizes(RUN_LENGTH, CHANNELS))),
            (_attend, (p, jobs, rings, scale, softcap, out, lses, 1, Sizes(RUN_LENGTH, CHANNELS))),
            (_load, (p, jobs, rings, q, k, v, Sizes(RUN_LENGTH, CHANNELS))),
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
    return ring_buffer.make_gathered_ring(tiles, SLOTS, 2)


@gluon.jit
def _job_index(n: gl.tensor) -> gl.tensor:
    """Lists come longest first, so turning back after each round evens out the programs."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return n * programs + gl.where(n & 1 == 0, program, programs - 1 - program)


@gluon.jit
def _tokens(x: Operand, job: Job, heads: gl.tensor, tokens: gl.tensor) -> gl.tensor:
    return x.data + gather.offsets_of(x, job.batch, heads, tokens, 8)


@gluon.jit
def _q_tile(rings: Rings, n: gl.tensor, half: gl.tensor) -> gl.shared_memory_descriptor:
    return ring_buffer.as_matrix(rings.q.data.index(2 * ring_buffer.slot_of(rings.q, n) + half))


@gluon.jit
def _post_viewers(
    rings: Rings, n: gl.tensor, slot: gl.tensor, job: Job, p: Params, S: Sizes
) -> None:
    columns = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    first, last = gather.viewers(slot, columns, job, p, S.run_length)
    first, stop = _row_of(first, job, p), _row_of(gl.minimum(last, job.stop) + 1, job, p)
    ring_buffer.wait_for_room(rings.k, n)
    rings.viewers.index(n % rings.viewers.shape[0]).store(first | gl.maximum(stop - first, 0) << 16)


@gluon.jit
def _row_of(queries: gl.tensor, job: Job, p: Params) -> gl.tensor:
    """Each query's first row, held to the tile."""
    within = gl.minimum(gl.maximum(queries, job.first), job.stop) - job.first
    return gl.minimum(gl.maximum(within * p.group - job.top, 0), BLOCK)


@gluon.jit
def _load_keys(ring: Ring, n: gl.tensor, x: Operand, keys: gl.tensor, job: Job, S: Sizes) -> None:
    ring_buffer.wait_for_room(ring, n)
    tile = ring_buffer.as_matrix(ring.data.index(ring_buffer.slot_of(ring, n)))
    ring_buffer.copy(tile, _tokens(x, job, job.kv_head, keys), keys >= 0, S.channels)
    ring_buffer.publish(ring, n)


@gluon.jit
def _load(
    p: Params, jobs: gl.tensor, rings: Rings, q: Operand, k: Operand, v: Operand, S: Sizes
) -> None:
    """K runs one tile ahead of V, which is the order in which the warpgroups free them."""
    n, sent = gl.to_tensor(0), 0
    while _job_index(n) < jobs:
        job = gather.job_at(_job_index(n), p, S.run_length)
        ring_buffer.wait_for_room(rings.q, n)
        for half in range(2):
            rows = gather.rows_at(half * HALF + gl.arange(0, HALF, ring_buffer.ROWS), job, p)
            tokens = _tokens(q, job, rows.heads, rows.queries)
            ring_buffer.copy(_q_tile(rings, n, half), tokens, rows.real, S.channels)
        ring_buffer.publish(rings.q, n)
        steps, columns = gl.cdiv(job.slots, BLOCK), gl.arange(0, BLOCK, ring_buffer.ROWS)
        previous = columns
        for i in range(steps + 1):
            keys, live = gather.keys_at(i * BLOCK, columns, job, p, S.run_length)
            keys = gl.where(live, keys, -1)
            if i < steps:
                if p.boxes is not None and (i + 1) * BLOCK > job.full:
                    _post_viewers(rings, sent + i, i * BLOCK, job, p, S)
                _load_keys(rings.k, sent + i, k, keys, job, S)
            if i > 0:
                _load_keys(rings.v, sent + i - 1, v, previous, job, S)
            previous = keys
        n, sent = n + 1, sent + steps
    ring_buffer.drain()


@gluon.jit
def _look_up(p: Params, row: Row, i: gl.tensor) -> gl.tensor:
    return i * BLOCK


@gluon.jit
def _mask(
    p: Params, row: Row, i: gl.tensor, slot: gl.tensor, scores: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    if row.softcap is not None:
        scores = softmax.cap(gather.nan_if_infinite(scores), row.scale, row.softcap)[0]
    tile_max, job = softmax.max_of(scores, True), row.gathered
    if slot + BLOCK > job.full:
        COLUMNS: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
        if p.boxes is None:
            seen = (gl.arange(0, BLOCK, COLUMNS) < job.slots - slot)[None, :]
        else:
            words = row.viewers.index((row.received + i) % row.viewers.shape[0]).load(COLUMNS)
            rows = row.first + gl.arange(0, HALF, tile_max.type.layout)
            past_first = rows[:, None] - (words & 0xFFFF)[None, :]
            seen = past_first.to(gl.uint32) < (words >> 16).to(gl.uint32)[None, :]
        scores = gl.where(seen, gather.nan_if_infinite(scores), _HIDDEN)
        tile_max = softmax.max_of(scores)
    return scores, row.scale, tile_max


@gluon.jit
def _attend(
    p: Params,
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
        warpgroup.pass_turn(WHICH)
    while _job_index(n) < jobs:
        job = gather.job_at(_job_index(n), p, S.run_length)
        steps = Steps(gl.cdiv(job.slots, BLOCK))
        ring_buffer.wait_for_item(rings.q, n)
        fence_async_shared()
        q = _q_tile(rings, n, WHICH)
        acc, row_max, row_sum = consumer.walk(
            p,
            Row(steps, q, received, scale, softcap, job, WHICH * HALF, rings.viewers),
            rings.k,
            rings.v,
            Mode(WHICH, 0, 0, _look_up, _mask),
        )
        result, row_lse = gather.finish(acc, row_max, row_sum)
        q.store(result.to(q.dtype))  # Q's tile turns the result into whole rows
        rows = gather.rows_at(WHICH * HALF + gl.arange(0, HALF, row_lse.type.layout), job, p)
        gl.store(token_pointer(lse, job.batch, rows.heads, rows.queries), row_lse, rows.real)
        rows = gather.rows_at(WHICH * HALF + gl.arange(0, HALF, ring_buffer.ROWS), job, p)
        tokens = _tokens(out, job, rows.heads, rows.queries)
        targets, inside = ring_buffer.cells(tokens, rows.real, q.shape[1], S.channels)
        gl.thread_barrier()
        gl.store(targets, q.load(ring_buffer.COPY), inside)
        ring_buffer.release(rings.q, n)
        n, received = n + 1, received + steps.listed
