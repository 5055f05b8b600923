"""The attention kernels' machine code against the reference."""

import dataclasses
import itertools
import math

import pytest
import torch
from support import assert_attends, random_pattern, random_qkv, real_qkv, relative_l1
from support.chip import ARCH, emulate, emulate_with, multiply_adds

from sparge_rocm import BlockPattern, SpargeConfig, attn, reference
from sparge_rocm.cli._row_timing import attend_as
from sparge_rocm.codegen._attention import AttentionSpec, instances
from sparge_rocm.codegen._build import build
from sparge_rocm.codegen._code_object import CodeObject
from sparge_rocm.emulator._device import Controls

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
MAX_RELATIVE_L1 = {"int8": 0.035, "int8_fp8": 0.05}

COVERING = [
    AttentionSpec("vsa", "fp16", 128, 128, False, "none", "none"),
    AttentionSpec("jenga", "bf16", 64, 64, False, "warp", "none"),
    AttentionSpec("vsa", "bf16", 128, 64, False, "block", "none"),
    AttentionSpec("jenga", "fp16", 64, 128, True, "block", "none"),
    AttentionSpec("vsa", "fp16", 64, 128, True, "none", "int8"),
    AttentionSpec("jenga", "bf16", 128, 128, True, "warp", "int8"),
    AttentionSpec("jenga", "fp16", 128, 64, True, "block", "int8"),
    AttentionSpec("jenga", "bf16", 128, 64, True, "none", "int8_fp8"),
    AttentionSpec("vsa", "fp16", 64, 128, True, "warp", "int8_fp8"),
    AttentionSpec("vsa", "bf16", 64, 64, True, "block", "int8_fp8"),
    AttentionSpec("vsa", "bf16", 128, 256, False, "none", "none", mfma16=True),
    AttentionSpec("jenga", "fp16", 64, 256, True, "block", "int8"),
    AttentionSpec("jenga", "fp16", 128, 64, True, "warp", "none", mfma16=True),
    AttentionSpec("vsa", "fp16", 192, 128, False, "none", "none"),
]
FILLING = [
    AttentionSpec("jenga", "bf16", 128, 128, True, "block", "none", fill=True, mfma16=True),
    AttentionSpec("vsa", "bf16", 128, 128, True, "none", "none", fill=True),
    AttentionSpec("vsa", "bf16", 128, 256, True, "warp", "int8_fp8", fill=True),
    AttentionSpec("vsa", "fp16", 64, 64, True, "none", "none", fill=True),
    AttentionSpec("vsa", "fp16", 64, 128, True, "warp", "none", fill=True),
    AttentionSpec("vsa", "fp16", 64, 128, True, "none", "int8", fill=True),
    AttentionSpec("vsa", "fp16", 64, 128, True, "none", "int8_fp8", fill=True),
    AttentionSpec("vsa", "bf16", 192, 128, True, "none", "none", fill=True),
]
PLAIN = COVERING[0]
MASKED = AttentionSpec(head_dim=64, masked=True)
JENGA = COVERING[3]
BY_DEFAULT = {PLAIN, MASKED, JENGA, COVERING[2], COVERING[4], COVERING[8], FILLING[1], FILLING[6]}


def each(specs):
    cases = [pytest.param(x, marks=() if x in BY_DEFAULT else pytest.mark.full) for x in specs]
    return pytest.mark.parametrize("spec", cases, ids=lambda spec: spec.name.split("_", 2)[2])


def config_of(spec, **fields):
    names = ("block_m", "block_n", "pipeline", "pv_skip", "quant", "fill")
    return SpargeConfig(**{name: getattr(spec, name) for name in names}, **fields)


def inputs(spec, *lengths, **options):
    q, k, v = random_qkv(*lengths, dim=spec.head_dim, dtype=DTYPES[spec.dtype], **options)
    return q, k, v[..., :128]


def pattern_of(spec, kept):
    kept = torch.as_tensor(kept, dtype=torch.bool)
    return BlockPattern.from_mask(kept[(None,) * (4 - kept.ndim)], (spec.block_m, spec.block_n))


def check(spec, q, k, v, **arguments):
    """Run the instance and compare it with the reference. Returns its launch."""
    arguments.setdefault("config", config_of(spec))
    with emulate() as gpu:
        out, lse = attend_as(spec, q, k, v, backend="ck", return_lse=True, **arguments)
    assert gpu.findings == []
    if spec.quant == "none":
        assert_attends((out, lse), q, k, v, **arguments)
    else:
        expected, expected_lse = reference.attn(q, k, v, **arguments)
        assert relative_l1(out, expected) <= MAX_RELATIVE_L1[spec.quant]
        torch.testing.assert_close(lse.double(), expected_lse, atol=0.1, rtol=0)
        assert not out[expected_lse.isinf()].any()
    (launch,) = (launch for launch in gpu.launches if launch.kernel == spec.name)
    return launch


@each(COVERING + FILLING)
def test_no_scratch_and_two_waves_per_simd(spec):
    kernel = CodeObject.parse(build(spec, ARCH)).kernel()
    assert kernel.scratch_bytes == 0
    assert kernel.occupancy() >= 2


@pytest.mark.full
@each(FILLING[:3])
def test_gfx950_builds_without_scratch(spec):
    assert CodeObject.parse(build(spec, "gfx950")).kernel().scratch_bytes == 0


def test_the_covering_set_has_every_pair_of_choices():
    def pairs(specs):
        fields = (dataclasses.asdict(spec).items() for spec in specs)
        return {pair for items in fields for pair in itertools.combinations(items, 2)}

    assert pairs(instances()) - pairs(COVERING + FILLING) == set()


@each([*COVERING, MASKED])
def test_ragged_lengths_with_empty_and_full_rows(spec):
    q, k, v = inputs(spec, 2 * spec.block_m + 37, 3 * 128 + 45, heads=(2, 1))
    kept = [
        [[1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]],
        [[0, 0, 0, 1], [0, 1, 0, 0], [1, 1, 1, 1]],
    ]
    kept = torch.tensor(kept).repeat_interleave(128 // spec.block_n, -1)
    kept, masks = kept[..., : -(-k.shape[2] // spec.block_n)], {}
    if spec.masked:
        real = torch.ones(k.shape[2], dtype=torch.bool)
        real[[3, 64, 126]] = real[390:400] = False
        k[:, :, ~real] = v[:, :, ~real] = math.nan
        masks = {"attn_mask": real[None, None, None], "window": (300, 70), "align": "bottom_right"}
    check(spec, q, k, v, pattern=pattern_of(spec, kept), **masks)


@each(FILLING)
def test_fill_over_two_pooled_tiles_with_a_ragged_end(spec):
    q, k, v = inputs(spec, spec.block_m + 37, 4096 + 3 * 128 + 45, heads=(2, 1))
    real = torch.ones(k.shape[2], dtype=torch.bool)
    real[[3, 64, 4100]] = real[390:500] = False
    k[:, :, ~real] = v[:, :, ~real] = math.nan
    config = config_of(spec, topk=0.0, predictor="probe")
    check(spec, q, k, v, attn_mask=real[None, None, None], window=(0, None), config=config)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 1), (1, 257), (33, 31), (65, 128), (63, 97)])
def test_short_lengths_with_half_size_stages(seq_q, seq_k):
    spec = COVERING[2]
    q, k, v = inputs(spec, seq_q, seq_k)
    check(spec, q, k, v, pattern=random_pattern(q, k, 1.0, (spec.block_m, 128)))


def test_jenga_scans_a_long_row_for_both_kinds_of_tile():
    blocks = 330  # 42,240 tokens
    q, k, v = inputs(JENGA, 20, blocks * 128 - 9)
    kept = torch.zeros(1, blocks)
    kept[0, [0, 63, 64, 70, 256, 300, 329]] = 1
    real = torch.ones(1, 1, 1, k.shape[2], dtype=torch.bool)
    real[..., [70 * 128 + 5, 256 * 128]] = False
    check(JENGA, q, k, v, attn_mask=real, pattern=pattern_of(JENGA, kept))


def test_one_key_expanded_to_many():
    q, k, v = inputs(PLAIN, 20, 140)
    check(PLAIN, q, k[:, :, :1].expand_as(k), v, pattern=pattern_of(PLAIN, [1, 1]))


def test_offsets_past_four_gigabytes(tmp_path):
    tokens, stride = 270, 2**23 - 2  # the largest stride allowed
    # A sparse file, so that only the pages in use need memory.
    storage = torch.from_file(str(tmp_path / "qkv"), True, tokens * stride, dtype=torch.float16)
    q, k, v = (
        storage.as_strided(x.shape, (0, 0, stride, 1), 128 * i).copy_(x)
        for i, x in enumerate(inputs(PLAIN, tokens))
    )
    check(PLAIN, q, k, v, pattern=pattern_of(PLAIN, [[0, 0, 1], [0, 0, 0], [0, 1, 1]]))


@each([PLAIN, COVERING[2]])
def test_weights_are_rounded_to_nearest(spec):
    """Truncated weights would add up to less than the sum that divides them."""
    q, k, v = inputs(spec, 64, 512)
    value = 2 - torch.finfo(q.dtype).eps  # where the output's own rounding hides least
    with emulate():
        out = attn(q, k.mul_(0.2), v.fill_(value), topk=1.0, config=config_of(spec), backend="ck")
    assert (out == value).all()


@each([COVERING[1], JENGA])
def test_scores_that_are_all_nan_are_not_skipped(spec):
    q, k, v = inputs(spec, 32, 128)
    with emulate():
        out = attn(q.fill_(math.nan), k, v, topk=1.0, config=config_of(spec), backend="ck")
    assert out.isnan().all()


@pytest.mark.parametrize("fields", [{"head_dim": 96}, {"quant": "int8"}, {"fill": True}], ids=str)
def test_an_instance_that_does_not_exist_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        AttentionSpec(**fields)


def faint_tiles(spec, faint):
    """Inputs where tile j is about 3 log2 units down for the 32 rows of group g if faint[g][j]."""
    faint = torch.tensor(faint, dtype=torch.float32)
    groups, blocks = faint.shape
    q, k, v = inputs(spec, 32 * groups - 5, spec.block_n * blocks)
    q, k = q.mul_(0.15), k.mul_(0.15)
    size = math.sqrt(3 * math.log(2) * math.sqrt(spec.head_dim))
    q[..., :blocks] = -size * faint.repeat_interleave(32, 0)[:-5]
    k[..., :blocks] = size * torch.eye(blocks).repeat_interleave(spec.block_n, 0)
    return q, k, v


@each([spec for spec in COVERING if spec.pv_skip != "none"])
def test_a_wave_that_skips_keeps_only_its_barriers(spec):
    waves = spec.block_m // 32
    # Tile 1 is faint to all. Tile 2 is faint to the last wave, whose last rows are past the end.
    # Tile 3 is faint to all but one row.
    q, k, v = faint_tiles(spec, [[0, 1, 0, 1]] * (waves - 1) + [[0, 1, 1, 1]])
    q[:, :, 7, 3] = 0
    arguments = {"pattern": pattern_of(spec, [1, 1, 1, 1])}
    if spec.masked:
        arguments["window"] = (None, 4 * spec.block_n - 2)
    skipping, steady = (
        check(spec, q, k, v, config=config_of(spec, pv_threshold=x), **arguments).instructions
        for x in (1.0, 20.0)
    )

    skips = waves + (1 + (waves - 1) if spec.pv_skip == "warp" else 0)
    saved = steady - skipping
    exponentials = sum(count for mnemonic, count in saved.items() if mnemonic.startswith("v_exp"))
    assert multiply_adds(saved) == skips * 32 * spec.block_n * spec.head_dim
    # At most half of a lane's weights are computed before the vote.
    assert exponentials >= skips * spec.block_n // 4
    assert skipping["s_barrier"] == steady["s_barrier"]


def test_each_head_has_its_own_threshold_or_the_plain_instance():
    spec = dataclasses.replace(PLAIN, pv_skip="warp")
    q, k, v = faint_tiles(spec, [[0, 1]] * 2)
    config = config_of(spec, pv_threshold=[1e30, 20.0, 1e30, 1.0, 1e30])
    q, k, v = (x.expand(2, heads, -1, -1) for x, heads in ((q, 5), (k, 1), (v, 1)))
    launch = check(spec, q, k, v, config=config, pattern=pattern_of(spec, [1, 1]))
    assert launch.grid == (2 * 2, 1, 1)


def test_a_head_stays_on_one_chiplet_and_the_rest_are_shared():
    q, k, v = inputs(MASKED, 130, 8, batch=3, heads=(6, 3))  # 2 heads a chiplet, and 2 over
    arguments = {"is_causal": True, "pattern": pattern_of(MASKED, [[1], [1]])}
    check(MASKED, q, k, v, **arguments)

    chiplet, outputs = 3, []
    for value in (1.0, 2.0):  # memory that no workgroup writes cannot follow both

        def workgroups(kernel, grid):
            return range(chiplet, grid[0], 8) if kernel == MASKED.name else range(math.prod(grid))

        with emulate_with(Controls(workgroups=workgroups)):
            outputs.append(attn(q, k, v.fill_(value), backend="ck", **arguments) == value)
    written = (outputs[0] & outputs[1]).all(3).flatten(0, 1)[:, ::128]
    assert written.nonzero().tolist() == [[6, 0], [6, 1], [7, 0], [7, 1], [17, 0]]


@pytest.mark.parametrize(("spec", "limit"), [(COVERING[4], 0.02), (COVERING[8], 0.05)])
def test_8_bit_error_on_real_activations(spec, limit):
    q, k, v = real_qkv(1024)
    q = q[:, ::3]
    with emulate() as gpu:
        out = attn(q, k, v, is_causal=True, topk=1.0, config=config_of(spec), backend="ck")
    assert gpu.findings == []
    assert relative_l1(out, reference.attn(q, k, v, is_causal=True, topk=1.0)[0]) <= limit
