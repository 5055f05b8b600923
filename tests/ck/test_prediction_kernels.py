"""The prediction kernels' machine code against the reference."""

import dataclasses
from unittest import mock

import pytest
import torch
from support import assert_selects, key_padding, random_pattern, random_qkv
from support.chip import ARCH, emulate, emulate_with

import sparge_rocm
from sparge_rocm import SpargeConfig, reference
from sparge_rocm._ops.block import forward_problem
from sparge_rocm._validate import parse
from sparge_rocm.backends.ck import launch
from sparge_rocm.emulator._device import Controls

MEAN = {"predictor": "mean", "fill": False}
UNFORCED = {"attention_sink": False, "keep_diagonal": False, **MEAN}


def predict(q, k, **arguments):
    with emulate() as gpu:
        pattern = sparge_rocm.predict(q, k, backend="ck", **arguments)
    assert gpu.launches
    assert gpu.findings == []
    return pattern


def buffers_after(q, k, v, **arguments):
    """The workspace after the stages that precede attention."""
    problem = forward_problem(parse(q, k, v, backend="ck", **arguments).problem)
    with mock.patch.object(launch, "_head_groups", lambda *arguments: []):
        launches = launch.Launches(problem)
    workspace = torch.full([launches.workspace_bytes], 255, dtype=torch.uint8)
    with emulate() as gpu:
        launches.run(
            problem, (torch.empty(q.shape, dtype=q.dtype), torch.empty(q.shape[:3])), workspace
        )
    assert gpu.findings == []
    return launches.buffers(problem, workspace)


MASKS = {
    "none": {},
    "causal": {"is_causal": True},
    "bottom right": {"is_causal": True, "align": "bottom_right"},
    "window": {"window": (300, 140), "align": "bottom_right"},
}
CONFIGS = {
    "topk": SpargeConfig(topk=0.4, **UNFORCED),
    "cdf": SpargeConfig(cdf=0.7, block_m=64, **UNFORCED),
    "per head": SpargeConfig(cdf=(0.0, 0.5, 0.9, 1.0), sim_threshold=(0.2, -1.0, 0.1, 0.3), **MEAN),
    "unsmoothed": SpargeConfig(topk=0.3, sim_threshold=0.15, smooth_k=False, block_m=64, **MEAN),
    "spans": SpargeConfig(topk=0.0, dense_tokens=[(127, 129), (-3, None), (500, 400)], **MEAN),
}
CONFIGS["probe"] = dataclasses.replace(CONFIGS["per head"], predictor="probe", block_m=64)
TALL = {"block_m": 256, "block_n": 64}
CONFIGS |= {
    f"tall {name}": dataclasses.replace(CONFIGS[name], **TALL)
    for name in ("per head", "spans", "probe")
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("mask", MASKS)
def test_selects_the_references_blocks(mask, config):
    dtype, dim = (torch.bfloat16, 128) if mask in ("none", "window") else (torch.float16, 64)
    q, k, _ = random_qkv(650, 1111, batch=2, heads=(4, 2), dim=dim, dtype=dtype)
    arguments = {"config": CONFIGS[config], **MASKS[mask]}
    assert_selects(predict(q, k, **arguments), q, k, **arguments)


@pytest.mark.parametrize("config", ["topk", "per head", "probe", "tall per head", "tall probe"])
def test_padded_keys_affect_nothing(config):
    q, k, _ = random_qkv(520, 900, batch=3, heads=(4, 2))
    mask = key_padding(k, (0, 900), (250, 700), (0, 0))
    mask[0, ..., 130:383] = False
    k.masked_fill_(~mask.mT, torch.nan)
    arguments = {"attn_mask": mask, "window": (70, 260), "config": CONFIGS[config]}
    pattern = predict(q, k, **arguments)
    assert_selects(pattern, q, k, **arguments)
    assert not pattern.to_mask()[2].any()


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 1), (1, 513), (129, 63), (700, 129)])
@pytest.mark.parametrize("config", ["per head", "tall probe"])
def test_short_and_ragged_lengths(seq_q, seq_k, config):
    q, k, _ = random_qkv(seq_q, seq_k, heads=(4, 1))
    arguments = {"config": CONFIGS[config], **MASKS["bottom right"]}
    assert_selects(predict(q, k, **arguments), q, k, **arguments)


@pytest.mark.parametrize(("rule", "kept"), [({"topk": 0.5}, 35), ({"cdf": 0.95}, 67)])
def test_ties_go_to_the_lower_index(rule, kept):
    q = random_qkv(10)[0]
    k = torch.full((1, 1, 69 * 128 + 77, 64), 0.3, dtype=torch.float16)
    row = predict(q, k, config=SpargeConfig(**rule, **UNFORCED)).to_mask()[0, 0, 0]
    assert row.tolist() == [True] * kept + [False] * (70 - kept)


def test_constant_keys_smooth_to_zeros_which_are_not_similar():
    q = torch.ones(1, 1, 128, 64, dtype=torch.float16)
    k = random_qkv(1)[1].expand(1, 1, 21 * 128 + 3, 64)
    config = SpargeConfig(topk=0.1, sim_threshold=0.0, **UNFORCED)
    assert predict(q, k, config=config).to_mask().all()


def test_scores_that_underflow_still_rank_and_a_nan_keeps_its_row_whole():
    q, k, _ = random_qkv(128, 1280, heads=(2, 2))
    k[0, 1, 300] = torch.nan
    arguments = {"scale": 1e4, "config": SpargeConfig(topk=0.5, **UNFORCED)}
    kept = predict(q, k, **arguments).to_mask()
    assert torch.equal(kept[:, :1], reference.predict(q[:, :1], k[:, :1], **arguments).to_mask())
    assert kept[0, 0].sum() == 5 and kept[0, 1].all()


@pytest.mark.parametrize("predictor", ["mean", "probe"])
def test_offsets_past_32_bits(predictor):
    """Only the touched pages of the buffer are ever backed by memory."""
    q, k, _ = random_qkv(130, 1100)
    far = torch.empty_strided(k.shape, (0, 0, 2**21, 1), dtype=k.dtype).copy_(k)
    config = dataclasses.replace(CONFIGS["topk"], predictor=predictor)
    assert_selects(predict(q, far, config=config), q, k, config=config)


@pytest.mark.parametrize("rule", [{"topk": 0.37}, {"cdf": 0.9}])
def test_selects_in_a_row_of_over_a_million_keys(rule):
    """The blocks' means are written directly, as pooling that many keys would take minutes."""
    blocks = 8192 + 77
    generator = torch.Generator().manual_seed(0)
    q, means = (torch.randn(1, 1, n, 64, generator=generator).half() for n in (1, blocks))
    k = means[:, :, :1].expand(1, 1, blocks * 128, 64)
    problem = parse(q, k, None, backend="ck", config=SpargeConfig(**rule, **UNFORCED)).problem
    launches, kept = launch.Launches(problem), torch.zeros(1, 1, 1, blocks, dtype=torch.bool)
    workspace = torch.empty(launches.workspace_bytes, dtype=torch.uint8)
    launches.buffers(problem, workspace)["pooled_k"].view(torch.float32).copy_(means.flatten())
    controls = Controls(workgroups=lambda kernel, grid: [0] if "blockmap" in kernel else [])
    with emulate_with(controls) as gpu:
        launches.run(problem, [kept], workspace)

    ranked, order = (means.double() @ q.double().mT / 8).flatten().sort(descending=True)
    count = int(0.37 * blocks) if "topk" in rule else (ranked.softmax(0).cumsum(0) < 0.9).sum() + 1
    assert gpu.findings == []
    assert kept.flatten().nonzero().flatten().tolist() == sorted(order[:count].tolist())


@pytest.mark.parametrize("given", [False, True])
def test_lists_hold_full_tiles_and_then_masked_ones(given):
    q, k, v = random_qkv(200, 70 * 128 + 5, heads=(2, 1))
    mask = key_padding(k, (0, k.shape[2]))
    mask[..., 1000:1300] = mask[..., 8400] = False
    arguments = {"attn_mask": mask, "window": (8300, 0), "align": "bottom_right"}
    arguments |= (
        {"pattern": random_pattern(q, k, 0.8)}
        if given
        else {"config": SpargeConfig(topk=0.8, **MEAN)}
    )
    buffers = buffers_after(q, k, v, **arguments)

    offsets = torch.arange(k.shape[2]) - torch.arange(k.shape[2] - 200, k.shape[2])[:, None]
    seen = torch.nn.functional.pad((offsets >= -8300) & (offsets <= 0) & mask[0, 0], (0, 123))
    full = torch.stack([rows.all(0).view(71, 128).all(1) for rows in seen.split(128)])
    kinds = reference.predict(q, k, **arguments).to_mask() * (2 - full.int())
    assert torch.equal(buffers["map"].view(kinds.shape), kinds)
    tiles, counts = (buffers[name].view(torch.int32).view(4, -1) for name in ("indices", "counts"))
    for row, listed, count in zip(kinds.view(4, -1), tiles, counts, strict=True):
        whole, masked = ((row == kind).nonzero().flatten().tolist() for kind in (1, 2))
        assert masked[0] < whole[-1]
        assert count[:2].tolist() == [len(whole), len(whole + masked)]
        assert listed[: count[1]].tolist() == whole + masked


@pytest.mark.default_cases("dtype0")
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 64), (torch.bfloat16, 128)])
@pytest.mark.parametrize(("block_m", "block_n"), [(128, 128), (256, 64)])
def test_8_bit_operands(dtype, dim, block_m, block_n):
    q, k, v = random_qkv(150, 390, heads=(2, 1), dim=dim, dtype=dtype)
    mask = key_padding(k, (0, 390))
    mask[..., 100:256] = False
    k += 3
    q[:, :, 7], v[..., 5] = 0, 0
    real = mask.flatten()
    k[:, :, ~real], v[:, :, ~real] = torch.nan, 1e4
    config = SpargeConfig(topk=0.5, quant="int8_fp8", block_m=block_m, block_n=block_n, **MEAN)
    buffers = buffers_after(q, k, v, attn_mask=mask, config=config)

    q8, k8 = (buffers[name].view(torch.int8).view(-1, dim).double() for name in ("q8", "k8"))
    q_scale, k_scale, v_scale, row_bias = (
        buffers[name].view(torch.float32).double()
        for name in ("q_scale", "k_scale", "v_scale", "row_bias")
    )
    assert (q_scale[7], k_scale[128 // block_n], v_scale[5]) == (0, 0, 0)
    assert not k8[~real].any()
    assert q8[q_scale > 0].abs().amax(1).eq(127).all()
    assert [x.abs().max() for x in k8.split(block_n)] == [
        127 * x.any() for x in real.split(block_n)
    ]

    queries, keys = q.double().flatten(0, 2), k[0, 0, real].double()
    torch.testing.assert_close(row_bias, queries @ keys.mean(0), atol=1e-3, rtol=1e-5)
    exact = queries @ (keys - keys.mean(0)).T
    scores = (q_scale[:, None] * q8) @ (k_scale.repeat_interleave(block_n)[:390] * k8.T)[:, real]
    assert (scores - exact).norm() < 0.015 * exact.norm()

    values = torch.nn.functional.pad(v[0, 0].double() * real[:, None], (0, 0, 0, -390 % block_n))
    fp8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}[ARCH]
    torch.testing.assert_close(v_scale, values.abs().amax(0) / 240, atol=0, rtol=1e-6)
    v8 = buffers["v8"].view(fp8).view(-1, dim, block_n).double().mT.flatten(0, 1)
    half_step = torch.maximum(values.abs() / 16, v_scale * torch.finfo(fp8).tiny / 16)
    assert ((v8 * v_scale - values).abs() <= 1.001 * half_step).all()
