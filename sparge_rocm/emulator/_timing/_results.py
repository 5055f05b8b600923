"""What the timing model reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .._assembly import Instruction

# Why a matrix pipe is idle, in the order of Cause in compute_unit.hpp.
CAUSES = ("vector", "transcendental", "packed", "lds", "memory", "barrier", "issue")


class Profile(NamedTuple):
    """One instruction's part in a workgroup."""

    instruction: Instruction
    executions: int  # by all of its waves
    held: float  # the mean cycles from a wave's reaching it to the wave's reaching the next
    stalls: Mapping[str, float]  # its part of `Timing.stalls`
    bank_cycles: float  # in LDS, the mean for an execution


@dataclass(frozen=True)
class Timing:
    """Modelled figures for a launch's longest workgroup, on a compute unit filled with its like.

    Attributes:
        cycles: What the workgroup costs the unit, which finishes one every `cycles`.
        mfma_busy: The share of those, from 0 to 1, in which the matrix pipes work.
        stalls: The rest of `cycles`, by cause.
        lds_busy: The share of `cycles` in which LDS's banks work.
        resident: The workgroups that a unit holds at a time.
        total_cycles: The sum of `cycles` over all workgroups of the launch, or what it takes to
            bring the launch's data to the units once, if that is more.
    """

    cycles: float
    mfma_busy: float
    stalls: Mapping[str, float]
    lds_busy: float
    resident: int
    total_cycles: float
    _profile: tuple[Profile, ...] = field(repr=False, compare=False)  # in order of address
