"""Instructions on two halves at once, and on mixed precisions."""

from collections.abc import Sequence

from .._assembly import Operand
from .._memory import Array
from .._waves import Waves
from ._arithmetic import GFX950_OPERATIONS, OPERATIONS
from ._decoder import Decoder, Execute, Reader, any_of, handles, with_sign_modifiers
from ._encodings import field_writer, half_reader, with_clamp
from ._mode import with_half_overflow
from ._numbers import (
    F16,
    F32,
    F64,
    U16,
    U32,
    DType,
    dtype_of,
    fused_multiply_add,
    pack_halves,
    values_of,
)
from ._vector import MAY_OVERFLOW_HALF, apply, saturating

_PACKED = (
    *("add_f32", "mul_f32", "fma_f32"),
    *("add_f16", "mul_f16", "fma_f16", "min_f16", "max_f16", "minimum3_f16", "maximum3_f16"),
    *("add_u16", "sub_u16", "min_u16", "max_u16", "mad_u16", "mul_lo_u16"),
    *("add_i16", "sub_i16", "min_i16", "max_i16", "mad_i16"),
    *("lshlrev_b16", "lshrrev_b16", "ashrrev_i16"),
)


def _element(decoder: Decoder, operand: Operand, dtype: DType, high: int, negate: int) -> Reader:
    """One of an operand's two elements: a register of a pair, or a half of a register."""
    if dtype.itemsize == 2:
        read = half_reader(decoder, operand, dtype, bool(high))
    elif operand.file:
        decoder.read_span(operand)
        read = decoder.source(Operand(operand.text, operand.file, operand.first + high, 1), dtype)
    else:  # A constant fills the lower element, and its sign the upper one.
        extension = -1 if isinstance(operand.value, int) and operand.value < 0 else 0
        read = decoder.source(Operand("", value=extension) if high else operand, dtype)
    return with_sign_modifiers(read, Operand(operand.text, negate=bool(negate)), dtype)


def _elements(
    decoder: Decoder, operands: Sequence[Operand], dtypes: Sequence[DType]
) -> tuple[list[Reader], list[Reader]]:
    """The sources of the lower result, and those of the upper one."""

    def sources(selects: list[int], negates: list[int]) -> list[Reader]:
        choices = zip(operands, dtypes, selects, negates, strict=False)
        return [_element(decoder, *choice) for choice in choices]

    return (
        sources(decoder.numbers("op_sel"), decoder.numbers("neg_lo")),
        sources(decoder.numbers("op_sel_hi", 1), decoder.numbers("neg_hi")),
    )


@handles("v_pk_" + any_of(_PACKED))
def _packed(decoder: Decoder, name: str) -> Execute:
    if name in GFX950_OPERATIONS:
        decoder.require("gfx950")
    dtypes, function = OPERATIONS[name]
    if name.startswith(("add", "sub")) and dtypes[0].kind != "f" and decoder.flag("clamp"):
        function = saturating(function)
    target, *operands = decoder.operands
    lower, upper = _elements(decoder, operands, dtypes)
    if MAY_OVERFLOW_HALF.fullmatch(name):
        (function, lower), (_, upper) = (with_half_overflow(function, x) for x in (lower, upper))
    first = decoder.write_span(target).start

    def execute(waves: Waves) -> None:
        low = function(*[read(waves) for read in lower])
        high = function(*[read(waves) for read in upper])
        if target.count == 1:
            waves.write(first, pack_halves(low, high))
        else:
            waves.write(first, low.view(U32))
            waves.write(first + 1, high.view(U32))

    return execute


@handles("v_pk_mov_b32")
def _packed_move(decoder: Decoder) -> Execute:
    target, *operands = decoder.operands
    (low, high), _ = _elements(decoder, operands, [U32, U32])
    first = decoder.write_span(target).start

    def execute(waves: Waves) -> None:
        upper = high(waves).copy()
        waves.write(first, low(waves))
        waves.write(first + 1, upper)

    return execute


@handles("v_dot2(c?)_f32_(b?f16)")
def _dot_of_halves(decoder: Decoder, accumulates: str, half: str) -> Execute:
    target, *operands = decoder.operands
    if half == "bf16":
        decoder.require("gfx950")
        if any(isinstance(operand.value, float) for operand in operands[:2]):
            raise NotImplementedError("an inline constant as a pair of bf16")
    addend = _element(
        decoder, target if accumulates else operands[2], F32, 0, _negates_addend(decoder)
    )
    (a, b), (c, d) = _elements(decoder, operands[:2], [F16, F16])
    write, values = decoder.destination(target), values_of(half).astype(F64)

    def execute(waves: Waves) -> None:
        w, x, y, z = (values[read(waves).view(U16)] for read in (a, b, c, d))
        products = w * x + y * z
        write(waves, (products + addend(waves)).astype(F32))

    return execute


def _negates_addend(decoder: Decoder) -> bool:
    return decoder.modifiers.get("neg_lo", "").endswith("1]")


@handles("v_fma_mix(_f32|lo_f16|hi_f16)")
def _mixed_multiply_add(decoder: Decoder, result: str) -> Execute:
    """op_sel_hi marks the fp16 sources, and op_sel says which half each one is."""
    target, *operands = decoder.operands
    choices = zip(operands, decoder.numbers("op_sel_hi"), decoder.numbers("op_sel"), strict=False)
    sources = [
        with_sign_modifiers(half_reader(decoder, operand, F16, bool(high)), operand, F16)
        if is_half
        else decoder.source(operand, F32)
        for operand, is_half, high in choices
    ]
    dtype = dtype_of(result[-3:])

    def function(a: Array, b: Array, c: Array) -> Array:
        return fused_multiply_add(a.astype(F32), b, c).astype(dtype)

    if dtype == F32:
        return apply(function, sources, with_clamp(decoder, decoder.destination(target)))
    write = field_writer(decoder, target, 16 if result == "hi_f16" else 0, 16)
    return apply(*with_half_overflow(function, sources), with_clamp(decoder, write))
