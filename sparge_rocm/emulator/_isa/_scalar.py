"""The scalar ALU."""

import operator

import numpy as np

from .._assembly import parse_operand
from .._memory import Array
from .._waves import Waves
from . import _numbers as numbers
from ._decoder import Decoder, Execute, Reader, any_of, handles
from ._numbers import COMPARISONS, I16, I32, I64, U16, U32, U64, Function, dtype_of, with_sources

_SCC = parse_operand("src_scc")
_EXEC = parse_operand("exec")

_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def _bit_field(values: Array, field: Array) -> Array:
    return numbers.bit_field(values, field, field >> 16 & 127)


def _bit_mask(width: Array, offset: Array, dtype: numbers.DType) -> Array:
    return numbers.shift_left(numbers.low_bits(width & 8 * dtype.itemsize - 1, dtype), offset)


def _carry(total: Array) -> tuple[Array, Array]:
    return total.astype(U32), total >> 32 != 0


def _overflow(total: Array) -> tuple[Array, Array]:
    wrapped = total.astype(I32)
    return wrapped, wrapped != total


def _choose_first(first: Array, a: Array, b: Array) -> tuple[Array, Array]:
    return np.where(first, a, b), first


_KEEPS_SCC = {
    **with_sources(
        "u32",
        mov_b32=lambda a: a,
        brev_b32=numbers.reverse_bits,
        ff0_i32_b32=lambda a: numbers.lowest_one(~a),
        ff1_i32_b32=numbers.lowest_one,
        flbit_i32_b32=numbers.leading_zeros,
        sext_i32_i8=lambda a: a.astype(np.int8).astype(I32),
        sext_i32_i16=lambda a: a.astype(I16).astype(I32),
    ),
    **with_sources(
        "u64",
        mov_b64=lambda a: a,
        brev_b64=numbers.reverse_bits,
        ff0_i32_b64=lambda a: numbers.lowest_one(~a),
        ff1_i32_b64=numbers.lowest_one,
        flbit_i32_b64=numbers.leading_zeros,
    ),
    **with_sources("i16", movk_i32=lambda a: a.astype(I32)),
    **with_sources("i32", flbit_i32=numbers.leading_signs),
    **with_sources("i64", flbit_i32_i64=numbers.leading_signs),
    **with_sources("i32 i16", mulk_i32=operator.mul),
    **with_sources("i32 i32", mul_i32=operator.mul, mul_hi_i32=numbers.high_product),
    **with_sources(
        "u32 u32",
        mul_hi_u32=numbers.high_product,
        bfm_b32=lambda width, offset: _bit_mask(width, offset, U32),
        bfm_b64=lambda width, offset: _bit_mask(width, offset, U64),
        pack_ll_b32_b16=numbers.pack_halves,
        pack_lh_b32_b16=lambda a, b: numbers.pack_halves(a, b >> 16),
        pack_hh_b32_b16=lambda a, b: numbers.pack_halves(a >> 16, b >> 16),
    ),
}

_SCC_IS_NONZERO = {
    **with_sources("u32 u32", **{f"{name}_b32": logic for name, logic in _LOGIC.items()}),
    **with_sources("u64 u64", **{f"{name}_b64": logic for name, logic in _LOGIC.items()}),
    **with_sources(
        "u32",
        not_b32=operator.inv,
        bcnt0_i32_b32=lambda a: numbers.count_ones(~a),
        bcnt1_i32_b32=numbers.count_ones,
    ),
    **with_sources(
        "u64",
        not_b64=operator.inv,
        bcnt0_i32_b64=lambda a: numbers.count_ones(~a),
        bcnt1_i32_b64=numbers.count_ones,
    ),
    **with_sources("i32", abs_i32=np.abs),
    **with_sources("i32 i32", absdiff_i32=lambda a, b: np.abs(a - b)),
    **with_sources(
        "u32 u32", lshl_b32=numbers.shift_left, lshr_b32=numbers.shift_right, bfe_u32=_bit_field
    ),
    **with_sources(
        "u64 u32", lshl_b64=numbers.shift_left, lshr_b64=numbers.shift_right, bfe_u64=_bit_field
    ),
    **with_sources("i32 u32", ashr_i32=numbers.shift_right, bfe_i32=_bit_field),
    **with_sources("i64 u32", ashr_i64=numbers.shift_right, bfe_i64=_bit_field),
}

# These return the result and SCC. A third source is the incoming SCC.
_SETS_SCC = {
    **with_sources(
        "u32 u32",
        add_u32=lambda a, b: _carry(a.astype(I64) + b),
        sub_u32=lambda a, b: _carry(a.astype(I64) - b),
        lshl1_add_u32=lambda a, b: _carry(a.astype(I64) * 2 + b),
        lshl2_add_u32=lambda a, b: _carry(a.astype(I64) * 4 + b),
        lshl3_add_u32=lambda a, b: _carry(a.astype(I64) * 8 + b),
        lshl4_add_u32=lambda a, b: _carry(a.astype(I64) * 16 + b),
        min_u32=lambda a, b: _choose_first(a < b, a, b),
        max_u32=lambda a, b: _choose_first(a > b, a, b),
    ),
    **with_sources(
        "u32 u32 u32",
        addc_u32=lambda a, b, carry: _carry(a.astype(I64) + b + carry),
        subb_u32=lambda a, b, borrow: _carry(a.astype(I64) - b - borrow),
    ),
    **with_sources(
        "i32 i32",
        add_i32=lambda a, b: _overflow(a.astype(I64) + b),
        sub_i32=lambda a, b: _overflow(a.astype(I64) - b),
        min_i32=lambda a, b: _choose_first(a < b, a, b),
        max_i32=lambda a, b: _choose_first(a > b, a, b),
    ),
    **with_sources("i32 i16", addk_i32=lambda a, b: _overflow(a.astype(I64) + b)),
}


def _sources(decoder: Decoder, dtypes: list[numbers.DType]) -> list[Reader]:
    in_place = decoder.instruction.mnemonic in ("s_addk_i32", "s_mulk_i32")
    operands = [*decoder.operands[0 if in_place else 1 :], _SCC]
    return [decoder.source(*each) for each in zip(operands, dtypes, strict=False)]


@handles("s_" + any_of(_KEEPS_SCC))
def _keep_scc(decoder: Decoder, name: str) -> Execute:
    dtypes, function = _KEEPS_SCC[name]
    sources, write = _sources(decoder, dtypes), decoder.destination(decoder.operands[0])
    return lambda waves: write(waves, function(*[read(waves) for read in sources]))


@handles("s_" + any_of([*_SCC_IS_NONZERO, *_SETS_SCC]))
def _set_scc(decoder: Decoder, name: str) -> Execute:
    returns_scc = name in _SETS_SCC
    dtypes, function = _SETS_SCC[name] if returns_scc else _SCC_IS_NONZERO[name]
    sources = _sources(decoder, dtypes)
    write, write_scc = decoder.destination(decoder.operands[0]), decoder.destination(_SCC)

    def execute(waves: Waves) -> None:
        result = function(*[read(waves) for read in sources])
        result, scc = result if returns_scc else (result, result != 0)
        write(waves, result)
        write_scc(waves, scc)

    return execute


def _select(decoder: Decoder, if_set: Reader, if_clear: Reader) -> Execute:
    scc, write = decoder.source(_SCC, U32), decoder.destination(decoder.operands[0])
    return lambda waves: write(waves, np.where(scc(waves), if_set(waves), if_clear(waves)))


@handles("s_cselect_(b32|b64)")
def _conditional_select(decoder: Decoder, kind: str) -> Execute:
    return _select(decoder, *(decoder.source(x, dtype_of(kind)) for x in decoder.operands[1:]))


@handles("s_cmov_(b32|b64)")
def _conditional_move(decoder: Decoder, kind: str) -> Execute:
    return _select(decoder, *(decoder.source(x, dtype_of(kind)) for x in decoder.operands[::-1]))


def _test(decoder: Decoder, function: Function, *dtypes: numbers.DType) -> Execute:
    a, b = (decoder.source(*each) for each in zip(decoder.operands, dtypes, strict=True))
    write = decoder.destination(_SCC)
    return lambda waves: write(waves, function(a(waves), b(waves)))


@handles(f"s_cmp(k?)_{any_of(COMPARISONS)}_(i32|u32|u64)")
def _compare(decoder: Decoder, short: str, relation: str, kind: str) -> Execute:
    dtype = dtype_of(kind)
    second = (I16 if dtype == I32 else U16) if short else dtype
    return _test(decoder, COMPARISONS[relation], dtype, second)


@handles("s_bitcmp([01])_(b32|b64)")
def _compare_bit(decoder: Decoder, wanted: str, kind: str) -> Execute:
    def matches(values: Array, index: Array) -> Array:
        equal: Array = np.equal(numbers.shift_right(values, index) & 1, int(wanted))
        return equal

    return _test(decoder, matches, dtype_of(kind), U32)


@handles("s_bitset([01])_(b32|b64)")
def _set_bit(decoder: Decoder, value: str, kind: str) -> Execute:
    target, index = decoder.operands
    old, position = decoder.source(target, dtype_of(kind)), decoder.source(index, U32)
    write, one = decoder.destination(target), np.ones((1, 1), dtype_of(kind))
    combine = _LOGIC["or" if value == "1" else "andn2"]
    return lambda waves: write(waves, combine(old(waves), numbers.shift_left(one, position(waves))))


@handles(f"s_{any_of(_LOGIC)}_saveexec_b64")
def _save_exec(decoder: Decoder, name: str) -> Execute:
    saved = decoder.operands[0]
    source, read_exec = decoder.source(decoder.operands[1], U64), decoder.source(_EXEC, U64)
    save, write_exec, write_scc = map(decoder.destination, (saved, _EXEC, _SCC))

    def execute(waves: Waves) -> None:
        result = _LOGIC[name](source(waves), read_exec(waves))
        save(waves, read_exec(waves))
        write_exec(waves, result)
        write_scc(waves, result != 0)

    return execute
