"""PV-skip and the 8-bit modes, on every back end."""

import pytest
import torch
from support import key_padding, random_pattern, real_qkv, relative_l1

from sparge_rocm import SpargeConfig, reference

BOUNDS = {"int8": 0.035, "int8_fp8": 0.05}


def with_weak_tiles(runner):
    """Blocks 1 and 2 score 11 log2 units low, but their values are large enough to show.

    Block 2 is strong for queries 40..49, so only some groups of rows may skip it.
    """
    q, k, v = (x.clamp(-1, 1) * 0.3 for x in runner.qkv(200, 600, heads=(2, 1)))
    q[..., :2], k[..., :2] = 0, 0
    q[..., 0], q[:, :, 40:50, 1] = 8, 8
    k[:, :, 128:384, 0], k[:, :, 256:384, 1] = -8, 8
    v[:, :, 128:384] += 500
    return q, k, v


@pytest.mark.default_cases(r"warp|triton")
@pytest.mark.parametrize("mode", ["warp", "block"])
def test_pv_skip_drops_the_tiles_that_the_reference_drops(runner, mode):
    q, k, v = with_weak_tiles(runner)
    masks = {"is_causal": True, "align": "bottom_right", "pattern": random_pattern(q, k, 1.0)}
    config = SpargeConfig(pv_skip=mode, pv_threshold=[6.0, 1e30])
    out, _ = runner.check(q, k, v, config=config, **masks)
    exact, _ = reference.attn(q, k, v, **masks)
    assert relative_l1(out[:, 0, 128:], exact[:, 0, 128:]) > 0.5
    assert relative_l1(out[:, 1], exact[:, 1]) < 1e-3


@pytest.mark.default_cases("int8_fp8")
@pytest.mark.parametrize("quant", BOUNDS)
def test_eight_bits_on_real_activations(runner, quant):
    q, k, v = real_qkv(8192 if runner.device == "cuda" else 1024, device=runner.device)
    if runner.place == "emulator":
        q, k, v = q[:, :3], k[:, :1], v[:, :1]
    options = {"is_causal": True, "config": SpargeConfig(topk=0.3, quant=quant)}
    out, lse = runner.attn(q, k, v, **options)
    expected, expected_lse = reference.attn(q, k, v, **options)
    assert 1e-3 < relative_l1(out, expected) <= BOUNDS[quant]
    assert (lse - expected_lse).abs().mean() < 0.05


@pytest.mark.parametrize("quant", BOUNDS)
def test_eight_bits_with_zeros_padding_and_ragged_lengths(runner, quant):
    q, k, v = runner.qkv(200, 300, batch=2, heads=(2, 2))
    q[:, :, :128], k[:, 1], v[..., 5] = 0, 2.5, 0
    mask = key_padding(k, (0, 210), (0, 0))
    k, v = (x.masked_fill(~mask.mT, 1e4) for x in (k, v))
    options = {"attn_mask": mask, "config": SpargeConfig(topk=1, quant=quant)}
    out, lse = runner.attn(q, k, v, **options)
    expected, expected_lse = reference.attn(q, k, v, **options)
    assert relative_l1(out, expected) <= BOUNDS[quant]
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.1, rtol=0)
    assert not out[..., 5].any()
    assert not out[1].any()


def test_eight_bits_mask_tiny_scores(runner):
    q, k, v = runner.qkv(200)
    options = {"is_causal": True, "config": SpargeConfig(topk=1, quant="int8")}
    out, _ = runner.attn(q * 1e-4, k * 1e-3, v, **options)
    assert relative_l1(out, reference.attn(q * 1e-4, k * 1e-3, v, **options)[0]) < 1e-3
