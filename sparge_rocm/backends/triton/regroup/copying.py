"""Copy tokens into an order, or back out of it."""

from typing import Any

import torch
import triton
import triton.language as tl

from sparge_rocm._core.util import cdiv
from sparge_rocm.backends.triton.common import Operand, split_index, token_pointer
from sparge_rocm.backends.triton.launch import Recorder

_TILE_CHANNELS = 2**13


def copy(
    recorder: Recorder[Any],
    given: torch.Tensor,
    ordered: torch.Tensor,
    order: torch.Tensor,
    numbers: tuple[Any, ...] = (None, 0, 0, None),
    back: bool = False,
) -> None:
    """`given` is [B, H, S, D] in the caller's order, and `ordered` is contiguous.

    `numbers` go along, one for each token: the caller's, their two outer strides, and the ordered.
    """
    batch, heads, tokens, channels = ordered.shape
    dim = triton.next_power_of_2(channels)
    rows = max(1, min(_TILE_CHANNELS // dim, 128))
    recorder.launch(
        copy_tokens,
        batch * heads * cdiv(tokens, rows),
        *(Operand.of(given), ordered, order, *numbers, heads, tokens),
        BACK=back,
        ROWS=rows,
        CHANNELS=channels,
        DIM=dim,
    )


@triton.jit
def _exchange(given: tl.tensor, ordered: tl.tensor, mask: tl.tensor, BACK: tl.constexpr) -> None:
    if BACK:
        tl.store(given, tl.load(ordered, mask), mask)
    else:
        tl.store(ordered, tl.load(given, mask), mask)


@triton.jit(do_not_specialize=("batch_stride", "head_stride", "heads", "length"))
def copy_tokens(
    given: Operand,
    ordered: tl.tensor,
    order: tl.tensor,
    given_numbers: tl.tensor,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    ordered_numbers: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    batch, head, tile = split_index(tl.program_id(0), heads, tl.cdiv(length, ROWS))
    first = (batch * heads + head).to(tl.int64) * length + tile * ROWS
    rows, channels = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    inside = tile * ROWS + rows < length
    tokens = tl.load(order + first + rows, inside, 0)
    _exchange(
        token_pointer(given, batch, head, tokens)[:, None] + channels,
        ordered + first * CHANNELS + (rows[:, None] * CHANNELS + channels),
        inside[:, None] & (channels < CHANNELS),
        BACK,
    )
    if given_numbers is not None:
        own = given_numbers + batch * batch_stride + head * head_stride
        _exchange(own + tokens, ordered_numbers + first + rows, inside, BACK)
