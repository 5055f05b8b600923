"""Code objects, disassembled once for each content and decoded as execution reaches them."""

import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from ..codegen._code_object import CodeObject, Kernel
from ..codegen._errata import unsafe_shift_amount
from ..codegen._toolchain import llvm_tool
from ._assembly import Instruction, read_instructions
from ._findings import EmulationError
from ._hazards import Hazard, History, hazards_across, hazards_within, still_relevant, unsafe_shifts
from ._isa import Registers, Step, decode, with_indexing
from ._memory import Region

ARCH = "gfx942"  # unless another is asked for

Edit = Callable[[Instruction], str]


class Block:
    """Instructions that run one after another, up to a branch, a barrier or the end."""

    def __init__(self, steps: tuple[Step, ...], kernel: Kernel) -> None:
        self.steps = steps
        self.arch = kernel.arch
        self._own_hazards = hazards_within(steps, self.arch)
        self._own_hazards += unsafe_shifts(steps, unsafe_shift_amount(kernel))
        self._entries: dict[frozenset[History], tuple[list[Hazard], frozenset[History]]] = {}

    def hazards_after(
        self, histories: frozenset[History]
    ) -> tuple[list[Hazard], frozenset[History]]:
        """The hazards of waves that come here by these paths, and their histories on leaving."""
        if histories not in self._entries:
            found = [
                hazard
                for each in histories
                for hazard in hazards_across(each, self.steps, self.arch)
            ]
            following = frozenset(still_relevant(each + self.steps) for each in histories)
            self._entries[histories] = (found + self._own_hazards, following)
        return self._entries[histories]


class Program:
    """One kernel's code."""

    def __init__(
        self, kernel: Kernel, image: Region, instructions: Mapping[int, Instruction]
    ) -> None:
        self.kernel = kernel
        self.image = image
        self.instructions = instructions
        self.registers = Registers(
            count=8 * ((kernel.descriptor.rsrc1 & 63) + 1),
            first_accumulator=4 * ((kernel.descriptor.rsrc3 & 63) + 1),
        )
        self._blocks: dict[int, Block] = {}
        self._steps: dict[Instruction, Step] = {}

    def block_at(self, address: int) -> Block:
        if address not in self._blocks:
            steps = [self._step_at(address)]
            while steps[-1].jump is None:
                steps.append(self._step_at(steps[-1].instruction.end))
            self._blocks[address] = Block(with_indexing(steps, self.registers), self.kernel)
        return self._blocks[address]

    def edited(self, edit: Edit) -> "Program":
        """A copy in which each instruction has the text that `edit` gives it."""
        instructions = {
            address: old if (text := edit(old)) == old.text else replace(old, text=text)
            for address, old in self.instructions.items()
        }
        program = Program(self.kernel, self.image, instructions)
        program._steps = dict(self._steps)
        return program

    def _step_at(self, address: int) -> Step:
        if address not in self.instructions:
            raise EmulationError(f"{self.kernel.name} runs off its code, to {address:#x}")
        instruction = self.instructions[address]
        if instruction not in self._steps:
            self._steps[instruction] = decode(instruction, self.registers, self.kernel.arch)
        return self._steps[instruction]


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel in a loaded module."""

    module: "Module"
    kernel: Kernel


class Module:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._code_object = CodeObject.parse(data)
        self.arch = self._code_object.arch
        self.image = Region.of_array(np.frombuffer(self._code_object.image, np.uint8))
        kernels = self._code_object.kernels
        self._functions = {name: Function(self, kernel) for name, kernel in kernels.items()}

    def require(self, arch: str) -> None:
        if self.arch != arch:
            raise ValueError(f"this code object is for {self.arch}; the emulator runs {arch}")

    def function(self, name: str) -> Function:
        return self._functions[self._code_object.kernel(name).name]


@cache
def load_module(data: bytes) -> Module:
    return Module(data)


@lru_cache(maxsize=64)  # A decoded attention kernel takes some 10 MB.
def program_of(function: Function) -> Program:
    return Program(function.kernel, function.module.image, _disassemble(function.module))


@lru_cache(maxsize=4)
def _disassemble(module: Module) -> dict[int, Instruction]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.co")
        path.write_bytes(module.data)
        command = [str(llvm_tool("llvm-objdump")), "--disassemble", str(path)]
        return read_instructions(
            lambda start: subprocess.check_output(
                [*command, *([f"--start-address={start}"] if start else [])], text=True
            )
        )
