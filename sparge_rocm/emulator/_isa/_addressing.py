"""Where the lanes of a buffer, global, flat or scratch instruction point."""

from collections.abc import Callable, Sequence

import numpy as np

from .._assembly import LDS_APERTURE, SCRATCH_APERTURE, Instruction, Operand
from .._findings import describe
from .._memory import Array, Cells
from .._races import AccessKind
from .._spaces import LANES
from .._waves import Waves
from ._decoder import Decoder
from ._numbers import I32, I64, U32

# Gives the cells that an instruction reaches, each with the byte of a lane's data where it starts.
Locate = Callable[[Waves], list[tuple[int, Cells]]]

_SWIZZLED = np.array([0, 1 << 31, 0, 1 << 23], U32)  # A descriptor's SWIZZLE_EN and ADD_TID bits


def locator(
    decoder: Decoder, space: str, operands: Sequence[Operand], size: int, writing: bool
) -> Locate:
    """`operands` are the instruction's address operands, without its data."""
    for cache_policy in ("sc0", "sc1", "nt"):
        decoder.flag(cache_policy)
    decoder.counts_on("vmcnt")
    builders = {"buffer": _buffer, "global": _global, "flat": _flat, "scratch": _scratch}
    return builders[space](decoder, operands, decoder.number("offset"), size, writing)


def buffer_extent(descriptors: Array) -> tuple[Array, Array]:
    """The base addresses and sizes, int64 [waves, 1], in uint32 descriptors [waves, 4]."""
    return descriptors[:, :2].view(I64) & (1 << 48) - 1, descriptors[:, 2:3]


def _buffer(
    decoder: Decoder, operands: Sequence[Operand], offset: int, size: int, writing: bool
) -> Locate:
    """Each dword is checked against the buffer's size: past it, loads give 0 and stores vanish."""
    if decoder.flag("idxen"):
        return _structured_buffer(decoder, operands, offset, size, writing)
    at = decoder.instruction
    decoder.flag("offen")
    lane_offset, wave_offset = decoder.source(operands[0], U32), decoder.source(operands[2], U32)
    descriptor = decoder.read_span(operands[1])
    piece = min(size, 4)

    def locate(waves: Waves) -> list[tuple[int, Cells]]:
        base, length = buffer_extent(_unswizzled(at, waves.sgpr[:, descriptor]))
        offsets = (lane_offset(waves) + offset).astype(I64) + wave_offset(waves)
        addresses, room = _per_lane(waves, base + offsets), length - offsets
        if room.min() >= size:
            return [(0, waves.spaces.in_global(at, addresses, size, waves.partial, writing))]
        pieces = []
        for start in range(0, size, piece):
            inside = waves.active & (room >= start + piece)
            cells = waves.spaces.in_global(at, addresses + start, piece, inside, writing)
            pieces.append((start, cells))
        return pieces

    return locate


def _structured_buffer(
    decoder: Decoder, operands: Sequence[Operand], offset: int, size: int, writing: bool
) -> Locate:
    """Each lane names a record. Only that index is checked, against the number of records."""
    at = decoder.instruction
    index, wave_offset = decoder.source(operands[0], U32), decoder.source(operands[2], U32)
    descriptor = decoder.read_span(operands[1])

    def locate(waves: Waves) -> list[tuple[int, Cells]]:
        words = _unswizzled(at, waves.sgpr[:, descriptor])
        (base, records), stride = buffer_extent(words), words[:, 1:2] >> 16 & 0x3FFF
        if not stride.all():
            raise NotImplementedError(f"{describe(at)} indexes a buffer that has no stride")
        addresses = base + offset + wave_offset(waves) + index(waves).astype(I64) * stride
        inside = waves.active & (index(waves) < records)
        return [(0, waves.spaces.in_global(at, addresses, size, inside, writing))]

    return locate


def _unswizzled(at: Instruction, descriptors: Array) -> Array:
    if np.count_nonzero(descriptors & _SWIZZLED):
        raise NotImplementedError(f"{describe(at)}: the emulator has no swizzled buffers")
    return descriptors


def _global(
    decoder: Decoder, operands: Sequence[Operand], offset: int, size: int, writing: bool
) -> Locate:
    at = decoder.instruction
    lanes = decoder.source(operands[0], I64 if operands[1].is_off else U32)
    base = decoder.source(operands[1], I64)

    def locate(waves: Waves) -> list[tuple[int, Cells]]:
        addresses = base(waves) + offset + lanes(waves)
        return [(0, waves.spaces.in_global(at, addresses, size, waves.partial, writing))]

    return locate


def _scratch(
    decoder: Decoder, operands: Sequence[Operand], offset: int, size: int, writing: bool
) -> Locate:
    at = decoder.instruction
    lanes, base = (decoder.source(operand, I32) for operand in operands)

    def locate(waves: Waves) -> list[tuple[int, Cells]]:
        offsets = _per_lane(waves, (base(waves) + offset + lanes(waves)).astype(I64))
        return [(0, waves.spaces.in_scratch(at, waves.slots, offsets, size, waves.partial))]

    return locate


def _flat(
    decoder: Decoder, operands: Sequence[Operand], offset: int, size: int, writing: bool
) -> Locate:
    at = decoder.instruction
    decoder.counts_on("lgkmcnt", in_order=False)
    lanes = decoder.source(operands[0], I64)
    kind: AccessKind = "atomic" if "atomic" in at.mnemonic else "write" if writing else "read"

    def locate(waves: Waves) -> list[tuple[int, Cells]]:
        addresses, spaces = lanes(waves) + offset, waves.spaces
        offsets = addresses & 0xFFFFFFFF
        in_lds = waves.active & (addresses - offsets == LDS_APERTURE)
        in_scratch = waves.active & (addresses - offsets == SCRATCH_APERTURE)
        in_global = waves.active & ~in_lds & ~in_scratch
        lds, access = spaces.in_lds(at, waves.slots, offsets, size, in_lds, kind)
        access.alive = 0  # Races are found, but as if the access were waited for at once.
        parts = [
            lds,
            spaces.in_scratch(at, waves.slots, offsets, size, in_scratch),
            spaces.in_global(at, addresses, size, in_global, writing),
        ]
        return [(0, Cells.merge(parts))]

    return locate


def _per_lane(waves: Waves, values: Array) -> Array:
    shape = (len(waves), LANES)
    return values if values.shape == shape else np.broadcast_to(values, shape)
