import csv
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparge_rocm
from sparge_rocm.cli import main

PLOTS = Path(__file__).parents[2] / "plots"
SMALL = ["bench", "--shape", "1", "2", "1024", "64", "--rounds", "1", "--no-flex"]


def test_a_sweep_is_written_as_csv_that_the_plot_script_draws(tmp_path):
    path = tmp_path / "bench.csv"
    assert main([*SMALL, "--topk", "0.25", "1", "--block-m", "64", "128", "--out", str(path)]) == 0
    dense, *ours = csv.DictReader(path.read_text().splitlines())
    assert (dense["method"], float(dense["speedup"])) == ("dense", 1)
    settings = [(float(row["density"]), row["block_m"]) for row in ours]
    assert settings == [(0.25, "64"), (0.25, "128"), (1, "64"), (1, "128")]
    assert [float(row["error"]) > 0.1 for row in ours] == [True, True, False, False]
    subprocess.run([sys.executable, PLOTS / "speed.py", path, "--out", tmp_path], check=True)
    assert (tmp_path / "speedup.png").stat().st_size > 10_000


@pytest.mark.parametrize("fill", [["--defaults"], []], ids=str)
def test_a_regrouped_call_is_checked_in_its_own_order(tmp_path, fill):
    path = tmp_path / "bench.csv"
    assert main([*SMALL, *fill, "--regroup", "--topk", "0.3", "--out", str(path)]) == 0
    _, row = csv.DictReader(path.read_text().splitlines())
    assert row["regroup"] == "True" and float(row["kernel_error"]) < 1e-3


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run the full sizes")
def test_the_backward_suite_is_timed_beside_dense(tmp_path):
    path = tmp_path / "patterns.csv"
    assert main(["bench", "--patterns", "backward", "--rounds", "1", "--out", str(path)]) == 0
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert {(row["method"].split()[0], float(row["density"])) for row in rows} == {
        (method, density) for method in ("sparge", "dense") for density in (0.4, 0.1)
    }


def test_the_host_suite_is_timed_beside_sdpa(tmp_path):
    path = tmp_path / "patterns.csv"
    assert main(["bench", "--patterns", "host", "--rounds", "1", "--out", str(path)]) == 0
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [(row["passes"], row["method"].split()[0]) for row in rows] == [
        *(("host", "sparge,"), ("host", "sparge,"), ("host", "dense")),
        *(("forward", "sparge,"), ("forward", "dense")),
    ]
    assert all(float(row["ms"]) > 0 for row in rows)


def test_a_wrong_output_is_not_timed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sparge_rocm, "attn", lambda q, *_, **__: torch.zeros_like(q))
    assert main([*SMALL, "--out", str(tmp_path / "bench.csv")]) == 1
    assert "is wrong, so it was not timed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--suite", "all", "--topk", "0.5"], "--topk"),
        (["--topk", "7"], "topk=7"),
        (["--patterns", "qsa", "--no-flex"], "--no-flex"),
    ],
)
def test_bad_arguments_are_named(arguments, words, capsys):
    assert main(["bench", *arguments]) == 1
    assert words in capsys.readouterr().err
