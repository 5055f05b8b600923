"""The loop-K backward kernel: a tile of rows keeps dQ on chip, and scatter-adds dK and dV.

Float additions depend on their order, so a deterministic call runs it twice. The first pass finds
the largest term that each key receives. The second adds the terms as integers, in units of 2^-30
of that one, rounded up to a power of two. An int64 holds 2^33 such terms.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.workspace import Buffer, carve
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import Operand, token_pointer
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.gather import common
from sparge_rocm.backends.triton.gather.common import GEOMETRY, GatherRecorder, Params, Shape
from sparge_rocm.backends.triton.gather.common import unsupported as unsupported
from sparge_rocm.backends.triton.gather.config import backward_config
from sparge_rocm.backends.triton.launch import Launches, Recorder

_FLOATS, _AMAX, _INTEGERS = map(tl.constexpr, range(3))
_NOTHING = tl.constexpr(float("-inf"))
_UNIT_BITS = tl.constexpr(29)  # a unit's exponent lies this far below that of the largest term
_NOT_FINITE = 255  # as an fp32 exponent


def plan(problem: GatherProblem) -> Plan:
    """The sums, and in a deterministic call their largest terms, are laid out as the gradients."""
    deterministic, buffers = problem.options.deterministic, {}
    for name, x in (("k", problem.k), ("v", problem.v), ("k_pe", problem.k_pe)):
        if x is not None:
            shape = tuple(problem.heads_first(x).shape)
            buffers[name] = Buffer(shape, torch.int64 if deterministic else torch.float32)
    names = list(buffers)
    if deterministic:
        buffers |= {f"{name}_amax": Buffer(buffers[name].shape[:3], torch.int32) for name in names}
    launches = Launches(device_for(problem.q), buffers, _describe, Recorder).plan

    def run(
        problem: GatherProblem, results: Sequence[torch.Tensor], workspace: torch.Tensor
    ) -> None:
        workspace[: launches.workspace_bytes].zero_()
        launches.run(problem, results, workspace)
        views = carve(workspace, buffers)
        for name, target in zip(names, (*results[1:3], *results[4:]), strict=True):
            if deterministic:
                torch.mul(views[name], _units(views[f"{name}_amax"])[..., None], out=target)
            else:
                target.copy_(views[name])

    return launches._replace(run=run)


def _describe(recorder: GatherRecorder) -> None:
    problem, device = recorder.problem, recorder.device
    assert problem.grads is not None
    out, lse, d_out, d_lse = (recorder.view(x, problem.heads_first) for x in problem.grads)
    tile, views = (
        backward_config(problem, device),
        list(map(problem.heads_first, recorder.buffers.values())),
    )
    count = 2 if problem.k_pe is None else 3
    sums, amaxes = views[:count], views[-count:]  # the latter are unused without a first pass
    for mode in (_AMAX, _INTEGERS) if problem.options.deterministic else (_FLOATS,):
        common.launch(
            recorder,
            tile,
            gather_bwd,
            common.count_programs(problem, tile),
            *common.arguments(recorder, tile, lse),
            *(Operand.of(out), Operand.of(d_out), lse, d_lse),
            tuple(Operand.of(problem.heads_first(x)) for x in recorder.results[::3]),
            tuple(map(Operand.of, sums)),
            tuple(amaxes),
            common.shape_of(problem, device, tile, out, d_out),
            mode.value,
        )


def _units(amaxes: torch.Tensor) -> torch.Tensor:
    exponents = amaxes >> 23
    units = ((exponents - _UNIT_BITS.value).clamp_(min=1) << 23).view(torch.float32)
    return units.masked_fill_(exponents == _NOT_FINITE, torch.nan)


@triton.jit(do_not_specialize=GEOMETRY)
def gather_bwd(
    q: Operand,
    k: Operand,
    v: Operand,
    q_pe: Operand,
    k_pe: Operand,
    indices: tl.tensor,
    groups: tl.tensor,
    query_bits: tl.tensor,
    box_ids: tl.tensor,
    boxes: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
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
    out: Operand,
    d_out: Operand,
    lse: tl.tensor,
    d_lse: tl.tensor,
    d_queries: tl.tuple,  # of q and q_extra
    sums: tl.tuple,  # of k, v and k_extra, as are `amaxes`
    amaxes: tl.tuple,
    S: Shape,
    MODE: tl.constexpr,
) -> None:
    p = Params(
        *(indices, groups, query_bits, box_ids, boxes, seq_q, seq_k, kv_heads, group, num_groups),
        *(group_size, tile_rows, width, diagonal, indices_batch, indices_group, indices_head),
    )
    job = common.job_at(tl.program_id(0), p, S.run_length)
    rows = common.rows_at(tl.arange(0, S.tile_m), job, p)
    batch, heads, positions = job.batch, rows.heads, rows.queries
    log2_scale = scale * softmax.LOG2_E
    where = token_pointer(Operand(0, lse_batch, lse_head, lse_token), batch, heads, positions)
    shift = tl.load(lse + where, rows.real, _NOTHING)
    active = shift != _NOTHING  # an empty row passes nothing on, whatever arrives for it
    shift = tl.where(active, -softmax.LOG2_E * shift, _NOTHING)[:, None]
    q_parts = common.load_scored(q, q_pe, batch, heads, positions, active, S)
    d_out_parts = common.load_parts(d_out, batch, heads, positions, active, S.v_parts)
    out_parts = common.load_parts(out, batch, heads, positions, active, S.v_parts)
    delta = -tl.load(d_lse + where, active, 0)
    for i in tl.static_range(len(out_parts)):
        delta += tl.sum(out_parts[i].to(tl.float32) * d_out_parts[i].to(tl.float32), 1)
    acc: tl.tuple = ()
    for i in tl.static_range(len(q_parts)):
        acc += (tl.zeros(q_parts[i].shape, tl.float32),)

    for slot in range(0, job.slots, S.tile_n):
        keys, live = common.keys_at(slot, tl.arange(0, S.tile_n), job, p, S.run_length)
        k_parts = common.load_scored(k, k_pe, batch, job.kv_head, keys, live, S)
        if S.v_is_k:
            v_parts = k_parts
        else:
            v_parts = common.load_parts(v, batch, job.kv_head, keys, live, S.v_parts)
        scores, d_weights = common.products(q_parts, k_parts), common.products(d_out_parts, v_parts)
        if softcap is not None:
            scores, slopes = softmax.cap(scores, log2_scale, softcap)
        # `exp_scores` absorbs a NaN, which dV must show. Such a row's `delta` is NaN too.
        weights = softmax.exp_scores(scores, log2_scale, shift) + (delta * 0.0)[:, None]
        d_scores = softmax.score_gradients(weights, d_weights, delta[:, None])
        if softcap is not None:
            d_scores *= slopes
        cells = (weights, d_scores)
        weights, d_scores = common.apply_mask(
            cells, 0.0, slot, live, positions, job, p, S.run_length
        )
        weights, d_scores = weights.to(q_parts[0].dtype), d_scores.to(q_parts[0].dtype)
        if MODE != _AMAX:
            added: tl.tuple = ()
            for i in tl.static_range(len(acc)):
                added += (tl.dot(d_scores, k_parts[i], acc[i]),)
            acc = added
        to = (job, keys, live)
        _scatter(to, sums[1], amaxes[1], weights, d_out_parts, 1.0, 0, S.v_parts, MODE)
        _scatter(to, sums[0], amaxes[0], d_scores, q_parts, scale, 0, S.k_parts, MODE)
        if k_pe is not None:
            FIRST: tl.constexpr = len(S.k_parts)
            _scatter(to, sums[2], amaxes[2], d_scores, q_parts, scale, FIRST, S.pe_parts, MODE)

    if MODE != _AMAX:
        results: tl.tuple = ()
        for i in tl.static_range(len(acc)):
            results += (tl.where(active[:, None], acc[i] * scale, 0.0),)
        common.store_parts(d_queries[0], batch, rows, results, 0, S.k_parts)
        if q_pe is not None:
            common.store_parts(d_queries[1], batch, rows, results, len(S.k_parts), S.pe_parts)


@triton.jit
def _scatter(
    to: tl.tuple,
    sums: Operand,
    amaxes: tl.tensor,
    cells: tl.tensor,
    parts: tl.tuple,
    factor: tl.tensor,
    FIRST: tl.constexpr,
    PARTS: tl.tuple,
    MODE: tl.constexpr,
) -> None:
    """Add factor * cells.T @ parts[FIRST:] to the sums of the live keys."""
    job, keys, live = to
    CHANNELS: tl.constexpr = PARTS[len(PARTS) - 1].stop
    offsets = common.offsets_of(sums, job.batch, job.kv_head, keys, PARTS[0].step)
    if MODE == _INTEGERS:
        exponents = tl.load(amaxes + offsets // CHANNELS, live, 0) >> 23
        inverse = ((254 - tl.maximum(exponents - _UNIT_BITS, 1)) << 23).to(tl.float32, bitcast=True)
    for i in tl.static_range(len(PARTS)):
        terms = tl.dot(cells.T, parts[FIRST + i]) * factor
        if MODE == _AMAX:  # as integers, magnitudes keep their order and NaN is the largest
            amax = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
            tl.atomic_max(amaxes + offsets // CHANNELS, amax, live, sem="relaxed")
        else:
            if MODE == _INTEGERS:
                terms = (terms * inverse[:, None]).to(tl.int32).to(tl.int64)
            pointers, inside = common.part_of(sums.data + offsets, live, PARTS[i])
            tl.atomic_add(pointers, terms, inside, sem="relaxed")
