"""What the emulator reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ._assembly import Instruction

Kind = Literal["missing wait", "LDS race", "global race", "out of bounds", "hazard"]
Report = Callable[[Kind, Instruction, str], None]


@dataclass(frozen=True)
class Finding:
    """A fault in a kernel that a GPU would not report, and might or might not get away with.

    `address` is the one that `llvm-objdump -d` prints beside `instruction`. Findings that differ
    only in `detail` are equal.
    """

    kind: Kind
    kernel: str
    address: int
    instruction: str
    detail: str = field(compare=False)

    def __str__(self) -> str:
        place = f"{self.kernel} at {self.address:#x}"
        return f"{self.kind} in {place}, `{self.instruction}`: {self.detail}"


class EmulationError(RuntimeError):
    """A kernel cannot be launched or cannot finish."""


def describe(instruction: Instruction) -> str:
    return f"`{instruction.text}` at {instruction.address:#x}"
