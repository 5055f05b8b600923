"""Switches for measuring kernels and for testing the emulator."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .._core.device import Chip
from ._dispatch import Shape
from ._program import Edit


@dataclass(frozen=True, kw_only=True)
class Controls:
    # By default that of the emulator around this one, or else gfx942.
    arch: str | None = None
    # What the device says it is: by default a whole MI300X or MI355X.
    chip: Chip | None = None
    # Given a kernel's name and grid, the workgroups to run, numbered with x fastest.
    workgroups: Callable[[str, Shape], Iterable[int]] | None = None
    # Keep each wave's instructions, in order.
    trace: bool = False
    # Given a kernel's name, whether to model its cycles.
    timed: Callable[[str], bool] | None = None
    # Given an instruction, the text to execute in its place.
    edit: Edit | None = None
    # A wave that executes more is taken to be in an endless loop.
    instruction_limit: int = 2_000_000
    # Leave out the hazards that AMD's own assembly kernels live with.
    allow_amd_practice: bool = False
