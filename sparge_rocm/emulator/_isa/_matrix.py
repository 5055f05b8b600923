"""MFMA: D = A B + C on an N x N tile spread over one wave. It ignores EXEC.

Lane l holds row l % N of A, and column l % N of B, at the K indices of group l // N. In D and C
it holds column l % N, and register r holds row 4 * (groups * (r // 4) + l // N) + r % 4.
"""

import numpy as np

from .._assembly import Operand
from .._memory import Array
from .._spaces import LANES
from .._waves import Waves
from ._decoder import Decoder, Execute, Reader, handles
from ._numbers import F32, I32, SMALL_FORMATS, dtype_of, values_of

_SHAPES = {
    "f32": ("32x32x2", "16x16x4"),
    "f16": ("32x32x8", "16x16x16"),
    "bf16": ("32x32x8", "16x16x16"),
    "i8": ("32x32x16", "16x16x32"),
    "fp8": ("32x32x16", "16x16x32"),
    "bf8": ("32x32x16", "16x16x32"),
}


def _factor(decoder: Decoder, operand: Operand, element: str, size: int) -> Reader:
    """Read A or B as float32 [waves, K, N]. K's order is arbitrary, but the same for both."""
    span = decoder.read_span(operand)
    if element == "f32":
        return lambda waves: waves.vgpr[span.start].view(F32).reshape(len(waves), -1, size)
    values, bits = values_of(element), f"u{SMALL_FORMATS[element].itemsize}"

    def read(waves: Waves) -> Array:
        count = len(waves)
        elements = waves.vgpr[span].view(bits).reshape(2, count, LANES // size, size, -1)
        return values.take(elements.transpose(1, 0, 2, 4, 3), mode="wrap").reshape(count, -1, size)

    return read


@handles(r"v_mfma_(f32|i32)_((32|16)x\d+x\d+)_(f32|f16|bf16|i8|fp8|bf8)(?:_(fp8|bf8))?")
def _multiply(
    decoder: Decoder, result: str, shape: str, rows: str, a_element: str, b_element: str
) -> Execute:
    """Products of 16- and 8-bit elements are exact in float32, and so are the int8 sums."""
    if shape not in _SHAPES[a_element]:
        raise NotImplementedError(f"the MFMA shape {shape} for {a_element}")
    target, a_operand, b_operand, addend = decoder.operands
    size, dtype = int(rows), dtype_of(result)
    groups, quads = LANES // size, target.count // 4
    a = _factor(decoder, a_operand, a_element, size)
    b = _factor(decoder, b_operand, b_element or a_element, size)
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
