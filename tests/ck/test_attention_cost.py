"""The attention kernels' modelled cycles, at d = 128 over 8192 keys unless a test differs."""

from dataclasses import replace

import pytest
from support.cycles import assembly_row, row_of, stock_row

from sparge_rocm.cli import main
from sparge_rocm.codegen._attention import AttentionSpec, VarlenSpec

DEFAULT = AttentionSpec("vsa", "bf16", head_dim=128, block_m=128, masked=True, fill=True)
LEAST_CYCLES = 2 * 128**3 / (32 * 32 * 8) * 32 / 4  # two products, on four matrix pipes


def cycles(spec, **row):
    result = row_of(spec, **row)
    assert result.findings == []
    return result.tile_cycles


@pytest.mark.default_cases(r"^{}")
@pytest.mark.parametrize(
    ("fields", "products", "share"),
    [
        ({}, 1, 0.90),
        ({"dtype": "fp16"}, 1, 0.90),
        ({"head_dim": 192}, 1.25, 0.90),
        ({"mfma16": True}, 1, 0.81),
        ({"block_m": 256}, 1, 0.78),
        ({"quant": "int8"}, 0.75, 0.70),
        ({"quant": "int8_fp8"}, 0.5, 0.60),
    ],
    ids=str,
)
def test_the_matrix_pipes_are_busy_and_no_mfma_is_wasted(fields, products, share):
    """`products` is the MFMAs' time against that in 16 bits."""
    spec = replace(DEFAULT, **fields)
    assert row_of(spec).timing.mfma_busy >= share
    assert row_of(spec).timing.mfma_busy * cycles(spec) == pytest.approx(products * LEAST_CYCLES)


def test_fewer_cycles_than_amds_assembly():
    assert cycles(DEFAULT) < assembly_row().tile_cycles


@pytest.mark.full
def test_a_tenth_fewer_cycles_than_stock_ck_at_d64():
    assert cycles(replace(DEFAULT, head_dim=64)) <= 0.9 * stock_row(64).tile_cycles


@pytest.mark.full
@pytest.mark.parametrize("head_dim", [64, 128])
def test_shuffled_pages_of_16_cost_at_most_a_tenth_more_than_contiguous_keys(head_dim):
    row = {"tiles": 24, "kept": 0.5}
    contiguous = cycles(replace(DEFAULT, head_dim=head_dim), **row)
    assert 0.95 * contiguous < cycles(VarlenSpec("bf16", head_dim), **row) <= 1.1 * contiguous


def test_a_short_row_loses_little_to_its_prologue_and_epilogue():
    assert row_of(DEFAULT, tiles=12).timing.mfma_busy >= row_of(DEFAULT).timing.mfma_busy - 0.12


@pytest.mark.full
def test_a_warp_skip_costs_little_when_idle():
    assert cycles(replace(DEFAULT, pv_skip="warp")) <= 1.02 * cycles(DEFAULT)


@pytest.mark.default_cases("warp")
@pytest.mark.parametrize(("mode", "ratio"), [("warp", 0.9), ("block", 1.0)])
def test_a_skip_pays_when_a_third_of_the_tiles_skip(mode, ratio):
    assert cycles(replace(DEFAULT, pv_skip=mode), skipped=1 / 3) < ratio * cycles(DEFAULT)


def test_report_sets_an_instances_resources_beside_stock_cks(capsys):
    assert main(["codegen", "report", "--no-counts", DEFAULT.name, "keybits", "mfma16=false"]) == 0
    rows = {
        name: cells for name, *cells in map(str.split, capsys.readouterr().out.splitlines()[1:])
    }
    name = DEFAULT.name.removeprefix("sparge_")
    assert list(rows) == ["stock_ck_dense_m128_mfma32", "keybits", name]
    assert rows[name][-2:] == ["0", "2"]  # scratch, and waves a SIMD
