"""The mode register. Only FP16_OVFL, which makes narrow floats saturate, may change."""

import numpy as np

from .._assembly import MODE, Operand
from .._memory import Array
from .._waves import Waves
from ._decoder import Decoder, Execute, Reader, handles
from ._numbers import U32, Function

_MODE = Operand("mode", "s", MODE, 1)
_ROUNDING, _DENORMALS, _FP16_OVERFLOW = 0x0F, 0xF0, 1 << 23
_LARGEST_HALF = np.finfo(np.float16).max


@handles("s_setreg_imm32_b32")
def _set_mode(decoder: Decoder) -> Execute:
    """The compiler allows denormals just within a division, which v_div_fixup does by itself."""
    name, *field = decoder.modifiers.pop("hwreg").split(", ")
    offset, width = map(int, field or (0, 32))
    changed = (1 << width) - 1 << offset
    value = decoder.instruction.words[1] << offset & changed
    if name != "HW_REG_MODE" or changed & ~(_ROUNDING | _DENORMALS | _FP16_OVERFLOW):
        raise NotImplementedError("only the rounding, denormal and overflow modes may be set")
    if value & _ROUNDING:
        raise NotImplementedError("only rounding to nearest is modelled")
    old, write = decoder.source(_MODE, U32), decoder.destination(_MODE)
    return lambda waves: write(waves, old(waves) & ~U32.type(changed) | value)


def saturates(waves: Waves) -> Array:
    """Reads FP16_OVFL like an operand."""
    return (waves.sgpr[:, MODE : MODE + 1] & _FP16_OVERFLOW).astype(bool)


def with_half_overflow(function: Function, sources: list[Reader]) -> tuple[Function, list[Reader]]:
    """Under FP16_OVFL, finite operands give the largest fp16 value in place of infinity."""

    def limited(saturate: Array, *operands: Array) -> Array:
        result: Array = function(*operands)
        if not np.count_nonzero(saturate):
            return result
        for operand in operands:
            saturate = saturate & np.isfinite(operand)
        return np.where(saturate, result.clip(-_LARGEST_HALF, _LARGEST_HALF), result)

    return limited, [saturates, *sources]
