"""Number formats, and bit tricks that the scalar and vector units share."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from .._memory import Array

DType = np.dtype[Any]
Function = Callable[..., Any]

U16, U32, U64 = np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)
I16, I32, I64 = np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

_SMALLEST_NORMAL = np.finfo(F32).tiny

SMALL_FORMATS = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
    "i8": torch.int8,
}
# The bits of exponent and mantissa of those that torch lacks. They have neither infinity nor NaN.
_FINITE_FORMATS = {"e2m3": (2, 3), "e3m2": (3, 2), "e2m1": (2, 1)}
# gfx942's 8-bit floats have no infinity and no negative zero, and 0x80 is NaN. gfx950 has OCP's.
_FORMAT_NAMES = {
    "gfx942": {"fp8": "e4m3fnuz", "bf8": "e5m2fnuz"},
    "gfx950": {"fp8": "e4m3", "bf8": "e5m2", "fp4": "e2m1"},
}
_E4M3_OVERFLOW, _E4M3_NAN = 464, 0x7F  # Halfway from 448 to what would come next

COMPARISONS: dict[str, Function] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lg": lambda a, b: (a < b) | (a > b),
}


def dtype_of(name: str) -> DType:
    """The dtype for a mnemonic's type suffix, such as "f32" or "b64"."""
    return np.dtype(f"{name[0].replace('b', 'u')}{int(name[1:]) // 8}")


def with_sources(types: str, **functions: Function) -> dict[str, tuple[list[DType], Function]]:
    """Table entries for operations whose source operands have these types."""
    dtypes = [dtype_of(name) for name in types.split()]
    return {name: (dtypes, function) for name, function in functions.items()}


def format_of(element: str, arch: str) -> str:
    """The small format that a mnemonic's "fp8", "bf16" or the like means on that chip."""
    return _FORMAT_NAMES[arch].get(element, element)


@cache
def values_of(small_format: str) -> Array:
    """The float32 value of every bit pattern. NaN is quiet, like the hardware's."""
    if small_format in _FINITE_FORMATS:
        return _finite_values(*_FINITE_FORMATS[small_format])
    dtype = SMALL_FORMATS[small_format]
    patterns = np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}")
    values = torch.from_numpy(patterns).view(dtype).float()
    return values.masked_fill(values.isnan(), torch.nan).numpy()


def _finite_values(exponent_bits: int, mantissa_bits: int) -> Array:
    exponents, mantissas = np.divmod(
        np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits
    )
    significands = (exponents > 0) + mantissas / (1 << mantissa_bits)
    magnitudes = np.ldexp(significands, np.maximum(exponents, 1) + 1 - (1 << exponent_bits - 1))
    return np.concatenate([magnitudes, -magnitudes]).astype(F32)


def power_of_two(exponents: Array) -> Array:
    """The float64 value of an e8m0 scale."""
    return np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents.astype(I32) - 127))


def to_float8(values: Array, small_format: str, saturate: Array) -> Array:
    """Round to nearest even. What overflows, unless it saturates, becomes infinity or else NaN."""
    dtype = SMALL_FORMATS[small_format]
    largest = torch.finfo(dtype).max
    values = np.where(saturate, values.clip(-largest, largest), values)
    bits = torch.from_numpy(values).to(dtype).view(torch.uint8).numpy().astype(U32)
    if small_format == "e4m3":  # Some versions of torch saturate this one.
        bits[np.abs(values) > _E4M3_OVERFLOW] |= _E4M3_NAN
    return bits


def to_bfloat(values: Array) -> Array:
    """The uint16 bits of float32 values, rounded to nearest even."""
    bits = values.view(U32)
    rounded: Array = bits + 0x7FFF + (bits >> 16 & 1)
    return (np.where(np.isnan(values), bits | 1 << 22, rounded) >> 16).astype(U16)


def to_integer(values: Array, dtype: DType) -> Array:
    """Truncate and saturate. NaN becomes zero."""
    limits = np.iinfo(dtype)
    wide = np.where(np.isnan(values), 0, values.astype(F64))
    return wide.clip(limits.min, limits.max).astype(dtype)


def to_half_towards_zero(values: Array) -> Array:
    nearest = values.astype(F16)
    return (nearest.view(U16) - (np.abs(nearest) > np.abs(values))).view(F16)


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in float64. The sum is rounded twice, which very rarely shows."""
    return (a.astype(F64) * b + c).astype(a.dtype)


def flush(values: Array) -> Array:
    """Replace float32 denormals by zeros of their sign."""
    return values * (np.abs(values) >= _SMALLEST_NORMAL)


def to_word(values: Array) -> Array:
    """The bits of 16- or 32-bit values, zero-extended to uint32."""
    return values.view(U32) if values.itemsize == 4 else values.view(U16).astype(U32)


def from_word(words: Array, dtype: DType) -> Array:
    return words.view(dtype) if dtype.itemsize == 4 else words.astype(U16).view(dtype)


def pack_halves(low: Array, high: Array) -> Array:
    return to_word(low) & 0xFFFF | to_word(high) << 16


def pack_words(low: Array, high: Array) -> Array:
    return low.view(U32).astype(U64) | high.view(U32).astype(U64) << 32


def high_product(a: Array, b: Array) -> Array:
    product: Array = a.astype(f"{a.dtype.kind}8") * b
    return (product >> 32).astype(a.dtype)


def _shift_amounts(amounts: Array, dtype: DType) -> Array:
    return (amounts & 8 * dtype.itemsize - 1).astype(dtype)


def shift_left(values: Array, amounts: Array) -> Array:
    return values << _shift_amounts(amounts, values.dtype)


def shift_right(values: Array, amounts: Array) -> Array:
    return values >> _shift_amounts(amounts, values.dtype)


def low_bits(counts: Array, dtype: DType) -> Array:
    """Masks of `counts` ones. numpy shifts everything out, so a count may exceed the width."""
    powers: Array = dtype.type(1) << counts.astype(dtype)
    return powers - 1


def bit_field(values: Array, offsets: Array, widths: Array) -> Array:
    """Extract a field, with sign extension if `values` is signed."""
    bits = 8 * values.itemsize
    spare: Array = (bits - np.minimum(widths, bits)).astype(values.dtype)
    return shift_right(values, offsets) << spare >> spare


def count_ones(values: Array) -> Array:
    return np.bitwise_count(values).astype(U32)


def lowest_one(values: Array) -> Array:
    """The index of the lowest set bit; all ones if there is none."""
    return np.where(values == 0, ~U32.type(0), count_ones(~values & (values - 1)))


def leading_zeros(values: Array) -> Array:
    """The number of zeros above the highest set bit; all ones if there is none."""
    return lowest_one(reverse_bits(values))


def leading_signs(values: Array) -> Array:
    """The number of leading bits that equal the sign; all ones if every bit does."""
    return leading_zeros(np.where(values < 0, ~values, values).view(f"u{values.itemsize}"))


def reverse_bits(values: Array) -> Array:
    bits = np.unpackbits(values.byteswap().view(np.uint8), axis=-1)
    return np.packbits(bits, axis=-1, bitorder="little").view(values.dtype)
