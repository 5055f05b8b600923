"""`doctor --quick`. A process costs an import of torch, so most tests run steps in this one."""

import functools
import os
import re
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch

import sparge_rocm
from sparge_rocm._core.isolation import ChildError
from sparge_rocm.cli import _devices, _doctor, _quick
from sparge_rocm.cli._quick import _calls, _counters, _instructions, _steps, _target, _timings
from sparge_rocm.cli._quick._steps import Report, Result, State, Step
from sparge_rocm.emulator._cases import SUITES
from sparge_rocm.emulator._cases._case import Runtime

CPU = torch.device("cpu")
SMALL = _timings.Workload(4, 1024, 1024, 0.5)

# Like rocprofv3, it writes from within the program, as that exits.
ROCPROF = """#!{python}
import argparse, os, sys
parser = argparse.ArgumentParser()
parser.add_argument("--pmc", nargs="+")
parser.add_argument("--output-format", choices=["csv"], required=True)
parser.add_argument("--output-directory")
end = sys.argv.index("--")
args, (python, option, code, *rest) = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
lines = ['"Dispatch_Id","Kernel_Name","Counter_Name","Counter_Value"']
for launch, kernel in enumerate(["void fill<float>(float*, int)", "attention", "attention"]):
    lines += [f'{{launch}},"{{kernel}}","{{name}}",{{20 * launch + 1:e}}' for name in args.pmc]
os.mkdir(folder := args.output_directory + "/host")
write = f"open({{folder + '/7_counter_collection.csv'!r}}, 'w').write({{chr(10).join(lines)!r}})"
code = f"import atexit; atexit.register(lambda: {{write}}){{os.linesep}}{{code}}"
os.execv(python, [python, option, code, *rest])
"""


@pytest.fixture(scope="module", autouse=True)
def _described_once():
    with mock.patch.object(_doctor, "_describe", functools.cache(_doctor._describe)):
        yield


@pytest.fixture
def in_process(monkeypatch):
    for module in (_quick, _target, _instructions):
        monkeypatch.setattr(module, "apart", lambda function, seconds: function())


def quick(cli, *arguments):
    outcome = cli("doctor", "--quick", *arguments)
    with open("sparge_rocm_report.txt") as file:
        return outcome, file.read()


def test_the_emulator_is_examined_without_timings(cli):
    outcome, report = quick(cli, "--emulate", "--only", "instructions memory", "time Wan")
    assert outcome.status == 0, report
    for label in ("sparge-rocm", "torch", "triton", "ROCm", "driver", "aiter"):
        assert outcome.field(label) in report
    assert re.search(r"passed +instructions memory: \d\d cases agree", report)
    assert "skipped  time Wan ck: the emulator has no clock" in report
    assert report.endswith("On the gfx942 emulator: 1 passed, 0 failed, 3 skipped\n")


@pytest.mark.default_cases("ck")
@pytest.mark.parametrize("backend", ["ck", "triton"])
def test_a_call_is_checked_and_modelled_in_the_emulator(cli, in_process, monkeypatch, backend):
    monkeypatch.setitem(_timings.WORKLOADS, "Wan", SMALL)
    steps = f"{backend} causal attn", f"model Wan {backend}"
    outcome, report = quick(cli, "--emulate", "-j1", "--only", *steps)
    assert outcome.status == 0, report
    assert re.search(rf"passed +{backend} causal attn: [1-9]\d?% of the allowed error", report)
    assert re.search(r"\d{4,} modelled cycles for each of a row's 2 kept tiles", report)


@pytest.mark.parametrize("name", _calls.CALLS)
def test_each_check_passes_a_right_result_and_fails_a_wrong_one(name, monkeypatch):
    assert _calls.check(name, "torch", CPU).state is State.PASSED

    def spoiled(function, *arguments, **options):
        result = function(*arguments, **options)
        return (1.05 * result[0], result[1]) if options.get("return_lse") else 1.05 * result

    for each in ("attn", "attn_varlen", "range_attn", "sparse_mla"):
        monkeypatch.setattr(
            sparge_rocm, each, functools.partial(spoiled, getattr(sparge_rocm, each))
        )
    result = _calls.check(name, "torch", CPU)
    assert result.state is State.FAILED
    assert re.match(r"the (error of out|relative L1 of dq) is", result.summary)


def test_a_crash_and_a_hang_are_reported_and_the_rest_go_on(tmp_path):
    report = Report(tmp_path / "report")
    hang = functools.partial(time.sleep, 600)
    steps = [
        Step("crash", functools.partial(_steps.apart, os.abort, 300)),
        Step("hang", functools.partial(_steps.apart, hang, 0.5)),
        Step("last", lambda: Result(State.PASSED, report.path.read_text().splitlines()[-1])),
    ]
    report.take_all(steps, 1)
    assert report.failed == ["crash", "hang"]
    text = report.path.read_text()
    assert "FAILED   crash: its process ended (Aborted)" in text
    assert "FAILED   hang: its process did not finish" in text
    assert "passed   last: began    last" in text


def test_a_failure_sets_the_status_and_an_interrupt_keeps_the_report(cli, in_process, monkeypatch):
    def check(name, backend, device):
        if backend == "triton":
            raise KeyboardInterrupt
        return Result(State.FAILED, "it is wrong")

    monkeypatch.setattr(_calls, "check", check)
    outcome, report = quick(cli, "--emulate", "--only", "ck range_attn")
    assert outcome.status == 1
    assert report.endswith("Failed: ck range_attn\n")
    outcome, report = quick(cli, "--emulate", "-j1", "--only", "range_attn")
    assert outcome.status == 130
    assert re.search(r"it is wrong.*\nbegan +triton range_attn\n\nInterrupted", report)


def test_bad_options_leave_an_old_report(cli, tmp_path):
    (old := tmp_path / "sparge_rocm_report.txt").write_text("old")
    assert "ck causal attn" in cli("doctor", "--quick", "--emulate", "--only", "casual").error
    assert "gfx90a" in cli("doctor", "--quick", "--emulate", "gfx90a").error
    assert "no directory" in cli("doctor", "--quick", "--report", "absent/report").error
    assert old.read_text() == "old"


def test_without_a_gpu_the_report_says_so(cli, in_process, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome, report = quick(cli)
    assert outcome.status == 1
    assert re.search(r"FAILED +GPU: torch finds none.*--emulate", report)


@pytest.mark.parametrize(("arch", "is_amd"), [("sm90", False), ("gfx1201", True)])
def test_another_gpu_skips_what_does_not_apply(tmp_path, monkeypatch, arch, is_amd):
    monkeypatch.setattr(_counters, "profiler", lambda: "rocprofv3")
    target = _target.Target("Other", arch, torch.device("cuda", 0), is_amd)
    sections = _quick._sections(target, Report(tmp_path / "report"), None)
    skipped = {step.name: step.skipped for section in sections for step in section.steps}
    assert {name for name, reason in skipped.items() if not reason and "aiter" not in name} == {
        *(f"triton {name}" for name in _calls.CALLS),
        *(f"time {name} triton" for name in _timings.WORKLOADS),
        *["counters Wan triton"] * is_amd,
    }
    assert arch in skipped["ck causal attn"] and arch in skipped["instructions memory"]


def test_an_instruction_that_differs_or_crashes_is_named(monkeypatch):
    cases = list(SUITES["arithmetic"]("gfx942"))[:5]
    launches, launch = iter(range(len(cases))), Runtime.__call__

    def faulty(self, job):
        launch(self, job)
        if (number := next(launches)) == 1:
            job.tensors[0][7, 1] += 1
        elif number == 3:
            raise ChildError("its process ended (Aborted).")

    monkeypatch.setitem(SUITES, "arithmetic", lambda arch: cases)
    monkeypatch.setattr(Runtime, "__call__", faulty)
    monkeypatch.setattr(_instructions, "apart", lambda function, seconds: function())
    result = _instructions.compare("arithmetic", _target.emulated("gfx942"))
    assert result.summary.startswith("2 of 5 cases differ")
    assert [list(map(str.strip, fault.splitlines())) for fault in result.details] == [
        [cases[1].name, "0x774434 for 0x774433 at [7]; 1 of 64 values differ"],
        [cases[3].name, "its process ended (Aborted)."],
    ]
    assert next(launches, None) is None


@pytest.mark.parametrize("work", [SMALL, _timings.WORKLOADS["paged prefill"]], ids=str)
def test_a_timing_stands_beside_dense_attention(work):
    result = _timings.time(work, "torch", False, None, CPU)
    assert result.state is State.PASSED
    assert [line.split()[0] for line in result.details] == ["method", "dense", "sparge"]


def test_an_aiter_that_serves_nothing_is_a_failure():
    assert _timings.time(SMALL, "torch", True, None, CPU).summary.startswith("no kernel of aiter's")


def test_cycles_become_a_time_by_the_devices_own_clock():
    """Half of 4 heads' 36 visible tiles, on 9 units: each takes 8 tiles of 1000 cycles."""
    assert SMALL.mean_row == np.arange(1, 9).mean()
    gpu = _devices.Device("Slow", "gfx942", 9, 0, peak_kilohertz=2000)
    text = _timings.beside_model(SMALL, 0.5, 6.0, _timings.Modelled(1000, 0.5), gpu)
    assert "modelled 4.00 ms" in text and "2 MHz" in text and "1.50x" in text


def test_counters_come_from_a_stand_in_for_rocprofv3(tmp_path, monkeypatch):
    (program := tmp_path / "rocprofv3").write_text(ROCPROF.format(python=sys.executable))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    result = _counters.collect(functools.partial(_counters.attend, SMALL, "torch", CPU), 300)
    assert result.state is State.PASSED, result
    assert result.details[0].split() == ["kernel", "launches", *_counters.COUNTERS]
    assert result.details[1].split() == ["attention", "2", *["31"] * len(_counters.COUNTERS)]
    assert result.details[2].startswith("void fill<float>(float*, int)")


@pytest.mark.gpu
def test_a_real_gpu_is_checked_and_timed(cli):
    outcome, report = quick(cli, "--only", "triton causal attn", "time prefill triton")
    assert outcome.status == 0, report
    assert re.search(r"sparge triton +0\.3\d+ +\d", report)
