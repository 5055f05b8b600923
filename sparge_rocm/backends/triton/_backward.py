"""The portable backward pass over lists of tiles.

One kernel runs twice: each query tile walks its row for dQ, and each key tile its column for dK
and dV. That takes seven products where five would do, but it needs no atomics and is deterministic.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._call import Backward, count_blocks
from sparge_rocm.backends.triton import _gradient, _softmax
from sparge_rocm.backends.triton._attend import Tiling
from sparge_rocm.backends.triton._common import (
    list_index,
    load_tokens,
    real_keys,
    split_index,
    store_tokens,
)
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._plan import LIST_STRIDES, Operand, list_arguments, padded_dim


def run(problem: Backward, device: Device) -> None:
    terms = _gradient.empty_terms(problem.lse)
    with device.memory((terms, problem.dq, problem.dk, problem.dv)):
        _gradient.write_terms(device, terms, problem.out, problem.lse, problem.d_out, problem.d_lse)
        for by_key in (False, True):
            _launch(problem, device, terms, by_key)


def _tiling(device: Device, dim: int, block: int, by_key: bool) -> Tiling:
    """`rows` tokens of the owner's block meet `keys` of the other side's in each step."""
    if device.is_amd:
        return Tiling(block if dim <= 128 else 32 if by_key else 64, 32, 4, 1)
    if not device.is_hopper:  # other cards may have under 100 KiB of shared memory
        return Tiling(32 if dim > 128 else 64, 32, 4, 2)
    if dim > 128:
        return Tiling(64, 32, 8 if by_key else 4, 2)
    return Tiling(128, 64, 8, 3) if by_key and block == 128 else Tiling(64, 64, 4, 2)


def _launch(problem: Backward, device: Device, terms: torch.Tensor, by_key: bool) -> None:
    call, options, dim = problem.call, problem.call.options, padded_dim(problem.call)
    assert call.v is not None and call.rows is not None
    queries, keys = (call.q, problem.d_out, options.block_m), (call.k, call.v, options.block_n)
    (*own, own_block), (*other, other_block) = (keys, queries) if by_key else (queries, keys)
    low, high, _ = call.band
    tile = _tiling(device, dim, own_block, by_key)
    batch, heads, tokens, _ = own[0].shape
    sizes = (by_key, own_block, other_block, tile.rows, tile.keys, call.head_dim, dim)
    device.launch(
        differentiate_tiles,
        batch * heads * count_blocks(tokens, tile.rows),
        *map(Operand.of, (*own, *other, problem.dk if by_key else problem.dq)),
        Operand.of(problem.dv) if by_key else None,
        *terms,
        call.key_mask,
        *list_arguments(problem.columns if by_key else call.rows),
        options.softcap or None,
        options.scale,
        tokens,
        other[0].shape[2],
        *((-high, -low) if by_key else (low, high)),
        heads,
        call.heads_q // call.heads_k,
        0 if call.key_mask is None else call.key_mask.stride(0),
        Shape(*map(tl.constexpr, sizes)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


class Shape(NamedTuple):
    """Compile-time settings."""

    by_key: tl.constexpr  # whether key tiles own the lists
    own_block: tl.constexpr
    other_block: tl.constexpr
    rows: tl.constexpr
    columns: tl.constexpr
    channels: tl.constexpr
    dim: tl.constexpr


class Owner(NamedTuple):
    """What stays the same along a list."""

    x: Any  # Q or K
    y: Any  # dO or V
    positions: Any
    batch: Any
    other_head: Any
    shifts: Any  # the query head's row terms
    deltas: Any
    scale: Any
    other_length: Any
    low: Any
    high: Any
    mask_stride: Any


_RUN_TIME = ("own_length", "other_length", "low", "high", "heads", "group", "mask_stride")


@triton.jit(do_not_specialize=(*_RUN_TIME, *LIST_STRIDES))
def differentiate_tiles(
    own_x: Operand,
    own_y: Operand,
    other_x: Operand,
    other_y: Operand,
    dx_out: Operand,
    dy_out: Operand,
    shifts: tl.tensor,
    deltas: tl.tensor,
    key_mask: tl.tensor,
    entries: tl.tensor,
    ends: tl.tensor,
    cuts: tl.tensor,
    limits: tl.tensor,
    bits: tl.tensor,
    list_batch: tl.tensor,
    list_head: tl.tensor,
    width: tl.tensor,
    softcap: tl.tensor,
    scale: tl.tensor,
    own_length: tl.tensor,
    other_length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    S: Shape,
) -> None:
    """A side's x and y are Q and dO, or K and V: the x's give the scores, and the y's give dP."""
    tiles = tl.cdiv(own_length, S.rows)
    batch, head, tile = split_index(tl.program_id(0), heads, tiles)
    first = (tile if S.by_key else tiles - 1 - tile) * S.rows  # causal: the longest lists first
    positions = first + tl.arange(0, S.rows)
    real = real_keys(positions, own_length, key_mask if S.by_key else None, batch, mask_stride)
    x = load_tokens(own_x, batch, head, first, real, S.rows, S.channels, S.dim)
    y = load_tokens(own_y, batch, head, first, real, S.rows, S.channels, S.dim)
    dx, dy = tl.zeros([S.rows, S.dim], tl.float32), tl.zeros([S.rows, S.dim], tl.float32)
    padded = tl.cdiv(other_length if S.by_key else own_length, _gradient.PADDING)
    members = group if S.by_key else 1  # a key's gradients sum over the query heads that read it
    for query_head in range(head * members, (head + 1) * members):
        terms = (batch * heads * members + query_head).to(tl.int64) * padded * _gradient.PADDING
        owner = Owner(
            x,
            y,
            positions,
            batch,
            tl.cast(query_head, tl.int32) if S.by_key else head // group,
            shifts + terms,
            deltas + terms,
            scale * _softmax.LOG2_E,
            other_length,
            low,
            high,
            mask_stride,
        )
        index = list_index(batch, query_head, first // S.own_block, list_batch, list_head)
        for masked in tl.static_range(2):
            dx, dy = _walk(
                owner,
                other_x,
                other_y,
                entries + index * width,
                tl.load(ends + 3 * index) if masked else 0,
                tl.load(ends + 3 * index + masked),
                dx,
                dy,
                softcap,
                None if S.by_key else key_mask,
                None if cuts is None else cuts + index * width,
                limits,
                bits,
                masked,
                S,
            )
    dx = tl.where(real[:, None], dx * scale, 0.0)
    store_tokens(dx_out, batch, head, first, own_length, dx, S.channels)
    if S.by_key:
        dy = tl.where(real[:, None], dy, 0.0)
        store_tokens(dy_out, batch, head, first, own_length, dy, S.channels)


@triton.jit
def _walk(
    own: Owner,
    other_x: Operand,
    other_y: Operand,
    entries: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    softcap: tl.tensor,
    key_mask: tl.tensor,
    cuts: tl.tensor,
    limits: tl.tensor,
    bits: tl.tensor,
    MASKED: tl.constexpr,
    S: Shape,
) -> tuple[tl.tensor, tl.tensor]:
    SPLIT: tl.constexpr = S.other_block // S.columns
    columns = tl.arange(0, S.columns)
    if not S.by_key:
        shift = tl.load(own.shifts + own.positions)[:, None]
        delta = tl.load(own.deltas + own.positions)[:, None]
    for step in range(start * SPLIT, stop * SPLIT):
        first = tl.load(entries + step // SPLIT) * S.other_block
        first += tl.cast(step, tl.int32) % SPLIT * S.columns
        real = None
        if MASKED:
            real = real_keys(
                first + columns, own.other_length, key_mask, own.batch, own.mask_stride
            )
        batch, head = own.batch, own.other_head
        x = load_tokens(other_x, batch, head, first, real, S.columns, S.channels, S.dim)
        y = load_tokens(other_y, batch, head, first, real, S.columns, S.channels, S.dim)
        if S.by_key:
            shift = tl.load(own.shifts + first + columns)[None, :]
            delta = tl.load(own.deltas + first + columns)[None, :]
        scores = tl.dot(own.x, x.T)
        if softcap is not None:
            scores, slope = _softmax.cap(scores, own.scale, softcap)
        if MASKED:
            scores = _softmax.hide(
                scores,
                own.scale,
                own.positions,
                first,
                columns,
                None if key_mask is None else real,
                own.other_length,
                own.low,
                own.high,
                None if cuts is None else tl.load(cuts + step // SPLIT),
                limits,
                bits,
                S.own_block,
                S.other_block,
            )[0]
        weights = _gradient.weights_of(scores, own.scale, shift)
        if S.by_key:
            dy = tl.dot(weights.to(y.dtype), y, dy)
        d_scores = _gradient.score_gradients(weights, tl.dot(own.y, y.T), delta)
        if softcap is not None:
            d_scores *= slope
        if MASKED:  # a hidden cell's products may have overflowed
            d_scores = tl.where(weights == 0, 0.0, d_scores)
        dx = tl.dot(d_scores.to(x.dtype), x, dx)
    return dx, dy
