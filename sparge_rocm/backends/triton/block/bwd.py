"""The portable backward pass over a problem's two LUTs.

One kernel runs twice: each query tile walks q_to_kv for dQ, and each key tile kv_to_q for dK
and dV. That takes seven products where five would do, but it needs no atomics and is deterministic.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.kernel import Plan
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.block.plan import (
    LUT_STRIDES,
    BlockRecorder,
    backward_plan,
    lut_arguments,
    padded,
)
from sparge_rocm.backends.triton.block.plan import unsupported as unsupported
from sparge_rocm.backends.triton.block.row_terms import PADDING, terms_buffer, write_terms
from sparge_rocm.backends.triton.block.tiling import backward_tile_config, pairs_backward_waves
from sparge_rocm.backends.triton.common import (
    MAX_TOKEN_STRIDE,
    Operand,
    load_tokens,
    lut_index,
    lut_row,
    real_keys,
    split_index,
    store_tokens,
    tile_pointers,
)
from sparge_rocm.backends.triton.device import device_for
from sparge_rocm.backends.triton.launch import Launches
from sparge_rocm.backends.triton.tiles import stepped_products


def plan(problem: BlockProblem) -> Plan:
    assert problem.grads is not None
    buffers = {"terms": terms_buffer(problem)}
    launches = Launches(device_for(problem.q), buffers, _describe, BlockRecorder)
    return backward_plan(
        launches, problem.heads_first(problem.grads.d_out).stride(2) > MAX_TOKEN_STRIDE
    )


def _describe(recorder: BlockRecorder) -> None:
    write_terms(recorder)
    for by_key in (False, True):
        _launch(recorder, by_key)


def _launch(recorder: BlockRecorder, by_key: bool) -> None:
    problem, options = recorder.problem, recorder.problem.options
    dim, dim_v = recorder.dim, padded(recorder.channels_v)
    lut = problem.kv_to_q if by_key else problem.q_to_kv
    assert problem.v is not None and lut is not None
    queries = problem.q, recorder.grads.d_out, options.block_m
    keys = problem.k, problem.v, options.block_n
    (*own, own_block), (*other, other_block) = (keys, queries) if by_key else (queries, keys)
    dq, dk, dv = map(problem.heads_first, recorder.results)
    min_offset, max_offset, _ = problem.window  # a backward plan is for one length
    paired = pairs_backward_waves(recorder, lut)
    tile = backward_tile_config(recorder.device, max(dim, dim_v), own_block, by_key, paired)
    batch, heads, tokens, _ = own[0].shape
    depth, hoists = recorder.device.depth(dim + dim_v), recorder.device.hoists(listed=True)
    sizes = (by_key, own_block, other_block, tile.tile_m, tile.tile_n)
    head_sizes = (problem.head_dim, dim, recorder.channels_v, dim_v)
    recorder.launch(
        block_bwd,
        batch * heads * cdiv(tokens, tile.tile_m),
        *map(Operand.of, (*own, *other, dk if by_key else dq)),
        Operand.of(dv) if by_key else None,
        *recorder.buffers["terms"],
        problem.key_mask,
        *lut_arguments(lut),
        options.softcap or None,
        options.scale,
        tokens,
        other[0].shape[2],
        *((-max_offset, -min_offset) if by_key else (min_offset, max_offset)),
        heads,
        problem.heads_q // problem.heads_k,
        recorder.stride(problem.key_mask, 0),
        Shape(*map(tl.constexpr, (*sizes, *head_sizes, depth, hoists, paired))),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **({"waves_per_eu": 2, "matrix_instr_nonkdim": 16} if paired else {}),
    )


class Shape(NamedTuple):
    """Compile-time settings."""

    by_key: tl.constexpr  # whether key tiles own the lists
    own_block: tl.constexpr
    other_block: tl.constexpr
    tile_m: tl.constexpr
    tile_n: tl.constexpr
    channels: tl.constexpr
    dim: tl.constexpr
    channels_v: tl.constexpr
    dim_v: tl.constexpr
    depth: tl.constexpr  # see `Device.depth`
    hoists: tl.constexpr  # see `Device.hoists`
    paired: tl.constexpr  # see `pairs_backward_waves`


class Owner(NamedTuple):
    """What stays the same along a list."""

    x: Any  # Q or K, or with a depth its addresses
    y: Any  # dO or V, likewise
    real: Any
    positions: Any
    batch: Any
    other_head: Any
    shifts: Any  # the query head's row terms
    deltas: Any
    scale: Any
    other_length: Any
    min_offset: Any
    max_offset: Any
    mask_stride: Any


_RUN_TIME = (
    "own_length",
    "other_length",
    "min_offset",
    "max_offset",
    "heads",
    "group",
    "mask_stride",
)


@triton.jit(do_not_specialize=(*_RUN_TIME, *LUT_STRIDES))
def block_bwd(
    own_x: Operand,
    own_y: Operand,
    other_x: Operand,
    other_y: Operand,
    dx_out: Operand,
    dy_out: Operand,
    shifts: tl.tensor,
    deltas: tl.tensor,
    key_mask: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    mask_ids: tl.tensor,
    boxes: tl.tensor,
    bitmasks: tl.tensor,
    starts: tl.tensor,
    lut_batch: tl.tensor,
    lut_head: tl.tensor,
    width: tl.tensor,
    softcap: tl.tensor,
    scale: tl.tensor,
    own_length: tl.tensor,
    other_length: tl.tensor,
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    S: Shape,
) -> None:
    """A side's x and y are Q and dO, or K and V: the x's give the scores, and the y's give dP."""
    tiles = tl.cdiv(own_length, S.tile_m)
    batch, head, tile = split_index(tl.program_id(0), heads, tiles)
    first = (tile if S.by_key else tiles - 1 - tile) * S.tile_m  # causal: the longest lists first
    positions = first + tl.arange(0, S.tile_m)
    real = real_keys(positions, own_length, key_mask if S.by_key else None, batch, mask_stride)
    if S.depth:
        x = tile_pointers(own_x, batch, head, first, S.tile_m, S.depth)
        y = tile_pointers(own_y, batch, head, first, S.tile_m, S.depth)
    else:
        x = load_tokens(own_x, batch, head, first, real, S.tile_m, S.channels, S.dim)
        y = load_tokens(own_y, batch, head, first, real, S.tile_m, S.channels_v, S.dim_v)
    dx, dy = tl.zeros([S.tile_m, S.dim], tl.float32), tl.zeros([S.tile_m, S.dim_v], tl.float32)
    chunks = tl.cdiv(other_length if S.by_key else own_length, PADDING)
    members = group if S.by_key else 1  # a key's gradients sum over the query heads that read it
    for query_head in range(head * members, (head + 1) * members):
        terms = (batch * heads * members + query_head).to(tl.int64) * chunks * PADDING
        owner = Owner(
            x,
            y,
            real,
            positions,
            batch,
            tl.cast(query_head, tl.int32) if S.by_key else head // group,
            shifts + terms,
            deltas + terms,
            scale * softmax.LOG2_E,
            other_length,
            min_offset,
            max_offset,
            mask_stride,
        )
        index = lut_index(batch, query_head, first // S.own_block, lut_batch, lut_head)
        list_start = lut_row(index, starts) * width
        for masked in tl.static_range(2):
            dx, dy = _walk(
                owner,
                other_x,
                other_y,
                indices + list_start,
                tl.load(counts + 3 * index) if masked else 0,
                tl.load(counts + 3 * index + masked),
                dx,
                dy,
                softcap,
                None if S.by_key else key_mask,
                None if mask_ids is None else mask_ids + list_start,
                boxes,
                bitmasks,
                masked,
                S,
            )
    dx = tl.where(real[:, None], dx * scale, 0.0)
    store_tokens(dx_out, batch, head, first, own_length, dx, S.channels)
    if S.by_key:
        dy = tl.where(real[:, None], dy, 0.0)
        store_tokens(dy_out, batch, head, first, own_length, dy, S.channels_v)


@triton.jit
def _walk(
    own: Owner,
    other_x: Operand,
    other_y: Operand,
    indices: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    softcap: tl.tensor,
    key_mask: tl.tensor,
    mask_ids: tl.tensor,
    boxes: tl.tensor,
    bitmasks: tl.tensor,
    MASKED: tl.constexpr,
    S: Shape,
) -> tuple[tl.tensor, tl.tensor]:
    SPLIT: tl.constexpr = S.other_block // S.tile_n
    STAGES: tl.constexpr = 1 if MASKED and S.paired else None
    columns = tl.arange(0, S.tile_n)
    if not S.by_key:
        shift = tl.load(own.shifts + own.positions)[:, None]
        delta = tl.load(own.deltas + own.positions)[:, None]
    for step in tl.range(start * SPLIT, stop * SPLIT, num_stages=STAGES, disable_licm=not S.hoists):
        first = tl.load(indices + step // SPLIT) * S.other_block
        first += tl.cast(step, tl.int32) % SPLIT * S.tile_n
        real = None
        if MASKED:
            real = real_keys(
                first + columns, own.other_length, key_mask, own.batch, own.mask_stride
            )
        batch, head = own.batch, own.other_head
        x = load_tokens(other_x, batch, head, first, real, S.tile_n, S.channels, S.dim)
        y = load_tokens(other_y, batch, head, first, real, S.tile_n, S.channels_v, S.dim_v)
        if S.by_key:
            shift = tl.load(own.shifts + first + columns)[None, :]
            delta = tl.load(own.deltas + first + columns)[None, :]
        if S.depth:
            sources = tile_pointers(other_x, batch, head, first, S.tile_n, S.depth)
            scores = stepped_products(own.x, own.real, sources, real, S.channels)
            sources = tile_pointers(other_y, batch, head, first, S.tile_n, S.depth)
            d_weights = stepped_products(own.y, own.real, sources, real, S.channels_v)
        else:
            scores = tl.dot(own.x, x.T)
        if softcap is not None:
            scores, slope = softmax.cap(scores, own.scale, softcap)
        if MASKED:
            scores = softmax.apply_mask(
                scores,
                own.scale,
                own.positions,
                first,
                columns,
                None if key_mask is None else real,
                own.other_length,
                own.min_offset,
                own.max_offset,
                None if mask_ids is None else tl.load(mask_ids + step // SPLIT),
                boxes,
                bitmasks,
                S.own_block,
                S.other_block,
            )[0]
        weights = softmax.exp_scores(scores, own.scale, shift)
        if S.by_key:
            dy = tl.dot(weights.to(y.dtype), y, dy)
        if not S.depth:
            d_weights = tl.dot(own.y, y.T)
        d_scores = softmax.score_gradients(weights, d_weights, delta)
        if softcap is not None:
            d_scores *= slope
        if MASKED:  # a hidden cell's products may have overflowed
            d_scores = tl.where(weights == 0, 0.0, d_scores)
        dx = tl.dot(d_scores.to(x.dtype), x, dx)
    return dx, dy
