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
    accesses: Sequence[Access]


class Counters:
    """The outstanding operations, oldest first, of waves that run in step.

    `waves` has a bit for the slot of each.
    """

    def __init__(self, waves: int, entries: Sequence[_Entry] = ()) -> None:
        self._waves = waves
        self._replace(list(entries))

    def issue(self, request: Request, accesses: Sequence[Access]) -> None:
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
                for access in entry.accesses:
                    access.alive &= ~self._waves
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

    def select(self, waves: int) -> "Counters":
        return Counters(waves, self._entries)

    @staticmethod
    def join(parts: Sequence["Counters"]) -> "Counters":
        """Merge counters whose `requests` are equal."""
        entries = [
            _Entry(alike[0].request, list({each for entry in alike for each in entry.accesses}))
            for alike in zip(*(part._entries for part in parts), strict=True)
        ]
        return Counters(sum(part._waves for part in parts), entries)

    def _replace(self, entries: list[_Entry]) -> None:
        self._entries = entries
        self.registers = 0
        for entry in entries:
            self.registers |= entry.request.registers
