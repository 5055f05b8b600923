"""What registers mean as numbers and matrices, worked out element by element."""

import itertools
import math

import numpy as np

from ._case import Array

# Bits of exponent and of mantissa, in the order of cbsz and blgp
FORMATS = {"fp8": (4, 3), "bf8": (5, 2), "fp6": (2, 3), "bf6": (3, 2), "fp4": (2, 1)}
HALVES = {"f16": (5, 10), "bf16": (8, 7)}


def _number(bits: int, name: str) -> float:
    """As the OCP's specifications define each format."""
    exponent_bits, mantissa_bits = (FORMATS | HALVES)[name]
    rest, mantissa = divmod(int(bits), 1 << mantissa_bits)
    sign, exponent = divmod(rest, 1 << exponent_bits)
    if name == "fp8" and (exponent, mantissa) == (15, 7):
        return math.nan
    if name in ("bf8", *HALVES) and exponent == (1 << exponent_bits) - 1:
        return math.nan if mantissa else (-1) ** sign * math.inf
    bias = (1 << exponent_bits - 1) - 1
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    return (-1) ** sign * significand * 2.0 ** (max(exponent, 1) - bias)


def fields(words: Array, width: int) -> list[int]:
    """The numbers of `width` bits in one lane's registers, lowest first."""
    whole = sum(int(word) << 32 * index for index, word in enumerate(words))
    return [whole >> start & (1 << width) - 1 for start in range(0, 32 * len(words), width)]


def unpacked(words: Array, name: str) -> Array:
    """[lane, element] of registers [register, lane]."""
    if name == "f32":
        return words.view(np.float32).T
    width = 1 + sum((FORMATS | HALVES)[name])
    return np.array([[_number(bits, name) for bits in fields(lane, width)] for lane in words.T])


def result_tile(words: Array, size: int, dtype: str) -> Array:
    tile = np.zeros((size, size))
    for register, lane in itertools.product(range(len(words)), range(64)):
        row = register // 4 * (256 // size) + lane // size * 4 + register % 4
        tile[row, lane % size] = words[register].view(dtype)[lane]
    return tile


def operand_matrix(elements: Array, size: int, runs: int = 1) -> Array:
    """[row, K] of [lane, element]. A lane has `runs` runs of K, one from each part of it."""
    length = elements.shape[1] // runs
    matrix = np.zeros((size, elements.size // size))
    for lane, run_ in itertools.product(range(64), range(runs)):
        start = run_ * matrix.shape[1] // runs + lane // size * length
        matrix[lane % size, start : start + length] = elements[lane, run_ * length :][:length]
    return matrix
