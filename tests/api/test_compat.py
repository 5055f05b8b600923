"""SpargeAttn's interface: what is kept, and what is corrected."""

import argparse
import inspect

import pytest
import torch
from support import assert_attends, key_padding, random_pattern, random_qkv, relative_l1
from torch.nn.functional import scaled_dot_product_attention as sdpa

from sparge_rocm import SpargeConfig, attn, compat, reference
from sparge_rocm.compat import (
    SparseAttentionMeansim,
    block_sparse_sage2_attn_cuda,
    extract_sparse_attention_state_dict,
    load_sparse_attention_state_dict,
    spas_sage2_attn_meansim_cuda,
    spas_sage2_attn_meansim_topk_cuda,
)

Q, K, V = random_qkv(600, heads=(2, 1), dim=32, dtype=torch.float32)
FP32 = {"output_dtype": torch.float32}
SPARGE = {"predictor": "mean", "fill": False, "attention_sink": False, "keep_diagonal": False}
LEADING = "attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, smooth_k=True"
TRAILING = (
    "pvthreshd=50, attention_sink=False, tensor_layout='HND', output_dtype=torch.float16, "
    "return_sparsity=False"
)
BY_MASS = f"q, k, v, {LEADING}, simthreshd1=0.6, cdfthreshd=0.98, {TRAILING}"
BY_SHARE = f"q, k, v, {LEADING}, simthreshd1=-0.1, cdfthreshd=None, topk=0.5, {TRAILING}"
SIGNATURES = {
    "spas_sage_attn_meansim_cuda": BY_MASS,
    "spas_sage2_attn_meansim_cuda": BY_MASS,
    "spas_sage_attn_meansim_topk_cuda": BY_SHARE,
    "spas_sage2_attn_meansim_topk_cuda": BY_SHARE,
    "block_sparse_sage2_attn_cuda": (
        f"q, k, v, mask_id=None, dropout_p=0.0, scale=None, smooth_k=True, {TRAILING}"
    ),
    "SparseAttentionMeansim": (
        "sim_rule='l1', l1=0.07, pv_l1=0.08, cos_sim=0.98, rmse=0.07, rearrange_kwargs={}, "
        "tune_pv=True"
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_and_defaults_are_sparge_attns(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    assert ", ".join(str(x.replace(annotation=x.empty)) for x in parameters) == SIGNATURES[name]


@pytest.mark.parametrize(
    ("function", "theirs", "ours"),
    [
        (spas_sage2_attn_meansim_topk_cuda, {}, {"topk": 0.5}),
        (
            spas_sage2_attn_meansim_topk_cuda,
            {"topk": torch.tensor([0.2, 0.7]), "attention_sink": True, "simthreshd1": -7},
            {"topk": [0.2, 0.7], "attention_sink": True},
        ),
        (spas_sage2_attn_meansim_topk_cuda, {"topk": None, "cdfthreshd": 0.5}, {"cdf": 0.5}),
        (spas_sage2_attn_meansim_cuda, {}, {"cdf": 0.98, "sim_threshold": 0.6}),
        (
            spas_sage2_attn_meansim_cuda,
            {"simthreshd1": 0.15, "cdfthreshd": 0.4, "smooth_k": False},
            {"sim_threshold": 0.15, "cdf": 0.4, "smooth_k": False},
        ),
        (
            spas_sage2_attn_meansim_cuda,
            {"pvthreshd": 0},
            {"cdf": 1, "pv_skip": "block", "pv_threshold": 0},
        ),
    ],
)
def test_thresholds_select_as_the_reference_does(function, theirs, ours):
    options = {"config": SpargeConfig(**SPARGE | ours), "scale": 0.4}
    out, sparsity = function(Q, K, V, scale=0.4, return_sparsity=True, **theirs, **FP32)
    assert relative_l1(out, reference.attn(Q, K, V, **options)[0]) < 1e-5
    assert sparsity == 1 - reference.predict(Q, K, **options).density
    assert torch.equal(out, function(Q, K, V, scale=0.4, **theirs, **FP32))


def test_a_causal_call_hides_the_future_and_counts_visible_blocks():
    options = {"is_causal": True, "return_sparsity": True, **FP32}
    out, sparsity = spas_sage2_attn_meansim_topk_cuda(Q, K, V, topk=1.0, **options)
    torch.testing.assert_close(out, sdpa(Q, K, V, is_causal=True, enable_gqa=True))
    assert sparsity == 0


def test_masks_and_dropout_are_honoured():
    padding, bias = key_padding(K, (0, 350)), torch.linspace(-3, 3, 600).expand(600, -1)
    for mask, topk in ((padding, 1.0), (bias, 0.2)):
        result = spas_sage2_attn_meansim_topk_cuda(
            Q, K, V, mask, topk=topk, return_sparsity=True, **FP32
        )
        torch.testing.assert_close(result, (sdpa(Q, K, V, mask, enable_gqa=True), 0.0))
    assert not spas_sage2_attn_meansim_topk_cuda(Q, K, V, dropout_p=1.0).any()


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.float32, {}, torch.float16),
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.float16, FP32, torch.float32),
    ],
)
def test_output_dtype_and_layout_even_for_a_few_tokens(dtype, options, expected):
    q, k, v = (x[:, :, :9].to(dtype) for x in (Q, K, V))
    out = spas_sage2_attn_meansim_cuda(
        *(x.transpose(1, 2) for x in (q, k, v)), tensor_layout="NHD", **options
    )
    assert out.dtype == expected
    assert relative_l1(out.transpose(1, 2), sdpa(q, k, v, enable_gqa=True)) < 0.01


@pytest.mark.parametrize("block_size", [(128, 64), (64, 128), (128, 128)], ids=str)
def test_a_block_masks_shape_tells_its_block_size(block_size):
    pattern = random_pattern(Q, K, 0.4, block_size)
    mask_id = pattern.to_mask().int()
    out, sparsity = block_sparse_sage2_attn_cuda(Q, K, V, mask_id, return_sparsity=True, **FP32)
    assert torch.equal(out, attn(Q, K, V, pattern=pattern))
    assert sparsity == 1 - pattern.density
    sink = block_sparse_sage2_attn_cuda(Q, K, V, 0 * mask_id, attention_sink=True, **FP32)
    first = (x[:, :, : block_size[1]] for x in (K, V))
    torch.testing.assert_close(sink, sdpa(Q, *first, enable_gqa=True))


def test_the_functions_compile_whole():
    compiled = torch.compile(spas_sage2_attn_meansim_topk_cuda, backend="eager", fullgraph=True)
    assert torch.equal(compiled(Q, K, V), spas_sage2_attn_meansim_topk_cuda(Q, K, V))


@pytest.mark.parametrize(
    ("function", "changes", "error", "words"),
    [
        (spas_sage2_attn_meansim_topk_cuda, {"cdfthreshd": 0.9}, ValueError, "exactly one"),
        (spas_sage2_attn_meansim_topk_cuda, {"topk": None}, ValueError, "exactly one"),
        (spas_sage2_attn_meansim_cuda, {"cdfthreshd": 2}, ValueError, "cdfthreshd=2"),
        (spas_sage2_attn_meansim_cuda, {"pvthreshd": -1}, ValueError, "pvthreshd=-1"),
        (spas_sage2_attn_meansim_cuda, {"simthreshd1": "a"}, TypeError, "simthreshd1='a'"),
        (spas_sage2_attn_meansim_cuda, {"tensor_layout": "bhsd"}, ValueError, "'HND', 'NHD'"),
        (spas_sage2_attn_meansim_cuda, {"output_dtype": torch.int8}, TypeError, "output_dtype"),
        (block_sparse_sage2_attn_cuda, {}, TypeError, "mask_id must be"),
        (block_sparse_sage2_attn_cuda, {"mask_id": Q}, ValueError, r"\(5, 10\) for blocks of 128"),
        (SparseAttentionMeansim(), {}, ValueError, "tune_mode=True"),
    ],
)
def test_refusals(function, changes, error, words):
    with pytest.raises(error, match=words):
        function(Q, K, V, **changes)


@pytest.mark.parametrize(
    "settings", [{"pv_l1": 0.07}, {"sim_rule": "l2"}, {"rearrange_kwargs": {"t": 2}}], ids=str
)
def test_module_refusals(settings):
    with pytest.raises((NotImplementedError, ValueError), match=next(iter(settings))):
        SparseAttentionMeansim(**settings)


def local_and_flat_heads(seed):
    """Head 0 looks at its own block and a little beyond, and head 1 everywhere."""
    generator = torch.Generator().manual_seed(seed)
    q, k, v = torch.randn(3, 1, 2, 768, 16, generator=generator)
    topic = 1.3 * torch.randn(6, 16, generator=generator).repeat_interleave(128, 0)
    q[0, 0] += topic
    k[0, 0] += topic
    return q, k, v


ERRORS = {
    "l1": (relative_l1, 0.07),
    "cosine": (lambda a, b: 1 - torch.cosine_similarity(a.flatten(), b.flatten(), 0), 0.02),
    "rmse": (lambda a, b: (a - b).square().mean().sqrt(), 0.07),
}


@pytest.mark.parametrize(("rule", "tune_pv"), [("l1", True), *((rule, False) for rule in ERRORS)])
def test_tuning_returns_dense_output_and_then_meets_the_budget_on_every_sample(rule, tune_pv):
    layer = SparseAttentionMeansim(rule, rmse=0.07, tune_pv=tune_pv)
    samples = [local_and_flat_heads(seed) for seed in range(2)]
    for sample in samples:
        torch.testing.assert_close(layer(*sample, tune_mode=True), sdpa(*sample))
    error, budget = (relative_l1, 0.08) if tune_pv else ERRORS[rule]
    for sample in samples:
        out, sparsity = layer(*sample, return_sparsity=True)
        assert sparsity > 0.1
        assert all(error(a, b) <= budget for a, b in zip(out[0], sdpa(*sample)[0], strict=True))
    assert (layer.pvthreshd[0] < 20) == tune_pv


def test_the_environment_tunes_and_a_flat_head_stays_dense(monkeypatch):
    layer, sample = SparseAttentionMeansim(), local_and_flat_heads(0)
    with monkeypatch.context() as patch:
        patch.setenv("TUNE_MODE", "1")
        layer(*(x.transpose(1, 2) for x in sample), tensor_layout="NHD")
        with pytest.raises(ValueError, match="q has 1 heads"):
            layer(*(x[:, :1] for x in sample))
    assert layer.is_sparse.tolist() == [True, False]
    assert (layer.cdfthreshd[1], layer.simthreshd1[1]) == (1, 1)
    torch.testing.assert_close(layer(*sample)[:, 1], sdpa(*sample)[:, 1])


def model():
    return torch.nn.ModuleDict({name: SparseAttentionMeansim() for name in ("b1", "b10")})


def checkpoint():
    """As SpargeAttn saves it. One layer's name is a prefix of the other's."""
    return {
        f"{layer}.{name}": torch.tensor(values)
        for layer, cdf in (("b1", 0.999), ("b10", 0.3))
        for name, values in {
            "is_sparse": [True, False],
            "cdfthreshd": [cdf, 1.0],
            "simthreshd1": [-0.9375, 1.0],
            "simthreshd2": [0.0, 0.0],
            "pvthreshd": [9.4, 0.1],
        }.items()
    }


def test_a_checkpoint_loads_by_exact_keys_and_survives_casts_and_saving(tmp_path):
    torch.save(checkpoint(), tmp_path / "tuned.pt")
    loaded = load_sparse_attention_state_dict(model(), tmp_path / "tuned.pt").bfloat16()
    state = extract_sparse_attention_state_dict(loaded)
    torch.testing.assert_close(state, checkpoint(), atol=0, rtol=0)
    (copy := model()).load_state_dict(loaded.state_dict())
    settings = {"attention_sink": True, "pv_skip": "block", "pv_threshold": [9.4, 1e30]}
    config = SpargeConfig(cdf=[0.3, 1], **SPARGE | settings)
    assert relative_l1(copy["b10"](Q, K, V), reference.attn(Q, K, V, config=config)[0]) < 1e-5


def test_a_checkpoint_that_fits_in_part_says_so(notices):
    saved = {key.replace("b10", "b2"): x for key, x in checkpoint().items()}
    assert load_sparse_attention_state_dict(model(), saved)["b10"].cdfthreshd is None
    assert "no thresholds for b10" in notices.text
    assert "no module for 5 saved keys" in notices.text


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({f"module.{key}": x for key, x in checkpoint().items()}, "'module.b1.is_sparse'"),
        (dict(list(checkpoint().items())[:-1]), "lacks b10.pvthreshd"),
        (checkpoint() | {"b10.cdfthreshd": torch.ones(3)}, r"b10.cdfthreshd has shape \(3,\)"),
        (checkpoint() | {"b10.cdfthreshd": torch.tensor([0.5, torch.nan])}, r"b10.cdfthreshd\[1\]"),
        (checkpoint() | {"arguments": argparse.Namespace()}, "weights_only"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(saved, words, tmp_path):
    torch.save(saved, tmp_path / "bad.pt")
    target = model()
    with pytest.raises(ValueError, match=words):
        load_sparse_attention_state_dict(target, tmp_path / "bad.pt")
    assert target.state_dict() == {}


@pytest.mark.gpu
def test_on_a_gpu_fp32_runs_sparse_in_fp16_and_tuning_works():
    q, k, v = random_qkv(1000, heads=(2, 1), device="cuda")
    options = {"config": SpargeConfig(topk=0.5, **SPARGE)}
    out = spas_sage2_attn_meansim_topk_cuda(q.float(), k.float(), v.float())
    assert_attends((out, attn(q, k, v, return_lse=True, **options)[1]), q, k, v, **options)
    layer, sample = SparseAttentionMeansim().cuda(), local_and_flat_heads(0)
    sample = [x.to("cuda", torch.float16) for x in sample]
    dense = layer(*sample, tune_mode=True)
    assert 0 < relative_l1(layer(*sample)[:, 0], dense[:, 0]) <= 0.08
