"""Turns an instruction into a closure, once, and notes which registers it reads and writes.

Values are numpy arrays that broadcast to [waves, lanes]: a scalar register reads as [waves, 1], and
a constant as [1, 1]. A set of registers is an integer with one bit for each.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from .._assembly import EXEC, SCALAR_REGISTERS, Instruction, Operand
from .._counters import CounterName, Request
from .._findings import EmulationError, describe
from .._memory import Array
from .._races import Access
from .._waves import Waves, pack_lanes, unpack_lanes
from ._numbers import F16, F32, F64, I64, U32, U64, DType, from_word, pack_words, to_word

Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array], None]
Execute = Callable[[Waves], Sequence[Access] | None]
Builder = Callable[..., Execute]
Jump = Callable[[Waves], int | Array]


@dataclass(frozen=True)
class Registers:
    """A kernel's share of the vector file, in which a0 follows the last v register."""

    count: int
    first_accumulator: int

    def span(self, operand: Operand) -> slice:
        first = operand.first + (self.first_accumulator if operand.file == "a" else 0)
        return slice(first, first + operand.count)

    def bits(self, operand: Operand) -> int:
        first = SCALAR_REGISTERS + self.span(operand).start if operand.is_vector else operand.first
        return (1 << operand.count) - 1 << first


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """A decoded instruction. `execute` returns the LDS accesses that it started, if any."""

    instruction: Instruction
    execute: Execute
    reads: int
    writes: int
    touches: int
    lane_masks: int  # Those of `reads` that hold a bit for each lane
    operands: tuple[int, ...]  # The registers of each operand
    requests: tuple[Request, ...]
    jump: Jump | None  # Gives the next address, for all waves or for each


class Decoder:
    """What a builder uses to take one instruction apart. It must consume every modifier."""

    def __init__(self, instruction: Instruction, registers: Registers, arch: str) -> None:
        self.instruction = instruction
        self.arch = arch
        self.registers = registers
        self.operands, self.modifiers = instruction.arguments()
        self.reads = 0
        self.writes = 0
        self.lane_masks = 0
        self.counters: list[tuple[CounterName, bool]] = []
        self.jump: Jump | None = None

    def require(self, arch: str) -> None:
        if arch != self.arch:
            raise NotImplementedError(f"it exists on {arch}, and not on {self.arch}")

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """A modifier such as `op_sel:[0,1]`, padded to four entries."""
        given = [int(each) for each in re.findall(r"\d+", self.modifiers.pop(name, ""))]
        return given + [default] * (4 - len(given))

    def counts_on(self, counter: CounterName, in_order: bool = True) -> None:
        self.counters.append((counter, in_order))

    def read_span(self, operand: Operand) -> slice:
        self.reads |= self.registers.bits(operand)
        return self._span(operand)

    def write_span(self, operand: Operand) -> slice:
        self.writes |= self.registers.bits(operand)
        return self._span(operand)

    def source(self, operand: Operand, dtype: DType) -> Reader:
        return with_sign_modifiers(self.bare_source(operand, dtype), operand, dtype)

    def bare_source(self, operand: Operand, dtype: DType) -> Reader:
        """Read an operand without its negation and absolute value."""
        if not operand.file:
            value = constant(operand, dtype)
            return lambda waves: value
        first = self.read_span(operand).start
        if operand.is_vector:
            if dtype.itemsize == 8:
                return lambda waves: pack_words(*waves.vgpr[first : first + 2]).view(dtype)
            if dtype == U32:
                return lambda waves: waves.vgpr[first]
            return lambda waves: from_word(waves.vgpr[first], dtype)
        if dtype.itemsize == 8:
            return lambda waves: waves.sgpr[:, first : first + 2].view(dtype)
        return lambda waves: from_word(waves.sgpr[:, first : first + 1], dtype)

    def lane_mask(self, operand: Operand) -> Reader:
        self.lane_masks |= self.registers.bits(operand)
        read = self.source(operand, U64)
        return lambda waves: unpack_lanes(read(waves))

    def destination(self, operand: Operand) -> Writer:
        """Write one or two registers: for vector registers, only their active lanes."""
        span = self.write_span(operand)
        if not operand.is_vector:
            return _scalar_writer(span)
        first = span.start
        if operand.count == 1:
            return lambda waves, values: waves.write(first, to_word(values))

        def write_pair(waves: Waves, values: Array) -> None:
            bits = values.view(U64)
            waves.write(first, bits.astype(U32))
            waves.write(first + 1, (bits >> 32).astype(U32))

        return write_pair

    def mask_destination(self, operand: Operand) -> Writer:
        """Write a bit for each lane; zero for the inactive ones."""
        write = self.destination(operand)
        return lambda waves, lanes: write(waves, pack_lanes(lanes & waves.active))

    def _span(self, operand: Operand) -> slice:
        span = self.registers.span(operand)
        if operand.is_vector and span.stop > self.registers.count:
            raise EmulationError(
                f"{describe(self.instruction)} uses {operand.text}, which the kernel descriptor "
                "does not allocate"
            )
        return span


def _scalar_writer(span: slice) -> Writer:
    is_exec = span.start in (EXEC, EXEC + 1)

    def write(waves: Waves, values: Array) -> None:
        waves.sgpr[:, span] = values if values.dtype == bool else values.view(U32)
        if is_exec:
            waves.exec_changed()

    return write


@lru_cache(maxsize=4096)
def constant(operand: Operand, dtype: DType) -> Array:
    """An inline constant or 32-bit literal, as an operand of this type sees it."""
    value = operand.value
    if isinstance(value, float):
        as_float = np.full((1, 1), value, F64 if dtype.itemsize == 8 else F32)
        if dtype.itemsize == 2:
            return as_float.astype(F16).view(dtype)
        return as_float.view(dtype)
    if operand.text.startswith("0x") and value < 1 << 32:
        if dtype == F64:
            value <<= 32
        elif dtype == I64:
            value -= value >> 31 << 32
    return np.full((1, 1), value % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)


def with_sign_modifiers(read: Reader, operand: Operand, dtype: DType) -> Reader:
    if not (operand.negate or operand.absolute):
        return read
    if dtype.kind != "f":
        raise NotImplementedError(f"a sign modifier on the integer operand {operand.text}")
    if not operand.absolute:
        return lambda waves: -read(waves)
    if operand.negate:
        return lambda waves: -np.abs(read(waves))
    return lambda waves: np.abs(read(waves))


_BUILDERS: list[tuple[re.Pattern[str], Builder, str | None]] = []


def handles(pattern: str, only: str | None = None) -> Callable[[Builder], Builder]:
    """Register `builder(decoder, *groups)` for the mnemonics that match a regular expression.

    `only` names the architecture, if just one has them.
    """

    def register(builder: Builder) -> Builder:
        _BUILDERS.append((re.compile(pattern), builder, only))
        return builder

    return register


def any_of(names: Iterable[str]) -> str:
    return f"({'|'.join(names)})"


@cache
def _builder_for(mnemonic: str) -> tuple[Builder, tuple[str, ...], str | None]:
    for pattern, builder, only in _BUILDERS:
        if match := pattern.fullmatch(mnemonic):
            return builder, match.groups(""), only
    raise NotImplementedError(f"unknown mnemonic {mnemonic}")


def decode(instruction: Instruction, registers: Registers, arch: str) -> Step:
    try:
        if instruction.mnemonic == ".long":
            raise NotImplementedError(f"llvm-objdump knows no such instruction of {arch}")
        builder, groups, only = _builder_for(instruction.mnemonic)
        decoder = Decoder(instruction, registers, arch)
        decoder.require(only or arch)
        execute = builder(decoder, *groups)
        if decoder.modifiers:
            raise NotImplementedError(f"unknown modifier {', '.join(decoder.modifiers)}")
    except NotImplementedError as error:
        message = f"the emulator cannot execute {describe(instruction)}: {error}"
        raise NotImplementedError(message) from None
    return Step(
        instruction,
        execute,
        decoder.reads,
        decoder.writes,
        decoder.reads | decoder.writes,
        decoder.lane_masks,
        tuple(registers.bits(operand) for operand in decoder.operands),
        tuple(Request(instruction, *counter, decoder.writes) for counter in decoder.counters),
        decoder.jump,
    )
