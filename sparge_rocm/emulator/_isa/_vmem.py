"""Loads, stores and atomics on global memory and scratch, and scalar loads."""

import numpy as np

from .._assembly import Instruction, Operand, parse_operand
from .._memory import Array
from .._races import Access
from .._spaces import LANE
from .._waves import Waves
from ._addressing import Locate, buffer_extent, locator
from ._decoder import Decoder, Execute, handles
from ._numbers import I64, U32, dtype_of
from ._transfer import ATOMICS, atomic_result, load_result, store_data

_SPACE = "(buffer|global|flat|scratch)"
_SIZES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_WIDTH = f"({'|'.join(_SIZES)})"


def _load(waves: Waves, at: Instruction, locate: Locate) -> Array:
    parts = []
    for _, cells in locate(waves):
        waves.spaces.global_races.record(at, "read", waves.slots, cells)
        parts.append(cells.load())
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


@handles(f"{_SPACE}_load_([us]?){_WIDTH}(_d16|_d16_hi)?")
def _load_to_registers(decoder: Decoder, space: str, sign: str, width: str, d16: str) -> Execute:
    if decoder.flag("lds"):
        return _load_to_lds(decoder, space, sign + width)
    target, *address = decoder.operands
    locate = locator(decoder, space, address, _SIZES[width], writing=False)
    write = load_result(decoder, target, _SIZES[width], sign == "s", d16)
    return lambda waves: write(waves, _load(waves, decoder.instruction, locate))


@handles(r"(global)_load_lds_(\w+)")
def _load_to_lds(decoder: Decoder, space: str, width: str) -> Execute:
    """Lane l's dword goes to LDS at M0 + offset + 4 l, and three or four of them at 16 l.

    The offset also moves the source.
    """
    if width in ("dwordx3", "dwordx4"):
        decoder.require("gfx950")
    elif width != "dword":
        raise NotImplementedError("a direct-to-LDS load of this size")
    at, size = decoder.instruction, _SIZES[width]
    lane_offsets = int(decoder.modifiers.get("offset", "0"), 0) + (4 if size == 4 else 16) * LANE
    m0 = decoder.source(parse_operand("m0"), U32)
    locate = locator(decoder, space, decoder.operands[-3:], size, writing=False)

    def execute(waves: Waves) -> list[Access]:
        data, offsets = _load(waves, at, locate), (m0(waves) & 0x3FFFF) + lane_offsets
        cells, access = waves.spaces.in_lds(
            at, waves.slots, offsets, size, waves.partial, "write", data
        )
        cells.store(data)
        return [access]

    return execute


def _data_and_address(space: str, operands: list[Operand]) -> tuple[Operand, list[Operand]]:
    position = 0 if space == "buffer" else 1
    return operands[position], operands[:position] + operands[position + 1 :]


@handles(f"{_SPACE}_store_{_WIDTH}(_d16_hi)?")
def _store(decoder: Decoder, space: str, width: str, high_half: str) -> Execute:
    source, address = _data_and_address(space, decoder.operands)
    locate = locator(decoder, space, address, _SIZES[width], writing=True)
    read = store_data(decoder, source, _SIZES[width], bool(high_half))

    def execute(waves: Waves) -> None:
        data = read(waves)
        for start, cells in locate(waves):
            part = data[..., start : start + cells.size]
            waves.spaces.global_races.record(decoder.instruction, "write", waves.slots, cells, part)
            cells.store(part)

    return execute


@handles(
    "(buffer|global|flat)_atomic_([su](?=m))?"
    "(swap|cmpswap|add|sub|min|max|and|or|xor|inc|dec|pk_add_b?f16)(?:_(x2|f32|f64))?"
)
def _atomic(decoder: Decoder, space: str, sign: str, name: str, suffix: str) -> Execute:
    if (space, name) == ("buffer", "pk_add_bf16"):
        decoder.require("gfx950")
    integer = f"{'i' if sign == 's' else 'u'}{64 if suffix else 32}"
    dtype = dtype_of(suffix if suffix.startswith("f") else integer)
    words, returns = dtype.itemsize // 4, "sc0" in decoder.modifiers
    has_target = returns and space != "buffer"  # A buffer atomic returns into its data.
    data, address = _data_and_address(space, decoder.operands[has_target:])
    parts = [
        Operand(data.text, data.file, first, words)
        for first in range(data.first, data.first + data.count, words)
    ]
    sources = [decoder.source(part, dtype) for part in parts]
    write = atomic_result(decoder, (decoder.operands if has_target else parts)[:returns])
    locate = locator(decoder, space, address, dtype.itemsize, writing=True)

    def execute(waves: Waves) -> None:
        pieces = [cells for _, cells in locate(waves)]
        cells = pieces[0]
        cells.size, cells.valid = dtype.itemsize, _all_valid([each.valid for each in pieces])
        if cells.shared and (last := pieces[-1].shared):
            cells.shared = cells.shared._replace(high=last.high)
        waves.spaces.global_races.record(decoder.instruction, "atomic", waves.slots, cells)
        write(waves, cells.update(ATOMICS[name], [read(waves) for read in sources]))

    return execute


def _all_valid(masks: list[Array | None]) -> Array | None:
    """An atomic is range-checked as a whole."""
    partial = [mask for mask in masks if mask is not None]
    return np.logical_and.reduce(partial) if partial else None


@handles("buffer_wbl2|buffer_inv")
def _cache_control(decoder: Decoder) -> Execute:
    decoder.flag("sc0")
    decoder.flag("sc1")
    return lambda waves: None


@handles("s_(buffer_)?load_dword(?:x2|x4|x8|x16)?")
def _scalar_load(decoder: Decoder, from_buffer: str) -> Execute:
    """Scalar loads ignore the two lowest address bits, and return in any order."""
    at = decoder.instruction
    target, base_operand, offset_operand = decoder.operands
    decoder.counts_on("lgkmcnt", in_order=False)
    decoder.flag("glc")
    base, write = decoder.read_span(base_operand), decoder.destination(target)
    offset = decoder.source(offset_operand, U32 if offset_operand.file else I64)
    dwords = decoder.number("offset") + 4 * np.arange(target.count)

    def execute(waves: Waves) -> None:
        offsets, inside = offset(waves) + dwords, None
        if from_buffer:
            start, length = buffer_extent(waves.sgpr[:, base])
            inside = offsets < length
        else:
            start = waves.sgpr[:, base].view(I64)
        cells = waves.spaces.in_global(at, start + offsets & ~3, 4, inside, writing=False)
        waves.spaces.global_races.record(at, "read", waves.slots, cells)
        write(waves, cells.load().view(U32)[..., 0])

    return execute
