"""What the attention kernels execute for each tile, against CK's own dense kernel."""

import functools

import pytest

from sparge_rocm.cli import _tile_cost, main
from sparge_rocm.codegen._attention import AttentionSpec, StockDenseSpec
from sparge_rocm.emulator._assembly import Category

measure = functools.cache(_tile_cost.measure)

STOCK = StockDenseSpec()
PLAIN = AttentionSpec("vsa", "fp16", head_dim=128, block_m=128)


def test_the_count_of_mfmas_is_that_of_two_products():
    multiplications, per_mfma = 2 * 128**3, 32 * 32 * 8
    assert measure(STOCK).instructions[Category.MFMA] == multiplications / per_mfma


@pytest.mark.parametrize(
    ("spec", "baseline", "limit"),
    [
        (PLAIN, STOCK, 1.10),
        (AttentionSpec(pipeline="jenga"), STOCK, 1.15),
        (AttentionSpec(pv_skip="warp"), PLAIN, 1.05),
        (AttentionSpec(pv_skip="block"), PLAIN, 1.08),
        (AttentionSpec(masked=True, fill=True), STOCK, 1.10),
    ],
    ids=["vsa", "jenga", "warp skip", "block skip", "fill"],
)
def test_lean_with_the_same_mfmas_and_prefetch(spec, baseline, limit):
    cost, stock = measure(spec), measure(STOCK)
    assert cost.total <= limit * measure(baseline).total
    assert cost.instructions[Category.MFMA] == stock.instructions[Category.MFMA]
    assert cost.least_overlap >= stock.least_overlap > 0


def report(capsys, *arguments):
    assert main(["codegen", "report", *arguments]) == 0
    table = capsys.readouterr().out.split("\n\n")[0]
    return {name: cells for name, *cells in map(str.split, table.splitlines()[1:])}


def test_report_sets_instances_beside_stock_ck(capsys):
    filters = ("pipeline=vsa", "dtype=fp16", "head_dim=128", "block_m=128", "masked=false")
    rows = report(capsys, "attention", "keybits", "pv_skip=none", *filters)
    assert list(rows) == ["stock_ck_dense_m128_mfma32", "keybits", "attention_vsa_fp16_d128_m128"]
    stock, keybits, ours = rows.values()
    assert float(stock[-3]) == measure(STOCK).total
    assert float(ours[-2]) == pytest.approx(measure(PLAIN).total / measure(STOCK).total, abs=1e-3)
    assert keybits[-1] == "-"

    resources = report(capsys, "--no-counts", "attention", "pv_skip=none", *filters)
    assert resources["attention_vsa_fp16_d128_m128"] == ours[:5]
