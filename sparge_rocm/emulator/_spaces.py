"""The three address spaces as a batch of workgroups sees them, with their bounds checks."""

from typing import Protocol

import numpy as np

from ._assembly import Category, Instruction
from ._findings import Report
from ._global_races import GlobalRaces
from ._memory import Array, Cells, GlobalMemory, Shared, poisoned
from ._races import IDLE, Access, AccessKind, RaceDetector

LANES = 64
LANE = np.arange(LANES)


class Listener(Protocol):
    """Is told the addresses of every access by a vector instruction."""

    def touch_global(self, addresses: Array, size: int, valid: Array | None) -> None: ...

    def touch_scratch(
        self, slots: Array, offsets: Array, size: int, valid: Array | None
    ) -> None: ...

    def touch_lds(self, offsets: Array, size: int, kind: AccessKind) -> None: ...


class Spaces:
    """Global memory, each workgroup's LDS and each lane's scratch.

    A wave is known by its slot: `workgroup * waves_per_group + wave`, counted within the batch.
    Addresses are int64 [waves, lanes]. `active` is bool of that shape, or None for every lane.
    """

    def __init__(
        self,
        memory: GlobalMemory,
        global_races: GlobalRaces,
        report: Report,
        listener: Listener | None,
        *,
        groups: int,
        waves_per_group: int,
        lds_bytes: int,
        scratch_bytes: int,
    ) -> None:
        self.races = RaceDetector(waves_per_group, report)
        self.global_races = global_races
        self.report = report
        self._listener = listener
        self._memory = memory
        self._lds_bytes = lds_bytes
        self._scratch_bytes = scratch_bytes
        self._lds = poisoned(groups, -(-lds_bytes // 4))
        self._scratch = poisoned(groups * waves_per_group * LANES, -(-scratch_bytes // 4))
        slots = np.arange(groups * waves_per_group)[:, None]
        self._lds_bases = _row_addresses(self._lds, slots // waves_per_group)
        self._scratch_bases = _row_addresses(self._scratch, slots * LANES + LANE)

    def pass_barrier(self) -> None:
        self.races.pass_barrier()
        self.global_races.pass_barrier()

    def in_global(
        self, at: Instruction, addresses: Array, size: int, active: Array | None, writing: bool
    ) -> Cells:
        cells = self._allowed(at, addresses, size, active, writing)
        if self._listener and at.category is Category.MEMORY:
            self._listener.touch_global(addresses, size, cells.valid)
        return cells

    def in_scratch(
        self, at: Instruction, slots: Array, offsets: Array, size: int, active: Array | None
    ) -> Cells:
        valid = self._within(at, "scratch", self._scratch_bytes, offsets, size, active)
        if self._listener:
            self._listener.touch_scratch(slots, offsets, size, valid)
        return Cells(self._scratch_bases[slots] + offsets, size, valid)

    def in_lds(
        self,
        at: Instruction,
        slots: Array,
        offsets: Array,
        size: int,
        active: Array | None,
        kind: AccessKind,
        data: Array | None = None,
    ) -> tuple[Cells, Access]:
        """The access stays alive, and so can race, until a wait retires it."""
        valid = self._within(at, "LDS", self._lds_bytes, offsets, size, active)
        used = (offsets if valid is None else np.where(valid, offsets, IDLE)).astype(np.int32)
        access = self.races.record(at, kind, slots, used, size, data)
        if self._listener:
            self._listener.touch_lds(used, size, kind)
        return Cells(self._lds_bases[slots] + offsets, size, valid), access

    def _allowed(
        self, at: Instruction, addresses: Array, size: int, active: Array | None, writing: bool
    ) -> Cells:
        wanted, valid = addresses if active is None else addresses[active], active
        if wanted.size == 0:
            return Cells(addresses, size, valid)
        low, high = int(wanted.min()), int(wanted.max()) + size
        if (allowed := self._memory.allowed(wanted, size, low, high, writing)) is not None:
            place = self._memory.place(int(wanted[~allowed][0]))
            detail = f"{'writes' if writing else 'reads'} {size} bytes at {place}"
            self.report("out of bounds", at, detail)
            valid = allowed
            if active is not None:
                valid = active.copy()
                valid[active] = allowed
        shared = Shared(low, high, valid) if self._memory.may_change(low, high) else None
        return Cells(addresses, size, valid, shared)

    def _within(
        self,
        at: Instruction,
        space: str,
        limit: int,
        offsets: Array,
        size: int,
        active: Array | None,
    ) -> Array | None:
        outside = offsets.view(np.uint64) > limit - size  # Negative offsets wrap round.
        if active is not None:
            outside &= active
        if not np.count_nonzero(outside):
            return active
        detail = f"reaches {size} bytes at offset {offsets[outside][0]} of {limit} bytes of {space}"
        self.report("out of bounds", at, detail)
        return ~outside if active is None else active & ~outside


def _row_addresses(array: Array, rows: Array) -> Array:
    offsets: Array = rows * array.strides[0]
    return offsets + array.ctypes.data
