"""Instructions that move data between the lanes of a wave."""

import numpy as np

from .._memory import Array
from .._spaces import LANE, LANES
from .._waves import Waves
from ._decoder import Decoder, Execute, Reader, handles
from ._numbers import U32


def _rows(waves: Waves) -> Array:
    return np.arange(len(waves))[:, None]


@handles("v_readfirstlane_b32")
def _read_first_lane(decoder: Decoder) -> Execute:
    write, read = decoder.destination(decoder.operands[0]), decoder.source(decoder.operands[1], U32)

    def execute(waves: Waves) -> None:
        write(waves, read(waves)[_rows(waves), waves.active.argmax(axis=1, keepdims=True)])

    return execute


@handles("v_readlane_b32")
def _read_lane(decoder: Decoder) -> Execute:
    write = decoder.destination(decoder.operands[0])
    read, lane = (decoder.source(operand, U32) for operand in decoder.operands[1:])
    return lambda waves: write(waves, read(waves)[_rows(waves), lane(waves) % LANES])


@handles("v_writelane_b32")
def _write_lane(decoder: Decoder) -> Execute:
    register = decoder.write_span(decoder.operands[0]).start
    read, lane = (decoder.source(operand, U32) for operand in decoder.operands[1:])

    def execute(waves: Waves) -> None:
        waves.vgpr[register, _rows(waves), lane(waves) % LANES] = read(waves)

    return execute


@handles("v_permlane(16|32)_swap_b32", only="gfx950")
def _swap_rows(decoder: Decoder, width: str) -> Execute:
    """In rows of that width, the first register's odd ones change places with the second's even.

    From an inactive lane comes its value with `fi`, zero with `bound_ctrl`, and otherwise nothing.
    """
    reads = [decoder.source(operand, U32) for operand in decoder.operands]
    writes = [decoder.destination(operand) for operand in decoder.operands]
    fetches_inactive, missing_is_zero = decoder.flag("fi"), decoder.flag("bound_ctrl")
    partners, is_odd = LANE ^ int(width), LANE & int(width) != 0

    def received(waves: Waves, own: Array, other: Array, takes: Array) -> Array:
        offered = other[:, partners]
        if waves.partial is not None and not fetches_inactive:
            offered = np.where(waves.partial[:, partners], offered, 0 if missing_is_zero else own)
        return np.where(takes, offered, own)

    def execute(waves: Waves) -> None:
        first, second = (read(waves) for read in reads)
        results = received(waves, first, second, is_odd), received(waves, second, first, ~is_odd)
        for write, result in zip(writes, results, strict=True):
            write(waves, result)

    return execute


def _gather(decoder: Decoder, lanes: Reader) -> Execute:
    """Each lane reads from the lane that it names, or gets zero if that one is inactive."""
    decoder.counts_on("lgkmcnt")
    read = decoder.source(decoder.operands[-1], U32)
    write = decoder.destination(decoder.operands[0])

    def execute(waves: Waves) -> None:
        offered = read(waves) if waves.partial is None else read(waves) * waves.partial
        write(waves, offered[_rows(waves), lanes(waves)])

    return execute


def _addressed_lanes(decoder: Decoder) -> Reader:
    address, offset = decoder.source(decoder.operands[1], U32), decoder.number("offset")
    return lambda waves: (address(waves) + offset) // 4 % LANES


@handles("ds_bpermute_b32")
def _backward_permute(decoder: Decoder) -> Execute:
    return _gather(decoder, _addressed_lanes(decoder))


@handles("ds_permute_b32")
def _forward_permute(decoder: Decoder) -> Execute:
    decoder.counts_on("lgkmcnt")
    lanes, read = _addressed_lanes(decoder), decoder.source(decoder.operands[2], U32)
    write = decoder.destination(decoder.operands[0])

    def execute(waves: Waves) -> None:
        received = np.zeros((len(waves), LANES + 1), U32)  # Inactive lanes send to the spare one.
        received[_rows(waves), np.where(waves.active, lanes(waves), LANES)] = read(waves)
        write(waves, received[:, :LANES])

    return execute


@handles("ds_swizzle_b32")
def _swizzle(decoder: Decoder) -> Execute:
    decoder.flag("offset")  # Printed as a macro; the encoding is easier to read.
    pattern = decoder.instruction.words[0] & 0xFFFF
    if pattern >> 8 == 0x80:
        lanes = (LANE & ~3) + (pattern >> 2 * (LANE & 3) & 3)
    elif pattern < 0x8000:
        keep, force, flip = pattern & 31, pattern >> 5 & 31, pattern >> 10
        lanes = (LANE & (32 | keep) | force) ^ flip
    else:
        raise NotImplementedError("the rotate and FFT swizzles")
    return _gather(decoder, lambda waves: lanes)
