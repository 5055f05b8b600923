"""The whole CK path on a real model's Q, K and V."""

import pytest
import torch
from support import assert_attends, assert_selects, real_qkv, relative_l1
from support.chip import emulate

import sparge_rocm
from sparge_rocm import SpargeConfig, reference


def test_picks_the_references_blocks_and_matches_its_output():
    q, k, v = real_qkv(1024)
    config = SpargeConfig(cdf=0.6, sim_threshold=0.1, predictor="mean", fill=False)
    rule = {"is_causal": True, "config": config}
    with emulate() as gpu:
        pattern = sparge_rocm.predict(q, k, backend="ck", **rule)
        result = sparge_rocm.attn(q, k, v, backend="ck", return_lse=True, **rule)
    assert gpu.findings == []
    assert pattern.density < 0.9
    assert_selects(pattern, q, k, **rule)
    assert_attends(result, q, k, v, is_causal=True, pattern=pattern)


def test_probe_and_fill_under_the_default_rule_stay_on_ck():
    q, k, v = real_qkv(2048)  # shorter rows are nearly all kept whole
    q = q[:, :, -256:]  # and so are the last 128
    masks = {"is_causal": True, "align": "bottom_right"}
    rule = {"config": SpargeConfig(predictor="probe", fill=True, min_tokens=0), **masks}
    with emulate() as gpu:
        pattern = sparge_rocm.predict(q, k, backend="ck", **rule)
        sparge_rocm.warmup(q[:, :, :1], k[:, :, :1], v[:, :, :1], **rule)
        gpu.launches.clear()
        result = sparge_rocm.attn(q, k, v, return_lse=True, **rule)
    families = [launch.kernel.split("_")[1] for launch in gpu.launches]
    assert families == ["groups", "probe", "blockmap", "attention"]
    assert gpu.findings == []
    assert pattern.density < 0.9
    assert_selects(pattern, q, k, **rule)
    assert_attends(result, q, k, v, chosen=pattern, **rule)
    assert relative_l1(result[0], reference.attn(q, k, v, topk=1.0, **masks)[0]) <= 0.05


@pytest.mark.full
@pytest.mark.parametrize(("quant", "bound"), [("int8", 0.02), ("int8_fp8", 0.05)])
def test_8_bits_stay_close_to_16(quant, bound):
    """The last queries, which see the most keys."""
    q, k, v = real_qkv(1024)
    q = q[:, :, -128:]
    masks = {"is_causal": True, "align": "bottom_right", "topk": 1.0}
    with emulate() as gpu:
        out, lse = sparge_rocm.attn(
            q, k, v, config=SpargeConfig(quant=quant), backend="ck", return_lse=True, **masks
        )
    expected, expected_lse = reference.attn(q, k, v, **masks)
    assert gpu.findings == []
    assert relative_l1(out, expected) <= bound
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.2, rtol=0)
