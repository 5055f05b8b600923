"""LDS reads, writes and atomics."""

import numpy as np

from .._assembly import Operand
from .._memory import Array, Cells
from .._races import IDLE, Access, AccessKind
from .._waves import Waves
from ._decoder import Decoder, Execute, handles
from ._numbers import I64, U32, dtype_of
from ._transfer import ATOMICS, atomic_result, load_result, store_data

_ATOMIC_NAMES = {"wrxchg": "swap", "cmpst": "cmpswap"}


class _Ranges:
    """The one or two places in LDS that each lane of an instruction reaches."""

    def __init__(self, decoder: Decoder, address: Operand, size: int, pair: str = "") -> None:
        decoder.counts_on("lgkmcnt")
        self._instruction = decoder.instruction
        self._address = decoder.source(address, U32)
        self._size = size
        unit = size * (64 if pair == "2st64" else 1)
        if pair:
            self.offsets = [decoder.number("offset0") * unit, decoder.number("offset1") * unit]
        else:
            self.offsets = [decoder.number("offset")]

    def locate(
        self, waves: Waves, offset: int, kind: AccessKind, data: Array | None = None
    ) -> tuple[Cells, Access]:
        offsets = (self._address(waves) + offset).astype(I64)
        return waves.spaces.in_lds(
            self._instruction, waves.slots, offsets, self._size, waves.partial, kind, data
        )


@handles(r"ds_read(2|2st64)?_([bui])(8|16|32|64|96|128)(_d16|_d16_hi)?")
def _read(decoder: Decoder, pair: str, kind: str, bits: str, d16: str) -> Execute:
    target, address = decoder.operands
    size = int(bits) // 8
    ranges = _Ranges(decoder, address, size, pair)
    write = load_result(decoder, target, size, kind == "i", d16)

    def execute(waves: Waves) -> list[Access]:
        places = [ranges.locate(waves, offset, "read") for offset in ranges.offsets]
        parts = [cells.load() for cells, _ in places]
        write(waves, np.concatenate(parts, axis=-1) if pair else parts[0])
        return [access for _, access in places]

    return execute


@handles("ds_read_b64_tr_b(4|8|16)", only="gfx950")
def _read_transposed(decoder: Decoder, bits: str) -> Execute:
    """What 16 adjacent lanes read, in their order, is a matrix of 16 columns. Each gets one."""
    target, address = decoder.operands
    ranges = _Ranges(decoder, address, 8)
    write = load_result(decoder, target, 8, False, "")

    def execute(waves: Waves) -> list[Access]:
        cells, access = ranges.locate(waves, ranges.offsets[0], "read")
        if waves.partial is not None:
            waves.spaces.report("hazard", decoder.instruction, "it needs every lane to be active")
        elif np.count_nonzero(access.offsets[access.offsets != IDLE] & 7):
            waves.spaces.report("hazard", decoder.instruction, "it needs addresses aligned to 8")
        write(waves, _columns(cells.load(), int(bits)))
        return [access]

    return execute


def _columns(data: Array, bits: int) -> Array:
    """uint8 [waves, lanes, 8], transposed within each 16 lanes."""
    elements = (
        np.stack([data & 15, data >> 4], axis=-1) if bits == 4 else data.view(f"u{bits // 8}")
    )
    columns = elements.reshape(-1, 64 // bits, 16).transpose(0, 2, 1).copy()
    if bits == 4:
        columns = columns[..., ::2] | columns[..., 1::2] << 4
    return columns.view(np.uint8).reshape(data.shape)


@handles(r"ds_write(2|2st64)?_b(8|16|32|64|96|128)(_d16_hi)?")
def _write(decoder: Decoder, pair: str, bits: str, high_half: str) -> Execute:
    address, *operands = decoder.operands
    size = int(bits) // 8
    ranges = _Ranges(decoder, address, size, pair)
    sources = [store_data(decoder, operand, size, bool(high_half)) for operand in operands]

    def execute(waves: Waves) -> list[Access]:
        started = []
        for offset, read in zip(ranges.offsets, sources, strict=True):
            data = read(waves)
            cells, access = ranges.locate(waves, offset, "write", data)
            cells.store(data)
            started.append(access)
        return started

    return execute


@handles(
    r"ds_(add|sub|rsub|inc|dec|min|max|and|or|xor|wrxchg|cmpst|pk_add)(_rtn)?"
    r"_([buif](?:32|64)|b?f16)"
)
def _atomic(decoder: Decoder, name: str, returns: str, kind: str) -> Execute:
    packed = name == "pk_add"
    function = ATOMICS[f"{name}_{kind}" if packed else _ATOMIC_NAMES.get(name, name)]
    dtype = U32 if packed else dtype_of(kind)
    results = 1 if returns else 0
    address, *operands = decoder.operands[results:]
    ranges = _Ranges(decoder, address, dtype.itemsize)
    # ds_cmpst names the expected value first, unlike the memory atomics.
    sources = [decoder.source(operand, dtype) for operand in reversed(operands)]
    write = atomic_result(decoder, decoder.operands[:results])

    def execute(waves: Waves) -> list[Access]:
        cells, access = ranges.locate(waves, ranges.offsets[0], "atomic")
        write(waves, cells.update(function, [read(waves) for read in sources]))
        return [access]

    return execute
