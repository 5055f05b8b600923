"""The portable attention kernel: one program walks the list of one tile of queries."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._call import count_blocks
from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._common import (
    load_tokens,
    of_head,
    real_keys,
    split_index,
    token_pointer,
)
from sparge_rocm.backends.triton._plan import GEOMETRY, Buffers, Operand, Plan


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def tiling(plan: Plan) -> Tiling:
    """Compute tiles subdivide the pattern's blocks. PV-skip votes on whole blocks."""
    options, device = plan.call.options, plan.device
    if plan.dim > 128:
        return Tiling(64, 32, 4, 1 if device.is_amd else 2)
    if plan.skips:
        return Tiling(options.block_m, options.block_n, options.block_m // 16, 1 + device.is_hopper)
    if device.is_amd:  # 64 KiB of LDS
        return Tiling(options.block_m, 64, 4, 1)
    if plan.dim == 64 or plan.fp8:
        return Tiling(options.block_m, 64, 4, 2)
    if device.is_hopper:
        return Tiling(options.block_m, options.block_n, options.block_m // 16, 3)
    return Tiling(64, 64, 4, 2)  # other NVIDIA cards may have under 100 KiB of shared memory


def weight_boost(plan: Plan) -> int:
    """log2 of the factor that lifts weights of at most 1 to the top of fp8's range."""
    fp8 = plan.device.fp8
    return int(math.log2(torch.finfo(fp8).max)) if plan.fp8 and fp8 else 0


def run(plan: Plan, buffers: Buffers, out: torch.Tensor, lse: torch.Tensor) -> None:
    call, options, tile = plan.call, plan.call.options, tiling(plan)
    plan.device.launch(
        attend_tiles,
        call.batch * call.heads_q * count_blocks(call.seq_q, tile.rows),
        *map(Operand.of, (*plan.operands(buffers), out)),
        lse,
        buffers["tiles"],
        buffers["counts"],
        call.key_mask,
        *map(buffers.get, ("q_scale", "k_scale", "v_scale", "q_bias")),
        plan.per_head(options.pv_threshold) if plan.skips else None,
        options.scale,
        *plan.geometry,
        Shape(
            *map(
                tl.constexpr,
                (options.block_m, options.block_n, *tile[:2], call.head_dim, plan.dim),
            ),
            tl.constexpr(weight_boost(plan)),
        ),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


class Shape(NamedTuple):
    """Compile-time sizes."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    rows: tl.constexpr
    keys: tl.constexpr
    channels: tl.constexpr
    dim: tl.constexpr
    boost: tl.constexpr


@triton.jit(do_not_specialize=GEOMETRY)
def attend_tiles(
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand,
    lse: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    key_mask: tl.tensor,
    q_scales: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    q_biases: tl.tensor,
    pv_thresholds: tl.tensor,
    scale: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    mask_stride: tl.tensor,
    S: Shape,
) -> None:
    QK_CHANNELS: tl.constexpr = S.channels if q_scales is None else S.dim
    SPLIT: tl.constexpr = S.block_n // S.keys
    batch, head, index = split_index(tl.program_id(0), heads, tl.cdiv(seq_q, S.rows))
    first = (tl.cdiv(seq_q, S.rows) - 1 - index) * S.rows  # causal rows: the longest start first
    queries = first + tl.arange(0, S.rows)
    flat_head, blocks_k = (batch * heads + head).to(tl.int64), tl.cdiv(seq_k, S.block_n)
    row = flat_head * tl.cdiv(seq_q, S.block_m) + first // S.block_m
    q_tile = load_tokens(q, batch, head, first, queries < seq_q, S.rows, QK_CHANNELS, S.dim)
    row_scale = scale * _softmax.LOG2_E
    if q_scales is not None:
        row_scale *= tl.load(q_scales + flat_head * seq_q + queries, queries < seq_q, 1.0)
    if pv_thresholds is not None:
        threshold = of_head(pv_thresholds, head)

    acc = tl.zeros([S.rows, S.dim], tl.float32)
    top, total = tl.full([S.rows], _softmax.LOWEST, tl.float32), tl.zeros([S.rows], tl.float32)
    for masked in tl.static_range(2):
        start = tl.load(counts + 2 * row) if masked else 0
        for step in range(start * SPLIT, tl.load(counts + 2 * row + masked) * SPLIT):
            block = tl.load(tiles + row * blocks_k + step // SPLIT)
            part = tl.cast(step, tl.int32) % SPLIT
            first_key = block * S.block_n + part * S.keys
            keys = first_key + tl.arange(0, S.keys)
            inside = keys < seq_k if masked else None
            k_tile = load_tokens(
                k, batch, head // group, first_key, inside, S.keys, QK_CHANNELS, S.dim
            )
            scores, step_scale = tl.dot(q_tile, k_tile.T), row_scale
            if k_scales is not None:
                step_scale *= tl.load(k_scales + flat_head // group * blocks_k + block)
            if masked:
                real = real_keys(keys, seq_k, key_mask, batch, mask_stride)
                scores, step_scale = _softmax.hide(
                    scores,
                    step_scale,
                    queries,
                    first_key,
                    tl.arange(0, S.keys),
                    real,
                    seq_k,
                    low,
                    high,
                )
            peak = _softmax.peak_of(scores)
            needed = True
            if pv_thresholds is not None:
                votes = _softmax.needs_tile(peak, step_scale, top, threshold, queries < seq_q)
                needed = tl.max(votes.to(tl.int32)) != 0
            if pv_thresholds is None or needed:
                weights, decay, top = _softmax.absorb(scores, peak, step_scale, top, S.boost)
                total = total * decay + tl.sum(weights, 1)
                if v_scales is None:
                    v_tile = load_tokens(
                        v, batch, head // group, first_key, inside, S.keys, S.channels, S.dim
                    )
                    acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc * decay[:, None])
                else:
                    v_tile = _load_transposed(v, batch, head // group, block, part, S)
                    # Hopper adds fp8 products in reduced precision, so sums leave it after a tile.
                    acc = tl.dot(
                        weights.to(v_tile.dtype),
                        v_tile,
                        acc * decay[:, None],
                        max_num_imprecise_acc=S.keys,
                    )

    result, row_lse = _softmax.finish(acc, top, total, S.boost)
    channels = tl.arange(0, S.dim)[None, :]
    if v_scales is not None:
        result *= tl.load(v_scales + flat_head // group * S.dim + channels)
    if q_biases is not None:
        row_lse += scale * tl.load(q_biases + flat_head * seq_q + queries, queries < seq_q, 0.0)
    offsets = tl.arange(0, S.rows)[:, None] * out.token_stride + channels
    inside_out = (queries < seq_q)[:, None] & (channels < S.channels)
    tl.store(token_pointer(out, batch, head, first) + offsets, result, inside_out)
    tl.store(lse + flat_head * seq_q + queries, row_lse, queries < seq_q)


@triton.jit
def _load_transposed(
    v: Operand, batch: tl.tensor, head: tl.tensor, block: tl.tensor, part: tl.tensor, S: Shape
) -> tl.tensor:
    """[keys, dim] from fp8 V, whose blocks are stored as [dim, block_n]."""
    keys = part * S.keys + tl.arange(0, S.keys)
    offsets = keys[:, None] + tl.arange(0, S.dim)[None, :] * S.block_n
    return tl.load(token_pointer(v, batch, head, block * S.dim) + offsets)
