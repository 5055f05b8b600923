"""Runs gfx942 machine code on the CPU, and reports the faults that a GPU would keep quiet about."""

from ._device import emulate
from ._findings import EmulationError

__all__ = ["EmulationError", "emulate"]
