"""`bench --suite serving`, at the small sizes that a CPU gets."""

import csv

import pytest
import torch

import sparge_rocm
from sparge_rocm.cli import _bench, main
from sparge_rocm.cli._bench._serving import Case, Requests

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run the full sizes")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """On one mixed batch. Returns the exit code and the rows."""
    batch = [Requests(1, 6144, 32768), Requests(32, 1, 2048)]
    monkeypatch.setitem(_bench._SUITES, "serving", [Case(batch, cache="paged fp8")])

    def run():
        path = tmp_path / "serving.csv"
        code = main(["bench", "--suite", "serving", "--rounds", "1", "--out", str(path)])
        return code, list(csv.DictReader(path.read_text().splitlines()))

    return run


def test_a_paged_batch_is_checked_and_timed_beside_dense(bench):
    code, (dense, ours) = bench()
    assert (code, dense["method"], ours["method"]) == (0, "dense", "sparge")
    assert float(ours["density"]) < 0.6
    assert float(ours["kernel_error"]) < 1e-4 < float(ours["error"])
    assert float(ours["speedup"]) == pytest.approx(float(dense["ms"]) / float(ours["ms"]), rel=1e-3)


def test_a_call_that_reads_the_wrong_pages_is_not_timed(bench, monkeypatch):
    attend = sparge_rocm.attn_varlen

    def wrong(block_table, **arguments):
        return attend(block_table=block_table.roll(1, 0), **arguments)

    monkeypatch.setattr(sparge_rocm, "attn_varlen", wrong)
    code, rows = bench()
    assert (code, [row["method"] for row in rows]) == (1, ["dense"])
