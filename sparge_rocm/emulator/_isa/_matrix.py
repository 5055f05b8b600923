"""MFMA: D = A B + C on an N x N tile spread over one wave. It ignores EXEC.

Lane l holds row l % N of A, and column l % N of B, at the K indices of group l // N. In D and C
it holds column l % N, and register r holds row 4 * (groups * (r // 4) + l // N) + r % 4.
"""

import re
from functools import lru_cache

import numpy as np

from .._assembly import Instruction, Operand
from .._memory import Array
from .._spaces import LANES
from .._waves import Waves
from ._decoder import Decoder, Execute, Reader, handles
from ._numbers import F32, I32, SMALL_FORMATS, U32, dtype_of, format_of, power_of_two, values_of

_SHAPES = {
    "f32": ("32x32x2", "16x16x4"),
    "f16": ("32x32x8", "16x16x16"),
    "bf16": ("32x32x8", "16x16x16"),
    "i8": ("32x32x16", "16x16x32"),
    "fp8": ("32x32x16", "16x16x32"),
    "bf8": ("32x32x16", "16x16x32"),
}
# gfx950's, which take twice the K in the same time
_WIDE_SHAPES = {
    "f16": ("32x32x16", "16x16x32"),
    "bf16": ("32x32x16", "16x16x32"),
    "i8": ("32x32x32", "16x16x64"),
}
# The formats that cbsz names for A, and blgp for B, with their bits
_MIXED_FORMATS = (("e4m3", 8), ("e5m2", 8), ("e2m3", 6), ("e3m2", 6), ("e2m1", 4))
_SCALED_BLOCK = 32  # of K


@lru_cache(maxsize=4096)
def passes(mfma: Instruction) -> int:
    """Through the matrix core, of four cycles each, as in LLVM's SISchedule.td."""
    is_slow = mfma.mnemonic.endswith("_f32")
    if mfma.mnemonic.endswith("f8f6f4"):
        _, modifiers = mfma.arguments()
        formats = (_MIXED_FORMATS[int(modifiers.get(name, 0))] for name in ("cbsz", "blgp"))
        is_slow = any(bits == 8 for _, bits in formats)
    return (8 if "32x32" in mfma.mnemonic else 4) * (2 if is_slow else 1)


def is_wide(mfma: Instruction) -> bool:
    """Whether it is one of those that gfx950 added."""
    match = re.search(r"_(\d+x\d+x\d+)_([^_]+)", mfma.mnemonic)
    return match is not None and match[1] not in _SHAPES.get(match[2], ())


def _factor(decoder: Decoder, operand: Operand, element: str, size: int) -> Reader:
    """Read A or B as float32 [waves, K, N]. K's order is arbitrary, but the same for both."""
    span, registers = decoder.read_span(operand), operand.count
    if element == "f32":
        return lambda waves: waves.vgpr[span.start].view(F32).reshape(len(waves), -1, size)
    small_format = format_of(element, decoder.arch)
    values, bits = values_of(small_format), f"u{SMALL_FORMATS[small_format].itemsize}"

    def read(waves: Waves) -> Array:
        count = len(waves)
        elements = waves.vgpr[span].view(bits).reshape(registers, count, LANES // size, size, -1)
        return values.take(elements.transpose(1, 0, 2, 4, 3), mode="wrap").reshape(count, -1, size)

    return read


def _mixed_factor(decoder: Decoder, operand: Operand, number: int, size: int) -> Reader:
    """Read A or B as float32 [waves, K, N], in K's true order.

    A lane has 32 adjacent elements of 4 or 6 bits. Of 8 bits it has 16 from each half of K.
    """
    small_format, bits = _MIXED_FORMATS[number]
    span = decoder.read_span(Operand(operand.text, operand.file, operand.first, bits))
    values, runs = values_of(small_format), 2 if bits == 8 else 1

    def read(waves: Waves) -> Array:
        elements = waves.vgpr[span].transpose(1, 2, 0).copy().view(np.uint8)
        if bits < 8:
            stream = np.unpackbits(elements, axis=-1, bitorder="little")
            elements = np.packbits(stream.reshape(-1, bits), axis=-1, bitorder="little")
        by_lane = values[elements].reshape(len(waves), LANES // size, size, runs, -1)
        in_order: Array = by_lane.transpose(0, 3, 1, 4, 2)
        return in_order.reshape(len(waves), -1, size)

    return read


def _scaled(decoder: Decoder, factor: Reader, scales: Operand, byte: int, size: int) -> Reader:
    """The lanes of group g hold the exponents for the g-th block of K."""
    words = decoder.source(scales, U32)
    if not scales.is_vector:
        raise NotImplementedError("a scale that is not in a VGPR")

    def read(waves: Waves) -> Array:
        by_block = power_of_two(words(waves) >> 8 * byte & 255).reshape(len(waves), -1, size)
        return factor(waves) * by_block.repeat(_SCALED_BLOCK, axis=1)

    return read


def _accumulate(decoder: Decoder, a: Reader, b: Reader, result: str, size: int) -> Execute:
    target, _, _, addend, *_ = decoder.operands
    dtype, groups, quads = dtype_of(result), LANES // size, target.count // 4
    output = decoder.write_span(target)

    def tile(waves: Waves, span: slice) -> Array:
        return waves.vgpr[span].view(dtype).reshape(quads, 4, len(waves), groups, size)

    if addend.is_vector:
        addend_span = decoder.read_span(addend)
        c: Reader = lambda waves: tile(waves, addend_span)  # noqa: E731
    else:
        c = decoder.source(addend, dtype)

    def execute(waves: Waves) -> None:
        product = np.matmul(a(waves).transpose(0, 2, 1), b(waves))
        if dtype == I32:
            product = product.astype(I32)
        spread = product.reshape(len(waves), quads, groups, 4, size).transpose(1, 3, 0, 2, 4)
        np.add(spread, c(waves), out=tile(waves, output))

    return execute


@handles(r"v_mfma_(f32|i32)_((32|16)x\d+x\d+)_(f32|f16|bf16|i8|fp8|bf8)(?:_(fp8|bf8))?")
def _multiply(
    decoder: Decoder, result: str, shape: str, rows: str, a_element: str, b_element: str
) -> Execute:
    """Products of 16- and 8-bit elements are exact in float32, and so are the int8 sums."""
    if shape in _WIDE_SHAPES.get(a_element, ()):
        decoder.require("gfx950")
    elif shape not in _SHAPES[a_element]:
        raise NotImplementedError(f"the MFMA shape {shape} for {a_element}")
    size = int(rows)
    a = _factor(decoder, decoder.operands[1], a_element, size)
    b = _factor(decoder, decoder.operands[2], b_element or a_element, size)
    return _accumulate(decoder, a, b, result, size)


@handles("v_mfma(?:_scale)?_f32_(32|16)x(?:32x64|16x128)_f8f6f4", only="gfx950")
def _multiply_mixed(decoder: Decoder, rows: str) -> Execute:
    """op_sel and op_sel_hi are the two bits that choose a byte of each scale."""
    size, factors, scales = int(rows), decoder.operands[1:3], decoder.operands[4:]
    readers = [
        _mixed_factor(decoder, operand, decoder.number(name), size)
        for operand, name in zip(factors, ("cbsz", "blgp"), strict=True)
    ]
    if scales:
        decoder.flag("op_sel")  # LLVM 20 prints these as zeros, so the encoding is read.
        decoder.flag("op_sel_hi")
        low, high = decoder.instruction.words[0] >> 11, decoder.instruction.words[1] >> 27
        for i, operand in enumerate(scales):
            byte = (low >> i & 1) + 2 * (high >> i & 1)
            readers[i] = _scaled(decoder, readers[i], operand, byte, size)
    return _accumulate(decoder, readers[0], readers[1], "f32", size)
