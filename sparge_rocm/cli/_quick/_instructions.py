"""Run the emulator's instruction tests on the GPU, and compare."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from sparge_rocm._core.isolation import ChildError
from sparge_rocm.backends.ck import hip
from sparge_rocm.cli._quick._steps import Result, State, apart
from sparge_rocm.cli._quick._target import Target
from sparge_rocm.emulator import emulate
from sparge_rocm.emulator._cases import SUITES
from sparge_rocm.emulator._cases._case import Job, Launcher, Runtime, in_emulator

_MOST_CRASHES = 3


def compare(suite: str, target: Target) -> Result:
    """A case that ends its process is named, and another process takes up the rest."""
    names = [case.name for case in SUITES[suite](target.arch)]
    differences: list[str | None] = []
    for _ in range(_MOST_CRASHES):
        with tempfile.NamedTemporaryFile("r", prefix="sparge_rocm-") as journal:
            rest = partial(_compare_from, len(differences), suite, target, Path(journal.name))
            crash = []
            try:
                apart(rest, target.patience)
            except ChildError as error:
                crash = [str(error)]
            differences += [*map(json.loads, journal), *crash]
        if len(differences) >= len(names):
            break
    faults = [f"{name}\n{'':13}{x}" for name, x in zip(names, differences, strict=False) if x]
    if not faults:
        return Result(State.PASSED, f"{len(names)} cases agree with the emulator")
    summary = (
        f"{len(faults)} of {len(names)} cases differ, as \"the GPU's value for the emulator's\""
    )
    if (left := len(names) - len(differences)) > 0:
        summary += f"; {left} were not run"
    return Result(State.FAILED, summary, faults)


def _compare_from(first: int, suite: str, target: Target, journal: Path) -> Result:
    with _launcher(target) as on_gpu, journal.open("a") as file:
        for case in list(SUITES[suite](target.arch))[first:]:
            with emulate(target.arch) as model:
                emulated = case.observe(target.arch, partial(in_emulator, model))
            difference = case.difference(case.observe(target.arch, on_gpu), emulated)
            print(json.dumps(difference), file=file, flush=True)
    return Result(State.PASSED, "")


@contextlib.contextmanager
def _launcher(target: Target) -> Iterator[Launcher]:
    if not target.is_emulated:
        torch.zeros(1, device=target.memory)  # modules load into the context that this makes
        yield Runtime(hip.entry_points(), target.memory)
        return
    with emulate(target.arch) as gpu:
        runtime = Runtime(gpu.entry_points, target.memory)

        def launch(job: Job) -> None:
            with gpu.memory(job.having(writable=False), job.having(writable=True)):
                runtime(job)

        yield launch
