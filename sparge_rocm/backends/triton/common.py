"""Addressing that several kernels share."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sparge_rocm._core.problem import strides_of

MAX_TOKEN_STRIDE = 2**24 - 2**8  # offsets within a block are 32-bit


class Operand(NamedTuple):
    """A [B, H, S, D] tensor as kernels take it."""

    data: Any
    batch_stride: Any
    head_stride: Any
    token_stride: Any

    @classmethod
    def of(cls, x: torch.Tensor) -> "Operand":
        return cls(x, *strides_of(x)[:3])


def is_aligned(x: torch.Tensor | None, step: int = 16) -> bool:
    """Whether Triton can copy 16 bytes at a time. A `step` of 8 needs gather's `offsets_of`."""
    if x is None:
        return True
    return not (x.data_ptr() % 16 or any(n % step for n in (x.shape[3], *Operand.of(x)[1:])))


@triton.jit
def program_index() -> tl.tensor:
    """In a grid that may have been folded into two dimensions."""
    return tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def rolled(BOUND: tl.constexpr) -> tl.tensor:
    """A bound that keeps its loop rolled, since LLVM cannot know that a grid has one z.

    In unrolled code it may put products off past a later branch, and hold all their operands.
    """
    return BOUND * tl.num_programs(2)


@triton.jit
def split_index(
    index: tl.tensor, heads: tl.tensor, blocks: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A flat [B, H, N] index as (batch, head, block)."""
    return index // blocks // heads, index // blocks % heads, index % blocks


@triton.jit
def token_pointer(x: Operand, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (
        x.data
        + batch.to(tl.int64) * x.batch_stride
        + head.to(tl.int64) * x.head_stride
        + token.to(tl.int64) * x.token_stride
    )


@triton.jit
def tile_pointers(
    x: Operand,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    offsets = tl.arange(0, TOKENS)[:, None] * x.token_stride + tl.arange(0, DIM)[None, :]
    return token_pointer(x, batch, head, first) + offsets


@triton.jit
def load_cells(pointers: tl.tensor, real: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """With zeros past CHANNELS, and in the rows where `real` (which may be None) is False."""
    channels = tl.arange(0, pointers.shape[1])[None, :]
    if real is not None:
        tokens = tl.load(pointers, real[:, None] & (channels < CHANNELS), 0.0)
    elif pointers.shape[1] > CHANNELS:
        tokens = tl.load(pointers, channels < CHANNELS, 0.0)
    else:
        tokens = tl.load(pointers)
    return tokens


@triton.jit
def load_tokens(
    x: Operand,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    real: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """[TOKENS, DIM], with the zeros of `load_cells`."""
    return load_cells(tile_pointers(x, batch, head, first, TOKENS, DIM), real, CHANNELS)


@triton.jit
def store_tokens(
    x: Operand,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Write the part of `tokens` that lies within `length` and CHANNELS."""
    rows, channels = tl.arange(0, tokens.shape[0])[:, None], tl.arange(0, tokens.shape[1])[None, :]
    pointers = token_pointer(x, batch, head, first) + (rows * x.token_stride + channels)
    tl.store(pointers, tokens, (first + rows < length) & (channels < CHANNELS))


@triton.jit
def lut_index(
    batch: tl.tensor, head: tl.tensor, owner: tl.tensor, lut_batch: tl.tensor, lut_head: tl.tensor
) -> tl.tensor:
    """A list's counts start at 3 times this."""
    return (batch * lut_batch + head * lut_head + owner).to(tl.int64)


@triton.jit
def lut_row(index: tl.tensor, starts: tl.tensor) -> tl.tensor:
    """A list's indices and mask ids start at this times the width. `starts` may be None."""
    if starts is not None:
        index = tl.load(starts + index).to(tl.int64)
    return index


@triton.jit
def load_rows(
    x: Operand,
    batch: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Scattered tokens, of one head or one each, as [len(tokens), DIM], zero past CHANNELS."""
    channels = tl.arange(0, DIM)[None, :]
    return tl.load(
        token_pointer(x, batch, head, tokens)[:, None] + channels, channels < CHANNELS, 0
    )


@triton.jit
def real_keys(
    keys: tl.tensor,
    seq_k: tl.tensor,
    key_mask: tl.tensor,
    batch: tl.tensor,
    mask_stride: tl.tensor,
    first: tl.tensor = None,
) -> tl.tensor:
    """Which of these positions hold a key that is not padding. `key_mask` may be None.

    Those before `first` are padding too.
    """
    real = keys < seq_k
    if first is not None:
        real &= keys >= first
    if key_mask is not None:
        real = tl.load(key_mask + batch.to(tl.int64) * mask_stride + keys, real, 0) != 0
    return real


@triton.jit
def meets_span(
    bounds: tl.tensor, tokens: tl.tensor, first: tl.tensor, last: tl.tensor
) -> tl.tensor:
    """Whether tokens first..last meet the slice whose two bounds are stored at `bounds`."""
    start, stop = tl.load(bounds), tl.load(bounds + 1)
    start = tl.where(start < 0, tl.maximum(start + tokens, 0), start)
    stop = tl.where(stop < 0, stop + tokens, tl.minimum(stop, tokens))
    return (start < stop) & (first < stop) & (last >= start)


@triton.jit
def of_head(values: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A threshold that arrives as a number or as a table."""
    if isinstance(values, tl.tensor) and values.dtype.is_ptr():
        values = tl.load(values + head)
    return values


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def finite_or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(is_finite(x), x, 0.0).to(x.dtype)
