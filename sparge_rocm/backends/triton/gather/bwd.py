"""The loop-K backward kernel: a tile of rows keeps dQ on chip, and scatter-adds dK and dV."""

from typing import NamedTuple

import triton
import triton.language as tl

from sparge_rocm._core.problem import GatherProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton.common import Operand, program_index
from sparge_rocm.backends.triton.gather import cache, cells, common, key_sums
from sparge_rocm.backends.triton.gather.common import GEOMETRY, GatherRecorder, Params, Shape
from sparge_rocm.backends.triton.gather.common import unsupported as unsupported
from sparge_rocm.backends.triton.gather.config import backward_config
from sparge_rocm.backends.triton.gather.key_sums import AMAX

_RADEON_CHANNELS = 256  # whose gradients one launch has room for


class Share(NamedTuple):
    """A launch works out the gradients of every `step`-th part, from the `first`."""

    first: tl.constexpr
    step: tl.constexpr


def plan(problem: GatherProblem) -> Plan:
    return key_sums.plan(problem, _launch_pass)


def _launch_pass(recorder: GatherRecorder, targets: key_sums.Targets, mode: int) -> None:
    problem, device = recorder.problem, recorder.device
    assert problem.grads is not None
    out, lse, d_out, d_lse = (recorder.view(x, problem.heads_first) for x in problem.grads)
    tile = backward_config(problem, device)
    shares = cdiv(problem.widest, _RADEON_CHANNELS) if device.is_radeon else 1
    for share in range(shares):
        common.launch(
            recorder,
            tile,
            gather_bwd,
            common.count_programs(problem, tile),
            *common.arguments(recorder, tile, lse),
            *(Operand.of(out), Operand.of(d_out), lse, d_lse),
            tuple(Operand.of(problem.heads_first(x)) for x in recorder.results[::3]),
            targets,
            common.shape_of(problem, device, tile, out, d_out),
            Share(tl.constexpr(share), tl.constexpr(shares)),
            mode,
            device.is_amd,
            folds=True,
        )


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
    d_queries: tl.tuple,  # of q and q_pe
    targets: tl.tuple,  # of k, v and k_pe
    S: Shape,
    SHARE: Share,
    MODE: tl.constexpr,
    ON_AMD: tl.constexpr,
) -> None:
    p = Params(
        *(indices, groups, query_bits, box_ids, boxes, seq_q, seq_k, kv_heads, group, num_groups),
        *(group_size, tile_rows, width, diagonal, indices_batch, indices_group, indices_head),
    )
    job = common.job_at(program_index(), p, S.run_length)
    rows = common.rows_at(tl.arange(0, S.tile_m), job, p)
    batch, lses = job.batch, Operand(lse, lse_batch, lse_head, lse_token)
    active, shift, delta = cells.row_terms(out, d_out, lses, d_lse, batch, rows, S)
    own = (batch, rows.heads, rows.queries, active)
    q_parts = common.load_scored(q, q_pe, *own, S)
    d_out_parts = common.load_parts(d_out, *own, S.v_parts)
    q_columns = _columns(q, own, S.k_parts, ON_AMD)
    d_out_columns = _columns(d_out, own, S.v_parts, ON_AMD)
    if q_pe is not None:
        q_pe_columns = _columns(q_pe, own, S.pe_parts, ON_AMD)
    acc: tl.tuple = ()
    for i in tl.static_range(len(q_parts)):
        acc += (tl.zeros(q_parts[i].shape, tl.float32),)

    for slot in range(0, job.slots, S.tile_n):
        keys, live = common.keys_at(slot, tl.arange(0, S.tile_n), job, p, S.run_length)
        listed = (batch, job.kv_head, keys, live)
        k_columns = _columns(k, listed, S.k_parts, ON_AMD)
        if k_pe is not None:
            k_columns += _columns(k_pe, listed, S.pe_parts, ON_AMD)
        v_columns = k_columns if S.v_is_k else _columns(v, listed, S.v_parts, ON_AMD)
        k_parts = common.load_scored(k, k_pe, *listed, S)
        if len(S.stepped) == 0:
            scores, d_weights = _product(q_parts, k_columns), _product(d_out_parts, v_columns)
        else:  # the compiler drops the loads that this leaves unused
            scores = cache.stepped_scores(q, q_pe, own, k, k_pe, listed, S)
            d_weights = cache.multiply(tl.zeros_like(scores), d_out, own, v, listed, S.stepped[1])
        tiles = cells.weigh(scores, d_weights, shift, delta, scale, softcap)
        weights, d_scores = common.apply_mask(
            tiles, 0.0, slot, live, rows.queries, job, p, S.run_length, ON_AMD
        )
        weights, d_scores = weights.to(q_parts[0].dtype), d_scores.to(q_parts[0].dtype)
        if MODE != AMAX:
            added: tl.tuple = ()
            for i in tl.static_range(len(acc)):  # the compiler drops the parts of other shares
                added += (tl.dot(d_scores, k_parts[i], acc[i]),)
            acc = added
        _scatter(targets[1], listed, d_out_columns, weights, 1.0, S.v_parts, SHARE, MODE, ON_AMD)
        _scatter(targets[0], listed, q_columns, d_scores, scale, S.k_parts, SHARE, MODE, ON_AMD)
        if k_pe is not None:
            _scatter(
                targets[2], listed, q_pe_columns, d_scores, scale, S.pe_parts, SHARE, MODE, ON_AMD
            )

    if MODE != AMAX:
        results: tl.tuple = ()
        for i in tl.static_range(len(acc)):
            results += (tl.where(active[:, None], acc[i] * scale, 0.0),)
        for i in tl.static_range(SHARE.first, len(S.k_parts), SHARE.step):
            common.store_parts(d_queries[0], batch, rows, results, i, (S.k_parts[i],))
        for i in tl.static_range(SHARE.first, len(S.pe_parts), SHARE.step):
            common.store_parts(
                d_queries[1], batch, rows, results, len(S.k_parts) + i, (S.pe_parts[i],)
            )


@triton.jit
def _columns(x: Operand, tokens: tl.tuple, PARTS: tl.tuple, ON_AMD: tl.constexpr) -> tl.tuple:
    """`load_parts`, with a column for each token.

    On AMD a tile that Triton transposes has no swizzle in LDS, so this is a load of its own.
    Elsewhere it is the load of the rows again, and the compiler keeps one of the two.
    """
    parts: tl.tuple = ()
    for i in tl.static_range(len(PARTS)):
        if ON_AMD:
            parts += (common.load_channels(x, tokens, PARTS[i].start, PARTS[i], 1),)
        else:
            parts += (common.load_parts(x, *tokens, (PARTS[i],))[0].T,)
    return parts


@triton.jit
def _product(rows: tl.tuple, columns: tl.tuple) -> tl.tensor:
    total = tl.dot(rows[0], columns[0])
    for i in tl.static_range(1, len(rows)):
        total = tl.dot(rows[i], columns[i], total)
    return total


@triton.jit
def _scatter(
    target: tl.tuple,
    listed: tl.tuple,
    columns: tl.tuple,
    tile: tl.tensor,
    factor: tl.tensor,
    PARTS: tl.tuple,
    SHARE: Share,
    MODE: tl.constexpr,
    ON_AMD: tl.constexpr,
) -> None:
    """Add factor * columns @ tile to the sums of the listed keys."""
    CHANNELS: tl.constexpr = PARTS[len(PARTS) - 1].stop
    for i in tl.static_range(SHARE.first, len(PARTS), SHARE.step):
        # Either way gives the same terms. Each suits its target's layouts.
        terms = tl.dot(columns[i], tile) if ON_AMD else tl.dot(tile.T, columns[i].T).T
        key_sums.scatter_add(
            target, listed, terms * factor, PARTS[i].start, PARTS[i], CHANNELS, MODE, ON_AMD
        )
