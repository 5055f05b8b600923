"""The passes over Q, K and V that come before selection: block statistics and quantisation."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._call import count_blocks
from sparge_rocm.backends import _constants
from sparge_rocm.backends.triton import _fill
from sparge_rocm.backends.triton._common import load_tokens, real_keys, split_index
from sparge_rocm.backends.triton._plan import MAX_TOKEN_STRIDE, Buffers, Operand, Plan

_TINY = tl.constexpr(1e-30)
_SAMPLE_FROM, _SAMPLE_STEP = 4096, 13  # a prime step does not follow the rows of an image
_LENGTHS = ("tokens", "heads", "batch", "group", "mask_stride", "blocks")


class _Tokens(NamedTuple):
    """A [B, H, S, D] tensor, which kernels take one block to a program."""

    x: torch.Tensor
    block: int
    real: torch.Tensor | None  # bool [B, S]
    step: int = 1  # take only every step-th token; `real` is then None

    @property
    def length(self) -> int:
        return count_blocks(self.x.shape[2], self.step)


def run(plan: Plan, buffers: Buffers) -> None:
    call, block = plan.call, plan.call.options.block_n
    if call.key_mask is not None:
        arguments = (call.key_mask, buffers["key_counts"], call.seq_k, plan.mask_stride, block)
        plan.device.launch(count_keys, call.batch * call.blocks_k, *arguments, num_warps=1)
    k = _Tokens(call.k, block, call.key_mask)
    if plan.centres:
        _reduce_channels(plan, buffers, _for_centring(plan, k), buffers["centre"], None)
    _pool(plan, buffers, "k", k)
    _pool(plan, buffers, "q", _Tokens(call.q, call.options.block_m, None))
    if call.v is None:
        return
    values = {"v": _Tokens(call.v, block, call.key_mask)}
    if plan.fills:
        _fill.pool(plan, buffers)
        real = buffers["pooled_real"]
        _pool(plan, buffers, "pooled_k", _Tokens(buffers["pooled_k"], block, real))
        values["pooled_v"] = _Tokens(buffers["pooled_v"], block, real)
    if plan.fp8:
        scales, largest = buffers["v_scale"], torch.finfo(buffers["v_fp8"].dtype).max
        _reduce_channels(plan, buffers, values["v"], scales, largest)
        for name, v in values.items():
            quantised = buffers[f"{name}_fp8"]
            _launch(plan, quantise_values, v, scales, quantised, INTERLEAVE=plan.on_hopper)


def _for_centring(plan: Plan, k: _Tokens) -> _Tokens:
    """Quantisation adds any centre back exactly, so for it a sample of a long K will do."""
    exact = plan.tests_similarity or k.real is not None
    if exact or k.length < _SAMPLE_FROM or k.x.stride(2) * _SAMPLE_STEP > MAX_TOKEN_STRIDE:
        return k
    return k._replace(step=_SAMPLE_STEP)


def _launch(
    plan: Plan,
    kernel: triton.JITFunction,
    tokens: _Tokens,
    *arguments: object,
    run: int = 1,
    **options: object,
) -> None:
    batch, heads, _, channels = tokens.x.shape
    block, length, operand = tokens.block, tokens.length, Operand.of(tokens.x)
    plan.device.launch(
        kernel,
        count_blocks(batch * heads * count_blocks(length, block), run),
        operand._replace(token_stride=operand.token_stride * tokens.step),
        tokens.real,
        0 if tokens.real is None else tokens.real.stride(0),
        length,
        heads,
        *arguments,
        BLOCK=block,
        CHANNELS=channels,
        DIM=plan.dim,
        num_warps=8 if plan.device.is_amd or plan.dim > 128 else 4,
        **options,
    )


def _rotation(plan: Plan) -> torch.Tensor | None:
    q = plan.call.q
    return _constants.hadamard(plan.dim, q.dtype, q.device) if plan.int8 else None


def _pool(plan: Plan, buffers: Buffers, name: str, tokens: _Tokens) -> None:
    """Write whichever buffers the plan has for the tensor of this name."""
    parts = ("mean", "similarity", "int8", "scale", "bias")
    outputs = [buffers.get(f"{name}_{part}") for part in parts]
    if any(output is not None for output in outputs):
        batch, heads = tokens.x.shape[:2]
        sizes = (batch, heads // plan.call.heads_k)
        frame = (buffers.get("centre"), _rotation(plan))
        # Loading the rotation costs as much as a block, so a program then takes several.
        run = 8 if plan.int8 and plan.device.is_hopper else 1
        options = {"QUERIES": name == "q", "RUN": run, "num_stages": 3 if run > 1 else 1}
        _launch(plan, pool_blocks, tokens, *sizes, *frame, *outputs, run=run, **options)


def _reduce_channels(
    plan: Plan, buffers: Buffers, tokens: _Tokens, result: torch.Tensor, largest: float | None
) -> None:
    """Each channel's mean over the real keys, or the scale that maps its range to +-`largest`."""
    call, partials = plan.call, buffers["partials"]
    _launch(plan, reduce_blocks, tokens, partials, EXTENT=largest is not None)
    plan.device.launch(
        reduce_heads,
        call.batch * call.heads_k,
        partials,
        buffers.get("key_counts"),
        _rotation(plan) if largest is None else None,
        result,
        tokens.length,
        call.heads_k,
        count_blocks(tokens.length, tokens.block),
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
    index: tl.tensor,
    x: Operand,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block, its positions, which are real, and its flat [B, H] index."""
    batch, head, block = split_index(index, heads, tl.cdiv(tokens, BLOCK))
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
    batch: tl.tensor,
    group: tl.tensor,
    centres: tl.tensor,
    rotation: tl.tensor,
    means: tl.tensor,
    similarities: tl.tensor,
    quantised: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    QUERIES: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Every output that is not None, from one read of each of RUN blocks.

    The rotation is orthogonal, so it changes no score or similarity; `centres` are rotated too.
    The means are not centred, which shifts all of a row's scores alike.
    """
    blocks, channels = tl.cdiv(tokens, BLOCK), tl.arange(0, DIM)
    if rotation is not None:
        signs = _load_rotation(rotation, DIM)
    for step in range(RUN):
        index = tl.minimum(tl.program_id(0) * RUN + step, batch * heads * blocks - 1)
        values, positions, real, head = _load_block(
            index, x, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM
        )
        first = index % blocks * BLOCK
        rows, inside = head * tokens + positions, positions < tokens
        if key_mask is None:
            share = 1 / tl.minimum(tokens - first, BLOCK)
        else:
            share = 1 / tl.maximum(tl.sum(real.to(tl.int32)), 1)
        if means is not None:
            _store_mean(means + index.to(tl.int64) * DIM, values, share, RUN > 1)
        values = values.to(tl.float32) if rotation is None else tl.dot(values, signs) * DIM**-0.5
        if centres is not None:
            centre = tl.load(centres + (index // (blocks * group)).to(tl.int64) * DIM + channels)
            if not QUERIES:
                values = tl.where(real[:, None], values - centre[None, :], 0.0)
        if biases is not None:
            tl.store(biases + rows, tl.sum(values * centre[None, :], 1), inside)
        if similarities is not None:
            inverse_norms = tl.rsqrt(tl.maximum(tl.sum(values * values, 1), _TINY))
            direction = tl.sum(values * inverse_norms[:, None], 0) * share
            tl.store(similarities + index, tl.minimum(tl.sum(direction * direction), 1.0))
        if quantised is not None:
            levels, scale = _to_int8(values, QUERIES)
            offsets = tl.arange(0, BLOCK)[:, None] * DIM + channels[None, :]
            tl.store(quantised + (head * tokens + first) * DIM + offsets, levels, inside[:, None])
            if QUERIES:
                tl.store(scales + rows, scale, inside)
            else:
                tl.store(scales + index, scale)


@triton.jit
def _store_mean(mean: tl.tensor, block: tl.tensor, share: tl.tensor, BY_DOT: tl.constexpr) -> None:
    """A block that only feeds products goes straight to shared memory, ahead of its use."""
    channels = tl.arange(0, block.shape[1])
    if BY_DOT:
        sums = tl.dot(tl.full([16, block.shape[0]], 1, block.dtype), block)
        row = tl.arange(0, 16)[:, None]
        tl.store(mean + 0 * row + channels[None, :], sums * share, row == 0)
    else:
        tl.store(mean + channels, tl.sum(block.to(tl.float32), 0) * share)


@triton.jit
def _to_int8(values: tl.tensor, BY_ROW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The levels, and their scale: one for each row, or one for all."""
    extent = tl.max(tl.abs(values), 1)
    scale = tl.maximum(extent if BY_ROW else tl.max(extent), _TINY) / 127
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    levels = values * ((1 / scale)[:, None] if BY_ROW else 1 / scale) + 12582912.0
    return levels.to(tl.int32, bitcast=True).to(tl.int8), scale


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
    values, _, _, _ = _load_block(
        tl.program_id(0), x, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM
    )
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
    values, _, _, head = _load_block(
        tl.program_id(0), x, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM
    )
    channels = tl.arange(0, DIM)
    inverse = 1 / tl.load(scales + head * DIM + channels)
    levels = (values * inverse[None, :]).to(quantised.dtype.element_ty).T
    if INTERLEAVE:
        levels = interleave_keys(levels)
    first = quantised + tl.program_id(0).to(tl.int64) * (DIM * BLOCK)
    tl.store(first + channels[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], levels)
