"""The backward pass for wide heads, in stages whose accumulators fit on chip.

One kernel that held Q, dO and dQ at 576 channels would have room for 16 or 32 rows, and each tile
of rows adds to every key of its list. Here a tile has up to 128. P and dS go through a scratch of
bounded size, for a *round* of jobs at a time, so that the gradients can be cut along the channels:

1. `gather_bwd_jobs` writes down each job's rows and keys.
2. `gather_bwd_cells` takes a job's rows and a tile of its keys, and writes P and dS.
3. `gather_bwd_part` takes a job's rows and some channels: of dV, or of dQ and dK.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.common import Operand
from sparge_rocm.backends.triton.device import Device, device_for
from sparge_rocm.backends.triton.gather import cache, cells, common, key_sums
from sparge_rocm.backends.triton.gather.common import (
    GEOMETRY,
    GatherRecorder,
    Params,
    Part,
    Rows,
    Shape,
    load_channels,
)
from sparge_rocm.backends.triton.gather.config import Stages, backward_config, staged_config
from sparge_rocm.backends.triton.gather.key_sums import AMAX

MAX_SCRATCH = 2**30
"""The bytes of P and dS. On an H200 the latent form takes 2% longer with half as many."""

_WIDTH = 128  # channels of a part: on an H200 more push the sums out of the cache
_SLOTS = tl.constexpr(128)  # a list is padded to a multiple of this, and so of any tile
_STRIP = tl.constexpr(64)  # slots whose cells lie together, as the last stage reads them
_ROWS = tl.constexpr(16)  # of a program of the first stage


class Scratch(NamedTuple):
    """Each has an item for every job of a round."""

    places: Any  # int32 [2]: the batch item and the KV head
    rows: Any  # int32 [2, rows]: queries, or -1 for padding, and heads
    terms: Any  # fp32 [2, rows]: shifts and deltas
    keys: Any  # int32 [slots], or -1 where none is live
    weights: Any  # [slots / _STRIP, rows, _STRIP]
    d_scores: Any


def unsupported(problem: GatherProblem) -> str | None:
    if reason := common.unsupported(problem):
        return reason
    device = device_for(problem.q)
    if problem.key_index.groups is not None:
        return "it takes lists of one length"
    if not _pays(problem, device):
        return "it takes heads that are too wide for the tiles of a single kernel"
    if _job_bytes(problem, staged_config(problem, device)) > MAX_SCRATCH:
        return f"the cells of one list take more than {MAX_SCRATCH} bytes"
    return None


def plan(problem: GatherProblem) -> Plan:
    stages = staged_config(problem, device_for(problem.q))
    count = common.count_programs(problem, stages.cells)
    jobs = cdiv(count, cdiv(count, MAX_SCRATCH // _job_bytes(problem, stages)))  # even rounds
    rows, slots = common.padded_rows(stages.cells.tile_m), _slots(problem)
    scratch = Scratch(
        Buffer((jobs, 2), torch.int32),
        Buffer((jobs, 2, rows), torch.int32),
        Buffer((jobs, 2, rows), torch.float32),
        Buffer((jobs, slots), torch.int32),
        *[Buffer((jobs, slots // _STRIP.value, rows, _STRIP.value), problem.q.dtype)] * 2,
    )
    return key_sums.plan(problem, functools.partial(_launch_pass, stages=stages), scratch._asdict())


def _pays(problem: GatherProblem, device: Device) -> bool:
    rows = problem.key_index.group_size * problem.group
    return problem.widest > (256 if rows <= backward_config(problem, device).tile_m else 128)


def _slots(problem: GatherProblem) -> int:
    return cdiv(problem.index_shape[3] * problem.key_index.run_length, _SLOTS.value) * _SLOTS.value


def _job_bytes(problem: GatherProblem, stages: Stages) -> int:
    return 2 * common.padded_rows(stages.cells.tile_m) * _slots(problem) * problem.q.itemsize


def _launch_pass(
    recorder: GatherRecorder, targets: key_sums.Targets, mode: int, stages: Stages
) -> None:
    problem, device = recorder.problem, recorder.device
    assert problem.grads is not None
    out, lse, d_out, d_lse = (recorder.view(x, problem.heads_first) for x in problem.grads)
    scratch = Scratch(*(recorder.buffers[name] for name in Scratch._fields))
    shape = common.shape_of(problem, device, stages.cells, out, d_out)
    arguments = common.arguments(recorder, stages.cells, lse)
    q, k, _, q_pe, k_pe = operands = arguments[:5]
    scale, softcap = problem.options.scale, problem.options.softcap or None
    d_queries = [Operand.of(problem.heads_first(x)) for x in recorder.results[::3]]
    gradients = [
        (problem.v, stages.values, Operand.of(d_out), scratch.weights, None, None, targets[1], 1.0),
        (problem.k, stages.keys, q, scratch.d_scores, k, d_queries[0], targets[0], scale),
    ]
    if problem.k_pe is not None:
        positional = (q_pe, scratch.d_scores, k_pe, d_queries[1], targets[2], scale)
        gradients.append((problem.k_pe, stages.keys, *positional))
    step, rows = shape.k_parts[0].step.value, shape.tile_m.value
    scored = common.stepped_parts(problem, step, stages.depth)
    count, (most, slots) = common.count_programs(problem, stages.cells), scratch.keys.shape
    tables = tuple(scratch), slots // _SLOTS.value
    for first in range(0, count, most):
        jobs = min(most, count - first)
        recorder.launch(
            gather_bwd_jobs,
            jobs * rows // _ROWS.value,
            *(*tables, problem.key_index.indices, *arguments[-len(GEOMETRY) :], first),
            *(Operand.of(out), Operand.of(d_out), lse, d_lse, shape),
        )
        common.launch(
            recorder,
            stages.cells,
            gather_bwd_cells,
            jobs * slots // stages.cells.tile_n,
            *(*tables, *operands, Operand.of(d_out), scale, softcap, shape, scored),
        )
        for x, tile, *values in gradients:
            for part in _parts(x.shape[3], step):
                common.launch(
                    recorder,
                    tile,
                    gather_bwd_part,
                    jobs * cdiv(part.stop.value - part.start.value, part.width.value),
                    *(*tables, *values, part, x.shape[3], rows, tile.tile_n, mode, device.is_amd),
                )


def _parts(channels: int, step: int) -> Iterator[Part]:
    """One launch takes all the parts of full width, and another any narrower rest."""
    whole = channels - channels % _WIDTH
    if whole:
        yield common.part(0, whole, step, _WIDTH)
    if whole < channels:
        yield common.part(whole, channels, step)


@triton.jit(do_not_specialize=(*GEOMETRY, "blocks", "first"))
def gather_bwd_jobs(
    tables: tl.tuple,
    blocks: tl.tensor,
    indices: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    num_groups: tl.tensor,
    group_size: tl.tensor,
    tile_rows: tl.tensor,
    width: tl.tensor,
    diagonal: tl.tensor,
    indices_batch: tl.tensor,
    indices_group: tl.tensor,
    indices_head: tl.tensor,
    lse_batch: tl.tensor,
    lse_head: tl.tensor,
    lse_token: tl.tensor,
    first: tl.tensor,
    out: Operand,
    d_out: Operand,
    lse: tl.tensor,
    d_lse: tl.tensor,
    S: Shape,
) -> None:
    p = Params(
        *(indices, None, None, None, None, seq_q, seq_k, kv_heads, group, num_groups),
        *(group_size, tile_rows, width, diagonal, indices_batch, indices_group, indices_head),
    )
    SHARES: tl.constexpr = S.tile_m // _ROWS
    scratch, n, share = Scratch(*tables), tl.program_id(0) // SHARES, tl.program_id(0) % SHARES
    job, within = common.job_at(first + n, p, S.run_length), share * _ROWS + tl.arange(0, _ROWS)
    rows, lses = common.rows_at(within, job, p), Operand(lse, lse_batch, lse_head, lse_token)
    _, shift, delta = cells.row_terms(out, d_out, lses, d_lse, job.batch, rows, S)
    if share == 0:
        tl.store(scratch.places + 2 * n, job.batch)
        tl.store(scratch.places + 2 * n + 1, job.kv_head)
    within += 2 * n * S.tile_m
    tl.store(scratch.rows + within, tl.where(rows.real, rows.queries, -1))
    tl.store(scratch.rows + within + S.tile_m, rows.heads)
    tl.store(scratch.terms + within, shift)
    tl.store(scratch.terms + within + S.tile_m, delta)
    columns = tl.arange(0, _SLOTS)
    for block in range(share, blocks, SHARES):
        keys, live = common.keys_at(block * _SLOTS, columns, job, p, S.run_length)
        tl.store(scratch.keys + (n * blocks + block) * _SLOTS + columns, tl.where(live, keys, -1))


@triton.jit
def _job_at(
    scratch: Scratch, n: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, Rows]:
    """The batch item, the KV head and the rows of a round's job n."""
    within = 2 * n * ROWS + tl.arange(0, ROWS)
    queries, heads = tl.load(scratch.rows + within), tl.load(scratch.rows + within + ROWS)
    place = scratch.places + 2 * n
    return tl.load(place), tl.load(place + 1), Rows(queries, heads, queries >= 0)


@triton.jit
def _cell_offsets(first: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Of a tile's [rows, keys] cells. Its `first` slot counts those of all jobs before it."""
    slots = first + tl.arange(0, KEYS)[None, :]
    return slots // _STRIP * (ROWS * _STRIP) + tl.arange(0, ROWS)[:, None] * _STRIP + slots % _STRIP


@triton.jit(do_not_specialize=("blocks",))
def gather_bwd_cells(
    tables: tl.tuple,
    blocks: tl.tensor,
    q: Operand,
    k: Operand,
    v: Operand,
    q_pe: Operand,
    k_pe: Operand,
    d_out: Operand,
    scale: tl.tensor,
    softcap: tl.tensor,
    S: Shape,
    PARTS: tl.tuple,  # all the channels of k, v and k_pe, and how many of them a step takes
) -> None:
    scratch, slot = Scratch(*tables), tl.program_id(0) * S.tile_n
    n = slot // (blocks * _SLOTS)
    batch, kv_head, rows = _job_at(scratch, n, S.tile_m)
    keys = tl.load(scratch.keys + slot + tl.arange(0, S.tile_n))
    terms = scratch.terms + 2 * n * S.tile_m + tl.arange(0, S.tile_m)
    shift, delta = tl.load(terms), tl.load(terms + S.tile_m)
    own, listed = (batch, rows.heads, rows.queries, rows.real), (batch, kv_head, keys, keys >= 0)
    scores = tl.zeros([S.tile_m, S.tile_n], tl.float32)
    d_weights = tl.zeros([S.tile_m, S.tile_n], tl.float32)
    ROLLED: tl.constexpr = len(S.stepped) > 0
    if S.v_is_k and not ROLLED:  # one load serves both products, the second of which ends in zeros
        for first in range(0, PARTS[0].stop, PARTS[0].width):
            latent = load_channels(k, listed, first, PARTS[0], 1)
            scores = tl.dot(load_channels(q, own, first, PARTS[0], 0), latent, scores)
            d_weights = tl.dot(load_channels(d_out, own, first, PARTS[1], 0), latent, d_weights)
    else:
        scores = cache.multiply(scores, q, own, k, listed, PARTS[0], ROLLED=ROLLED)
        d_weights = cache.multiply(d_weights, d_out, own, v, listed, PARTS[1], ROLLED=ROLLED)
    if k_pe is not None:
        scores = cache.multiply(scores, q_pe, own, k_pe, listed, PARTS[2], ROLLED=ROLLED)
    weights, d_scores = cells.weigh(scores, d_weights, shift, delta, scale, softcap)
    offsets = _cell_offsets(slot, S.tile_m, S.tile_n)
    tl.store(scratch.weights + offsets, weights)  # only the terms of live keys are added to dV
    tl.store(scratch.d_scores + offsets, tl.where((keys >= 0)[None, :], d_scores, 0.0))


@triton.jit(do_not_specialize=("blocks",))
def gather_bwd_part(
    tables: tl.tuple,
    blocks: tl.tensor,
    x: Operand,  # d_out, q or q_pe
    tiles: tl.tensor,  # P or dS
    k: Operand,  # None for dV, as is `d_x`
    d_x: Operand,
    target: tl.tuple,
    factor: tl.tensor,
    PART: Part,  # the launch's channels, and how many of them a program takes
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MODE: tl.constexpr,
    ON_AMD: tl.constexpr,
) -> None:
    """Channels come outermost, so that the sums to which programs add together fit in the cache."""
    scratch, steps = Scratch(*tables), blocks * (_SLOTS // KEYS)
    jobs = tl.num_programs(0) // tl.cdiv(PART.stop - PART.start, PART.width)
    n, first = tl.program_id(0) % jobs, PART.start + tl.program_id(0) // jobs * PART.width
    batch, kv_head, rows = _job_at(scratch, n, ROWS)
    own = (batch, rows.heads, rows.queries, rows.real)
    x_columns = load_channels(x, own, first, PART, 1)
    acc = tl.zeros([ROWS, PART.width], tl.float32)
    OWNS_ROWS: tl.constexpr = k is not None and MODE != AMAX
    tl.assume(steps > 0)  # a path around the loop would make ptxas serialise its products
    for step in range(steps):
        slot = (n * steps + step) * KEYS
        keys = tl.load(scratch.keys + slot + tl.arange(0, KEYS))
        listed = (batch, kv_head, keys, keys >= 0)
        tile = tl.load(tiles + _cell_offsets(slot, ROWS, KEYS))
        terms = tl.dot(x_columns, tile) * factor
        if OWNS_ROWS:  # on Hopper this product runs beside the atomics
            acc = tl.dot(tile, load_channels(k, listed, first, PART, 0), acc)
        key_sums.scatter_add(target, listed, terms, first, PART, CHANNELS, MODE, ON_AMD)
    if OWNS_ROWS:
        pointers, inside = common.addresses(d_x, own, first, PART, 0)
        tl.store(pointers, acc * factor, inside)
