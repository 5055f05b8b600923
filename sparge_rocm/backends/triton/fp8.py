"""Widens an fp8 cache to 16 bits, in either of the two e4m3 formats, on any device.

Triton compiles each format only for some GPUs. So a kernel takes a cache in the device's own format
as it is, and any other as integers whose type tells the format. It needs no further argument.
"""

import torch
import triton
import triton.language as tl

from sparge_rocm.backends.triton.device import Device

_AS_INTEGERS = {torch.float8_e4m3fn: torch.uint8, torch.float8_e4m3fnuz: torch.int8}


def loadable(x: torch.Tensor, device: Device) -> torch.Tensor:
    """The view of `x` that a kernel takes, for `recorder.view`. It may have any dtype."""
    return x.view(x.dtype if x.dtype == device.fp8 else _AS_INTEGERS.get(x.dtype, x.dtype))


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exactly the values of what was loaded from a `loadable`. Wider elements pass as they are.

    A masked load of these needs `other=0.0`, since Triton makes no fp8 from an integer.
    """
    if x.dtype.is_fp8e4nv():
        x = x.to(dtype)
    elif x.dtype.is_fp8():
        x = _truncated(x.to(tl.float32), dtype)
    elif x.dtype.is_int():
        # As the top of an fp16, subnormals are subnormals too, and only the bias differs.
        signed = x.to(tl.int8, bitcast=True).to(tl.int16)
        bits = (signed << 7) & ~0x4000
        if x.dtype.is_int_unsigned():
            is_nan, factor = (signed & 0x7F) == 0x7F, 256.0
        else:
            is_nan, factor = signed == -0x80, 128.0
        half = tl.where(is_nan, 0x7E00, bits).to(tl.int16).to(tl.float16, bitcast=True)
        x = _truncated(half * tl.cast(factor, tl.float16), dtype)
    return x


@triton.jit
def _truncated(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """gfx942 rounds to bf16 in software, and three bits of mantissa need no rounding."""
    if dtype.is_bf16():
        bits = x.to(tl.float32).to(tl.int32, bitcast=True) >> 16
        x = bits.to(tl.int16).to(dtype, bitcast=True)
    return x.to(dtype)
