"""Runs a batch of workgroups from barrier to barrier."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ._assembly import Instruction
from ._controls import Controls
from ._findings import EmulationError, Report, describe
from ._isa import Step
from ._program import Block, Program
from ._timing import Recording
from ._waves import Waves


class Scheduler:
    """`executions` counts the waves that ran each block; `traces` is by slot, if wanted."""

    def __init__(
        self,
        program: Program,
        workgroups: Sequence[int],
        waves_per_group: int,
        report: Report,
        controls: Controls,
        recording: Recording | None,
    ) -> None:
        self._program = program
        self._workgroups = workgroups
        self._waves_per_group = waves_per_group
        self._report = report
        self._controls = controls
        self._recording = recording
        self.executions: Counter[Block] = Counter()
        slots = range(len(workgroups) * waves_per_group if controls.trace else 0)
        self.traces: list[list[Instruction]] = [[] for _ in slots]

    def run(self, waves: Waves) -> None:
        ready = [waves]
        while ready:
            waiting, ended = self._run_to_barriers(ready)
            self._check_nobody_left(waiting, ended)
            waves.spaces.pass_barrier()
            ready = _join_alike(waiting)

    def _run_to_barriers(self, ready: list[Waves]) -> tuple[list[Waves], list[Waves]]:
        stopped: dict[str, list[Waves]] = {"s_barrier": [], "s_endpgm": []}
        while ready:
            if len(ready) > 1:
                # Those furthest behind go first, so that they catch up with the others.
                ready = sorted(_join_alike(ready), key=lambda waves: -waves.pc)
            waves = ready.pop()
            last = self._run_block(waves)
            stopped.get(last.instruction.mnemonic, ready).extend(_follow(last, waves))
        return stopped["s_barrier"], stopped["s_endpgm"]

    def _run_block(self, waves: Waves) -> Step:
        block = self._program.block_at(waves.pc)
        counters = waves.counters
        for step in block.steps:
            if counters.registers & step.touches:
                self._check_waited(step, waves)
            accesses = step.execute(waves)
            for request in step.requests:
                counters.issue(request, accesses or ())
            if step.requests and self._recording:
                self._recording.end_access(step.instruction, len(waves))
        self._check_hazards(block, waves)
        self._record(block, waves)
        return block.steps[-1]

    def _check_waited(self, step: Step, waves: Waves) -> None:
        if load := waves.counters.blocker(step.reads, step.writes, step.requests):
            detail = f"no s_waitcnt {load.counter} has retired {describe(load.instruction)}"
            self._report("missing wait", step.instruction, detail)

    def _check_hazards(self, block: Block, waves: Waves) -> None:
        hazards, waves.histories = block.hazards_after(waves.histories)
        for instruction, detail, is_amd_practice in hazards:
            if not (is_amd_practice and self._controls.allow_amd_practice):
                self._report("hazard", instruction, detail)

    def _record(self, block: Block, waves: Waves) -> None:
        self.executions[block] += len(waves)
        waves.executed += len(block.steps)
        if waves.executed > self._controls.instruction_limit:
            raise EmulationError(
                f"{self._program.kernel.name} seems to loop for ever: a wave has executed over "
                f"{self._controls.instruction_limit} instructions and is at "
                f"{describe(block.steps[-1].instruction)}"
            )
        if self._recording:
            self._recording.end_block(block, waves.slots)
        if self.traces:
            instructions = [step.instruction for step in block.steps]
            for slot in waves.slots:
                self.traces[slot] += instructions

    def _groups_of(self, parts: Iterable[Waves]) -> set[int]:
        return {slot // self._waves_per_group for waves in parts for slot in waves.slots.tolist()}

    def _check_nobody_left(self, waiting: list[Waves], ended: list[Waves]) -> None:
        """Hardware would let the others go on, but no kernel means to do that."""
        for waves in waiting if ended else ():
            if groups := self._groups_of([waves]) & self._groups_of(ended):
                raise EmulationError(
                    f"barrier mismatch in {self._program.kernel.name}, workgroup "
                    f"{self._workgroups[min(groups)]}: some waves have ended while others wait at "
                    f"the s_barrier at {waves.pc - 4:#x}"
                )


def _follow(last: Step, waves: Waves) -> list[Waves]:
    """Send the waves on from the end of a block, apart if they disagree."""
    assert last.jump is not None
    targets = last.jump(waves)
    if isinstance(targets, int):
        waves.pc = targets
        return [waves]
    return [waves.select(targets == target, target) for target in np.unique(targets).tolist()]


def _join_alike(parts: list[Waves]) -> list[Waves]:
    alike: defaultdict[object, list[Waves]] = defaultdict(list)
    for waves in parts:
        alike[waves.pc, waves.counters.requests].append(waves)
    return [Waves.join(group) for group in alike.values()]
