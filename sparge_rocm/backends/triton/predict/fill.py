"""Pool K and V into the groups that stand in for dropped blocks."""

import triton
import triton.language as tl

from sparge_rocm._core.options import FILL_GROUP, MEAN_QUERY_ROWS, MOST_SPREAD, SPREAD_SHARE
from sparge_rocm.backends.triton import fp8
from sparge_rocm.backends.triton.block.plan import BlockRecorder, padded
from sparge_rocm.backends.triton.common import Operand, finite_or_zero, load_rows
from sparge_rocm.backends.triton.request import (
    FIRST_POOLED,
    Ragged,
    request_at,
    scale_of,
    split_ragged,
    total_of,
)
from sparge_rocm.backends.triton.softmax import LOG2_E
from sparge_rocm.backends.triton.tiles import Cache, load_tile, readable

_SPREAD_SHARE, _MOST_SPREAD = tl.constexpr(SPREAD_SHARE), tl.constexpr(MOST_SPREAD)
_PROGRAMS_EACH = 128  # processor, in a ragged batch, whose bounds may be far above its keys


def pool(recorder: BlockRecorder) -> None:
    problem = recorder.problem
    kv_heads, groups = problem.k.shape[0] * problem.heads_k, recorder.buffers["pooled_k"].shape[2]
    sizes = {"CHANNELS": problem.head_dim, "DIM": recorder.dim}
    queries = recorder.buffers["mean_query"], recorder.buffers.get("query_deviation")
    recorder.launch(
        mean_query,
        kv_heads,
        recorder.operand(problem.q),
        recorder.ragged,
        *queries,
        problem.mean_query_scale,
        problem.seq_q,
        problem.heads_k,
        problem.heads_q // problem.heads_k,
        ROWS=MEAN_QUERY_ROWS,
        **sizes,
    )
    programs, widest = kv_heads * groups, max(recorder.dim, padded(recorder.channels_v))
    if recorder.ragged is not None:
        programs = min(programs, _PROGRAMS_EACH * recorder.device.processors)
    recorder.launch(
        pool_groups,
        programs,
        recorder.operand(problem.k),
        recorder.operand(problem.k if problem.v is None else problem.v),  # prediction needs K alone
        recorder.ragged,
        problem.key_mask,
        *queries,
        *(recorder.buffers[f"pooled_{name}"] for name in ("k", "v", "bias", "real")),
        recorder.buffers.get("pooled_spread"),
        recorder.stride(problem.key_mask, 0),
        recorder.size(problem.k, 2),
        problem.heads_k,
        groups,
        recorder.buffers["pooled_bias"].shape[2],
        ADDS_SPREAD=recorder.stages.spreads,
        GROUP=FILL_GROUP,
        BLOCK_N=problem.options.block_n,
        CHANNELS_V=recorder.channels_v,
        DIM_V=padded(recorder.channels_v),
        num_warps=max(1, widest // (32 if recorder.device.is_radeon else 128)),
        **sizes,
    )


@triton.jit(do_not_specialize=("seq_q", "heads_k", "group"))
def mean_query(
    q: Operand,
    ragged: Ragged,
    mean_queries: tl.tensor,
    deviations: tl.tensor,
    scale: tl.tensor,
    seq_q: tl.tensor,
    heads_k: tl.tensor,
    group: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A KV head's mean query, scaled to give scores in log2 units.

    Also its channels' standard deviations, scaled to give natural ones.
    """
    index = tl.program_id(0)
    request, kv_head = request_at(ragged, index // heads_k, seq_q, 0), index % heads_k
    if request.seq_q == 0:
        return
    scale = scale_of(ragged, kv_head, scale)
    rows = request.q_start + (2 * tl.arange(0, ROWS).to(tl.int64) + 1) * request.seq_q // (2 * ROWS)
    sums, squares = tl.zeros([ROWS, DIM], tl.float32), tl.zeros([ROWS, DIM], tl.float32)
    for member in range(group):
        sample = load_rows(q, request.batch, kv_head * group + member, rows, CHANNELS, DIM)
        sample = finite_or_zero(sample).to(tl.float32)
        sums, squares = sums + sample, squares + sample * sample
    mean, places = tl.sum(sums, 0) / (ROWS * group), index.to(tl.int64) * DIM + tl.arange(0, DIM)
    tl.store(mean_queries + places, finite_or_zero(mean * (scale * LOG2_E)))
    if deviations is not None:
        variance = tl.sum(squares, 0) / (ROWS * group) - mean * mean
        tl.store(deviations + places, finite_or_zero(scale * tl.sqrt(tl.maximum(variance, 0.0))))


@triton.jit
def _average(keys: tl.tensor, values: tl.tensor, real: tl.tensor, query: tl.tensor) -> tl.tuple:
    """Both, by the query's softmax. Then its entropy in bits, its weights and its denominator."""
    scores = tl.sum(keys * query[None, :], 1)
    scores = tl.where(real, scores - tl.max(tl.where(real, scores, float("-inf"))), 0.0)
    weights = tl.where(real, tl.exp2(scores), 0.0)
    total = tl.sum(weights)
    weights *= 1 / tl.maximum(total, 1.0)
    key, value = tl.sum(keys * weights[:, None], 0), tl.sum(values * weights[:, None], 0)
    # Only the rows that fill a group may notice that it is not finite: 0 x NaN would tell all.
    spoilt = key * 0.0 + (value * 0.0 if value.shape[0] == key.shape[0] else tl.sum(value * 0.0))
    return key, value, tl.log2(total) - tl.sum(weights * scores) + tl.sum(spoilt), weights, total


@triton.jit
def _spread(
    keys: tl.tensor, key: tl.tensor, weights: tl.tensor, deviations: tl.tensor
) -> tl.tensor:
    apart = (keys - key[None, :]) * tl.load(deviations)[None, :]
    spread = _SPREAD_SHARE * tl.sum(weights * tl.sum(apart * apart, 1))
    return tl.where(spread < _MOST_SPREAD, spread, _MOST_SPREAD)


@triton.jit(do_not_specialize=("mask_stride", "seq_k", "heads_k", "groups", "bias_stride"))
def pool_groups(
    k: Operand | Cache,
    v: Operand | Cache,
    ragged: Ragged,
    key_mask: tl.tensor,
    mean_queries: tl.tensor,
    deviations: tl.tensor,
    pooled_k: tl.tensor,
    pooled_v: tl.tensor,
    biases: tl.tensor,
    occupied: tl.tensor,
    spreads: tl.tensor,
    mask_stride: tl.tensor,
    seq_k: tl.tensor,
    heads_k: tl.tensor,
    groups: tl.tensor,
    bias_stride: tl.tensor,
    ADDS_SPREAD: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHANNELS_V: tl.constexpr,
    DIM_V: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program takes one group, or several in a ragged batch.

    There a request's groups go on to the end of its last pooled tile, which a kernel may load.
    """
    channels = tl.arange(0, DIM)
    turns = 1
    if ragged is not None:
        places = total_of(ragged, FIRST_POOLED) * heads_k * BLOCK_N
        turns = tl.cdiv(tl.maximum(places - tl.program_id(0), 0), tl.num_programs(0))
    for turn in tl.range(turns, disable_licm=ragged is not None):  # hoisting would spill
        place = tl.program_id(0) + turn * tl.num_programs(0)
        batch, head, number, _ = split_ragged(ragged, place, heads_k, groups, FIRST_POOLED, BLOCK_N)
        if ragged is None or number < groups:  # the buffers may end within a tile
            request, first = request_at(ragged, batch, 0, seq_k), number * GROUP
            real = readable(
                k, request, first + tl.arange(0, GROUP), request.seq_k, key_mask, mask_stride
            )
            keys = load_tile(k, request, head, first, real, GROUP, CHANNELS, DIM)
            values = load_tile(v, request, head, first, real, GROUP, CHANNELS_V, DIM_V)
            keys, values = fp8.widen(keys, tl.float16).to(tl.float32), fp8.widen(values, tl.float16)
            flat_head = (batch * heads_k + head).to(tl.int64)
            index = flat_head * groups + number
            query = tl.load(mean_queries + flat_head * DIM + channels)
            key, value, bias, weights, total = _average(keys, values, real, query)
            if deviations is not None:
                spread = _spread(keys, key, weights, deviations + flat_head * DIM + channels)
                if ADDS_SPREAD:
                    bias += LOG2_E * spread
                tl.store(spreads + index, spread)
            tl.store(pooled_k + index * DIM + channels, finite_or_zero(key))
            tl.store(pooled_v + index * DIM_V + tl.arange(0, DIM_V), finite_or_zero(value))
            tl.store(biases + flat_head * bias_stride + number, bias)
            tl.store(occupied + batch.to(tl.int64) * groups + number, total != 0, head == 0)
