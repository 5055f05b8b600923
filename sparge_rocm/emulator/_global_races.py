"""Races on global memory within one launch.

Two accesses race if they share a byte, are not both reads, both atomics or writes of the same
value, and come from two workgroups, or from two waves of one workgroup between the same two
barriers. A barrier needs no wait here, unlike for LDS: the waves share an L1 that serves them in
order, and the compiler's `__syncthreads()` relies on that. Nothing orders workgroups, so a
hand-over through a flag counts as a race.

Accesses to writable tensors are logged, and compared once the launch has ended. The order in which
the emulator ran them therefore does not matter.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ._assembly import Instruction
from ._findings import Report, describe
from ._memory import Array, Cells, GlobalMemory
from ._races import IDLE, AccessKind

_READ, _ATOMIC = -1, -2  # As effects. That of a write is its value.
_NO_ADDRESS = np.iinfo(np.int64).max


class _Access(NamedTuple):
    """One execution of an instruction, with a row for each wave. It lies within [low, high)."""

    low: int
    high: int
    instruction: Instruction
    kind: AccessKind
    interval: int
    waves: Array  # Numbered over the whole grid
    bases: Array  # [waves, 1]
    offsets: Array  # [waves, lanes], or IDLE
    size: int
    data: Array | None  # uint8 [waves, lanes, size]


class _Touches(NamedTuple):
    """Accesses in pieces of equal size, any two of which are disjoint or at the same address."""

    addresses: Array
    effects: Array
    waves: Array
    positions: Array  # Of their accesses, in a list

    def select(self, index: Array) -> "_Touches":
        return _Touches(*(column[index] for column in self))


class GlobalRaces:
    def __init__(self, memory: GlobalMemory, waves_per_group: int) -> None:
        self._memory = memory
        self._waves_per_group = waves_per_group
        self._log: list[_Access] = []
        self._offsets: dict[tuple[bytes, int], Array] = {}  # Loops repeat them, so keep each once.
        self._waves = np.zeros(0, np.int64)  # By slot
        self._interval = 0

    def start_batch(self, workgroups: Sequence[int]) -> None:
        width = self._waves_per_group
        self._waves = (width * np.array(workgroups)[:, None] + np.arange(width)).ravel()

    def pass_barrier(self) -> None:
        """All workgroups of a batch pass their n-th barrier together."""
        self._interval += 1

    def record(
        self,
        at: Instruction,
        kind: AccessKind,
        slots: Array,
        cells: Cells,
        data: Array | None = None,
    ) -> None:
        if cells.shared is None:
            return
        low, high, valid = cells.shared
        if cells.valid is not None:
            valid = cells.valid if valid is None else valid & cells.valid
        if valid is None:
            bases = cells.addresses.min(axis=1, keepdims=True)
            offsets = cells.addresses - bases
        else:
            bases = cells.addresses.min(axis=1, keepdims=True, where=valid, initial=_NO_ADDRESS)
            offsets = np.where(valid, cells.addresses - bases, IDLE)
        key = offsets.tobytes(), len(offsets)
        if key not in self._offsets:
            self._offsets[key] = np.frombuffer(key[0], np.int64).reshape(offsets.shape)
        places = self._waves[slots], bases, self._offsets[key], cells.size
        self._log.append(_Access(low, high, at, kind, self._interval, *places, data))

    def check(self, report: Report) -> None:
        for accesses in _neighbourhoods(self._log):
            if {access.kind for access in accesses} not in ({"read"}, {"atomic"}):
                self._compare(accesses, report)

    def _compare(self, accesses: Sequence[_Access], report: Report) -> None:
        touches = _touches(accesses)
        touches = touches.select(np.argsort(touches.addresses, kind="stable"))
        touches = touches.select(_vary(_runs(touches.addresses), touches.effects, touches.waves))
        groups = touches.waves // self._waves_per_group
        runs = _runs(touches.addresses)
        self._report(accesses, touches, runs, groups, report)

        intervals = np.array([access.interval for access in accesses])[touches.positions]
        places = (runs * (groups.max(initial=0) + 1) + groups) * (self._interval + 1) + intervals
        order = np.argsort(places, kind="stable")
        touches = touches.select(order)
        self._report(accesses, touches, _runs(places[order]), touches.waves, report)

    def _report(
        self,
        accesses: Sequence[_Access],
        touches: _Touches,
        runs: Array,
        actors: Array,
        report: Report,
    ) -> None:
        """Within each run, nothing orders different actors. An instruction is examined once."""
        racing = np.flatnonzero(_vary(runs, touches.effects, actors))
        code = np.array([access.instruction.address for access in accesses])
        _, firsts = np.unique(code[touches.positions[racing]], return_index=True)
        for first in racing[firsts].tolist():
            run = np.flatnonzero(runs == runs[first])
            for one in (first, *run.tolist()):  # Not every member of a run has a rival.
                differs = touches.effects[run] != touches.effects[one]
                if len(rivals := run[differs & (actors[run] != actors[one])]):
                    self._describe(accesses, touches.select(np.array([one, rivals[0]])), report)
                    break

    def _describe(self, accesses: Sequence[_Access], pair: _Touches, report: Report) -> None:
        ours, theirs = (accesses[position] for position in pair.positions)
        (group, wave), (their_group, their_wave) = (
            divmod(each, self._waves_per_group) for each in pair.waves.tolist()
        )
        if group == their_group:
            who, rival = f"wave {wave}", f"by a barrier with wave {their_wave}"
        else:
            who, rival = f"workgroup {group}", f"with workgroup {their_group}"
        detail = (
            f"{who}'s {ours.kind} of {self._memory.place(int(pair.addresses[0]))}, is not ordered "
            f"{rival}'s {theirs.kind}, {describe(theirs.instruction)}"
        )
        report("global race", ours.instruction, detail)


def _neighbourhoods(log: Sequence[_Access]) -> Iterator[list[_Access]]:
    """Groups of accesses whose ranges overlap those of no other group."""
    members: list[_Access] = []
    high = 0
    for access in sorted(log, key=lambda access: access.low):
        if members and access.low >= high:
            yield members
            members = []
        members.append(access)
        high = max(high, access.high)
    if members:
        yield members


def _touches(accesses: Sequence[_Access]) -> _Touches:
    lanes = [np.nonzero(access.offsets != IDLE) for access in accesses]
    starts = [(each.bases + each.offsets)[used] for each, used in zip(accesses, lanes, strict=True)]
    bits = 4  # A piece is a dword, unless some access is smaller or not aligned.
    for access, addresses in zip(accesses, starts, strict=True):
        bits |= access.size | int(np.bitwise_or.reduce(addresses))
    piece = bits & -bits
    parts = []
    for position, (access, used, addresses) in enumerate(zip(accesses, lanes, starts, strict=True)):
        addresses = (addresses[:, None] + np.arange(0, access.size, piece)).ravel()
        if access.data is None:
            effects = np.full(len(addresses), _READ if access.kind == "read" else _ATOMIC)
        else:
            effects = access.data[used].view(f"u{piece}").ravel().astype(np.int64)
        waves = access.waves[used[0]].repeat(access.size // piece)
        parts.append((addresses, effects, waves, np.full(len(addresses), position, np.int32)))
    return _Touches(*map(np.concatenate, zip(*parts, strict=True)))


def _runs(keys: Array) -> Array:
    """Numbers the runs of equal neighbours."""
    starts = np.zeros(len(keys), bool)
    starts[1:] = keys[1:] != keys[:-1]
    return starts.cumsum()


def _vary(runs: Array, *columns: Array) -> Array:
    """Marks the runs in which neither column is constant. Some pair in those differs in both."""
    inside, marked = runs[1:] == runs[:-1], np.ones(len(runs), bool)
    for column in columns:
        varies = np.zeros(len(runs), bool)
        varies[runs[1:][inside & (column[1:] != column[:-1])]] = True
        marked &= varies
    return marked[runs]
