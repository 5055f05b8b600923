"""What LDS and memory instructions share: bytes to and from registers, and atomic operations."""

import operator
from collections.abc import Sequence

import numpy as np

from .._assembly import Operand
from .._memory import Array
from .._waves import Waves
from ._decoder import Decoder, Reader, Writer
from ._numbers import F16, I32, U32, Function, pack_halves, to_bfloat, values_of


def store_data(decoder: Decoder, operand: Operand, size: int, high_half: bool = False) -> Reader:
    """Read a store's data as uint8 [waves, lanes, size]."""
    span, first = decoder.read_span(operand), 2 if high_half else 0
    return lambda waves: (
        waves.vgpr[span].transpose(1, 2, 0).copy().view(np.uint8)[..., first : first + size]
    )


def load_result(decoder: Decoder, operand: Operand, size: int, signed: bool, d16: str) -> Writer:
    """Write a load's uint8 [waves, lanes, size].

    A d16 load clears the register's other half, since the MI300X's registers have ECC.
    """
    span = decoder.write_span(operand)
    if size >= 4:
        return lambda waves, data: waves.write(span, data.view(U32).transpose(2, 0, 1))
    element = f"{'i' if signed else 'u'}{size}"

    def write(waves: Waves, data: Array) -> None:
        words: Array = data.view(element)[..., 0].astype(I32).view(U32)
        if d16:
            words = words << 16 if d16.endswith("hi") else words & 0xFFFF
        waves.write(span.start, words)

    return write


def _add_halves(old: Array, data: Array) -> Array:
    return (old.view(F16) + data.view(F16)).view(U32)


def _add_bfloat_halves(old: Array, data: Array) -> Array:
    def add(shift: int) -> Array:
        a, b = (values_of("bf16")[words >> shift & 0xFFFF] for words in (old, data))
        return to_bfloat(a + b)

    return pack_halves(add(0), add(16))


ATOMICS: dict[str, Function] = {
    "swap": lambda old, data: data,
    "cmpswap": lambda old, data, expected: np.where(old == expected, data, old),
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda old, data: data - old,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "pk_add_f16": _add_halves,
    "pk_add_bf16": _add_bfloat_halves,
}


def atomic_result(decoder: Decoder, returned: Sequence[Operand]) -> Writer:
    """Write the old values, if the instruction has an operand for them."""
    return decoder.destination(returned[0]) if returned else lambda waves, values: None
