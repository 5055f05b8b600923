import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_sparse.py"


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_sparse_model_follows_its_dense_twin(on_gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: on_gpu)
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, "--steps", "21"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    rows = capsys.readouterr().out.splitlines()[2:]
    _, sparse, dense = zip(*(map(float, row.split()) for row in rows), strict=True)
    assert sparse[-1] < 0.6 * sparse[0]
    assert sparse == pytest.approx(dense, abs=1e-2 if on_gpu else 2e-4)  # bf16, or fp32


@pytest.mark.full
def test_a_step_runs_on_ck_in_the_emulator(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, "--emulate", "--steps", "2", "--tokens", "256"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    _, _, before, after, verdict, *launches = capsys.readouterr().out.splitlines()
    assert "found 0 faults" in verdict
    kernels = [line.split()[1] for line in launches]
    assert all(kernel.startswith("sparge_") for kernel in kernels)
    assert "sparge_backward_fused_bf16_d64_t256" in kernels
    (_, first, _), (_, sparse, dense) = (map(float, row.split()) for row in (before, after))
    assert sparse < first - 0.3 and sparse == pytest.approx(dense, abs=1e-2)
