"""The online softmax, for every kind of tile in every attention kernel, Triton or Gluon.

Scores stay raw until they meet `scale`, which is positive and includes log2(e). A row's state is
`top`, its largest scaled score so far, and `total`, the sum of its weights relative to that.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))

LOWEST = tl.constexpr(-3e38)
"""Where `top` starts. It is finite, so a row that has seen nothing never computes inf - inf."""

_HIDDEN = tl.constexpr(float("-inf"))
_HIDDEN_INT = tl.constexpr(-(2**31))
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _make_hideable(scores: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Integers have no -inf. From a scale of 2^-23 up, the lowest of them weighs nothing."""
    if scores.dtype.is_int():
        bits = scale.to(tl.int32, bitcast=True)
        doublings = tl.maximum(127 - 23 - (bits >> 23), 0)
        scores >>= tl.minimum(doublings, 31)[:, None]
        scale = (bits + (doublings << 23)).to(tl.float32, bitcast=True)
    return scores, scale


@triton.jit
def _split_columns(columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """On Hopper bits 1 and 2 of a column name the thread, so the rest is a constant in the code."""
    return columns[None, :] & 6, columns[None, :] & ~6


@triton.jit
def weigh(
    scores: tl.tensor,
    scale: tl.tensor,
    columns: tl.tensor,
    filled: tl.tensor,
    biases: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores of pooled keys, and their scale. `columns` count from the start of the tile.

    The word `filled` has a bit for each block. `biases` points to the tile's biases, in log2 units.
    """
    scores, scale = _make_hideable(scores, scale)
    GROUPS: tl.constexpr = BLOCK_N // 32
    thread, rest = _split_columns(columns)
    live = (filled >> thread // GROUPS) & (1 << rest // GROUPS) != 0
    bias = tl.where(live, tl.load(biases + columns)[None, :], _HIDDEN)
    if scores.dtype.is_int():
        raised = scores + (bias * (1 / scale)[:, None] + 0.5).to(tl.int32)
        scores = tl.where(bias == _HIDDEN, _HIDDEN_INT, raised)
    else:
        scores += bias * (1 / scale)
    return scores, scale


@triton.jit
def hide(
    scores: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    first_key: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    seq_k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    cut: tl.tensor = None,
    limits: tl.tensor = None,
    bits: tl.tensor = None,
    BLOCK_M: tl.constexpr = 128,
    BLOCK_N: tl.constexpr = 128,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores and their scale under the band, the sequence's end and `real` (or None).

    Record `cut` of `limits` or `bits` applies too: see `_tiles.Lists`. For a tile whose rows are
    keys, swap the two sides throughout, and pass the band as (-high, -low).
    """
    scores, scale = _make_hideable(scores, scale)
    first, last = queries + low, tl.minimum(queries + high, seq_k - 1)
    if limits is not None:
        record = limits + 6 * cut.to(tl.int64)
        inside = (queries >= tl.load(record)) & (queries < tl.load(record + 1))
        first = tl.maximum(tl.maximum(first, tl.load(record + 2)), queries + tl.load(record + 4))
        last = tl.minimum(tl.minimum(last, tl.load(record + 3) - 1), queries + tl.load(record + 5))
        last = tl.where(inside, last, -1)
    first, last = first - first_key, last - first_key
    thread, rest = _split_columns(columns)
    seen = (rest >= first[:, None] - thread) & (rest <= last[:, None] - thread)
    if real is not None:
        seen &= real[None, :]
    if bits is not None:
        WORDS: tl.constexpr = BLOCK_N // 32
        words = bits + cut.to(tl.int64) * (BLOCK_M * WORDS) + first_key % BLOCK_N // 32
        words += queries % BLOCK_M * WORDS
        for i in tl.static_range(columns.shape[0] // 32):
            word = tl.load(words + i)[:, None] >> thread
            seen &= (rest >> 5 != i) | (word & (1 << (rest & 31)) != 0)
    return tl.where(seen, scores, _HIDDEN_INT if scores.dtype.is_int() else _HIDDEN), scale


@triton.jit
def cap(scores: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Soft-capped scores, still raw, and their derivative. This comes before any hiding."""
    ceiling = softcap * LOG2_E / scale
    x = scores * (1 / ceiling)
    far = 1 - 2 / (tl.exp2(2 * LOG2_E * tl.minimum(x, 20.0, tl.PropagateNan.ALL)) + 1)
    squared = x * x  # near 0 that form of tanh cancels, and the series is exact to fp32
    near = 1 + squared * (squared * (2 / 15) - 1 / 3)
    tanh = tl.where(squared < 2.0**-6, x * near, far)
    return tl.where(squared < 2.0**-6, scores * near, far * ceiling), 1 - tanh * tanh


@triton.jit
def peak_of(scores: tl.tensor) -> tl.tensor:
    """Each row's largest raw score, as a float."""
    peak = tl.max(scores, 1)
    if scores.dtype.is_int():
        peak = tl.where(peak == _HIDDEN_INT, _HIDDEN, peak.to(tl.float32))
    return peak


@triton.jit
def needs_tile(
    peak: tl.tensor, scale: tl.tensor, top: tl.tensor, threshold: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """Each row's PV-skip vote, from its largest raw score in the tile."""
    return (peak * scale - top + threshold > 0) & real


@triton.jit
def absorb(
    scores: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    top: tl.tensor,
    BOOST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step. `peak` is each row's largest raw score, and weights are scaled by 2 ** BOOST.

    Returns the tile's weights, the factor for all that came before, and the new `top`.
    """
    tile_top = peak * scale
    new_top = tl.maximum(top, tile_top)
    # fma(score, scale, -top) leaves the rounding error of `top` in the exponent, and past 2^23
    # that error alone can overflow the weights. Scores so large are at least 1 apart in fp32, so
    # scaling them by a power of two, which is exact, loses nothing that they still hold.
    power = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    factor = tl.where(tl.abs(tile_top) < 2.0**23, scale, power)
    gap = tl.where(tile_top < top, tile_top - top, 0.0)  # a bare difference would be fused, too
    if BOOST:
        gap += BOOST
    shift = gap - tl.maximum(peak, -1e30) * factor
    weights = tl.exp2(scores.to(tl.float32) * factor[:, None] + shift[:, None])
    return weights, tl.exp2(top - new_top), new_top


@triton.jit
def finish(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, BOOST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The output and lse. An empty row has total = 0, and gives zeros and -inf."""
    inverse = tl.where(total == 0, 0.0, 1 / total)
    return acc * inverse[:, None], (top + (tl.log2(total) - BOOST)) * _LN_2
