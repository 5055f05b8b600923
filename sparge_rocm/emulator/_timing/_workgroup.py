"""One workgroup's trace, and its replay on a compute unit."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from .._assembly import Instruction
from .._memory import Array
from .._program import Block
from . import _parameters as p
from ._operations import Kind, Operation, classify
from ._recording import Access, Visit
from ._results import CAUSES, Profile, Timing

_SIMDS = p.TURN  # They take turns, a cycle each
_OPERATION, _TAKEN, _BANKS, _LOOKUP, _FIRST_LINE, _LINES = range(6)  # Step in trace.hpp


@lru_cache(maxsize=4096)
def operations_of(block: Block) -> tuple[Operation, ...]:
    return tuple(classify(step.instruction, p.ARCHITECTURES[block.arch]) for step in block.steps)


class Workgroup:
    def __init__(self, visits: Sequence[Visit], slots: range) -> None:
        self._numbers: dict[Instruction, int] = {}
        self._operations: list[Operation] = []
        self._templates: dict[Block, tuple[Array, list[int]]] = {}
        self._lines: list[Array] = [np.zeros(0, np.int64)]
        self._line_count = 0
        self._atomic_requests: Counter[int] = Counter()  # by the number of the operation
        self._waves = [self._wave([v for v in visits if slot in v.rows], slot) for slot in slots]

    def replay(self, resident: int, parameters: p.UnitParameters) -> Timing:
        from . import _replay  # Only timing needs this extension.

        operations, steps = np.array(self._operations, np.int32), np.concatenate(self._waves)
        lengths = [len(wave) for wave in self._waves]
        lines = np.concatenate(self._lines)
        counts = _replay.replay(parameters, operations, steps, lengths, lines, resident)
        issued, held, stalled = counts[:, 0], counts[:, 1], counts[:, 2:] / _SIMDS

        # The replay's window cuts through workgroups: measure them by the work done in it.
        executions = np.bincount(steps[:, _OPERATION])
        matrix = np.where(operations[:, 0] == Kind.MFMA, operations[:, 1] / _SIMDS, 0)
        work = matrix if matrix.any() else np.ones(len(matrix))
        stalled *= (executions @ work) / (issued @ work)
        busy = float(executions @ matrix)
        self._wait_for_atomics(stalled, busy)
        cycles = busy + float(stalled.sum())

        banks = np.bincount(steps[:, _OPERATION], steps[:, _BANKS])
        columns = (executions, held / np.maximum(issued, 1), stalled, banks / executions)
        profile = (
            Profile(instruction, count, mean, dict(zip(CAUSES, stalls, strict=True)), in_banks)
            for instruction, count, mean, stalls, in_banks in zip(
                self._numbers, *(column.tolist() for column in columns), strict=True
            )
        )
        return Timing(
            cycles=cycles,
            mfma_busy=busy / cycles,
            stalls=dict(zip(CAUSES, stalled.sum(axis=0).tolist(), strict=True)),
            lds_busy=float(banks.sum()) / cycles,
            resident=resident,
            total_cycles=cycles,
            _profile=tuple(sorted(profile, key=lambda each: each.instruction.address)),
        )

    def _wait_for_atomics(self, stalled: Array, busy: float) -> None:
        """The whole chip shares the limit on atomics, so it bounds a unit's mean, not a burst."""
        requests = self._atomic_requests.total()
        if (excess := requests * p.ATOMIC_REQUEST_CYCLES - busy - stalled.sum()) > 0:
            for operation, own in self._atomic_requests.items():
                stalled[operation, CAUSES.index("memory")] += excess * own / requests

    def _wave(self, visits: Sequence[Visit], slot: int) -> Array:
        parts = []
        for visit, following in zip(visits, [*visits[1:], None], strict=True):
            template, accessing = self._template(visit.block)
            steps, row = template.copy(), visit.rows[slot]
            if accessing:
                accesses = zip(
                    template[accessing, _OPERATION].tolist(), visit.accesses, strict=True
                )
                steps[accessing, _BANKS:] = [self._cost(*each, row) for each in accesses]
            if following:
                end, target = visit.block.steps[-1], following.block.steps[0]
                steps[-1, _TAKEN] = target.instruction.address != end.instruction.end
            parts.append(steps)
        return np.concatenate(parts)

    def _template(self, block: Block) -> tuple[Array, list[int]]:
        """A block's steps without their accesses, and the positions of those."""
        if block not in self._templates:
            steps = np.zeros((len(block.steps), _LINES + 1), np.int32)
            for step, decoded, operation in zip(
                steps, block.steps, operations_of(block), strict=True
            ):
                if decoded.instruction not in self._numbers:
                    self._numbers[decoded.instruction] = len(self._operations)
                    self._operations.append(operation)
                step[_OPERATION] = self._numbers[decoded.instruction]
            accessing = [index for index, step in enumerate(block.steps) if step.requests]
            self._templates[block] = steps, accessing
        return self._templates[block]

    def _cost(self, number: int, access: Access, row: int) -> tuple[int, int, int, int]:
        banks = 0 if access.banks is None else access.banks[row]
        if access.lookup is None:
            return banks, 0, 0, 0
        cycles, starts, lines, requests = access.lookup
        if self._operations[number].is_atomic:
            self._atomic_requests[number] += int(requests[row])
        own, first = lines[starts[row] : starts[row + 1]], self._line_count
        self._lines.append(own)
        self._line_count += len(own)
        return banks, cycles[row], first, len(own)
