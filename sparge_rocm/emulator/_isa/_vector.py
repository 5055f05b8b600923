"""The vector ALU's instructions that treat each lane by itself."""

import re

import numpy as np

from .._assembly import parse_operand
from .._memory import Array
from .._waves import Waves
from ._arithmetic import ACCUMULATING, GFX950_OPERATIONS, OPERATIONS, classify
from ._decoder import Decoder, Execute, Reader, Writer, any_of, handles
from ._encodings import encoding_of
from ._mode import with_half_overflow
from ._numbers import COMPARISONS, F32, I64, U32, U64, Function, dtype_of, to_integer

_KEEPS_OTHER_HALF = re.compile(
    r"(fma|mad|div_fixup|min3|max3|med3)_[fiu]16|(add|sub)_i16|ashr_pk_.*"
)
MAY_OVERFLOW_HALF = re.compile(r"cvt_f16_\w+|(add|sub|subrev|mul|fma|mad|mac|ldexp|exp)_f16")
_SATURATES = re.compile(r"(add|sub|subrev)_[iu](16|32)")


def _negated(function: Function) -> Function:
    return lambda a, b: ~function(a, b)


_RELATIONS: dict[str, Function] = {
    **COMPARISONS,
    **{f"n{name}": _negated(function) for name, function in COMPARISONS.items()},
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "class": classify,
}


def apply(function: Function, sources: list[Reader], write: Writer) -> Execute:
    """Spelled out for the commonest cases, because this is the emulator's inner loop."""
    if len(sources) == 1:
        (a,) = sources
        return lambda waves: write(waves, function(a(waves)))
    if len(sources) == 2:
        a, b = sources
        return lambda waves: write(waves, function(a(waves), b(waves)))
    return lambda waves: write(waves, function(*[read(waves) for read in sources]))


def saturating(function: Function) -> Function:
    return lambda a, b: to_integer(function(a.astype(I64), b.astype(I64)), a.dtype)


@handles("v_" + any_of(OPERATIONS))
def _operation(decoder: Decoder, name: str) -> Execute:
    if name in GFX950_OPERATIONS:
        decoder.require("gfx950")
    dtypes, function = OPERATIONS[name]
    target, *operands = decoder.operands
    if name in ACCUMULATING:
        operands.append(target)
    if name == "div_fmas_f32":
        decoder.read_span(parse_operand("vcc"))
    if _SATURATES.fullmatch(name) and decoder.flag("clamp"):
        function = saturating(function)
    encoding = encoding_of(decoder)
    sources = encoding.sources(operands, dtypes)
    if MAY_OVERFLOW_HALF.fullmatch(name):
        function, sources = with_half_overflow(function, sources)
    if _KEEPS_OTHER_HALF.fullmatch(name):
        return apply(function, sources, encoding.half_result(target, len(operands)))
    return apply(function, sources, encoding.result(target))


@handles(f"v_cmp(x?)_{any_of(_RELATIONS)}_([fiu](?:16|32|64))")
def _compare(decoder: Decoder, sets_exec: str, relation: str, kind: str) -> Execute:
    target, *operands = decoder.operands
    dtypes = [dtype_of(kind), U32 if relation == "class" else dtype_of(kind)]
    targets = [target, parse_operand("exec")] if sets_exec else [target]
    writers = [decoder.mask_destination(each) for each in targets]

    def write(waves: Waves, lanes: Array) -> None:
        for writer in writers:
            writer(waves, lanes)

    return apply(_RELATIONS[relation], encoding_of(decoder).sources(operands, dtypes), write)


@handles("v_cndmask_b32")
def _select(decoder: Decoder) -> Execute:
    target, if_clear, if_set, mask = decoder.operands
    encoding = encoding_of(decoder)
    sources = encoding.sources([if_clear, if_set], [F32, F32])  # As floats, for -x and |x|.
    return apply(np.where, [decoder.lane_mask(mask), *sources[::-1]], encoding.result(target))


@handles("v_(add|sub|subrev|addc|subb|subbrev)_co_u32")
def _with_carry(decoder: Decoder, name: str) -> Execute:
    target, carry_out, first, second, *carry_in = decoder.operands
    encoding = encoding_of(decoder)
    a, b = encoding.sources([first, second], [U32, U32])[:: -1 if "rev" in name else 1]
    terms = [b, *map(decoder.lane_mask, carry_in)]
    combine = np.add if name.startswith("add") else np.subtract
    write, write_carry = encoding.result(target), decoder.mask_destination(carry_out)

    def execute(waves: Waves) -> None:
        total = a(waves).astype(I64)
        for term in terms:
            total = combine(total, term(waves))
        write(waves, total.astype(U32))
        write_carry(waves, total >> 32 != 0)

    return execute


@handles("v_mad_(u64|i64)_(u32|i32)")
def _wide_multiply_add(decoder: Decoder, wide: str, narrow: str) -> Execute:
    target, carry_out, *operands = decoder.operands
    dtypes = [dtype_of(narrow), dtype_of(narrow), dtype_of(wide)]
    a, b, c = encoding_of(decoder).sources(operands, dtypes)
    write, write_carry = decoder.destination(target), decoder.mask_destination(carry_out)

    def execute(waves: Waves) -> None:
        product, addend = a(waves).astype(dtypes[2]) * b(waves), c(waves)
        total = product + addend
        # Bit 64 of the exact sum: the unsigned carry, flipped by each negative term.
        carry = (total.view(U64) < product.view(U64)) ^ (product < 0) ^ (addend < 0)
        write(waves, total)
        write_carry(waves, carry)

    return execute


@handles("v_div_scale_f32")
def _scale_for_division(decoder: Decoder) -> Execute:
    """Never scales: see v_div_fixup_f32."""
    target, scaled, *operands = decoder.operands
    value, *_ = encoding_of(decoder).sources(operands, [F32] * 3)
    write, write_scaled = decoder.destination(target), decoder.mask_destination(scaled)

    def execute(waves: Waves) -> None:
        write(waves, value(waves))
        write_scaled(waves, np.zeros(1, bool))

    return execute


@handles("v_bitop3_(b16|b32)", only="gfx950")
def _truth_table(decoder: Decoder, kind: str) -> Execute:
    """Bit 4 a + 2 b + c of the table is the result for the sources' bits a, b and c."""
    target, *operands = decoder.operands
    table, encoding = decoder.number("bitop3"), encoding_of(decoder)
    rows = [row for row in range(8) if table >> row & 1]

    def look_up(*bits: Array) -> Array:
        a, b, c = ((~each, each) for each in bits)
        result = np.zeros_like(bits[0])
        for row in rows:
            result = result | a[row >> 2] & b[row >> 1 & 1] & c[row & 1]
        return result

    write = encoding.half_result(target, 3) if kind == "b16" else encoding.result(target)
    return apply(look_up, encoding.sources(operands, [dtype_of(kind)] * 3), write)
