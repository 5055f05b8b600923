"""Pool K and V into the groups that stand in for dropped blocks; see docs/algorithm.md."""

import triton
import triton.language as tl

from sparge_rocm._call import FILL_GROUP, TILT_ROWS
from sparge_rocm.backends.triton._common import load_rows, load_tokens, real_keys, split_index
from sparge_rocm.backends.triton._plan import Buffers, Operand, Plan
from sparge_rocm.backends.triton._softmax import LOG2_E


def pool(plan: Plan, buffers: Buffers) -> None:
    call = plan.call
    assert call.v is not None
    kv_heads, groups = call.batch * call.heads_k, buffers["pooled_k"].shape[2]
    sizes = {"CHANNELS": call.head_dim, "DIM": plan.dim}
    plan.device.launch(
        mean_query,
        kv_heads,
        Operand.of(call.q),
        buffers["tilt"],
        call.tilt_scale,
        call.seq_q,
        call.heads_k,
        call.heads_q // call.heads_k,
        ROWS=TILT_ROWS,
        **sizes,
    )
    plan.device.launch(
        pool_groups,
        kv_heads * groups,
        Operand.of(call.k),
        Operand.of(call.v),
        call.key_mask,
        *(buffers[name] for name in ("tilt", "pooled_k", "pooled_v", "pooled_bias", "pooled_real")),
        plan.mask_stride,
        call.seq_k,
        call.heads_k,
        groups,
        buffers["pooled_bias"].shape[2],
        GROUP=FILL_GROUP,
        num_warps=max(1, plan.dim // 128),
        **sizes,
    )


@triton.jit(do_not_specialize=("seq_q", "heads_k", "group"))
def mean_query(
    q: Operand,
    tilts: tl.tensor,
    scale: tl.tensor,
    seq_q: tl.tensor,
    heads_k: tl.tensor,
    group: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A KV head's typical query, scaled to give scores in log2 units."""
    index = tl.program_id(0)
    rows = (2 * tl.arange(0, ROWS).to(tl.int64) + 1) * seq_q // (2 * ROWS)
    sums = tl.zeros([ROWS, DIM], tl.float32)
    for member in range(group):
        sums += load_rows(
            q, index // heads_k, index % heads_k * group + member, rows, CHANNELS, DIM
        )
    tilt = tl.sum(sums, 0) * (scale * LOG2_E / ROWS / group)
    tilt = tl.where(tl.abs(tilt) < float("inf"), tilt, 0.0)
    tl.store(tilts + index.to(tl.int64) * DIM + tl.arange(0, DIM), tilt)


@triton.jit(do_not_specialize=("mask_stride", "seq_k", "heads_k", "groups", "bias_stride"))
def pool_groups(
    k: Operand,
    v: Operand,
    key_mask: tl.tensor,
    tilts: tl.tensor,
    pooled_k: tl.tensor,
    pooled_v: tl.tensor,
    biases: tl.tensor,
    occupied: tl.tensor,
    mask_stride: tl.tensor,
    seq_k: tl.tensor,
    heads_k: tl.tensor,
    groups: tl.tensor,
    bias_stride: tl.tensor,
    GROUP: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Keys and values averaged by the typical query's softmax, and its entropy in bits."""
    index, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    batch, head, number = split_index(tl.program_id(0), heads_k, groups)
    first = number * GROUP
    real = real_keys(first + tl.arange(0, GROUP), seq_k, key_mask, batch, mask_stride)
    keys = load_tokens(k, batch, head, first, real, GROUP, CHANNELS, DIM).to(tl.float32)
    values = load_tokens(v, batch, head, first, real, GROUP, CHANNELS, DIM)
    flat_head = (batch * heads_k + head).to(tl.int64)
    tilt = tl.load(tilts + flat_head * DIM + channels)
    scores = tl.sum(keys * tilt[None, :], 1)
    scores = tl.where(real, scores - tl.max(tl.where(real, scores, float("-inf"))), 0.0)
    weights = tl.where(real, tl.exp2(scores), 0.0)
    total = tl.sum(weights)
    weights *= 1 / tl.maximum(total, 1.0)
    tl.store(pooled_k + index * DIM + channels, tl.sum(keys * weights[:, None], 0))
    tl.store(pooled_v + index * DIM + channels, tl.sum(values * weights[:, None], 0))
    tl.store(biases + flat_head * bias_stride + number, tl.log2(total) - tl.sum(weights * scores))
    tl.store(occupied + batch.to(tl.int64) * groups + number, total != 0, head == 0)
