"""P and dS, as every gather backward kernel works them out."""

import triton
import triton.language as tl

from sparge_rocm.backends.triton import softmax
from sparge_rocm.backends.triton.common import Operand, token_pointer
from sparge_rocm.backends.triton.gather.common import Rows, Shape, load_parts

_NOTHING = tl.constexpr(float("-inf"))


@triton.jit
def row_terms(
    out: Operand,
    d_out: Operand,
    lse: Operand,
    d_lse: tl.tensor,
    batch: tl.tensor,
    rows: Rows,
    S: Shape,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which rows are not empty, and each one's shift (-lse in log2 units) and delta."""
    where = token_pointer(
        Operand(0, lse.batch_stride, lse.head_stride, lse.token_stride),
        *(batch, rows.heads, rows.queries),
    )
    row_lse = tl.load(lse.data + where, rows.real, _NOTHING)
    active = row_lse != _NOTHING  # an empty row passes nothing on, whatever arrives for it
    d_out_parts = load_parts(d_out, batch, rows.heads, rows.queries, active, S.v_parts)
    out_parts = load_parts(out, batch, rows.heads, rows.queries, active, S.v_parts)
    delta = -tl.load(d_lse + where, active, 0)
    for i in tl.static_range(len(out_parts)):
        delta += tl.sum(out_parts[i].to(tl.float32) * d_out_parts[i].to(tl.float32), 1)
    return active, tl.where(active, -softmax.LOG2_E * row_lse, _NOTHING), delta


@triton.jit
def weigh(
    scores: tl.tensor,
    d_weights: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """[rows, keys] tiles of P, and of dS without the scale. No mask applies."""
    log2_scale = scale * softmax.LOG2_E
    if softcap is not None:
        scores, slopes = softmax.cap(scores, log2_scale, softcap)
    # `exp_scores` absorbs a NaN, which dV must show. Such a row's `delta` is NaN too.
    weights = softmax.exp_scores(scores, log2_scale, shift[:, None]) + (delta * 0.0)[:, None]
    d_scores = softmax.score_gradients(weights, d_weights, delta[:, None])
    if softcap is not None:
        d_scores *= slopes
    return weights, d_scores
