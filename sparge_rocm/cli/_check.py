"""`doctor --check`: build the CK instances and run each against the reference."""

import dataclasses
import importlib
import platform
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from sparge_rocm import emulator
from sparge_rocm._core.files import blaming, write_files
from sparge_rocm.backends.ck import hip
from sparge_rocm.backends.ck.device import device_of
from sparge_rocm.backends.ck.trials import Family, Outcome, Size, Trial
from sparge_rocm.codegen import _build, _catalog, _prediction
from sparge_rocm.codegen._errors import BuildError
from sparge_rocm.codegen._spec import KernelSpec

# The modules of `backends.ck.trials`.
FAMILIES = [
    "block_fwd",
    "block_bwd",
    "lut_fwd",
    "gather_fwd",
    "varlen_fwd",
]

_SIZES: tuple[Size, ...] = ("small", "large")


def check_kernels(
    report: Path,
    *,
    emulate: str | None = None,
    specs: Sequence[KernelSpec] | None = None,
    jobs: int | None = None,
    preamble: str = "",
) -> int:
    """Check `specs` (default: all) on the current GPU, or in the emulator of that architecture.

    Writes `preamble` and the results to `report`, and returns the exit status.
    """
    arch, where, run = _emulated(emulate) if emulate else _on_gpu()
    trials = trials_for(_catalog.instances() if specs is None else specs)
    instances = list(dict.fromkeys(spec for trial in trials for spec in trial.specs()))
    trials = [dataclasses.replace(trial, size=size) for size in _SIZES for trial in trials]

    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    write_files({report: f"{preamble}\n{versions}\n".lstrip().encode()})
    write = partial(_append, report)
    write(f"Checking {len(instances)} instances {where}\n")
    try:
        _build.build_all(instances, arch, jobs)
    except BuildError as error:
        write(error)
        raise
    failures = 0
    for trial in tqdm(trials, "Checking", unit="trial", delay=1):
        write(f"{trial}\n    {' '.join(dict.fromkeys(spec.name for spec in trial.specs()))}")
        outcome = run(trial)
        if outcome.fault is None:
            write(f"    passed, with {outcome.error:.0%} of the allowed error")
        else:
            failures += 1
            write(f"    FAILED: {outcome.fault}")
            tqdm.write(f"FAILED {_main_kernels(trial)}: {outcome.fault}")
    summary = f"{len(instances)} instances {where}: {failures} of {len(trials)} trials failed"
    write(f"\n{summary}")
    print(f"{summary}. The report is in {report}")
    return 1 if failures else 0


def _main_kernels(trial: Trial) -> str:
    pre_passes = {*_prediction.instances(), *_prediction.ragged_instances()}
    return ", ".join(dict.fromkeys(spec.name for spec in trial.specs() if spec not in pre_passes))


def _append(report: Path, line: object) -> None:
    """Line by line: a fault on a GPU ends the process, and the last line then names it."""
    with blaming(report), report.open("a", encoding="utf-8") as file:
        print(line, file=file)


def trials_for(specs: Sequence[KernelSpec]) -> list[Trial]:
    families: list[Family] = [
        importlib.import_module(f"sparge_rocm.backends.ck.trials.{name}") for name in FAMILIES
    ]
    trials = [trial for family in families for trial in family.trials_for(specs)]
    if left := set(specs).difference(*(trial.specs() for trial in trials)):
        raise NotImplementedError(f"no trial runs {min(spec.name for spec in left)}")
    return trials


_Target = tuple[str, str, Callable[[Trial], Outcome]]  # architecture, description, runner


def _emulated(arch: str) -> _Target:
    emulator.emulate(arch)  # refuses an architecture before anything is built

    def run(trial: Trial) -> Outcome:
        with emulator.emulate(arch) as gpu:
            outcome = _run(trial, torch.device("cpu"))
        if gpu.findings:
            return outcome._replace(fault="; ".join(map(str, gpu.findings)))
        return outcome

    return arch, f"in the {arch} emulator", run


def _on_gpu() -> _Target:
    device = None
    if torch.cuda.is_available():
        device = device_of(torch.device("cuda", torch.cuda.current_device()))
    if device is None:
        raise RuntimeError(
            f"There is no AMD GPU to check: {hip.missing_device() or 'torch cannot use it'}. "
            "Add --emulate to check the kernels in the emulator."
        )
    where = f"on {torch.cuda.get_device_name(device.memory)} ({device.arch})"
    return device.arch, where, partial(_run, memory=device.memory)


def _run(trial: Trial, memory: torch.device) -> Outcome:
    try:
        return trial.run(memory)
    except RuntimeError as error:  # the other trials may still tell more
        return Outcome(float("inf"), f"{type(error).__name__}: {error}")
