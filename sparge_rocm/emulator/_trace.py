"""Questions about what a launch executed."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ._assembly import Category, Instruction, category_of
from ._device import Launch


class Overlap(NamedTuple):
    load: Instruction
    mfmas: int


def by_category(instructions: Mapping[str, int]) -> Counter[Category]:
    counts: Counter[Category] = Counter()
    for mnemonic, count in instructions.items():
        counts[category_of(mnemonic)] += count
    return counts


def trace_of(launch: Launch, workgroup: int = 0, wave: int = 0) -> list[Instruction]:
    """One wave's instructions in order. The launch must have run with `Controls(trace=True)`."""
    return launch._traces[workgroup, wave]


def load_overlaps(trace: Sequence[Instruction]) -> list[Overlap]:
    """For each vector-memory load, the MFMAs issued between it and the wait that retires it."""
    overlaps = []
    outstanding: deque[tuple[Instruction, int]] = deque()
    mfmas = 0
    for instruction in trace:
        if instruction.category is Category.MFMA:
            mfmas += 1
        elif instruction.category is Category.MEMORY:
            outstanding.append((instruction, mfmas))
        elif instruction.mnemonic == "s_waitcnt":
            limit = int(instruction.arguments()[1].get("vmcnt", len(outstanding)))
            while len(outstanding) > limit:
                retired, issued_at = outstanding.popleft()
                if "_load_" in retired.mnemonic:
                    overlaps.append(Overlap(retired, mfmas - issued_at))
    return overlaps
