"""Run every launch of a call in the emulator's timing model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from sparge_rocm._core.device import Chip
from sparge_rocm.cli import _check
from sparge_rocm.cli._calls import CALLS, Work
from sparge_rocm.codegen._spec import KernelSpec
from sparge_rocm.emulator._device import Controls, Emulator, emulate_with
from sparge_rocm.emulator._findings import Finding
from sparge_rocm.emulator._timing import Timing

BACKENDS = ("ck", "triton")

# Any call fills it, so no kernel splits its work for want of workgroups.
_ONE_UNIT = Chip(xcds=1, compute_units=1)
# All workgroups of a dense kernel are alike.
_FOR_PEERS = Controls(workgroups=lambda kernel, grid: [0], allow_amd_practice=True)


class CallTiming(NamedTuple):
    launches: list[tuple[str, Timing]]
    units: float
    findings: list[Finding]

    @property
    def cycles(self) -> float:
        """Of a compute unit, for each unit of work."""
        return sum(timing.total_cycles for _, timing in self.launches) / self.units

    @property
    def main(self) -> Timing:
        """Of the launch that costs most."""
        return max((timing for _, timing in self.launches), key=lambda each: each.total_cycles)


def contenders(name: str) -> list[str]:
    return [*BACKENDS, *CALLS[name].peers]


def time_call(name: str, contender: str) -> CallTiming | None:
    """None if the contender is CK, and the call runs none of its kernels."""
    call = CALLS[name]
    controls = Controls() if call.alone else Controls(chip=_ONE_UNIT)
    if contender in call.peers:
        return _time(call.peers[contender], _FOR_PEERS)
    try:
        with _deterministic(call.deterministic):
            result = _time(lambda _: call.ours(contender), controls)
    except NotImplementedError as error:
        if not str(error).startswith("backend='ck' cannot serve"):
            raise
        return None
    # A backward pass only prefers the back end that is named.
    on_ck = any(kernel.startswith("sparge_") for kernel, _ in result.launches)
    return None if contender == "ck" and not on_ck else result


def time_trial(spec: KernelSpec) -> CallTiming:
    """The instance's launches in its large trial of `doctor --check`."""
    small = next(trial for trial in _check.trials_for([spec]) if spec in trial.specs())
    trial = replace(small, size="large")
    work = Work(lambda: trial.run(torch.device("cpu")), units=1)
    return _time(lambda _: work, Controls(), kernel=spec.name)


@contextmanager
def _deterministic(mode: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


def _time(
    prepare: Callable[[Emulator], Work], controls: Controls, kernel: str | None = None
) -> CallTiming:
    work: Work | None = None
    timed = lambda name: work is not None and kernel in (None, name)  # noqa: E731
    with emulate_with(replace(controls, timed=timed)) as gpu:
        work = prepare(gpu)
        work.run()
    launches = [(each.kernel, each.timing) for each in gpu.launches if each.timing]
    return CallTiming(launches, work.units, gpu.findings)
