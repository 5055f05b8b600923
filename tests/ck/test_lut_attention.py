"""The forward pass over ranges and under a `mask_mod`: its results, its cost and its choice."""

import dataclasses
import math
import struct

import pytest
import torch
from support import assert_attends, key_padding, random_qkv
from support.chip import ARCH, emulate, emulate_with
from support.gradients import dense_attention
from support.ranges import counts_of, packed_qkv, random_slices
from support.runners import Runner
from torch.nn.attention.flex_attention import create_block_mask

import sparge_rocm
from sparge_rocm import BlockPattern, RangePlan, SpargeConfig, attn, emulator, range_attn
from sparge_rocm._core.device import Chip
from sparge_rocm._patterns.lowering import Tiling
from sparge_rocm.backends.ck.limits import DTYPES
from sparge_rocm.backends.ck.trials.lut_fwd import LutTrial
from sparge_rocm.codegen import _build
from sparge_rocm.codegen._attention import LutSpec, lut_instances
from sparge_rocm.codegen._code_object import CodeObject
from sparge_rocm.emulator._device import Controls

CK = Runner("ck", "emulator")

RANGES = LutSpec("boxes", "bf16", 128, 128, 128)
CAPPED = LutSpec("boxes", "fp16", 128, 128, 128, softcap=True)
SMALL = LutSpec("boxes", "bf16", 64, 64, 64)
SMALL_CAPPED = LutSpec("boxes", "bf16", 64, 64, 64, softcap=True)
FLEX = LutSpec("bitmasks", "bf16", 128, 128, 128)
BOXES = [RANGES, CAPPED, SMALL, SMALL_CAPPED]
BITMASKS = [
    FLEX,
    LutSpec("bitmasks", "fp16", 64, 64, 128),
    LutSpec("bitmasks", "fp16", 64, 128, 64),
    LutSpec("bitmasks", "fp16", 128, 64, 64),
]


def each(specs):
    return pytest.mark.parametrize(
        "spec", specs, indirect=True, ids=lambda spec: spec.name.split("_", 3)[3]
    )


@pytest.fixture
def spec(request, monkeypatch):
    """Plans take its tiles, rather than choose their own."""
    monkeypatch.setattr(Tiling, "best", lambda *given: Tiling.of(*given, request.param.block_m))
    return request.param


def inputs(spec, *lengths, heads=(2, 1)):
    return packed_qkv(CK, *lengths, heads=heads, dim=spec.head_dim, dtype=DTYPES[spec.dtype])


def flex_pattern(mask_mod, q, k, block_size=128):
    shape = (*q.shape[:3], k.shape[2])
    return BlockPattern.from_flex(create_block_mask(mask_mod, *shape, "cpu", block_size))


def assert_ranges_attend(results, q, k, v, slices, **settings):
    counts = counts_of(slices, len(q), len(k))
    heads_first = [x.transpose(0, 1)[None] for x in (q, k, v)]
    (exact, exact_lse), (plain, _) = (
        dense_attention(*(x.to(dtype) for x in heads_first), counts, **settings)
        for dtype in (torch.float64, q.dtype)
    )
    out, lse = (x.transpose(0, 1)[None].double() for x in results)
    torch.testing.assert_close(lse, exact_lse, atol=1e-3, rtol=1e-5)
    allowed = 2 * (plain - exact).abs().max() + torch.finfo(q.dtype).eps * exact.abs().max()
    assert (out - exact).abs().max() <= allowed
    assert not out[:, :, ~counts.any(1)].any()


def run_ranges(spec, q, k, v, slices, **settings):
    plan = RangePlan(*slices, loop="q")
    with emulate() as gpu:
        results = range_attn(q, k, v, plan=plan, backend="ck", return_lse=True, **settings)
    assert gpu.findings == []
    assert [launch.kernel for launch in gpu.launches] == [spec.name]
    return results


def test_the_chosen_instances_have_every_form():
    def forms(specs):
        return {dataclasses.replace(spec, dtype="fp16", head_dim=64) for spec in specs}

    assert forms(BOXES + BITMASKS) == forms(lut_instances())


@pytest.mark.default_cases("d128_m128")
@each(BOXES + BITMASKS)
def test_passes_its_trial_with_no_scratch_and_two_waves_per_simd(spec):
    kernel = CodeObject.parse(_build.build(spec, ARCH)).kernel()
    assert kernel.scratch_bytes == 0
    assert kernel.occupancy() >= 2
    with CK.active():
        assert LutTrial(spec).run(torch.device("cpu")).fault is None


@pytest.mark.full
@each([CAPPED, FLEX])
def test_gfx950_builds_without_scratch(spec):
    assert CodeObject.parse(_build.build(spec, "gfx950")).kernel().scratch_bytes == 0


@pytest.mark.default_cases("0-boxes_bf16_d128")
@each(BOXES)
@pytest.mark.parametrize("seed", range(2))
def test_random_slices_beside_tokens_that_are_not_finite(spec, seed):
    q, k, v = inputs(spec, 300, 420)
    slices = random_slices(290, 400, 9, seed)
    for column, value in zip(slices, ((0, 128), (128, 256), 0), strict=True):
        column.append(value)  # a full tile
    counts, settings = counts_of(slices, 300, 420), {"softcap": 4.0 * spec.softcap}
    spoilt = (
        x.masked_fill(~counts.any(side)[:, None, None], junk)
        for x, side, junk in ((q, 1, math.nan), (k, 0, math.inf), (v, 0, math.nan))
    )
    assert_ranges_attend(run_ranges(spec, *spoilt, slices, **settings), q, k, v, slices, **settings)


@each([CAPPED])
@pytest.mark.parametrize("softcap", [1e-30, 0.01, 6.0, 50.0, 1e6, 1e38])
def test_caps_of_every_size(spec, softcap):
    q, k, v = inputs(spec, 40, 150, heads=(1, 1))
    slices, settings = ([(0, 40)], [(0, 150)], [1]), {"softcap": softcap, "scale": 0.2}
    assert_ranges_attend(run_ranges(spec, q, k, v, slices, **settings), q, k, v, slices, **settings)


@each([CAPPED])
def test_a_large_score_changes_no_bit_of_other_rows(spec):
    """It sends their wave the long way to the cap."""
    q, k, v = inputs(spec, 32, 256, heads=(1, 1))
    slices = [(0, 32)], [(0, 256)], [0]
    before = run_ranges(spec, q, k, v, slices, softcap=30.0)
    q[0] *= 20
    after = run_ranges(spec, q, k, v, slices, softcap=30.0)
    assert all(torch.equal(x[1:], y[1:]) for x, y in zip(before, after, strict=True))


@each([SMALL, SMALL_CAPPED])
def test_a_row_whose_only_score_is_minus_infinity_is_not_empty(spec):
    q, k, v = inputs(spec, 3, 3, heads=(1, 1))
    q[:, :, 0], k[0, :, 0] = 1, -math.inf
    slices = [(0, 1), (1, 2)], [(0, 1), (1, 3)], [0, 0]
    _, lse = run_ranges(spec, q, k, v, slices, softcap=4.0 * spec.softcap)
    assert lse[0].isnan() and lse[1].isfinite() and lse[2] == -math.inf


@pytest.mark.default_cases("d128_m128")
@each(BITMASKS)
def test_a_mask_mod_of_each_head_under_a_window_and_padding(spec):
    q, k, v = random_qkv(
        150, 330, batch=2, heads=(2, 1), dim=spec.head_dim, dtype=DTYPES[spec.dtype]
    )

    def mask_mod(b, h, query, key):
        return (key // 128 == h) | ((query * 7 + key * 13 + b) % 5 == 0) & (query % 9 != h)

    arguments = {
        "pattern": flex_pattern(mask_mod, q, k, (spec.block_m, spec.block_n)),
        "attn_mask": key_padding(k, (0, 300), (40, 330)),
        "window": (None, 250),
    }
    with emulate() as gpu:
        results = attn(q, k, v, backend="ck", return_lse=True, **arguments)
    assert gpu.findings == []
    assert [launch.kernel for launch in gpu.launches] == [spec.name]
    assert_attends(results, q, k, v, **arguments)


@each([SMALL])
def test_long_rows_go_first_even_if_they_list_a_block_many_times(spec):
    q, k, v = inputs(spec, 192, 2048)
    slices = (
        [(0, 64), *[(64, 128)] * 2, (128, 192)],
        [(0, 640), (0, 2048), (0, 256), (0, 64)],
        [0] * 4,
    )
    plan, rows = RangePlan(*slices, loop="q"), []
    with emulate_with(Controls(chip=Chip(1, 1))) as gpu:
        results = range_attn(q, k, v, plan=plan, backend="ck", return_lse=True)
    assert gpu.findings == []
    assert [launch.kernel for launch in gpu.launches] == ["sparge_roworder", spec.name]
    assert_ranges_attend(results, q, k, v, slices)

    def workgroups(kernel, grid):
        return range(2 if kernel == spec.name else grid[0])

    for value in (1.0, 2.0):  # memory that no workgroup writes cannot follow both
        with emulate_with(Controls(chip=Chip(1, 1), workgroups=workgroups)):
            rows.append(range_attn(q, k, v.fill_(value), plan=plan, backend="ck") == value)
    assert (rows[0] & rows[1]).all(2)[::64].tolist() == [[False] * 2, [True] * 2, [False] * 2]


def cycles(function, *operands, **arguments):
    """Of the call's last launch."""
    with emulator.emulate("gfx942", timing=True) as gpu:
        function(*operands, **arguments)
    return gpu.launches[-1].timing.total_cycles


def range_cycles(spec, first_query=0, backend="ck"):
    """A row of 16 x 128 keys. Every tile is masked unless the slice starts at query 0."""
    plan = RangePlan([(first_query, 128)], [(0, 2048)], loop="q")
    operands, softcap = inputs(spec, 128, 2048, heads=(1, 1)), 30.0 * spec.softcap
    return cycles(range_attn, *operands, plan=plan, softcap=softcap, backend=backend)


@each([RANGES])
def test_full_tiles_cost_what_they_cost_in_attn_and_masked_ones_little_more(spec):
    q, k, v = random_qkv(128, 2048, dim=128, dtype=torch.bfloat16)
    whole = BlockPattern.from_mask(torch.ones(1, 1, 1, 16, dtype=torch.bool), 128)
    in_attn = cycles(attn, q, k, v, pattern=whole, window=(None, 2047), backend="ck")
    assert range_cycles(spec) <= 1.01 * in_attn
    assert range_cycles(spec, first_query=1) <= 1.15 * in_attn
    for masked, limit in ((1, 1.02), (16, 1.15)):
        pattern = flex_pattern(
            lambda b, h, query, key, n=masked: (key >= 128 * n) | (key % 128 != query), q, k
        )
        assert cycles(attn, q, k, v, pattern=pattern, backend="ck") <= limit * in_attn


@pytest.mark.full
@each([RANGES, SMALL, SMALL_CAPPED])
def test_fewer_cycles_than_triton(spec):
    assert range_cycles(spec) < 0.8 * range_cycles(spec, backend="triton")


@each([SMALL])
@pytest.mark.parametrize("damaged", [False, True])
def test_auto_checks_an_instance_once_and_falls_back_from_a_bad_one(
    spec, damaged, monkeypatch, notices
):
    def build_damaged(specs, arch, build_all=_build.build_all):
        right, wrong = (struct.pack("<f", x) for x in (math.log2(math.e), 1.43))
        return [code.replace(right, wrong) for code in build_all(specs, arch)]

    if damaged:
        monkeypatch.setattr(_build, "build_all", build_damaged)
    q, k, v = inputs(spec, 70, 90)
    with emulate() as gpu:
        for slices in (([(0, 70)], [(0, 90)], [1]), ([(0, 60)], [(5, 60)], [2])):
            results = range_attn(q, k, v, plan=RangePlan(*slices, loop="q"), return_lse=True)
            assert_ranges_attend(results, q, k, v, slices)
    serving = "block_fwd" if damaged else spec.name
    attending = [launch.kernel for launch in gpu.launches if "fwd" in launch.kernel]
    assert attending == [spec.name, serving, serving]
    assert ["disagree with" in record.message for record in notices.records] == [True] * damaged


@pytest.mark.parametrize("setting", [{"quant": "int8"}, {"pv_skip": "warp"}], ids=str)
def test_approximations_under_a_mask_mod_are_left_to_triton(setting):
    q, k, v = random_qkv(130)
    pattern = flex_pattern(lambda b, h, query, key: query >= key, q, k)
    arguments = {"pattern": pattern, "config": SpargeConfig(pv_threshold=5.0, **setting)}
    ((name, value),) = setting.items()
    with emulate():
        assert sparge_rocm.backend_for(q, k, v, **arguments) == "triton"
        with pytest.raises(NotImplementedError, match=f"{name}='{value}'; use {name}='none'"):
            attn(q, k, v, backend="ck", **arguments)
