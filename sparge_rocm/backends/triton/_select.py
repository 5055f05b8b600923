"""The best blocks of a row, found in at most 32 passes over its scores and without sorting."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

CHUNK = tl.constexpr(128)
"""Columns that a program holds at once. Rows of any length are walked in such chunks."""

EXCLUDED = tl.constexpr(float("-inf"))


class Scores(NamedTuple):
    """Columns start..stop of a row. Blocks that are not candidates score `EXCLUDED`."""

    row: Any
    start: Any
    stop: Any
    top: Any


@triton.jit
def load_chunk(scores: Scores, start: tl.tensor) -> tl.tensor:
    columns = start + tl.arange(0, CHUNK)
    return tl.load(scores.row + columns, columns < scores.stop, EXCLUDED)


@triton.jit
def _weight(values: tl.tensor, top: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """Top-k is the mass rule with every block weighing 1."""
    return tl.exp(values - top) if BY_MASS else 1.0


@triton.jit
def weigh(
    scores: Scores, cut: tl.tensor, BY_MASS: tl.constexpr, INCLUSIVE: tl.constexpr
) -> tl.tensor:
    """The weight of the blocks above `cut`."""
    total = tl.zeros([CHUNK], tl.float32)
    for start in range(scores.start, scores.stop, CHUNK):
        values = load_chunk(scores, start)
        above = values >= cut if INCLUSIVE else values > cut
        total += tl.where(above, _weight(values, scores.top, BY_MASS), 0.0)
    return tl.sum(total)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    """The float at this position among all floats in ascending order."""
    bits = tl.where(rank >> 31 != 0, rank & 0x7FFFFFFF, rank ^ 0xFFFFFFFF)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def find_cut(
    scores: Scores, budget: tl.tensor, BY_MASS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """All blocks above the cut are chosen. Returns it, and how many of those at it are too.

    `budget` is positive, and at most the weight of all candidates.
    """
    rank, bit = tl.zeros([], tl.uint32), tl.full([], 1 << 31, tl.uint32)
    while bit != 0:
        weight = weigh(scores, _unrank(rank | bit), BY_MASS, True)
        rank, bit = tl.where(weight >= budget, rank | bit, rank), bit >> 1
        if not BY_MASS:
            bit = tl.where(weight == budget, 0, bit)  # any cut between two scores will do
    cut = _unrank(rank)
    missing = budget - weigh(scores, cut, BY_MASS, False)
    return cut, tl.maximum(tl.ceil(missing / _weight(cut, scores.top, BY_MASS)), 1.0)
