"""Conversions to and from bf16, fp16 pairs, and floats of 8 and 4 bits."""

import numpy as np

from .._assembly import Operand
from .._memory import Array
from ._decoder import Decoder, Execute, Reader, Writer, handles
from ._encodings import encoding_of, field_writer, half_reader
from ._mode import saturates, with_half_overflow
from ._numbers import (
    F16,
    F32,
    U16,
    U32,
    Function,
    format_of,
    pack_halves,
    pack_words,
    power_of_two,
    to_bfloat,
    to_float8,
    values_of,
)
from ._vector import apply

_BITS = {"f16": 16, "bf16": 16, "fp8": 8, "bf8": 8, "fp4": 4}
_FROM_F32: dict[str, Function] = {
    "f32": lambda values: values,
    "f16": lambda values: values.astype(F16),
    "bf16": to_bfloat,
}


def _unpacker(decoder: Decoder, element: str) -> Function:
    """Gives the float32 value of a word's n-th element."""
    values, bits = values_of(format_of(element, decoder.arch)), _BITS[element]
    return lambda words, index: values[words >> bits * index & (1 << bits) - 1]


def _scale(decoder: Decoder, operand: Operand) -> Reader:
    """Only the exponent of a scale counts."""
    read = decoder.source(operand, F32)
    return lambda waves: power_of_two(read(waves).view(U32) >> 23 & 255)


@handles("v_cvt(_pk)?_f32_(fp8|bf8)")
def _widen(decoder: Decoder, pair: str, element: str) -> Execute:
    target, source = decoder.operands
    encoding, unpack = encoding_of(decoder), _unpacker(decoder, element)

    def convert(words: Array) -> Array:
        first: Array = unpack(words, 0)
        return pack_words(first, unpack(words, 1)) if pair else first

    return apply(convert, encoding.sources([source], [U32]), encoding.result(target))


@handles("v_cvt_f32_bf16", only="gfx950")
def _widen_bfloat(decoder: Decoder) -> Execute:
    target, source = decoder.operands
    encoding, values = encoding_of(decoder), values_of("bf16")
    sources = encoding.sources([source], [F16])  # whose sign is in the same bit
    return apply(lambda half: values[half.view(U16)], sources, encoding.result(target))


@handles("v_cvt_scalef32(_pk)?_(f32|f16|bf16)_(fp8|bf8|fp4)", only="gfx950")
def _widen_and_scale(decoder: Decoder, pair: str, wide: str, element: str) -> Execute:
    """op_sel names the source's element, or pair of them, and then the half of a single fp16."""
    target, source, scale = decoder.operands
    low_bit, high_bit, high_half, _ = decoder.numbers("op_sel")
    first = (low_bit + 2 * high_bit) * (2 if pair else 1)
    unpack, rounded = _unpacker(decoder, element), _FROM_F32[wide]
    pack = pack_words if wide == "f32" else pack_halves

    def convert(words: Array, factor: Array) -> Array:
        def at(index: int) -> Array:
            result: Array = rounded((unpack(words, index) * factor).astype(F32))
            return result

        return pack(at(first), at(first + 1)) if pair else at(first)

    write = decoder.destination(target)
    if not pair and wide != "f32":
        write = field_writer(decoder, target, 16 * high_half, 16)
    return apply(convert, [decoder.source(source, U32), _scale(decoder, scale)], write)


@handles("v_cvt_pk_(f16|bf16)_f32", only="gfx950")
def _narrow_to_halves(decoder: Decoder, half: str) -> Execute:
    target, *operands = decoder.operands

    def converted(operand: Operand) -> Reader:
        function, sources = _FROM_F32[half], [decoder.source(operand, F32)]
        if half == "f16":
            function, sources = with_half_overflow(function, sources)
        return lambda waves: function(*[read(waves) for read in sources])

    return apply(pack_halves, [*map(converted, operands)], decoder.destination(target))


def _float8_pair(small_format: str, saturate: Function) -> Function:
    """`saturate` says, given FP16_OVFL and the values, which of them become the largest float."""

    def convert(mode: Array, low: Array, high: Array) -> Array:
        lower, upper = (to_float8(x, small_format, saturate(mode, x)) for x in (low, high))
        pair: Array = lower | upper << 8
        return pair

    return convert


def _half_writer(decoder: Decoder, target: Operand, sources: int) -> Writer:
    return field_writer(decoder, target, 16 * decoder.numbers("op_sel")[sources], 16)


@handles("v_cvt_pk_(fp8|bf8)_f32")
def _narrow(decoder: Decoder, element: str) -> Execute:
    target, *operands = decoder.operands
    convert = _float8_pair(format_of(element, decoder.arch), lambda on, x: on & np.isfinite(x))
    sources = [decoder.source(operand, F32) for operand in operands]
    return apply(convert, [saturates, *sources], _half_writer(decoder, target, 2))


@handles("v_cvt_scalef32_pk_(fp8|bf8)_(f32|f16|bf16)", only="gfx950")
def _scale_and_narrow(decoder: Decoder, element: str, wide: str) -> Execute:
    """The values are divided by the scale. Under FP16_OVFL even infinity saturates."""
    target, *operands, scale = decoder.operands
    convert = _float8_pair(format_of(element, decoder.arch), lambda on, x: on)
    divisor = _scale(decoder, scale)

    def scaled(index: int) -> Reader:
        if wide == "f32":
            read = decoder.source(operands[index], F32)
            return lambda waves: (read(waves) / divisor(waves)).astype(F32)
        bits, values = half_reader(decoder, operands[0], U16, bool(index)), values_of(wide)
        return lambda waves: (values[bits(waves)] / divisor(waves)).astype(F32)

    if wide != "f32" and (operands[0].negate or operands[0].absolute):
        raise NotImplementedError("a sign modifier on a pair of halves")
    write = _half_writer(decoder, target, len(operands) + 1)
    return apply(convert, [saturates, scaled(0), scaled(1)], write)
