"""Runs gfx942 and gfx950 machine code on the CPU, and reports the faults that a GPU would hide."""

from ._device import emulate
from ._findings import EmulationError

__all__ = ["EmulationError", "emulate"]
