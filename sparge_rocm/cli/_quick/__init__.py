"""`doctor --quick`: all that a first run on a GPU can tell, in one report."""

import datetime
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sparge_rocm._core.files import write_files
from sparge_rocm.cli._quick import _calls, _counters, _instances, _instructions, _target, _timings
from sparge_rocm.cli._quick._steps import Report, Result, Step, apart
from sparge_rocm.cli._quick._target import Target
from sparge_rocm.cli._quick._timings import WORKLOADS
from sparge_rocm.codegen import _build, _compiler
from sparge_rocm.emulator._cases import SUITES

_BACKENDS = ("ck", "triton")
_MOST_AT_A_TIME = 8  # each process holds a context on the GPU


class _Section(NamedTuple):
    title: str
    steps: Sequence[Step]
    is_alone: bool = False  # its steps each need the whole machine


def examine(
    path: Path, preamble: str, emulate: str | None, only: Sequence[str] | None, jobs: int | None
) -> int:
    """Replace the file with `preamble` and the steps' results, and return the exit status."""
    report = Report(path)
    target = _target.emulated(emulate or _compiler.DEFAULT_ARCH)
    names = [step.name for section in _sections(target, report, jobs) for step in section.steps]
    for text in only or ():
        if not any(text in name for name in names):
            raise ValueError(f"--only {text!r} is in no step's name; they are: {', '.join(names)}")
    now = datetime.datetime.now(datetime.timezone.utc)
    write_files({path: f"sparge-rocm doctor --quick, {now:%F %R} UTC\n\n{preamble}\n\n".encode()})
    at_a_time = min(jobs or _build.default_jobs(), _MOST_AT_A_TIME)
    try:
        found = target if emulate else report.take(Step("GPU", _target.find_gpu)).value
        for section in _sections(found, report, jobs) if found else ():
            steps = [x for x in section.steps if not only or any(text in x.name for text in only)]
            if steps:
                report.write(f"\n{section.title}")
            if section.is_alone:
                for step in steps:
                    report.take(step)
            else:
                report.take_all(steps, at_a_time)
    except KeyboardInterrupt:
        report.write(f"\nInterrupted, which ends the running steps too: {report.tally()}")
        raise
    report.write(f"\nOn {found.name if found else 'no GPU'}: {report.tally()}")
    if report.failed:
        report.write(f"Failed: {', '.join(report.failed)}")
    print(f"The report is in {path}")
    return 1 if report.failed else 0


def _sections(target: Target, report: Report, jobs: int | None) -> Iterator[_Section]:
    """What has least to do with other software comes first."""
    build = Step("ck build", partial(_instances.build, target.arch, jobs), target.lacks_ck)
    yield _Section("Compiling", [build], is_alone=True)
    yield _Section("Kernels, against the float64 reference", list(_checks(target)))
    yield _Section("The emulator and its timing model", list(_emulator(target)))
    timings = list(_times(target, report))
    note = "" if target.is_emulated else f"\n{_timings.NOTE}"
    yield _Section(f"Timings{note}", timings, is_alone=True)


def _lacks(target: Target, backend: str) -> str | None:
    return target.lacks_ck if backend == "ck" else None


def _checks(target: Target) -> Iterator[Step]:
    for backend, call in itertools.product(_BACKENDS, _calls.CALLS):
        check = partial(_calls.check, call, backend)
        yield Step(f"{backend} {call}", partial(target.isolated, check), _lacks(target, backend))
    for family, trials in _instances.trials().items():
        run = partial(target.isolated, partial(_instances.run, trials))
        yield Step(f"ck trials {family}", run, target.lacks_ck)


def _emulator(target: Target) -> Iterator[Step]:
    for suite, cases in SUITES.items():
        has_none = None if any(cases(target.arch)) else f"{target.arch} has none of them"
        run = partial(_instructions.compare, suite, target)
        yield Step(f"instructions {suite}", run, target.lacks_ck or has_none)
    for (name, work), backend in itertools.product(WORKLOADS.items(), _BACKENDS):
        model = partial(_timings.model, work, backend, target.arch)
        yield Step(
            f"model {name} {backend}", partial(apart, model, target.patience), target.lacks_ck
        )


def _times(target: Target, report: Report) -> Iterator[Step]:
    untimed = "the emulator has no clock" if target.is_emulated else None
    not_amd = None if target.is_amd else f"it is for AMD's GPUs, and this one is {target.arch}"

    def time(name: str, backend: str, with_aiter: bool = False) -> Result:
        model = report.results.get(f"model {name} {backend}")
        modelled = model.value if model else None
        return target.isolated(
            partial(_timings.time, WORKLOADS[name], backend, with_aiter, modelled)
        )

    for name, backend in itertools.product(WORKLOADS, _BACKENDS):
        reason = untimed or _lacks(target, backend)
        yield Step(f"time {name} {backend}", partial(time, name, backend), reason)
    no_profiler = None if _counters.profiler() else "rocprofv3 is not installed"
    for backend in _BACKENDS:
        attend = partial(_counters.attend, WORKLOADS["Wan"], backend, target.memory)
        reason = untimed or not_amd or _lacks(target, backend) or no_profiler
        run = partial(_counters.collect, attend, target.patience)
        yield Step(f"counters Wan {backend}", run, reason)
    no_aiter = None if importlib.util.find_spec("aiter") else "aiter is not installed"
    for name in (name for name, work in WORKLOADS.items() if not work.paged):
        reason = untimed or not_amd or no_aiter
        yield Step(
            f"time {name} beside aiter", partial(time, name, "auto", with_aiter=True), reason
        )
