"""`sparge-rocm doctor --check`."""

import dataclasses

import pytest
import torch
from support.chip import ARCH, emulate_with

from sparge_rocm.backends.ck import prediction
from sparge_rocm.backends.ck.trials.block_fwd import BlockTrial
from sparge_rocm.cli import _check
from sparge_rocm.codegen import _build, _catalog
from sparge_rocm.codegen._attention import AttentionSpec
from sparge_rocm.codegen._code_object import Kernel
from sparge_rocm.codegen._errors import BuildError
from sparge_rocm.emulator._device import Controls

SPEC = AttentionSpec(head_dim=64, masked=True)


def check(tmp_path, spec=SPEC):
    report = tmp_path / "report.txt"
    status = _check.check_kernels(report, emulate=ARCH, specs=[spec], preamble="A machine")
    return status, report.read_text()


def test_the_trials_run_every_instance():
    instances = _catalog.instances()
    assert {spec for trial in _check.trials_for(instances) for spec in trial.specs()} == set(
        instances
    )


def test_a_prediction_instance_alone_gets_a_trial():
    (spec,) = _catalog.select(["vscale_d64"])
    (trial,) = _check.trials_for([spec])
    assert spec in trial.specs()


@pytest.mark.default_cases("False")
@pytest.mark.parametrize("fill", [False, True])
def test_reports_a_sound_instance(fill, tmp_path):
    spec = dataclasses.replace(SPEC, fill=fill)
    status, report = check(tmp_path, spec)
    assert status == 0
    assert report.startswith("A machine\n")
    assert spec.name in report
    assert report.endswith(f"in the {ARCH} emulator: 0 of 2 trials failed\n")


@pytest.mark.default_cases("arithmetic")
@pytest.mark.parametrize(
    ("mnemonic", "replacement", "fault"),
    [
        ("s_barrier", lambda text: "s_nop 0", "LDS"),
        ("v_exp_f32", lambda text: text.replace("v_exp_f32", "v_mov_b32"), "FAILED"),
        ("buffer_store_dword", lambda text: "s_nop 0", "blocks are wrong"),
    ],
    ids=["race", "arithmetic", "selection"],
)
def test_reports_a_damaged_instance(mnemonic, replacement, fault, tmp_path, monkeypatch):
    def edit(instruction):
        text = instruction.text
        return replacement(text) if instruction.mnemonic == mnemonic else text

    monkeypatch.setattr(_check.emulator, "emulate", lambda arch: emulate_with(Controls(edit=edit)))
    monkeypatch.setattr(_check, "_SIZES", _check._SIZES[:1])
    status, report = check(tmp_path)
    assert status == 1
    assert fault in report
    assert "1 of 1 trials failed" in report


@pytest.mark.default_cases("groups")
@pytest.mark.parametrize("stage", ["mean_query", "groups", "probe"])
def test_a_trial_notices_each_stage_of_probe_and_fill(stage, monkeypatch):
    passes = prediction.pre_passes
    monkeypatch.setattr(
        prediction, "pre_passes", lambda *x: (p for p in passes(*x) if p[0] != stage)
    )
    trial = BlockTrial(torch.float16, 64, rule="cdf", predictor="probe", round_up=True, fill=True)
    with emulate_with(Controls()):
        assert trial.run(torch.device("cpu")).fault


def test_workers_give_the_same_report(tmp_path, monkeypatch):
    monkeypatch.setattr(_check, "_SIZES", _check._SIZES[:1])
    monkeypatch.setattr(_check, "_TRIALS_PER_WORKER", 1)
    specs = [SPEC, dataclasses.replace(SPEC, fill=True)]
    reports = {jobs: tmp_path / f"{jobs}.txt" for jobs in (1, 2)}
    for jobs, report in reports.items():
        assert _check.check_kernels(report, emulate=ARCH, specs=specs, jobs=jobs) == 0
    assert reports[1].read_text() == reports[2].read_text()


def test_reports_an_instance_that_uses_scratch(tmp_path, monkeypatch):
    in_scratch = property(lambda kernel: 16 * (SPEC.name in kernel.name))
    monkeypatch.setattr(Kernel, "scratch_bytes", in_scratch)
    monkeypatch.setattr(_check, "_SIZES", _check._SIZES[:1])
    status, report = check(tmp_path)
    assert status == 1
    assert f"FAILED {SPEC.name}: it uses 16 bytes of scratch" in report
    assert report.endswith("0 of 1 trials failed, and 1 of the instances use scratch\n")


def test_reports_a_failed_build(tmp_path, monkeypatch):
    def fail(*arguments):
        raise BuildError("It did not compile\nthe compiler's output")

    monkeypatch.setattr(_build, "build_all", fail)
    with pytest.raises(BuildError):
        check(tmp_path)
    assert "the compiler's output" in (tmp_path / "report.txt").read_text()


@pytest.mark.skipif(torch.version.hip is not None, reason="this machine may have the GPU")
def test_without_a_gpu_names_the_emulator(tmp_path):
    with pytest.raises(RuntimeError, match=r"There is no AMD GPU to check: .* Add --emulate"):
        _check.check_kernels(tmp_path / "report.txt")
