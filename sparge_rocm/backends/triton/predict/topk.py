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
    row_max: Any


@triton.jit
def load_chunk(scores: Scores, start: tl.tensor) -> tl.tensor:
    columns = start + tl.arange(0, CHUNK)
    return tl.load(scores.row + columns, columns < scores.stop, EXCLUDED)


@triton.jit
def _weight(values: tl.tensor, row_max: tl.tensor, USE_CDF: tl.constexpr) -> tl.tensor:
    """Top-k is the mass rule with every block weighing 1."""
    return tl.exp(values - row_max) if USE_CDF else 1.0


@triton.jit
def mass_above(
    scores: Scores, cut: tl.tensor, USE_CDF: tl.constexpr, INCLUSIVE: tl.constexpr
) -> tl.tensor:
    """The weight of the blocks above `cut`."""
    total = tl.zeros([CHUNK], tl.float32)
    for start in range(scores.start, scores.stop, CHUNK):
        values = load_chunk(scores, start)
        above = values >= cut if INCLUSIVE else values > cut
        total += tl.where(above, _weight(values, scores.row_max, USE_CDF), 0.0)
    return tl.sum(total)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    """The float at this position among all floats in ascending order."""
    bits = tl.where(rank >> 31 != 0, rank & 0x7FFFFFFF, rank ^ 0xFFFFFFFF)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def find_cut(
    scores: Scores, budget: tl.tensor, USE_CDF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """All blocks above the cut are chosen. Returns it, and how many of those at it are too.

    `budget` is positive, and at most the weight of all candidates.
    """
    rank, bit = tl.zeros([], tl.uint32), tl.full([], 1 << 31, tl.uint32)
    while bit != 0:
        weight = mass_above(scores, _unrank(rank | bit), USE_CDF, True)
        rank, bit = tl.where(weight >= budget, rank | bit, rank), bit >> 1
        if not USE_CDF:
            bit = tl.where(weight == budget, 0, bit)  # any cut between two scores will do
    cut = _unrank(rank)
    missing = budget - mass_above(scores, cut, USE_CDF, False)
    return cut, tl.maximum(tl.ceil(missing / _weight(cut, scores.row_max, USE_CDF)), 1.0)
