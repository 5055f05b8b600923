"""A fixed number of tokens from each sequence, which stand for it."""

import triton
import triton.language as tl

from sparge_rocm._core.regrouping import SKETCH_SAMPLES
from sparge_rocm.backends.triton.block.plan import BlockRecorder
from sparge_rocm.backends.triton.common import Operand, finite_or_zero, load_rows
from sparge_rocm.backends.triton.regroup import sequences
from sparge_rocm.backends.triton.regroup.sequences import SIZES, Sequence, sequence_of, spread

SAMPLES = tl.constexpr(SKETCH_SAMPLES)
_ROWS = 32


def run(recorder: BlockRecorder) -> None:
    """Write the buffer "samples"."""
    problem, buffers = recorder.problem, recorder.buffers
    recorder.launch(
        sample_tokens,
        sequences.count(problem) * SKETCH_SAMPLES // _ROWS,
        *(Operand.of(problem.q), Operand.of(problem.k), buffers["movable"], buffers["samples"]),
        *sequences.sizes(recorder),
        ROWS=_ROWS,
        CHANNELS=problem.head_dim,
        DIM=recorder.dim,
    )


@triton.jit
def load_own(
    q: Operand,
    k: Operand,
    own: Sequence,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    if own.is_keys:
        rows = load_rows(k, own.batch, own.head, tokens, CHANNELS, DIM)
    else:
        rows = load_rows(q, own.batch, own.head, tokens, CHANNELS, DIM)
    return rows


@triton.jit(do_not_specialize=SIZES)
def sample_tokens(
    q: Operand,
    k: Operand,
    movable: tl.tensor,
    samples: tl.tensor,
    counts: tl.tensor,
    items: tl.tensor,
    heads_q: tl.tensor,
    heads_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    number, tile = tl.program_id(0) // (SAMPLES // ROWS), tl.program_id(0) % (SAMPLES // ROWS)
    own = sequence_of(number, counts, items, heads_q, heads_k, seq_q, seq_k)
    rows = tile * ROWS + tl.arange(0, ROWS)
    as_keys = ~own.is_keys & (seq_q == seq_k)  # so that each query meets its own key
    listed = own.listed + tl.where(as_keys, seq_q, 0)
    count = tl.where(as_keys, tl.load(counts + items * heads_q + own.batch * heads_k), own.count)
    tokens = tl.load(movable + listed + spread(rows, count, SAMPLES), count > 0, 0)
    values = tl.where(count > 0, finite_or_zero(load_own(q, k, own, tokens, CHANNELS, DIM)), 0.0)
    offsets = rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    tl.store(samples + number.to(tl.int64) * SAMPLES * DIM + offsets, values)


@triton.jit
def load_sample(
    sample: tl.tensor, heads: tl.tensor, rows: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    return tl.load(sample_addresses(sample, heads, rows, DIM, DIM))


@triton.jit
def sample_addresses(
    sample: tl.tensor, heads: tl.tensor, rows: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Of the first WIDTH channels. So many consecutive heads take turns to give a row."""
    starts = (rows % heads * SAMPLES + rows) * DIM
    return sample + starts[:, None] + tl.arange(0, WIDTH)[None, :]
