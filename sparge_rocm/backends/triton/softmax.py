"""The online softmax and its gradient, for every attention kernel, Triton or Gluon.

Scores stay raw until they meet `scale`, which is positive and includes log2(e). A row's state is
`row_max`, its largest scaled score so far, and `row_sum`, the sum of its weights relative to that.

A row that sees a score that is not finite ends with a NaN or infinite state, never as an empty row.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))

LOWEST = tl.constexpr(-3e38)
"""Where `row_max` starts. It is finite, so a row that has seen nothing never computes inf - inf."""

_HIDDEN = tl.constexpr(float("-inf"))
_SPOILT = tl.constexpr(float("inf"))
_SPOILT_INT = tl.constexpr(2**31 - 1)
_MAX_DROP = tl.constexpr(32)  # log2 units, which leaves fp32 room for the sums
_HIDDEN_INT = tl.constexpr(-(2**31))
_LN_2 = tl.constexpr(math.log(2))


class State(NamedTuple):
    acc: Any
    row_max: Any
    row_sum: Any


@triton.jit
def _make_hideable(scores: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Integers have no -inf. From a scale of 2^-23 up, the lowest of them weighs nothing."""
    if scores.dtype.is_int():
        bits = scale.to(tl.int32, bitcast=True)
        doublings = tl.maximum(127 - 23 - (bits >> 23 & 0xFF), 0)
        scores >>= tl.minimum(doublings, 31)[:, None]
        scale = (bits + (doublings << 23)).to(tl.float32, bitcast=True)
    return scores, scale


@triton.jit
def _split_columns(columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """On Hopper bits 1 and 2 of a column name the thread, so the rest is a constant in the code."""
    return columns[None, :] & 6, columns[None, :] & ~6


@triton.jit
def add_fill_bias(
    scores: tl.tensor,
    scale: tl.tensor,
    columns: tl.tensor,
    filled: tl.tensor,
    biases: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores of pooled keys, and their scale. `columns` count from the start of the tile.

    The word `filled` has a bit for each block. `biases` points to the tile's biases, in log2 units,
    which are NaN for a group that is not finite.
    """
    scores, scale = _make_hideable(scores, scale)
    GROUPS: tl.constexpr = BLOCK_N // 32
    thread, rest = _split_columns(columns)
    live = (filled >> thread // GROUPS) & (1 << rest // GROUPS) != 0
    bias = tl.where(live, tl.load(biases + columns)[None, :], _HIDDEN)
    if scores.dtype.is_int():
        raised = scores + (bias * (1 / scale)[:, None] + 0.5).to(tl.int32)
        scores = tl.where(
            tl.abs(bias) < _SPOILT, raised, tl.where(bias < 0, _HIDDEN_INT, _SPOILT_INT)
        )
    else:
        scores += bias * (1 / scale)
    return scores, scale


@triton.jit
def apply_mask(
    scores: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    first_key: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    seq_k: tl.tensor,
    min_offset: tl.tensor,
    max_offset: tl.tensor,
    mask_id: tl.tensor = None,
    boxes: tl.tensor = None,
    bitmasks: tl.tensor = None,
    BLOCK_M: tl.constexpr = 128,
    BLOCK_N: tl.constexpr = 128,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores and their scale under the window, the sequence's end and `real` (or None).

    Element mask `mask_id` of a `BlockLut` applies too. For a tile whose rows are keys, swap the two
    sides throughout, and pass the window as (-max_offset, -min_offset).
    """
    scores, scale = _make_hideable(scores, scale)
    first, last = queries + min_offset, tl.minimum(queries + max_offset, seq_k - 1)
    if boxes is not None:
        box = boxes + 6 * mask_id.to(tl.int64)
        inside = (queries >= tl.load(box)) & (queries < tl.load(box + 1))
        first = tl.maximum(tl.maximum(first, tl.load(box + 2)), queries + tl.load(box + 4))
        last = tl.minimum(tl.minimum(last, tl.load(box + 3) - 1), queries + tl.load(box + 5))
        last = tl.where(inside, last, -1)
    first, last = first - first_key, last - first_key
    thread, rest = _split_columns(columns)
    seen = (rest >= first[:, None] - thread) & (rest <= last[:, None] - thread)
    if real is not None:
        seen &= real[None, :]
    if bitmasks is not None:
        WORDS: tl.constexpr = BLOCK_N // 32
        words = bitmasks + mask_id.to(tl.int64) * (BLOCK_M * WORDS) + first_key % BLOCK_N // 32
        words += queries % BLOCK_M * WORDS
        for i in tl.static_range((columns.shape[0] + 31) // 32):
            word = tl.load(words + i)[:, None] >> thread
            if columns.shape[0] < 32:
                word >>= first_key % 32
            seen &= (rest >> 5 != i) | (word & (1 << (rest & 31)) != 0)
    if not scores.dtype.is_int():
        scores += scores * 0.0  # or a score of -inf would pass for a hidden one
    return tl.where(seen, scores, _HIDDEN_INT if scores.dtype.is_int() else _HIDDEN), scale


@triton.jit
def cap(scores: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Soft-capped scores, still raw, and their derivative. This comes before any mask."""
    ceiling = softcap * LOG2_E / scale
    x = scores * (1 / ceiling) + scores * 0.0  # or an infinite score would come out finite
    far = 1 - 2 / (tl.exp2(2 * LOG2_E * tl.minimum(x, 20.0, tl.PropagateNan.ALL)) + 1)
    squared = x * x  # near 0 that form of tanh cancels, and the series is exact to fp32
    near = 1 + squared * (squared * (2 / 15) - 1 / 3)
    tanh = tl.where(squared < 2.0**-6, x * near, far)
    return tl.where(squared < 2.0**-6, scores * near, far * ceiling), 1 - tanh * tanh


@triton.jit
def _maximum_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def max_of(scores: tl.tensor, FULL: tl.constexpr = False, VOTES: tl.constexpr = False) -> tl.tensor:
    """Each row's largest raw score, as a float.

    In a FULL tile nothing is hidden, so -inf is a score. A maximum that VOTES must not drop a NaN,
    which otherwise shows through its weight.
    """
    if scores.dtype.is_int():
        largest = tl.max(scores, 1)
        tile_max = tl.where(largest == _HIDDEN_INT, _HIDDEN, largest.to(tl.float32))
        if not FULL:
            tile_max = tl.where(largest == _SPOILT_INT, _SPOILT, tile_max)
    else:
        tile_max = tl.reduce(scores, 1, _maximum_or_nan) if VOTES else tl.max(scores, 1)
        if FULL:
            tile_max = tl.where(tile_max == _HIDDEN, _SPOILT, tile_max)
    return tile_max


@triton.jit
def after_full_tiles(row_sum: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """A full tile hides nothing, so a row that has no weight after one saw only scores of -inf.

    This spares a loop over float scores `max_of`'s FULL.
    """
    return tl.where((row_sum == 0) & (tiles > 0), float("nan"), row_sum)


@triton.jit
def needs_tile(
    tile_max: tl.tensor, scale: tl.tensor, row_max: tl.tensor, threshold: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """Each row's PV-skip vote, from its largest raw score in the tile."""
    return ~(tile_max * scale - row_max + threshold <= 0) & real


@triton.jit
def online_softmax(
    scores: tl.tensor,
    tile_max: tl.tensor,
    scale: tl.tensor,
    row_max: tl.tensor,
    BOOST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step. `tile_max` is each row's largest raw score, and weights are scaled by 2 ** BOOST.

    Returns the tile's weights, the factor for all that came before, and the new `row_max`.
    """
    if scores.dtype.is_int():  # a query that is not finite has such a scale, but may see nothing
        scale = tl.where(tile_max == _HIDDEN, 1.0, scale)
    scaled_max = tile_max * scale
    new_max = tl.maximum(row_max, scaled_max)
    # fma(score, scale, -max) leaves the rounding error of the max in the exponent, and past 2^23
    # that error alone can overflow the weights. Scores so large are at least 1 apart in fp32, so
    # scaling them by a power of two, which is exact, loses nothing that they still hold.
    power = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    factor = tl.where(tl.abs(scaled_max) < 2.0**23, scale, power)
    # A bare difference would be fused, too.
    gap = tl.where(scaled_max < row_max, scaled_max - row_max, 0.0)
    if BOOST:
        gap += BOOST
    shift = gap - tl.maximum(tile_max, -1e30) * factor
    weights = tl.exp2(scores.to(tl.float32) * factor[:, None] + shift[:, None])
    return weights, tl.exp2(row_max - new_max), new_max


@triton.jit
def block_softmax(
    scores: tl.tensor,
    tile_max: tl.tensor,
    scale: tl.tensor,
    row_max: tl.tensor,
    base: tl.tensor,
    BOOST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax`, and last the new `base`: what the sums are relative to.

    That is `row_max`, unless the weights go to fp8, which BOOST says. There a tile far below the
    row's maximum would round to nothing, so the base follows each tile's own maximum.
    """
    if BOOST:
        weights, _, new_base = online_softmax(scores, tile_max, scale, row_max - _MAX_DROP, BOOST)
        rescale, row_max = tl.exp2(base - new_base), tl.maximum(row_max, new_base)
    else:
        weights, rescale, row_max = online_softmax(scores, tile_max, scale, row_max, BOOST)
        new_base = row_max
    return weights, rescale, row_max, new_base


@triton.jit
def finish(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, BOOST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The output and lse. An empty row has row_sum = 0, and gives zeros and -inf."""
    inverse = tl.where((row_sum == 0) & (row_max < _SPOILT), 0.0, 1 / row_sum)
    return acc * inverse[:, None], (row_max + (tl.log2(row_sum) - BOOST)) * _LN_2


@triton.jit
def exp_scores(scores: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """P in the backward pass. The caller broadcasts `shift` along the keys.

    For huge scores the rounding of lse alone could overflow it, so it is held to 1.
    """
    return tl.exp2(tl.minimum(scores * scale + shift, 0.0))


@triton.jit
def score_gradients(weights: tl.tensor, d_weights: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """dS without its factor of the call's scale, which the finished dQ and dK take."""
    return weights * (d_weights - delta)
