"""The two numbers for each query that a backward kernel over blocks needs, Triton or Gluon."""

import torch
import triton
import triton.language as tl

from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.workspace import Buffer
from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.block.plan import BlockRecorder
from sparge_rocm.backends.triton.common import Operand, load_tokens, split_index

PADDING = tl.constexpr(128)
"""A head's row terms are padded to a multiple of this, so a tile loads them with no mask."""

_NOTHING = tl.constexpr(float("-inf"))
_CELLS = 8192


def terms_buffer(problem: BlockProblem) -> Buffer:
    padded = cdiv(problem.seq_q, PADDING.value) * PADDING.value
    return Buffer((2, problem.batch, problem.heads_q, padded), torch.float32)


def write_terms(recorder: BlockRecorder) -> None:
    """Each query's shift and its delta, as the two halves of the buffer "terms".

    The shift is -lse in log2 units, or -inf for an empty row and for padding, whose delta is 0.
    """
    terms, (out, lse, d_out, d_lse) = recorder.buffers["terms"], recorder.grads
    _, heads, tokens, channels = out.shape
    dim = triton.next_power_of_2(max(channels, 64))
    rows = _CELLS // dim
    recorder.launch(
        write_row_terms,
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
def write_row_terms(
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
    tl.store(shifts + target, tl.where(empty, _NOTHING, -softmax.LOG2_E * row_lse))
    tl.store(deltas + target, tl.where(empty, 0.0, delta))
