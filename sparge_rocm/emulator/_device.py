"""The emulated GPU, as the back ends and the user see it."""

import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

import torch

from .._core import checks
from .._core.device import Chip, simulated_device
from ..codegen._lds import LDS_BYTES
from . import _hip
from ._assembly import Instruction
from ._controls import Controls
from ._dispatch import Dispatch, Geometry, Shape, pack_arguments
from ._findings import Finding, Kind
from ._memory import Region
from ._program import ARCH, Function, load_module, program_of
from ._scheduler import Scheduler
from ._timing import LaunchTimer, Timing

__all__ = ["Controls", "Emulator", "Launch", "emulate", "emulate_with"]

_CHIPS = {"gfx942": Chip(xcds=8, compute_units=304), "gfx950": Chip(xcds=8, compute_units=256)}
# More waves in step spread numpy's overhead further, until their registers outgrow the cache.
_BATCH_REGISTERS = 32768


@dataclass(frozen=True)
class Launch:
    """`instructions` counts each mnemonic once for every wave that executed it."""

    kernel: str
    grid: Shape
    instructions: Counter[str] = field(default_factory=Counter, repr=False)
    _traces: dict[tuple[int, int], list[Instruction]] = field(default_factory=dict, repr=False)
    timing: Timing | None = field(default=None, repr=False)  # with `emulate(timing=True)`


class Emulator:
    """`launches` and `findings` are in the order in which they happened."""

    def __init__(self, controls: Controls) -> None:
        outer = simulated_device.get()
        self.arch: str = controls.arch or (outer.arch if outer else ARCH)
        self.lds_bytes = LDS_BYTES[self.arch]
        self.launches: list[Launch] = []
        self.findings: list[Finding] = []
        self.chip = controls.chip or _CHIPS[self.arch]
        self._controls = controls
        self._reported: set[Finding] = set()
        self._tensors: list[Region] = []
        self._lock = threading.RLock()  # threads take turns, since they share `_tensors`

    @property
    def entry_points(self) -> Mapping[str, int]:
        return _hip.ENTRY_POINTS

    @contextmanager
    def memory(
        self, reads: Iterable[torch.Tensor], writes: Iterable[torch.Tensor]
    ) -> Iterator[None]:
        """Within this block, kernels may read all these tensors and write the second group."""
        with self._lock:
            outer = self._tensors
            self._tensors = [
                *(Region.of_tensor(tensor, writable=True) for tensor in writes),
                *(Region.of_tensor(tensor, writable=False) for tensor in reads),
                *outer,
            ]
            try:
                with _hip.raising_failures():
                    yield
            finally:
                self._tensors = outer

    def launch(
        self,
        code_object: bytes,
        kernel: str,
        grid: Shape,
        threads: int,
        shared_bytes: int,
        arguments: Sequence[bytes],
    ) -> None:
        """Run a kernel. `arguments` are its explicit ones, in order."""
        function = load_module(code_object).function(kernel)
        geometry = Geometry(grid, (threads, 1, 1), shared_bytes)
        self._run(function, geometry, pack_arguments(function.kernel, arguments))

    def _run(self, function: Function, geometry: Geometry, arguments: bytes) -> None:
        function.module.require(self.arch)
        program = program_of(function)
        if self._controls.edit:
            program = program.edited(self._controls.edit)
        dispatch = Dispatch(program, geometry, arguments, self._tensors)
        launch = Launch(program.kernel.name, geometry.grid)
        position = len(self.launches)
        self.launches.append(launch)

        def report(kind: Kind, at: Instruction, detail: str) -> None:
            finding = Finding(kind, launch.kernel, at.address, at.text, detail)
            if finding not in self._reported:
                self._reported.add(finding)
                self.findings.append(finding)

        per_group = geometry.waves_per_group
        timer = None
        if self._controls.timed and self._controls.timed(launch.kernel):
            resident = program.kernel.resident_workgroups(per_group, geometry.shared_bytes)
            timer = LaunchTimer(self.arch, dispatch.regions, per_group, resident)
        for batch in self._batches(launch, per_group * program.registers.count):
            recording = timer.start_batch() if timer else None
            scheduler = Scheduler(program, batch, per_group, report, self._controls, recording)
            with dispatch.float_mode():
                scheduler.run(dispatch.start(batch, report, recording))
            if timer and recording:
                timer.end_batch(recording)
            for block, waves in scheduler.executions.items():
                for step in block.steps:
                    launch.instructions[step.instruction.mnemonic] += waves
            for slot, trace in enumerate(scheduler.traces):
                launch._traces[batch[slot // per_group], slot % per_group] = trace
        dispatch.races.check(report)
        if timer:
            self.launches[position] = replace(launch, timing=timer.finish(math.prod(launch.grid)))

    def _batches(self, launch: Launch, registers_per_group: int) -> Iterator[Sequence[int]]:
        everything = range(math.prod(launch.grid))
        workgroups: Sequence[int] = everything
        if self._controls.workgroups:
            workgroups = list(self._controls.workgroups(launch.kernel, launch.grid))
            if not all(workgroup in everything for workgroup in workgroups):
                raise ValueError(f"not all of workgroups {workgroups} are in grid {launch.grid}")
        size = max(1, _BATCH_REGISTERS // registers_per_group)
        return (workgroups[first : first + size] for first in range(0, len(workgroups), size))


def emulate(arch: str = ARCH, *, timing: bool = False) -> AbstractContextManager[Emulator]:
    """Within this block, the `ck` and `triton` back ends run their GPU code on CPU tensors.

    With `timing`, each launch also gets its cycles on a model of that chip's compute unit.
    """
    if arch not in tuple(_CHIPS):
        known = " or ".join(map(repr, _CHIPS))
        raise ValueError(f"arch={arch!r} cannot be emulated; the emulator runs {known}")
    checks.flag("timing", timing)
    return emulate_with(Controls(arch=arch, timed=(lambda kernel: True) if timing else None))


@contextmanager
def emulate_with(controls: Controls) -> Iterator[Emulator]:
    gpu = Emulator(controls)
    token = simulated_device.set(gpu)
    try:
        with _hip.launching_on(gpu._run):
            yield gpu
    finally:
        simulated_device.reset(token)
