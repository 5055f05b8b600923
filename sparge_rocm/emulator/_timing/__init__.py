"""A cycle model of one compute unit, which replays what the emulator has executed."""

from ._recording import Recording
from ._results import CAUSES, Timing
from ._timer import LaunchTimer

__all__ = ["CAUSES", "LaunchTimer", "Recording", "Timing"]
