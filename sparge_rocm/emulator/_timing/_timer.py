"""The timing of a whole launch, from a few of its workgroups."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._findings import EmulationError
from .._memory import Region
from . import _parameters as p
from ._recording import AddressMap, Recording
from ._results import Timing
from ._workgroup import Workgroup, operations_of

# Workgroups whose lengths are within this ratio are priced by the longest of them, in proportion.
_ALIKE = 1.1


@dataclass
class _Class:
    longest: Workgroup
    length: int  # of that one, in instructions
    total_length: int


class LaunchTimer:
    def __init__(
        self, arch: str, regions: Sequence[Region], waves_per_group: int, resident: int
    ) -> None:
        if resident < 1:
            raise EmulationError(
                f"a compute unit has too few registers for {waves_per_group} waves"
            )
        self._arch = arch
        self._address_map = AddressMap(regions)
        self._waves_per_group = waves_per_group
        self._resident = resident
        self._classes: dict[int, _Class] = {}
        self._workgroups = 0
        self._lines: set[int] = set()

    def start_batch(self) -> Recording:
        return Recording(self._arch, self._address_map, self._lines)

    def end_batch(self, recording: Recording) -> None:
        width = self._waves_per_group
        lengths: Counter[int] = Counter()
        for block, rows, _ in recording.visits:
            length = len(operations_of(block))  # which refuses what the model cannot price
            for slot in rows:
                lengths[slot // width] += length
        self._workgroups += len(lengths)
        for group, length in lengths.most_common():
            key = math.floor(math.log(length, _ALIKE))
            known = self._classes.get(key)
            if known is None or length > known.length:
                longest = Workgroup(recording.visits, range(group * width, (group + 1) * width))
                self._classes[key] = _Class(longest, length, known.total_length if known else 0)
            self._classes[key].total_length += length

    def finish(self, grid_size: int) -> Timing | None:
        """Workgroups of the grid that did not run are taken to be like those that did."""
        if not self._classes:
            return None
        timings, total = [], 0.0
        for _, each in sorted(self._classes.items()):
            timings.append(each.longest.replay(self._resident, p.UnitParameters()))
            total += timings[-1].cycles * (each.total_length / each.length)
        streaming = len(self._lines) * p.LINE_BYTES / p.FABRIC_BYTES_PER_CYCLE
        total = max(total * (grid_size / self._workgroups), streaming)
        return replace(max(timings, key=lambda timing: timing.cycles), total_cycles=total)
