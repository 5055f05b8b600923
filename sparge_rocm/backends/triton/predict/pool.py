"""The passes over Q, K and V that come before selection: block statistics and quantisation."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._core.device import hadamard
from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton import fp8
from sparge_rocm.backends.triton.block.plan import BlockRecorder, padded
from sparge_rocm.backends.triton.common import (
    MAX_TOKEN_STRIDE,
    Operand,
    finite_or_zero,
    is_finite,
    real_keys,
    split_index,
)
from sparge_rocm.backends.triton.late import Late
from sparge_rocm.backends.triton.predict import fill
from sparge_rocm.backends.triton.request import (
    FIRST_BLOCK,
    Ragged,
    first_seen,
    request_at,
    split_ragged,
)
from sparge_rocm.backends.triton.tiles import Cache, load_tile, readable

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
        return cdiv(self.x.shape[2], self.step)

    def late_length(self, recorder: BlockRecorder) -> int | Late:
        size = recorder.size(self.x, 2)
        return size if self.step == 1 else Late(cdiv, size, self.step)


def run(recorder: BlockRecorder, key_order: Any) -> None:
    problem, block = recorder.problem, recorder.problem.options.block_n
    if problem.key_mask is not None:
        arguments = (
            problem.key_mask,
            recorder.buffers["key_counts"],
            recorder.size(problem.k, 2),
            recorder.stride(problem.key_mask, 0),
            block,
        )
        recorder.launch(count_keys, problem.batch * problem.blocks_k, *arguments, num_warps=1)
    k = _Tokens(problem.k, block, problem.key_mask)
    if recorder.stages.centres_k:
        _reduce_channels(recorder, _for_centring(recorder, k), recorder.buffers["centre"], None)
    _pool(recorder, "k", k)
    q = _Tokens(problem.q, problem.options.block_m, None)
    _pool(recorder, "q", q)
    statistics = [recorder.buffers.get(name) for name in ("q_mean", "q_similarity")]
    if any(x is not None for x in statistics):
        _launch(recorder, repair_queries, q, *statistics)
    if recorder.stages.fills:
        fill.pool(recorder)
    if problem.v is None:
        return
    values = {"v": _Tokens(problem.v, block, problem.key_mask)}
    if recorder.stages.fills:
        real = recorder.buffers["pooled_real"]
        _pool(recorder, "pooled_k", _Tokens(recorder.buffers["pooled_k"], block, real))
        values["pooled_v"] = _Tokens(recorder.buffers["pooled_v"], block, real)
    if recorder.stages.fp8_v:
        scales, largest = (
            recorder.buffers["v_scale"],
            torch.finfo(recorder.buffers["v_fp8"].dtype).max,
        )
        _reduce_channels(recorder, values["v"], scales, largest)
        for name, v in values.items():
            quantised = recorder.buffers[f"{name}_fp8"]
            _launch(recorder, quantise_values, v, scales, quantised, ORDER=key_order)


def _for_centring(recorder: BlockRecorder, k: _Tokens) -> _Tokens:
    """Quantisation adds any centre back exactly, so for it a sample of a long K will do."""
    exact = recorder.stages.tests_similarity or k.real is not None
    if exact or k.length < _SAMPLE_FROM or k.x.stride(2) * _SAMPLE_STEP > MAX_TOKEN_STRIDE:
        return k
    return k._replace(step=_SAMPLE_STEP)


def _launch(
    recorder: BlockRecorder,
    kernel: triton.JITFunction,
    tokens: _Tokens,
    *arguments: object,
    run: int = 1,
    **options: object,
) -> None:
    batch, heads, _, channels = tokens.x.shape
    block, length, operand = tokens.block, tokens.length, recorder.operand(tokens.x)
    recorder.launch(
        kernel,
        cdiv(batch * heads * cdiv(length, block), run),
        operand._replace(token_stride=operand.token_stride * tokens.step),
        recorder.ragged,
        tokens.real,
        recorder.stride(tokens.real, 0),
        tokens.late_length(recorder),
        heads,
        *arguments,
        BLOCK=block,
        CHANNELS=channels,
        DIM=padded(channels),
        num_warps=8 if recorder.device.is_amd or channels > 128 else 4,
        **options,
    )


def _rotation(recorder: BlockRecorder) -> torch.Tensor | None:
    q = recorder.problem.q
    return hadamard(recorder.dim, q.dtype, q.device) if recorder.stages.int8_qk else None


def _pool(recorder: BlockRecorder, name: str, tokens: _Tokens) -> None:
    """Write whichever buffers the plan has for the tensor of this name."""
    parts = ("mean", "similarity", "int8", "scale", "bias")
    outputs = [recorder.buffers.get(f"{name}_{part}") for part in parts]
    if any(output is not None for output in outputs):
        batch, heads = tokens.x.shape[:2]
        sizes = (batch, heads // recorder.problem.heads_k)
        frame = (recorder.buffers.get("centre"), _rotation(recorder))
        # Loading the rotation costs as much as a block, so a program then takes several.
        run = 8 if recorder.stages.int8_qk and recorder.device.is_hopper else 1
        options = {"QUERIES": name == "q", "RUN": run, "num_stages": 3 if run > 1 else 1}
        _launch(recorder, pool_blocks, tokens, *sizes, *frame, *outputs, run=run, **options)


def _reduce_channels(
    recorder: BlockRecorder, tokens: _Tokens, result: torch.Tensor, largest: float | None
) -> None:
    """Each channel's mean over the real keys, or the scale that maps its range to +-`largest`."""
    problem, partials = recorder.problem, recorder.buffers["partials"]
    _launch(recorder, reduce_blocks, tokens, partials, EXTENT=largest is not None)
    recorder.launch(
        reduce_heads,
        tokens.x.shape[0] * problem.heads_k,
        recorder.ragged,
        partials,
        recorder.buffers.get("key_counts"),
        _rotation(recorder) if largest is None else None,
        result,
        tokens.late_length(recorder),
        problem.heads_k,
        cdiv(tokens.length, tokens.block),
        LARGEST=largest,
        DIM=result.shape[2],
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
    x: Operand | Cache,
    ragged: Ragged,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block, its positions, which are real, and its flat [B, H] index."""
    if ragged is not None and len(x) == 4:  # its queries
        batch, head, block, _ = split_ragged(ragged, index, heads, 0, FIRST_BLOCK)
        request = request_at(ragged, batch, 0, 0)
        start, length = request.q_start, request.seq_q
    else:
        batch, head, block = split_index(index, heads, tl.cdiv(tokens, BLOCK))
        request = request_at(ragged, batch, 0, tokens)
        start, length = 0, request.seq_k
    positions = block * BLOCK + tl.arange(0, BLOCK)
    real = readable(x, request, positions, length, key_mask, mask_stride)
    values = load_tile(x, request, head, start + block * BLOCK, real, BLOCK, CHANNELS, DIM)
    return fp8.widen(values, tl.float16), positions, real, (batch * heads + head).to(tl.int64)


@triton.jit(do_not_specialize=_LENGTHS)
def pool_blocks(
    x: Operand | Cache,
    ragged: Ragged,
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
            index, x, ragged, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM
        )
        first = index % blocks * BLOCK
        rows, inside = head * tokens + positions, positions < tokens
        if key_mask is None and ragged is None:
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
            tl.store(biases + rows, finite_or_zero(tl.sum(values * centre[None, :], 1)), inside)
        if similarities is not None:
            tl.store(similarities + index, _similarity(values, share))
        if quantised is not None:
            levels, scale = _to_int8(values, QUERIES)
            offsets = tl.arange(0, BLOCK)[:, None] * DIM + channels[None, :]
            if QUERIES:
                tl.store(
                    quantised + (head * tokens + first) * DIM + offsets, levels, inside[:, None]
                )
                tl.store(scales + rows, scale, inside)
            else:  # in whole blocks, so that its strides outlast a growing K
                tl.store(quantised + index.to(tl.int64) * (BLOCK * DIM) + offsets, levels)
                tl.store(scales + index, scale)


@triton.jit(do_not_specialize=_LENGTHS)
def repair_queries(
    x: Operand,
    ragged: Ragged,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    means: tl.tensor,
    similarities: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Pool again, with 0 for NaN and infinity, a block whose statistics they have spoilt.

    A padded query may hold anything. `pool_blocks` would lose its pipelining by looking.
    """
    index = tl.program_id(0)
    if means is None:
        found = tl.load(similarities + index)
    else:
        found = tl.sum(tl.load(means + index.to(tl.int64) * DIM + tl.arange(0, DIM)))
    if not is_finite(found):
        values, _, real, _ = _load_block(
            index, x, ragged, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM
        )
        values, share = finite_or_zero(values), 1 / tl.sum(real.to(tl.int32))
        if means is not None:
            _store_mean(means + index.to(tl.int64) * DIM, values, share, False)
        if similarities is not None:
            tl.store(similarities + index, _similarity(values.to(tl.float32), share))


@triton.jit
def _similarity(values: tl.tensor, share: tl.tensor) -> tl.tensor:
    inverse_norms = tl.rsqrt(tl.maximum(tl.sum(values * values, 1), _TINY))
    direction = tl.sum(values * inverse_norms[:, None], 0) * share
    return tl.minimum(tl.sum(direction * direction), 1.0, tl.PropagateNan.ALL)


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
    """The levels, and their scale: one for each row, or one for all.

    Levels cannot hold NaN or infinity, so the scale does. As integers, those are the largest.
    """
    extent = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    extent = (extent if BY_ROW else tl.max(extent)).to(tl.float32, bitcast=True)
    scale = tl.where(extent < _TINY, _TINY, extent) / 127
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    levels = values * ((1 / scale)[:, None] if BY_ROW else 1 / scale) + 12582912.0
    return levels.to(tl.int32, bitcast=True).to(tl.int8), scale


@triton.jit
def _load_rotation(rotation: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The matrix is symmetric. Read as its transpose, it suits the matrix instructions."""
    return tl.load(rotation + tl.arange(0, DIM)[:, None] * DIM + tl.arange(0, DIM)[None, :]).T


@triton.jit(do_not_specialize=_LENGTHS)
def reduce_blocks(
    x: Operand | Cache,
    ragged: Ragged,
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
        tl.program_id(0), x, ragged, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM
    )
    # What is not finite must not reach the other blocks through a scale or a centre.
    if EXTENT:
        partial = tl.max(tl.abs(finite_or_zero(values)), 0)
    else:
        partial = finite_or_zero(tl.sum(values.to(tl.float32), 0))
    tl.store(partials + tl.program_id(0).to(tl.int64) * DIM + tl.arange(0, DIM), partial)


@triton.jit(do_not_specialize=_LENGTHS)
def reduce_heads(
    ragged: Ragged,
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
    if ragged is not None:
        request = request_at(ragged, tl.program_id(0) // heads, 0, 0)
        tokens = tl.maximum(request.seq_k - first_seen(request), 1)
    if LARGEST is None:
        result = tl.sum(totals, 0) / (
            tokens if key_counts is None else tl.maximum(tl.sum(counts), 1)
        )
    else:
        result = tl.maximum(tl.max(totals, 0), _TINY) / LARGEST
    if rotation is not None:
        result = tl.sum(result[:, None] * _load_rotation(rotation, DIM), 0) * DIM**-0.5
    tl.store(results + head * DIM + channels, result)


@triton.jit(do_not_specialize=_LENGTHS)
def quantise_values(
    x: Operand,
    ragged: Ragged,
    key_mask: tl.tensor,
    mask_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    scales: tl.tensor,
    quantised: tl.tensor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    values, _, _, head = _load_block(
        tl.program_id(0), x, ragged, key_mask, mask_stride, tokens, heads, BLOCK, CHANNELS, DIM
    )
    channels = tl.arange(0, DIM)
    inverse = 1 / tl.load(scales + head * DIM + channels)
    # The conversion would saturate an infinity, so it becomes NaN.
    levels = (values * inverse[None, :] + values * 0.0).to(quantised.dtype.element_ty).T
    if ORDER is not None:
        levels = ORDER(levels)
    first = quantised + tl.program_id(0).to(tl.int64) * (DIM * BLOCK)
    tl.store(first + channels[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], levels)
