"""What a batch of workgroups executes, with the cost of each access."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .._assembly import Category, Instruction
from .._memory import Array, Region
from .._program import Block
from .._races import IDLE, AccessKind
from .._spaces import LANE, LANES
from . import _parameters as p
from ._accesses import Lookup, bank_cycles, look_up

# Each allocation, and each wave's scratch, is given a range of addresses of this size.
_RANGE = 1 << 40


class Access(NamedTuple):
    """One execution of an LDS or memory instruction, with a row for each wave."""

    banks: Array | None
    lookup: Lookup | None


class Visit(NamedTuple):
    """Waves in step went through a block."""

    block: Block
    rows: dict[int, int]  # by slot
    accesses: list[Access]


class AddressMap:
    """Moves the first byte declared in each allocation to the start of a line, the same in every
    run. The host's allocator aligns less than a GPU's does."""

    def __init__(self, regions: Sequence[Region]) -> None:
        firsts: dict[int, int] = {}
        for start, owner in ((each.start, each.owner) for each in regions if each.run):
            key = owner.untyped_storage().data_ptr() if isinstance(owner, torch.Tensor) else start
            firsts[key] = min(start, firsts.get(key, start))
        places = sorted((start, (n + 1) * _RANGE) for n, start in enumerate(firsts.values()))
        self._starts = np.array([start for start, _ in places])
        self._shifts = np.array([place - start for start, place in places])
        self.scratch = (len(places) + 1) * _RANGE

    def translate(self, addresses: Array) -> Array:
        allocations = np.searchsorted(self._starts, addresses, side="right") - 1
        return addresses + self._shifts[allocations]


@dataclass
class _Pending:
    """An instruction may touch memory several times: in two spaces, or dword by dword."""

    banks: Array | None = None
    addresses: Array | None = None
    size: int = 0


class Recording:
    """Listens to `Spaces` and to the scheduler. `lines` gathers those of global memory."""

    def __init__(self, arch: str, address_map: AddressMap, lines: set[int]) -> None:
        self._arch = arch
        self.visits: list[Visit] = []
        self._address_map = address_map
        self._lines = lines
        self._accesses: list[Access] = []
        self._pending = _Pending()
        self._rows: dict[bytes, dict[int, int]] = {}

    def touch_lds(self, offsets: Array, size: int, kind: AccessKind) -> None:
        cycles, earlier = bank_cycles(offsets, size, kind, self._arch), self._pending.banks
        self._pending.banks = cycles if earlier is None else earlier + cycles

    def touch_global(self, addresses: Array, size: int, valid: Array | None) -> None:
        self._touch(self._address_map.translate(addresses), size, valid)

    def touch_scratch(self, slots: Array, offsets: Array, size: int, valid: Array | None) -> None:
        """Scratch interleaves the lanes dword by dword."""
        lanes = self._address_map.scratch + slots[:, None] * _RANGE + 4 * LANE
        for start in range(0, size, 4):
            self._touch(lanes + (offsets + start) // 4 * 4 * LANES, min(size, 4), valid)

    def end_access(self, at: Instruction, waves: int) -> None:
        pending, self._pending = self._pending, _Pending()
        if at.category is Category.LDS and pending.banks is None:
            pending.banks = np.full(waves, p.LANE_EXCHANGE_CYCLES)
        lookup = None if pending.addresses is None else look_up(pending.addresses, pending.size)
        if lookup:
            self._lines.update(lookup.lines.tolist())
        self._accesses.append(Access(pending.banks, lookup))

    def end_block(self, block: Block, slots: Array) -> None:
        if (key := slots.tobytes()) not in self._rows:
            self._rows[key] = {slot: row for row, slot in enumerate(slots.tolist())}
        self.visits.append(Visit(block, self._rows[key], self._accesses))
        self._accesses = []

    def _touch(self, addresses: Array, size: int, valid: Array | None) -> None:
        pending = self._pending
        if valid is not None:
            addresses = np.where(valid, addresses, IDLE)
        if pending.addresses is not None:
            addresses = np.concatenate([pending.addresses, addresses], axis=1)
        pending.addresses, pending.size = addresses, size
