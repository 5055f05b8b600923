"""Races on LDS between the waves of a workgroup.

An access lasts from its issue until the `s_waitcnt` that retires it, since `s_barrier` waits for no
memory operation. Two waves race if their accesses share a byte, are both alive at some time between
the same two barriers, and are not both reads, both atomics, or writes of the same value. The order
in which the emulator happens to run the waves therefore does not matter.

Sets of waves and sets of bytes are integers, with a bit for each member. Loops repeat their
addresses, so nearly every question has been answered before and is cached.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product
from typing import Literal, NamedTuple

import numpy as np

from ._assembly import Instruction
from ._findings import Report, describe
from ._memory import Array

AccessKind = Literal["read", "write", "atomic"]
IDLE = -1  # The offset of a lane that takes no part.


def wave_set(slots: Iterable[int]) -> int:
    return sum(1 << slot for slot in slots)


@dataclass(frozen=True, eq=False)
class Pattern:
    """The bytes of LDS that an instruction reaches in each wave, by the wave's slot."""

    kind: AccessKind
    footprints: Mapping[int, int]
    waves: int


@dataclass(eq=False, slots=True)
class Access:
    """One execution of an instruction. `alive` has the waves that have yet to wait for it."""

    instruction: Instruction
    pattern: Pattern
    slots: Array
    offsets: Array
    data: Array | None
    alive: int

    def written(self, slot: int) -> tuple[Array, Array]:
        """The offset and value of every byte that one wave wrote."""
        assert self.data is not None
        wave = np.flatnonzero(self.slots == slot)[0]
        lanes = self.offsets[wave] != IDLE
        places = self.offsets[wave, lanes, None] + np.arange(self.data.shape[-1])
        return places.ravel(), self.data[wave, lanes].ravel()


class _Side(NamedTuple):
    position: int  # In the interval's list of accesses
    slot: int
    footprint: int


class RaceDetector:
    """Watches a batch of workgroups, which all pass their n-th barrier together."""

    def __init__(self, waves_per_group: int, report: Report) -> None:
        self._waves_per_group = waves_per_group
        self._report = report
        self._interval: list[tuple[Access, int]] = []  # With the waves in which each was alive
        self._transfers: list[Access] = []

    def record(
        self,
        at: Instruction,
        kind: AccessKind,
        slots: Array,
        offsets: Array,
        size: int,
        data: Array | None,
    ) -> Access:
        """`offsets` is int32 [waves, lanes]; a write's `data` is uint8 [waves, lanes, size]."""
        pattern = _pattern(kind, slots.tobytes(), offsets.tobytes(), size)
        access = Access(at, pattern, slots, offsets, data, pattern.waves)
        self._interval.append((access, access.alive))
        if at.mnemonic.startswith(("ds_", "flat_")):
            self._check_own_transfers(access)
        else:
            self._transfers.append(access)
        return access

    def pass_barrier(self) -> None:
        accesses = [access for access, _ in self._interval]
        summary = tuple((access.pattern, waves) for access, waves in self._interval)
        for one, other in _overlaps(summary, self._waves_per_group):
            first, second = accesses[one.position], accesses[other.position]
            if not _write_the_same(first, one.slot, second, other.slot):
                shared = one.footprint & other.footprint
                detail = (
                    f"wave {one.slot % self._waves_per_group}'s {first.pattern.kind} of byte "
                    f"{(shared & -shared).bit_length() - 1} is not ordered by a wait and a barrier "
                    f"with wave {other.slot % self._waves_per_group}'s {second.pattern.kind}, "
                    f"{describe(second.instruction)}"
                )
                self._report("LDS race", first.instruction, detail)
        self._interval = [(access, access.alive) for access in accesses if access.alive]
        self._transfers = [transfer for transfer in self._transfers if transfer.alive]

    def _check_own_transfers(self, access: Access) -> None:
        """A direct-to-LDS load is not even ordered with the `ds_*` instructions of its own wave."""
        for transfer in self._transfers:
            waves = transfer.alive & access.alive
            if waves and waves & _waves_that_overlap(transfer.pattern, access.pattern):
                detail = f"touches LDS that {describe(transfer.instruction)} is still filling"
                self._report("missing wait", access.instruction, detail)


@lru_cache(maxsize=1024)
def _pattern(kind: AccessKind, slots: bytes, offsets: bytes, size: int) -> Pattern:
    waves = np.frombuffer(slots, np.int64).tolist()
    rows = np.frombuffer(offsets, f"V{len(offsets) // len(waves)}").tolist()
    footprints = {slot: _footprint(row, size) for slot, row in zip(waves, rows, strict=True)}
    return Pattern(kind, footprints, wave_set(waves))


@lru_cache(maxsize=8192)
def _footprint(offsets: bytes, size: int) -> int:
    starts = np.frombuffer(offsets, np.int32)
    touched = np.zeros(int(starts.max()) + size + 1, bool)
    touched[starts[starts != IDLE, None] + np.arange(size)] = True
    return int.from_bytes(np.packbits(touched, bitorder="little").tobytes(), "little")


@lru_cache(maxsize=4096)
def _waves_that_overlap(one: Pattern, other: Pattern) -> int:
    theirs = other.footprints
    return wave_set(slot for slot, ours in one.footprints.items() if ours & theirs.get(slot, 0))


@lru_cache(maxsize=256)
def _overlaps(
    accesses: tuple[tuple[Pattern, int], ...], waves_per_group: int
) -> list[tuple[_Side, _Side]]:
    """The conflicting accesses of different waves of a workgroup that share a byte."""
    groups: defaultdict[int, dict[tuple[AccessKind, int], list[_Side]]] = defaultdict(dict)
    for position, (pattern, waves) in enumerate(accesses):
        for slot, footprint in pattern.footprints.items():
            if waves >> slot & 1:
                sides = groups[slot // waves_per_group].setdefault((pattern.kind, slot), [])
                sides.append(_Side(position, slot, footprint))
    return [pair for group in groups.values() for pair in _overlaps_in_group(group)]


def _overlaps_in_group(
    sides: Mapping[tuple[AccessKind, int], list[_Side]],
) -> Iterator[tuple[_Side, _Side]]:
    unions = dict.fromkeys(sides, 0)
    for key, accesses in sides.items():
        for side in accesses:
            unions[key] |= side.footprint
    for one, other in combinations(sorted(sides), 2):
        (our_kind, our_slot), (their_kind, their_slot) = one, other
        commute = our_kind == their_kind != "write"
        if our_slot != their_slot and not commute and unions[one] & unions[other]:
            pairs = product(sides[one], sides[other])
            yield from ((a, b) for a, b in pairs if a.footprint & b.footprint)


def _write_the_same(first: Access, first_slot: int, second: Access, second_slot: int) -> bool:
    """Triton lets every wave that holds a copy of a value store it."""
    if first.data is None or second.data is None:
        return False
    our_places, ours = first.written(first_slot)
    their_places, theirs = second.written(second_slot)
    if not np.array_equal(our_places, their_places):
        _, here, there = np.intersect1d(our_places, their_places, return_indices=True)
        ours, theirs = ours[here], theirs[there]
    return np.array_equal(ours, theirs)
