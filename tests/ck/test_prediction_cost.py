"""What prediction costs, in modelled cycles for one head at d = 128."""

import pytest
from support.cycles import TILE, prediction_cycles, row_of

from sparge_rocm import SpargeConfig
from sparge_rocm.cli._calls import CALLS
from sparge_rocm.codegen import _build, _catalog, _prediction
from sparge_rocm.codegen._attention import AttentionSpec
from sparge_rocm.codegen._code_object import CodeObject
from sparge_rocm.emulator._device import Controls, emulate_with

TOKENS = 16384
BLOCKS = TOKENS // TILE
TOPK = 0.4
DENSE_ROW_CYCLES = BLOCKS * 4373  # of our own kernel; fixed, so that a slower one loosens no gate


def share_of_launches(config):
    """Of dense attention's cycles, for the launches that precede attention."""
    launches = prediction_cycles(config, TOKENS)
    assert launches
    return sum(cycles for _, cycles in launches) / (BLOCKS * DENSE_ROW_CYCLES)


def row_cycles(fill):
    spec = AttentionSpec(dtype="bf16", masked=True, fill=fill)
    row = row_of(spec, tiles=int(TOPK * BLOCKS), kept=TOPK)
    assert row.findings == []
    return row.timing.total_cycles


def test_the_probe_and_fill_add_at_most_7_percent_of_dense_attention():
    launches = share_of_launches(SpargeConfig(topk=TOPK, predictor="probe", regroup=False))
    pooled_tiles = (row_cycles(fill=True) - row_cycles(fill=False)) / DENSE_ROW_CYCLES
    assert pooled_tiles > 0
    assert launches + pooled_tiles <= 0.07


@pytest.mark.full
def test_regrouping_costs_a_token_at_most_6_percent_of_dense_attention_over_32768():
    """A short call has fewer levels to sort, but shares the sketch's fixed cost among fewer."""
    launches = prediction_cycles(SpargeConfig(topk=TOPK, predictor="mean", regroup=True), 4096)
    cycles = sum(cycles for kernel, cycles in launches if not kernel.startswith("sparge_"))
    assert 0 < cycles / 4096 <= 0.06 * (32768 / TOKENS) * DENSE_ROW_CYCLES / TILE


@pytest.mark.parametrize(
    ("rule", "share"),
    [({"topk": TOPK}, 0.01), ({"cdf": 0.98, "sim_threshold": 0.0}, 0.015)],
    ids=["topk", "cdf"],
)
def test_the_mean_predictor_adds_a_small_share_of_dense_attention(rule, share):
    assert share_of_launches(SpargeConfig(predictor="mean", fill=False, **rule)) <= share


@pytest.mark.full
def test_predicting_a_chunk_of_a_long_prompt_adds_at_most_4_percent_of_dense_attention():
    def workgroups(kernel, grid):
        return range(0 if "varlen" in kernel else grid[0])

    work = CALLS["chunk"].ours("ck")
    with emulate_with(Controls(workgroups=workgroups, timed=lambda kernel: True)) as gpu:
        work.run()
    cycles = [launch.timing.total_cycles for launch in gpu.launches if launch.timing]
    assert gpu.findings == [] and len(cycles) == 4
    assert sum(cycles) / work.units <= 0.04 * DENSE_ROW_CYCLES / BLOCKS


@pytest.mark.default_cases("fp16-64")
@pytest.mark.parametrize(
    ("arch", "dtype", "dim"),
    [("gfx942", "fp16", 64), ("gfx942", "bf16", 128), ("gfx950", "bf16", 128)],
)
def test_prediction_uses_no_scratch_and_only_the_probe_and_the_row_order_use_lds(arch, dtype, dim):
    filters = [f"dtype={dtype}", f"head_dim={dim}"]
    specs = list(set(_catalog.select(filters)).intersection(_prediction.instances()))
    kernels = [CodeObject.parse(code).kernel() for code in _build.build_all(specs, arch)]
    assert kernels
    assert [kernel.name for kernel in kernels if kernel.scratch_bytes] == []
    with_lds = {kernel.name.split("_")[1] for kernel in kernels if kernel.lds_bytes}
    assert with_lds == {"probe", "roworder"}


@pytest.mark.full
@pytest.mark.parametrize(("arch", "dim"), [("gfx942", 128), ("gfx942", 192), ("gfx950", 128)])
def test_prediction_on_a_ragged_batch_uses_no_scratch(arch, dim):
    specs = [
        _prediction.ScheduleSpec(),
        _prediction.GroupsSpec("bf16", dim, ragged=True),
        _prediction.ProbeSpec("bf16", dim, TILE, ragged=True),
        _prediction.BlockMapSpec("bf16", dim, ragged=True),
    ]
    kernels = [CodeObject.parse(code).kernel() for code in _build.build_all(specs, arch)]
    assert [kernel.name for kernel in kernels if kernel.scratch_bytes] == []
