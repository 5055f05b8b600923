"""Races on LDS between the waves of a workgroup.

An access lasts from its issue until the `s_waitcnt` that retires it, since `s_barrier` waits for no
memory operation. Two waves race if their accesses share a byte, are both alive at some time between
the same two barriers, and are not both reads, both atomics, or writes of the same value. The order
in which the emulator happens to run the waves therefore does not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations, product
from typing import Literal

import numpy as np

from ._assembly import Instruction
from ._findings import Report, describe
from ._memory import Array

AccessKind = Literal["read", "write", "atomic"]
_CONFLICTS: tuple[tuple[AccessKind, AccessKind], ...] = (
    ("read", "write"),
    ("read", "atomic"),
    ("atomic", "write"),
    ("write", "write"),
)


@dataclass(slots=True)
class Access:
    """One wave's part in an LDS instruction. Bit i of `footprint` stands for byte i of LDS."""

    instruction: Instruction
    kind: AccessKind
    footprint: int
    offsets: bytes
    data: Array | None
    done: bool = False


@lru_cache(maxsize=8192)
def footprint_of(offsets: bytes, size: int) -> int:
    """`offsets` holds an int32 for each lane, negative if it is idle. Loops repeat them."""
    starts = np.frombuffer(offsets, np.int32)
    touched = np.zeros(int(starts.max()) + size + 1, bool)
    touched[starts[starts >= 0, None] + np.arange(size)] = True
    return int.from_bytes(np.packbits(touched, bitorder="little").tobytes(), "little")


class WaveLog:
    """The LDS accesses of one wave that have been alive since the last barrier."""

    def __init__(self) -> None:
        self.accesses: list[Access] = []
        self._transfers: list[Access] = []
        self._incoming = 0

    def add_transfer(self, access: Access) -> None:
        """Record a direct-to-LDS load, which is not ordered with the wave's `ds_*` instructions."""
        self.accesses.append(access)
        self._transfers.append(access)
        self._incoming |= access.footprint

    def add(self, access: Access, report: Report) -> None:
        self.accesses.append(access)
        if self._transfers and self._transfers[0].done:
            self._transfers = [transfer for transfer in self._transfers if not transfer.done]
            self._incoming = _union(self._transfers)
        if self._incoming & access.footprint:
            load = next(each for each in self._transfers if each.footprint & access.footprint)
            detail = f"touches LDS that {describe(load.instruction)} is still filling"
            report("missing wait", access.instruction, detail)


def close_interval(logs: Sequence[WaveLog], report: Report) -> None:
    """Report the races within one workgroup, whose waves have all reached a barrier or the end."""
    if any(access.kind != "read" for log in logs for access in log.accesses):
        waves = [_by_kind(log.accesses) for log in logs]
        for kinds in _CONFLICTS:
            _check(waves, kinds, report)
    for log in logs:
        log.accesses = [access for access in log.accesses if not access.done]


_Accesses = dict[AccessKind, tuple[int, list[Access]]]


def _by_kind(accesses: Sequence[Access]) -> _Accesses:
    groups: dict[AccessKind, list[Access]] = {"read": [], "write": [], "atomic": []}
    for access in accesses:
        groups[access.kind].append(access)
    return {kind: (_union(group), group) for kind, group in groups.items()}


def _union(accesses: Sequence[Access]) -> int:
    footprint = 0
    for access in accesses:
        footprint |= access.footprint
    return footprint


def _check(
    waves: Sequence[_Accesses], kinds: tuple[AccessKind, AccessKind], report: Report
) -> None:
    for one, other in permutations(range(len(waves)), 2):
        ours, our_accesses = waves[one][kinds[0]]
        theirs, their_accesses = waves[other][kinds[1]]
        if (kinds[0] == kinds[1] and one > other) or not ours & theirs:
            continue
        for first, second in product(our_accesses, their_accesses):
            shared = first.footprint & second.footprint
            if shared and not _write_the_same(first, second):
                detail = (
                    f"wave {one}'s {first.kind} of byte {(shared & -shared).bit_length() - 1} is "
                    f"not ordered by a wait and a barrier with wave {other}'s {second.kind}, "
                    f"{describe(second.instruction)}"
                )
                report("LDS race", first.instruction, detail)


def _write_the_same(first: Access, second: Access) -> bool:
    """Triton lets every wave that holds a copy of a value store it."""
    if first.data is None or second.data is None:
        return False
    if first.offsets == second.offsets and np.array_equal(first.data, second.data):
        return True
    ours, theirs = _written(first.offsets, first.data), _written(second.offsets, second.data)
    return all(ours[offset] == theirs[offset] for offset in ours.keys() & theirs.keys())


def _written(offsets: bytes, data: Array) -> dict[int, int]:
    starts = np.frombuffer(offsets, np.int32)
    places = starts[starts >= 0, None] + np.arange(data.shape[-1])
    return dict(zip(places.ravel().tolist(), data[starts >= 0].ravel().tolist(), strict=True))
