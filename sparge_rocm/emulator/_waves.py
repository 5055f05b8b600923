"""The registers of waves that run in step.

numpy's cost is mostly per call, so all waves that stand at the same instruction, from any number of
workgroups, execute it together. They part at a branch on which they disagree, and join again when
they meet at a barrier.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._assembly import EXEC
from ._counters import Counters
from ._memory import Array
from ._races import wave_set
from ._spaces import Spaces


@dataclass(eq=False, slots=True)
class Waves:
    spaces: Spaces
    code_base: int
    pc: int
    slots: Array  # [waves]
    sgpr: Array  # uint32 [waves, registers]
    vgpr: Array  # uint32 [registers, waves, lanes], accumulation registers included
    counters: Counters
    executed: int = 0
    histories: frozenset[Any] = frozenset([()])  # The last steps of each path that led here
    active: Array = field(init=False)  # EXEC as bool [waves, lanes]
    partial: Array | None = field(init=False)  # The same, or None if every lane is on

    def __post_init__(self) -> None:
        self.exec_changed()

    def __len__(self) -> int:
        return len(self.slots)

    def exec_changed(self) -> None:
        self.active = self.lane_mask(EXEC)
        self.partial = None if self.active.all() else self.active

    def lane_mask(self, register: int) -> Array:
        return unpack_lanes(self.sgpr[:, register : register + 2])

    def write(self, registers: int | slice, values: Array) -> None:
        """Write uint32 values to the active lanes of vector registers."""
        if self.partial is None:
            self.vgpr[registers] = values
        else:
            np.copyto(self.vgpr[registers], values, where=self.partial)

    def select(self, chosen: Array, pc: int) -> "Waves":
        waves = np.flatnonzero(chosen)
        return Waves(
            self.spaces,
            self.code_base,
            pc,
            self.slots[waves],
            self.sgpr[waves],
            self.vgpr.take(waves, axis=1),
            self.counters.select(wave_set(self.slots[waves].tolist())),
            self.executed,
            self.histories,
        )

    @staticmethod
    def join(parts: Sequence["Waves"]) -> "Waves":
        """Merge waves that have the same `pc` and the same outstanding requests."""
        first = parts[0]
        if len(parts) == 1:
            return first
        return Waves(
            first.spaces,
            first.code_base,
            first.pc,
            np.concatenate([part.slots for part in parts]),
            np.concatenate([part.sgpr for part in parts]),
            np.concatenate([part.vgpr for part in parts], axis=1),
            Counters.join([part.counters for part in parts]),
            max(part.executed for part in parts),
            frozenset().union(*(part.histories for part in parts)),
        )


def unpack_lanes(masks: Array) -> Array:
    """64 bits for each wave, as [waves, 1] or [waves, 2], to bool [waves, lanes]."""
    return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little").view(bool)


def pack_lanes(lanes: Array) -> Array:
    """bool [waves, lanes] to uint64 [waves, 1]."""
    return np.packbits(lanes, axis=1, bitorder="little").view(np.uint64)
