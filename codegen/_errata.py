"""A hardware fault of gfx942 and gfx950 that LLVM works around only since 2026.

A 64-bit vector shift goes wrong if its amount is in the last VGPR of a kernel's allocation
(llvm/llvm-project#183839). The machine code is searched directly, so that this needs no LLVM tool.
"""

import re
import struct
from collections.abc import Iterator

from ._code_object import CodeObject, Kernel
from ._errors import BuildError

_ALLOCATION_BLOCK = 8
_FIRST_VGPR = 256  # as a source operand, of nine bits
# The first word of v_lshlrev_b64, v_lshrrev_b64 or v_ashrrev_i64, from its lowest byte: the
# destination, no modifiers, and the opcode in the VOP3 encoding. The amount starts the next word.
_WIDE_SHIFT = re.compile(rb"(?=.\x00[\x8f-\x91]\xd2....)", re.DOTALL)


def unsafe_shift_amount(kernel: Kernel) -> int | None:
    """The VGPR that must not hold the amount of a 64-bit shift, if the kernel has such a one."""
    vgprs = 4 * ((kernel.descriptor.rsrc3 & 63) + 1)  # without the AGPRs, as LLVM counts
    return None if vgprs % _ALLOCATION_BLOCK else vgprs - 1


def refuse_unsafe_shifts(data: bytes) -> bytes:
    """Returns the code object as it is, or raises `BuildError`."""
    code_object = CodeObject.parse(data)
    for kernel in code_object.kernels.values():
        for address, amount in _wide_shifts(code_object, kernel):
            if amount == unsafe_shift_amount(kernel):
                raise BuildError(
                    f"{kernel.name} compiled to a 64-bit shift by v{amount}, its last VGPR, at "
                    f"{address:#x}. A {kernel.arch} gets that wrong. Use backend='triton' for this "
                    "call, or set SPARGE_ROCM_CXX to a compiler with llvm/llvm-project#183839."
                )
    return data


def _wide_shifts(code_object: CodeObject, kernel: Kernel) -> Iterator[tuple[int, int]]:
    """The address of each, and its amount's VGPR: negative for an SGPR or a constant."""
    image = code_object.image
    later = (other.entry for other in code_object.kernels.values() if other.entry > kernel.entry)
    for match in _WIDE_SHIFT.finditer(image, kernel.entry, min(later, default=len(image))):
        if (address := match.start()) % 4 == 0:
            (sources,) = struct.unpack_from("<I", image, address + 4)
            yield address, (sources & 0x1FF) - _FIRST_VGPR
