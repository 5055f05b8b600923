from collections.abc import Sequence

from .._memory import Array
from ._parameters import UnitParameters

def replay(
    parameters: UnitParameters,
    operations: Array,
    steps: Array,
    wave_lengths: Sequence[int],
    lines: Array,
    resident: int,
) -> Array: ...
