"""The memory operations that `s_waitcnt` has yet to retire.

The emulator performs each operation at once, so a missing wait changes no result. It is found here
instead, as a use of a register that an outstanding operation will write.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ._assembly import Instruction
from ._races import Access

CounterName = Literal["vmcnt", "lgkmcnt"]
_VMCNT_LIMIT = 63  # The counter has six bits, and a wave stalls rather than overflow it.


@dataclass(frozen=True, eq=False)
class Request:
    """How an instruction counts. `registers` has a bit for each register that it fills."""

    instruction: Instruction
    counter: CounterName
    in_order: bool
    registers: int


class _Entry(NamedTuple):
    request: Request
    accesses: Sequence[Sequence[Access]]  # For each LDS range, one access per wave.


class Counters:
    """The outstanding operations of waves that run in step, oldest first."""

    def __init__(self, entries: Sequence[_Entry] = ()) -> None:
        self._replace(list(entries))

    def issue(self, request: Request, accesses: Sequence[Sequence[Access]]) -> None:
        self._entries.append(_Entry(request, accesses))
        self.registers |= request.registers
        if len(self._entries) > _VMCNT_LIMIT:
            self.wait("vmcnt", _VMCNT_LIMIT)

    def wait(self, counter: CounterName, limit: int) -> None:
        """Retire what must have finished once at most `limit` operations are outstanding."""
        kept: list[_Entry] = []
        younger = 0
        for entry in reversed(self._entries):
            request = entry.request
            if request.counter != counter or (limit and not request.in_order):
                kept.append(entry)
            elif younger < limit:
                younger += 1
                kept.append(entry)
            else:
                for accesses in entry.accesses:
                    for access in accesses:
                        access.done = True
        self._replace(kept[::-1])

    def blocker(self, reads: int, writes: int, requests: Sequence[Request]) -> Request | None:
        """The operation that an instruction with these registers should have waited for."""
        for earlier, _ in self._entries:
            returns_first = earlier.in_order and any(
                request.in_order and request.counter == earlier.counter for request in requests
            )
            if earlier.registers & (reads if returns_first else reads | writes):
                return earlier
        return None

    @property
    def requests(self) -> tuple[Request, ...]:
        return tuple(entry.request for entry in self._entries)

    def select(self, waves: Sequence[int]) -> "Counters":
        return Counters(
            [
                _Entry(request, [[accesses[wave] for wave in waves] for accesses in ranges])
                for request, ranges in self._entries
            ]
        )

    @staticmethod
    def join(parts: Sequence["Counters"]) -> "Counters":
        """Concatenate the waves of counters whose `requests` are equal."""
        entries = []
        for alike in zip(*(part._entries for part in parts), strict=True):
            ranges = zip(*(entry.accesses for entry in alike), strict=True)
            accesses = [[access for piece in pieces for access in piece] for pieces in ranges]
            entries.append(_Entry(alike[0].request, accesses))
        return Counters(entries)

    def _replace(self, entries: list[_Entry]) -> None:
        self._entries = entries
        self.registers = 0
        for entry in entries:
            self.registers |= entry.request.registers
