"""How a vector instruction's encoding reshapes its operands: op_sel, SDWA, DPP, clamp."""

from collections.abc import Sequence

import numpy as np

from .._assembly import Operand
from .._memory import Array
from .._spaces import LANE
from .._waves import Waves
from ._decoder import Decoder, Reader, Writer, constant, with_sign_modifiers
from ._numbers import I32, U32, DType, from_word, to_word

_FIELDS = {
    "DWORD": (0, 32),
    "WORD_0": (0, 16),
    "WORD_1": (16, 16),
    **{f"BYTE_{byte}": (8 * byte, 8) for byte in range(4)},
}
_ROW, _COLUMN = LANE & 48, LANE & 15
_NO_LANE = -1


class Encoding:
    """The plain 32- and 64-bit encodings."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._high_halves = decoder.numbers("op_sel")

    def sources(self, operands: Sequence[Operand], dtypes: Sequence[DType]) -> list[Reader]:
        return [
            with_sign_modifiers(self._source(index, operand, dtype), operand, dtype)
            for index, (operand, dtype) in enumerate(zip(operands, dtypes, strict=True))
        ]

    def result(self, operand: Operand) -> Writer:
        """16-bit results clear the register's upper half."""
        return with_clamp(self._decoder, self._destination(operand))

    def half_result(self, operand: Operand, sources: int) -> Writer:
        """The newer 16-bit instructions write the half that op_sel names, and keep the other."""
        write = field_writer(self._decoder, operand, 16 * self._high_halves[sources], 16)
        return with_clamp(self._decoder, write)

    def _source(self, index: int, operand: Operand, dtype: DType) -> Reader:
        if not self._high_halves[index]:
            return self._decoder.bare_source(operand, dtype)
        if dtype.itemsize != 2:
            raise NotImplementedError("op_sel on an operand that is not 16 bits wide")
        return half_reader(self._decoder, operand, dtype, high=True)

    def _destination(self, operand: Operand) -> Writer:
        return self._decoder.destination(operand)


class _SubDword(Encoding):
    def _source(self, index: int, operand: Operand, dtype: DType) -> Reader:
        offset, width = _FIELDS[self._decoder.modifiers.pop(f"src{index}_sel", "DWORD")]
        read = _word_reader(self._decoder, operand, dtype)
        word = I32 if operand.sign_extend else U32
        above, spare = 32 - offset - width, 32 - width
        return lambda waves: from_word(read(waves).view(word) << above >> spare, dtype)

    def _destination(self, operand: Operand) -> Writer:
        offset, width = _FIELDS[self._decoder.modifiers.pop("dst_sel", "DWORD")]
        unused = self._decoder.modifiers.pop("dst_unused", "UNUSED_PAD")
        write = self._decoder.destination(operand)
        if width == 32:
            return write
        if unused == "UNUSED_PRESERVE":
            return field_writer(self._decoder, operand, offset, width)
        word = I32 if unused == "UNUSED_SEXT" else U32
        spare = 32 - width
        return lambda waves, values: write(
            waves, to_word(values).view(word) << spare >> spare << offset
        )


class _DataParallel(Encoding):
    """The first source comes from another lane."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._lanes = _source_lanes(decoder)
        rows, banks = decoder.number("row_mask", 15), decoder.number("bank_mask", 15)
        self._enabled = (rows >> LANE // 16) & (banks >> _COLUMN // 4) & 1 == 1
        self._missing_is_zero = decoder.flag("bound_ctrl")

    def _found(self, waves: Waves) -> Array:
        exists: Array = self._lanes != _NO_LANE
        return exists if waves.partial is None else exists & waves.partial[:, self._lanes]

    def _source(self, index: int, operand: Operand, dtype: DType) -> Reader:
        read = super()._source(index, operand, dtype)
        if index:
            return read
        zero = dtype.type(0)
        return lambda waves: np.where(self._found(waves), read(waves).take(self._lanes, 1), zero)

    def _destination(self, operand: Operand) -> Writer:
        write = self._decoder.destination(operand)
        if operand.count != 1:
            raise NotImplementedError("DPP with a 64-bit result")
        register = self._decoder.write_span(operand).start

        def write_enabled(waves: Waves, values: Array) -> None:
            enabled = self._enabled & (self._missing_is_zero | self._found(waves))
            write(waves, np.where(enabled, to_word(values), waves.vgpr[register]))

        return write_enabled


def encoding_of(decoder: Decoder) -> Encoding:
    kinds = {"sdwa": _SubDword, "dpp": _DataParallel}
    return kinds.get(decoder.instruction.encoding, Encoding)(decoder)


def _source_lanes(decoder: Decoder) -> Array:
    if "quad_perm" in decoder.modifiers:
        return LANE.reshape(-1, 4)[:, decoder.numbers("quad_perm")].ravel()
    if decoder.flag("row_mirror"):
        return LANE ^ 15
    if decoder.flag("row_half_mirror"):
        return LANE ^ 7
    name = next(iter(decoder.modifiers))
    amount = decoder.number(name)
    patterns: dict[str, Array] = {
        "row_shl": np.where(_COLUMN + amount < 16, LANE + amount, _NO_LANE),
        "row_shr": np.where(amount <= _COLUMN, LANE - amount, _NO_LANE),
        "row_ror": _ROW + (_COLUMN - amount) % 16,
        "wave_shl": np.where(LANE < 63, LANE + 1, _NO_LANE),
        "wave_shr": LANE - 1,
        "wave_rol": (LANE + 1) % 64,
        "wave_ror": (LANE - 1) % 64,
        "row_bcast": _ROW - 1 if amount == 15 else np.where(LANE >= 32, 31, _NO_LANE),
        "row_newbcast": _ROW + amount,
    }
    if name not in patterns:
        raise NotImplementedError(f"unknown DPP control {name}")
    return patterns[name]


def _word_reader(decoder: Decoder, operand: Operand, dtype: DType) -> Reader:
    """The whole register. A constant such as 1.0 has the format of the element, `dtype`."""
    if isinstance(operand.value, float):
        word = to_word(constant(operand, dtype))
        return lambda waves: word
    return decoder.bare_source(operand, U32)


def half_reader(decoder: Decoder, operand: Operand, dtype: DType, high: bool) -> Reader:
    if not high:
        return decoder.bare_source(operand, dtype)
    read = _word_reader(decoder, operand, dtype)
    return lambda waves: from_word(read(waves) >> 16, dtype)


def field_writer(decoder: Decoder, operand: Operand, offset: int, width: int) -> Writer:
    """Write some bits of a vector register and keep the others."""
    old, write = decoder.source(operand, U32), decoder.destination(operand)
    field = U32.type((1 << width) - 1 << offset)
    return lambda waves, values: write(
        waves, to_word(values) << offset & field | old(waves) & ~field
    )


def with_clamp(decoder: Decoder, write: Writer) -> Writer:
    """`clamp` limits a floating-point result to [0, 1], and turns NaN into 0."""
    if not decoder.flag("clamp"):
        return write
    if "_f" not in decoder.instruction.mnemonic:
        raise NotImplementedError("clamp on this integer instruction")
    return lambda waves, values: write(waves, np.fmin(np.fmax(values, 0), 1))
