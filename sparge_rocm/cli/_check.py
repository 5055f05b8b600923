"""`doctor --check`: build the CK instances and run each against the reference."""

import contextlib
import dataclasses
import gc
import importlib
import multiprocessing
import os
import platform
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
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
from sparge_rocm.codegen._code_object import CodeObject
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
_TRIALS_PER_WORKER = 4  # Fewer are done before a new process has loaded torch.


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
    workers = min(jobs or _build.default_jobs(), len(trials) // _TRIALS_PER_WORKER)
    trials = [dataclasses.replace(trial, size=size) for trial in trials for size in _SIZES]

    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    write_files({report: f"{preamble}\n{versions}\n".lstrip().encode()})
    write = partial(_append, report)
    write(f"Checking {len(instances)} instances {where}\n")
    try:
        code_objects = _build.build_all(instances, arch, jobs)
    except BuildError as error:
        write(error)
        raise
    spills = 0
    for spec, code_object in zip(instances, code_objects, strict=True):
        if scratch := CodeObject.parse(code_object).kernel().scratch_bytes:
            spills += 1
            line = f"FAILED {spec.name}: it uses {scratch} bytes of scratch a lane"
            write(line)
            print(line)
    failures = 0
    with contextlib.closing(_outcomes(run, trials, workers if emulate else 1)) as outcomes:
        for trial in tqdm(trials, "Checking", unit="trial", delay=1):
            names = dict.fromkeys(spec.name for spec in _specs(trial))
            write(f"{trial}\n    {' '.join(names)}")
            outcome = next(outcomes)
            if outcome.fault is None:
                write(f"    passed, with {outcome.error:.0%} of the allowed error")
            else:
                failures += 1
                write(f"    FAILED: {outcome.fault}")
                tqdm.write(f"FAILED {_main_kernels(trial)}: {outcome.fault}")
    summary = f"{len(instances)} instances {where}: {failures} of {len(trials)} trials failed"
    summary += f", and {spills} of the instances use scratch" * bool(spills)
    write(f"\n{summary}")
    print(f"{summary}. The report is in {report}")
    return 1 if failures or spills else 0


def _outcomes(
    run: Callable[[Trial], Outcome], trials: Sequence[Trial], workers: int
) -> Generator[Outcome, None, None]:
    """In order. Without workers, a trial begins only once its outcome is asked for."""
    if workers <= 1:
        yield from map(run, trials)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _become_worker)
    try:
        # A trial's sizes go to one worker, which then decodes their kernels once.
        yield from pool.map(run, trials, chunksize=len(_SIZES))
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(1)
    gc.freeze()  # or every full collection walks all that torch has imported
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _specs(trial: Trial) -> list[KernelSpec]:
    """Both sizes have the same, and the small one is quicker to ask."""
    return dataclasses.replace(trial, size="small").specs()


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
    return arch, f"in the {arch} emulator", partial(_run_emulated, arch)


def _run_emulated(arch: str, trial: Trial) -> Outcome:
    with emulator.emulate(arch) as gpu:
        outcome = _run(trial, torch.device("cpu"))
    if gpu.findings:
        return outcome._replace(fault="; ".join(map(str, gpu.findings)))
    return outcome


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
