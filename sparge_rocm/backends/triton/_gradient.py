"""The steps that every backward kernel shares, Triton or Gluon.

As in `_softmax`, scores stay raw until they meet `scale`, which includes log2(e).
"""

import torch
import triton
import triton.language as tl

from sparge_rocm._call import count_blocks
from sparge_rocm.backends.triton import _softmax
from sparge_rocm.backends.triton._common import load_tokens, split_index
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._plan import Operand

PADDING = tl.constexpr(128)
"""A head's row terms are padded to a multiple of this, so a tile loads them with no mask."""

_NOTHING = tl.constexpr(float("-inf"))
_CELLS = 8192


def empty_terms(lse: torch.Tensor) -> torch.Tensor:
    """Room for the row terms of a [B, H, S] lse: fp32 [2, B, H, padded S]."""
    batch, heads, tokens = lse.shape
    return lse.new_empty(2, batch, heads, count_blocks(tokens, PADDING.value) * PADDING.value)


def write_terms(
    device: Device,
    terms: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    d_lse: torch.Tensor,
) -> None:
    """Each query's shift, `terms[0]`, and its delta, `terms[1]`.

    The shift is -lse in log2 units, or -inf for an empty row and for padding, whose delta is 0.
    `lse` and `d_lse` are contiguous.
    """
    _, heads, tokens, channels = out.shape
    dim = triton.next_power_of_2(max(channels, 64))
    rows = _CELLS // dim
    device.launch(
        row_terms,
        terms[0].numel() // rows,
        Operand.of(out),
        Operand.of(d_out),
        lse,
        d_lse,
        *terms,
        tokens,
        heads,
        ROWS=rows,
        CHANNELS=channels,
        DIM=dim,
    )


@triton.jit(do_not_specialize=("seq_q", "heads"))
def row_terms(
    out: Operand,
    d_out: Operand,
    lse: tl.tensor,
    d_lse: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    seq_q: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    tiles = tl.cdiv(seq_q, PADDING) * (PADDING // ROWS)
    batch, head, tile = split_index(tl.program_id(0), heads, tiles)
    queries = tile * ROWS + tl.arange(0, ROWS)
    real = queries < seq_q
    left = load_tokens(out, batch, head, tile * ROWS, real, ROWS, CHANNELS, DIM)
    right = load_tokens(d_out, batch, head, tile * ROWS, real, ROWS, CHANNELS, DIM)
    source = (batch * heads + head).to(tl.int64) * seq_q + queries
    row_lse = tl.load(lse + source, real, _NOTHING)
    delta = tl.sum(left.to(tl.float32) * right.to(tl.float32), 1) - tl.load(d_lse + source, real, 0)
    target = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    empty = row_lse == _NOTHING
    tl.store(shifts + target, tl.where(empty, _NOTHING, -_softmax.LOG2_E * row_lse))
    tl.store(deltas + target, tl.where(empty, 0.0, delta))


@triton.jit
def weights_of(scores: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """P. The caller broadcasts `shift` along the keys.

    For huge scores the rounding of lse alone could overflow it, so it is held to 1.
    """
    return tl.exp2(tl.minimum(scores * scale + shift, 0.0))


@triton.jit
def score_gradients(weights: tl.tensor, d_weights: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """dS without its factor of the call's scale, which the finished dQ and dK take."""
    return weights * (d_weights - delta)
