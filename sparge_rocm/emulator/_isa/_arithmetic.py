"""What the vector ALU computes in each lane. A result's dtype gives its width."""

import operator
from collections import Counter
from functools import cache

import numpy as np

from .._memory import Array
from .._spaces import LANE
from . import _numbers as numbers
from ._numbers import (
    F16,
    F32,
    F64,
    I16,
    I32,
    U16,
    U32,
    U64,
    Function,
    dtype_of,
    flush,
    fused_multiply_add,
    pack_halves,
    shift_left,
    shift_right,
    to_integer,
    with_sources,
)

_MANTISSA_BITS = {2: 10, 4: 23, 8: 52}
_LOWER_LANES = numbers.low_bits(LANE, U64)


def _low_24(values: Array) -> Array:
    return values << 8 >> 8


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    first = selectors.item(0)
    if not np.count_nonzero(selectors != first):
        return _byte_shuffle(first)(high, low)
    # Selectors may be data, so each lane gets a table of all the bytes that one can mean.
    high, low, selectors = np.broadcast_arrays(high, low, selectors)
    signs, constants = _byte_shuffle(0x0B0A0908)(high, low), np.full_like(low, 0xFFFFFF00)
    tables = np.stack([low, high, signs, constants], axis=-1).view(np.uint8).ravel()
    picks = np.minimum(selectors.ravel().view(np.uint8), 13)
    starts = np.arange(0, len(tables), 16).repeat(4)
    return tables.take(starts + picks).view(U32).reshape(low.shape)


@cache
def _byte_shuffle(selectors: int) -> Function:
    """0 to 7 pick a byte, 8 to 11 spread the sign of a half, 12 gives zeros and the rest ones."""
    moves: Counter[tuple[int, int]] = Counter()
    signs, ones = [], 0
    for byte, selector in enumerate(selectors.to_bytes(4, "little")):
        mask = 255 << 8 * byte
        if selector < 8:
            moves[selector // 4, 8 * (byte - selector % 4)] |= mask
        elif selector < 12:
            signs.append(((selector - 8) // 2, 31 if selector % 2 else 15, mask))
        elif selector > 12:
            ones |= mask
    constant: Array = np.full((1, 1), ones, U32)

    def shuffle(high: Array, low: Array) -> Array:
        words, result = (low, high), constant
        for (word, up), mask in moves.items():
            result = result | (words[word] << up if up > 0 else words[word] >> -up) & mask
        for word, bit, mask in signs:
            result = result | (words[word] >> bit & 1) * mask
        return result

    return shuffle


def _median(a: Array, b: Array, c: Array) -> Array:
    """With a NaN among the three, this is the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(np.isnan(middle), np.fmin(np.fmin(a, b), c), middle)


def _fraction(values: Array) -> Array:
    one = values.dtype.type(1)
    return (values - np.floor(values)).clip(max=np.nextafter(one, 0 * one))


def _exponent(values: Array) -> Array:
    return np.where(np.isfinite(values), np.frexp(values)[1], 0).astype(I32)


def _dot(count: int, element: str) -> Function:
    """The dot product of `count` elements packed in each of two words, plus a third operand."""

    def dot(a: Array, b: Array, c: Array) -> Array:
        wide = np.float64 if c.dtype == F32 else np.int64
        a, b = (np.ascontiguousarray(x)[..., None].view(element).astype(wide) for x in (a, b))
        return (sum(a[..., i] * b[..., i] for i in range(count)) + c).astype(c.dtype)

    return dot


def _common(kind: str) -> dict[str, tuple[list[numbers.DType], Function]]:
    """The operations that exist for every type."""
    two: dict[str, Function] = {
        "add": operator.add,
        "sub": operator.sub,
        "subrev": lambda a, b: b - a,
        "min": np.fmin,
        "max": np.fmax,
    }
    three: dict[str, Function] = {
        "min3": lambda a, b, c: np.fmin(np.fmin(a, b), c),
        "max3": lambda a, b, c: np.fmax(np.fmax(a, b), c),
        "med3": _median,
    }
    dtype = dtype_of(kind)
    return {
        f"{name}_{kind}": ([dtype] * count, function)
        for count, functions in ((2, two), (3, three))
        for name, function in functions.items()
    }


def _floating(kind: str) -> dict[str, tuple[list[numbers.DType], Function]]:
    one: dict[str, Function] = {
        "trunc": np.trunc,
        "floor": np.floor,
        "ceil": np.ceil,
        "rndne": np.rint,
        "fract": _fraction,
        "frexp_mant": lambda a: np.frexp(a)[0],
        "frexp_exp_i32": _exponent,
    }
    transcendental: dict[str, Function] = {
        "exp": np.exp2,
        "log": np.log2,
        "rcp": np.reciprocal,
        "rcp_iflag": np.reciprocal,
        "sqrt": np.sqrt,
        "rsq": lambda a: 1 / np.sqrt(a),
        "sin": lambda a: np.sin(2 * np.pi * a.astype(F64)).astype(a.dtype),
        "cos": lambda a: np.cos(2 * np.pi * a.astype(F64)).astype(a.dtype),
    }
    dtype = dtype_of(kind)
    for name, function in transcendental.items():
        one[name] = _without_denormals(function) if dtype == F32 else function
    return {
        **{f"{name}_{kind}": ([dtype], function) for name, function in one.items()},
        f"mul_{kind}": ([dtype] * 2, operator.mul),
        f"ldexp_{kind}": ([dtype, I16 if dtype == F16 else I32], np.ldexp),
    }


def _without_denormals(function: Function) -> Function:
    """The fp32 transcendental unit flushes its input and output in every denormal mode."""
    return lambda a: flush(function(flush(a)))


# The last source of these is their destination.
ACCUMULATING = ("fmac_f32", "mac_f16", "dot2c_i32_i16", "dot4c_i32_i8")

OPERATIONS = {
    **{
        name: operation
        for kind in ("u16", "i16", "u32", "i32", "f16", "f32", "f64")
        for name, operation in _common(kind).items()
    },
    **_floating("f16"),
    **_floating("f32"),
    **_floating("f64"),
    **with_sources(
        "u32",
        mov_b32=lambda a: a,
        accvgpr_read_b32=lambda a: a,
        accvgpr_write_b32=lambda a: a,
        accvgpr_mov_b32=lambda a: a,
        not_b32=operator.inv,
        bfrev_b32=numbers.reverse_bits,
        ffbh_u32=numbers.leading_zeros,
        ffbl_b32=numbers.lowest_one,
        cvt_f32_u32=lambda a: a.astype(F32),
        cvt_f64_u32=lambda a: a.astype(F64),
        cvt_f32_ubyte0=lambda a: (a & 255).astype(F32),
        cvt_f32_ubyte1=lambda a: (a >> 8 & 255).astype(F32),
        cvt_f32_ubyte2=lambda a: (a >> 16 & 255).astype(F32),
        cvt_f32_ubyte3=lambda a: (a >> 24).astype(F32),
    ),
    **with_sources(
        "i32",
        ffbh_i32=numbers.leading_signs,
        cvt_f32_i32=lambda a: a.astype(F32),
        cvt_f64_i32=lambda a: a.astype(F64),
    ),
    **with_sources("u64", mov_b64=lambda a: a),
    **with_sources("u16", cvt_f16_u16=lambda a: a.astype(F16)),
    **with_sources("i16", cvt_f16_i16=lambda a: a.astype(F16)),
    **with_sources(
        "f16",
        cvt_f32_f16=lambda a: a.astype(F32),
        cvt_i16_f16=lambda a: to_integer(a, I16),
        cvt_u16_f16=lambda a: to_integer(a, U16),
    ),
    **with_sources(
        "f32",
        cvt_f16_f32=lambda a: a.astype(F16),
        cvt_f64_f32=lambda a: a.astype(F64),
        cvt_i32_f32=lambda a: to_integer(a, I32),
        cvt_u32_f32=lambda a: to_integer(a, U32),
        cvt_flr_i32_f32=lambda a: to_integer(np.floor(a), I32),
        cvt_rpi_i32_f32=lambda a: to_integer(np.floor(a.astype(F64) + 0.5), I32),
    ),
    **with_sources(
        "f64",
        cvt_f32_f64=lambda a: a.astype(F32),
        cvt_i32_f64=lambda a: to_integer(a, I32),
        cvt_u32_f64=lambda a: to_integer(a, U32),
    ),
    **with_sources(
        "u32 u32",
        and_b32=operator.and_,
        or_b32=operator.or_,
        xor_b32=operator.xor,
        xnor_b32=lambda a, b: ~(a ^ b),
        lshlrev_b32=lambda a, b: b << (a & 31),
        lshrrev_b32=lambda a, b: b >> (a & 31),
        bfm_b32=lambda a, b: shift_left(numbers.low_bits(a & 31, U32), b),
        mul_lo_u32=operator.mul,
        mul_hi_u32=numbers.high_product,
        mul_u32_u24=lambda a, b: _low_24(a) * _low_24(b),
        mul_hi_u32_u24=lambda a, b: numbers.high_product(_low_24(a), _low_24(b)),
        bcnt_u32_b32=lambda a, b: numbers.count_ones(a) + b,
        mbcnt_lo_u32_b32=lambda a, b: numbers.count_ones(a & _LOWER_LANES) + b,
        mbcnt_hi_u32_b32=lambda a, b: numbers.count_ones(a & _LOWER_LANES >> 32) + b,
        cvt_pk_u16_u32=lambda a, b: pack_halves(to_integer(a, U16), to_integer(b, U16)),
    ),
    **with_sources(
        "i32 i32",
        ashrrev_i32=lambda a, b: b >> (a & 31),
        mul_hi_i32=numbers.high_product,
        mul_i32_i24=lambda a, b: _low_24(a) * _low_24(b),
        mul_hi_i32_i24=lambda a, b: numbers.high_product(_low_24(a), _low_24(b)),
        cvt_pk_i16_i32=lambda a, b: pack_halves(to_integer(a, I16), to_integer(b, I16)),
    ),
    **with_sources(
        "u16 u16",
        lshlrev_b16=lambda a, b: shift_left(b, a),
        lshrrev_b16=lambda a, b: shift_right(b, a),
        mul_lo_u16=operator.mul,
    ),
    **with_sources("i16 i16", ashrrev_i16=lambda a, b: shift_right(b, a)),
    **with_sources(
        "u32 u64",
        lshlrev_b64=lambda a, b: shift_left(b, a),
        lshrrev_b64=lambda a, b: shift_right(b, a),
    ),
    **with_sources("u32 i64", ashrrev_i64=lambda a, b: shift_right(b, a)),
    **with_sources("f16 f16", pack_b32_f16=pack_halves),
    **with_sources(
        "f32 f32",
        mul_legacy_f32=lambda a, b: np.where((a == 0) | (b == 0), F32.type(0), a * b),
        cvt_pkrtz_f16_f32=lambda a, b: pack_halves(*map(numbers.to_half_towards_zero, (a, b))),
    ),
    **with_sources(
        "u32 u32 u32",
        add3_u32=lambda a, b, c: a + b + c,
        or3_b32=lambda a, b, c: a | b | c,
        and_or_b32=lambda a, b, c: a & b | c,
        xad_u32=lambda a, b, c: (a ^ b) + c,
        lshl_add_u32=lambda a, b, c: shift_left(a, b) + c,
        add_lshl_u32=lambda a, b, c: shift_left(a + b, c),
        lshl_or_b32=lambda a, b, c: shift_left(a, b) | c,
        mad_u32_u24=lambda a, b, c: _low_24(a) * _low_24(b) + c,
        sad_u32=lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
        bfi_b32=lambda a, b, c: a & b | ~a & c,
        bfe_u32=lambda a, b, c: numbers.bit_field(a, b, c & 31),
        alignbit_b32=lambda a, b, c: (numbers.pack_words(b, a) >> (c & 31)).astype(U32),
        alignbyte_b32=lambda a, b, c: (numbers.pack_words(b, a) >> 8 * (c & 3)).astype(U32),
        perm_b32=_permute_bytes,
        dot2_u32_u16=_dot(2, "u2"),
        dot4_u32_u8=_dot(4, "u1"),
    ),
    **with_sources(
        "i32 i32 i32",
        mad_i32_i24=lambda a, b, c: _low_24(a) * _low_24(b) + c,
        bfe_i32=lambda a, b, c: numbers.bit_field(a, b, c & 31),
        dot2_i32_i16=_dot(2, "i2"),
        dot2c_i32_i16=_dot(2, "i2"),
        dot4_i32_i8=_dot(4, "i1"),
        dot4c_i32_i8=_dot(4, "i1"),
    ),
    **with_sources(
        "u16 u16 u16", mad_u16=lambda a, b, c: a * b + c, mad_legacy_u16=lambda a, b, c: a * b + c
    ),
    **with_sources("i16 i16 i16", mad_i16=lambda a, b, c: a * b + c),
    **with_sources("u16 u16 u32", mad_u32_u16=lambda a, b, c: a.astype(U32) * b + c),
    **with_sources("i16 i16 i32", mad_i32_i16=lambda a, b, c: a.astype(I32) * b + c),
    **with_sources("u64 u32 u64", lshl_add_u64=lambda a, b, c: shift_left(a, b & 7) + c),
    **with_sources(
        "f32 u32 u32",
        cvt_pk_u8_f32=lambda a, b, c: (
            c & ~(255 << 8 * (b & 3)) | to_integer(np.rint(a), np.dtype("u1")) << 8 * (b & 3)
        ),
    ),
    **with_sources(
        "f16 f16 f16",
        fma_f16=fused_multiply_add,
        mad_f16=lambda a, b, c: a * b + c,
        mac_f16=lambda a, b, c: a * b + c,
        div_fixup_f16=lambda quotient, denominator, numerator: numerator / denominator,
    ),
    # Division is a fixed sequence that ends in v_div_fixup, and its result is the correctly rounded
    # quotient. So that step divides, and the scaling before it need not be modelled.
    **with_sources(
        "f32 f32 f32",
        fma_f32=fused_multiply_add,
        fmac_f32=fused_multiply_add,
        fmamk_f32=fused_multiply_add,
        fmaak_f32=fused_multiply_add,
        div_fmas_f32=fused_multiply_add,
        div_fixup_f32=lambda quotient, denominator, numerator: numerator / denominator,
    ),
}


def _shift_and_pack(byte: str) -> Function:
    def pack(a: Array, b: Array, amount: Array) -> Array:
        low, high = (to_integer(x >> (amount & 31), np.dtype(byte)).view("u1") for x in (a, b))
        pair: Array = low | high.astype(U16) << 8
        return pair

    return pack


GFX950_OPERATIONS = {
    **with_sources("u32", prng_b32=lambda a: a << 1 ^ (a >> 31) * 197),
    **with_sources(
        "i32 i32 i32", ashr_pk_i8_i32=_shift_and_pack("i1"), ashr_pk_u8_i32=_shift_and_pack("u1")
    ),
    **{
        f"{name}3_{kind}": ([dtype_of(kind)] * 3, lambda a, b, c, pick=pick: pick(pick(a, b), c))
        for name, pick in (("minimum", np.minimum), ("maximum", np.maximum))  # These keep a NaN.
        for kind in ("f16", "f32")
    },
}
OPERATIONS |= GFX950_OPERATIONS


def classify(values: Array, wanted: Array) -> Array:
    """Whether bit i of `wanted` is set, for the value's class i.

    The classes are signalling NaN, quiet NaN, and then -inf, -normal, -denormal, -0 up to +inf.
    """
    width, mantissa = 8 * values.itemsize, _MANTISSA_BITS[values.itemsize]
    magnitude = values.view(f"u{values.itemsize}") << 1 >> 1
    infinity = (1 << width - 1) - (1 << mantissa)
    rank = (magnitude > 0).astype(I32) + (magnitude >> mantissa > 0) + (magnitude == infinity)
    quiet = (magnitude >> mantissa - 1 & 1).astype(I32)
    index = np.where(magnitude > infinity, quiet, np.where(np.signbit(values), 5 - rank, 6 + rank))
    chosen: Array = wanted >> index & 1
    return chosen.astype(bool)
