"""`attn` on CK with 192 channels in Q and K, and 128 in V."""

import pytest
import torch
from support import assert_attends, assert_selects, key_padding, random_qkv
from support.chip import emulate
from support.gradients import assert_differentiates

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm._api.attn import used_pattern


def wide_qkv(*lengths, **options):
    q, k, v = random_qkv(*lengths, dim=192, dtype=torch.bfloat16, **options)
    return q, k, v[..., :128]


@pytest.mark.default_cases("probe")
@pytest.mark.parametrize(
    "config",
    [
        SpargeConfig(topk=0.3),
        SpargeConfig(cdf=0.6, predictor="mean", sim_threshold=0.2),
        SpargeConfig(fidelity=0.3, regroup=True),
    ],
    ids=["probe", "mean", "regrouped"],
)
def test_auto_predicts_and_attends_on_ck(config):
    q, k, v = wide_qkv(200, 1100, heads=(2, 1))
    arguments = {"config": config, "attn_mask": key_padding(k, (70, 1100))}
    with emulate() as gpu:
        assert sparge_rocm.backend_for(q, k, v, **arguments) == "ck"
        result = sparge_rocm.attn(q, k, v, return_lse=True, **arguments)
        pattern = used_pattern(q, k, v, backend="ck", **arguments)
    assert gpu.findings == []
    assert pattern.density < 1
    assert_selects(pattern, q, k, **arguments)
    assert_attends(result, q, k, v, chosen=pattern, **arguments)


@pytest.mark.full
def test_training_runs_forward_on_ck_and_backward_elsewhere():
    q, k, v = wide_qkv(130, 200)
    kept = torch.tensor([[True, False], [True, True]])
    counts = kept.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :200]
    counts &= torch.ones_like(counts).tril()
    pattern = BlockPattern.from_mask(kept[None, None])

    def attend(*operands):
        return sparge_rocm.attn(
            *operands, is_causal=True, pattern=pattern, backend="ck", return_lse=True
        )

    with emulate() as gpu:
        assert_differentiates(attend, q, k, v, counts)
    on_ck = {x.kernel.split("_")[1] for x in gpu.launches if x.kernel.startswith("sparge_")}
    assert on_ck == {"keybits", "blockmap", "attention"}
    assert gpu.findings == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": wide_qkv(3)[1]}, "v has head size 192; with q's 192, it must be 128"),
        ({"config": SpargeConfig(quant="int8")}, "quant is 'int8'; use 'none'"),
        ({"config": SpargeConfig(pv_skip="warp", pv_threshold=5.0)}, "pv_skip is 'warp'"),
        ({"config": SpargeConfig(pipeline="jenga")}, "pipeline is 'jenga'; use 'vsa'"),
        ({"config": SpargeConfig(block_m=64)}, r"is \(64, 128\); use \(128, 128\)"),
    ],
)
def test_refusals_name_the_cause(change, message):
    arguments = dict(zip("qkv", wide_qkv(3), strict=True)) | change
    with emulate(), pytest.raises(NotImplementedError, match=message):
        sparge_rocm.workspace_size(**arguments, topk=0.5, backend="ck")
