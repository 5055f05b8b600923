"""The passes over Q, K and V that come before selection: block statistics and quantisation."""

import torch
import triton
import triton.language as tl

from sparge_rocm.backends import _constants
from sparge_rocm.backends.triton._common import load_tokens, real_keys, split_index
from sparge_rocm.backends.triton._plan import Buffers, Operand, Plan

_TINY = tl.constexpr(1e-30)
_LENGTHS = ("tokens", "heads", "group", "mask_stride", "blocks")


def run(plan: Plan, buffers: Buffers) -> None:
    call, launch = plan.call, plan.device.launch
    mask_stride = plan.geometry[-1]
    if call.key_mask is not None:
        arguments = (call.key_mask, buffers["key_counts"], call.seq_k, mask_stride)
        programs = call.batch * call.blocks_k
        launch(count_keys, programs, *arguments, call.options.block_n, num_warps=1)
    if plan.centres:
        _reduce_channels(plan, buffers, call.k, buffers["centre"], None)
    if plan.predicts or plan.int8:
        _pool(plan, buffers, "k")
        _pool(plan, buffers, "q")
    if plan.fp8:
        assert call.v is not None
        v_fp8, v_scale = buffers["v_fp8"], buffers["v_scale"]
        _reduce_channels(plan, buffers, call.v, v_scale, torch.finfo(v_fp8.dtype).max)
        _over_keys(plan, quantise_values, call.v, v_scale, v_fp8, INTERLEAVE=plan.on_hopper)


def _over_blocks(
    plan: Plan,
    kernel: triton.JITFunction,
    x: torch.Tensor,
    block: int,
    key_mask: torch.Tensor | None,
    *arguments: object,
    **options: object,
) -> None:
    """Launch one program for each block of `x`."""
    batch, heads, tokens, channels = x.shape
    plan.device.launch(
        kernel,
        batch * heads * triton.cdiv(tokens, block),
        Operand.of(x),
        key_mask,
        plan.geometry[-1],
        tokens,
        heads,
        *arguments,
        BLOCK=block,
        CHANNELS=channels,
        DIM=plan.dim,
        **eval(
            __import__("os").environ.get(
                "XPOOL", "dict(num_warps=8 if block * plan.dim > 128 * 64 else 4)"
            )
        ),
        **options,
    )


def _over_keys(
    plan: Plan, kernel: triton.JITFunction, x: torch.Tensor, *arguments: object, **options: object
) -> None:
    call = plan.call
    _over_blocks(plan, kernel, x, call.options.block_n, call.key_mask, *arguments, **options)


def _rotation(plan: Plan) -> torch.Tensor | None:
    q = plan.call.q
    return _constants.hadamard(plan.dim, q.dtype, q.device) if plan.int8 else None


def _pool(plan: Plan, buffers: Buffers, name: str) -> None:
    call = plan.call
    outputs = [buffers.get(f"{name}_{part}") for part in ("mean", "similarity", "int8", "scale")]
    shared = (buffers.get("centre"), _rotation(plan), *outputs)
    if name == "k":
        _over_keys(plan, pool_blocks, call.k, 1, *shared, None, QUERIES=False)
    else:
        arguments = (call.heads_q // call.heads_k, *shared, buffers.get("q_bias"))
        _over_blocks(
            plan, pool_blocks, call.q, call.options.block_m, None, *arguments, QUERIES=True
        )


def _reduce_channels(
    plan: Plan, buffers: Buffers, x: torch.Tensor, result: torch.Tensor, largest: float | None
) -> None:
    """Each channel's mean over the real keys, or the scale that maps its range to +-`largest`."""
    call, partials = plan.call, buffers["partials"]
    _over_keys(plan, reduce_blocks, x, partials, EXTENT=largest is not None)
    plan.device.launch(
        reduce_heads,
        call.batch * call.heads_k,
        partials,
        buffers.get("key_counts"),
        _rotation(plan) if largest is None else None,
        result,
        call.seq_k,
        call.heads_k,
        call.blocks_k,
        LARGEST=largest,
        DIM=plan.dim,
    )


@triton.jit(do_not_specialize=_LENGTHS)
def count_keys(
    key_mask: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    mask_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    batch, _, block = split_index(tl.program_id(0), 1, tl.cdiv(tokens, BLOCK))
    real = real_keys(block * BLOCK + tl.arange(0, BLOCK), tokens, key_mask, batch, mask_stride)
    tl.store(counts + tl.program_id(0), tl.sum(real.to(tl.int32)))


@triton.jit
def _load_block(
    x: Operand,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's block, its positions, which are real, and its flat [B, H] index."""
    batch, head, block = split_index(tl.program_id(0), heads, tl.cdiv(tokens, BLOCK))
    positions = block * BLOCK + tl.arange(0, BLOCK)
    real = real_keys(positions, tokens, key_mask, batch, mask_stride)
    values = load_tokens(x, batch, head, block * BLOCK, real, BLOCK, CHANNELS, DIM)
    return values, positions, real, (batch * heads + head).to(tl.int64)


@triton.jit(do_not_specialize=_LENGTHS)
def pool_blocks(
    x: Operand,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    centres: tl.tensor,
    rotation: tl.tensor,
    means: tl.tensor,
    similarities: tl.tensor,
    quantised: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Every output that is not None, from one read of the block.

    The rotation is orthogonal, so it changes no score or similarity; `centres` are rotated too.
    The means are not centred, which shifts all of a row's scores alike.
    """
    values, positions, real, head = _load_block(
        x, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM
    )
    index, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    first = tl.program_id(0) % tl.cdiv(tokens, BLOCK) * BLOCK
    rows, inside = head * tokens + positions, positions < tokens
    if centres is not None:
        kv_head = tl.program_id(0) // (tl.cdiv(tokens, BLOCK) * group)
        centre = tl.load(centres + kv_head.to(tl.int64) * DIM + channels)[None, :]
    if key_mask is None:
        count = tl.minimum(tokens - first, BLOCK)
    else:
        count = tl.maximum(tl.sum(real.to(tl.int32)), 1)
    if means is not None:
        tl.store(means + index * DIM + channels, tl.sum(values.to(tl.float32), 0) * (1 / count))
    if rotation is None:
        values = values.to(tl.float32)
    else:
        values = tl.dot(values, _load_rotation(rotation, DIM)) * DIM**-0.5
    if centres is not None and not QUERIES:
        values = tl.where(real[:, None], values - centre, 0.0)
    if biases is not None:
        tl.store(biases + rows, tl.sum(values * centre, 1), inside)

    if quantised is not None:
        extent = tl.max(tl.abs(values), 1)
        step = tl.maximum(extent if QUERIES else tl.max(extent), _TINY) / 127
        if QUERIES:
            tl.store(scales + rows, step, inside)
        else:
            tl.store(scales + index, step)
        # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        levels = values * ((1 / step)[:, None] if QUERIES else 1 / step) + 12582912.0
        offsets = tl.arange(0, BLOCK)[:, None] * DIM + channels[None, :]
        pointers = quantised + (head * tokens + first) * DIM + offsets
        tl.store(pointers, levels.to(tl.int32, bitcast=True).to(tl.int8), inside[:, None])

    if similarities is not None:
        inverse_norms = tl.rsqrt(tl.maximum(tl.sum(values * values, 1), _TINY))
        direction = tl.sum(values * inverse_norms[:, None], 0) / count
        tl.store(similarities + index, tl.minimum(tl.sum(direction * direction), 1.0))


@triton.jit
def _load_rotation(rotation: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The matrix is symmetric. Read as its transpose, it suits the matrix instructions."""
    return tl.load(rotation + tl.arange(0, DIM)[:, None] * DIM + tl.arange(0, DIM)[None, :]).T


@triton.jit(do_not_specialize=_LENGTHS)
def reduce_blocks(
    x: Operand,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    partials: tl.tensor,
    EXTENT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    values, _, _, _ = _load_block(x, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM)
    partial = tl.max(tl.abs(values), 0) if EXTENT else tl.sum(values.to(tl.float32), 0)
    tl.store(partials + tl.program_id(0).to(tl.int64) * DIM + tl.arange(0, DIM), partial)


@triton.jit(do_not_specialize=_LENGTHS)
def reduce_heads(
    partials: tl.tensor,
    key_counts: tl.tensor,
    rotation: tl.tensor,
    results: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    LARGEST: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 32
    head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    totals, counts = tl.zeros([STEP, DIM], tl.float32), tl.zeros([STEP], tl.int32)
    for start in range(0, blocks, STEP):
        block = start + tl.arange(0, STEP)
        rows = partials + (head * blocks + block)[:, None] * DIM
        part = tl.load(rows + channels[None, :], block[:, None] < blocks, 0.0)
        totals = totals + part if LARGEST is None else tl.maximum(totals, part)
        if key_counts is not None:
            counts += tl.load(key_counts + head // heads * blocks + block, block < blocks, 0)
    if LARGEST is None:
        result = tl.sum(totals, 0) / (
            tokens if key_counts is None else tl.maximum(tl.sum(counts), 1)
        )
    else:
        result = tl.maximum(tl.max(totals, 0), _TINY) / LARGEST
    if rotation is not None:
        result = tl.sum(result[:, None] * _load_rotation(rotation, DIM), 0) * DIM**-0.5
    tl.store(results + head * DIM + channels, result)


@triton.jit
def interleave_keys(x: tl.tensor) -> tl.tensor:
    """Reorder the columns of [M, N] so that a thread's accumulators form its 8-bit operand.

    On Hopper a thread accumulates columns {0, 1, 8, 9} + 2t of every 16, and supplies columns
    {0, 1, 2, 3} + 4t of an operand. Reordering P and V alike moves no data between threads.
    """
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    return x.reshape(M, N // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(M, N)


@triton.jit(do_not_specialize=_LENGTHS)
def quantise_values(
    x: Operand,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    scales: tl.tensor,
    quantised: tl.tensor,
    INTERLEAVE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    values, _, _, head = _load_block(x, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM)
    channels = tl.arange(0, DIM)
    inverse = 1 / tl.load(scales + head * DIM + channels)
    levels = (values * inverse[None, :]).to(quantised.dtype.element_ty).T
    if INTERLEAVE:
        levels = interleave_keys(levels)
    first = quantised + tl.program_id(0).to(tl.int64) * (DIM * BLOCK)
    tl.store(first + channels[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], levels)
