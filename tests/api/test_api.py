"""Arguments: each is honoured or refused, and a refusal names it."""

import subprocess
import sys

import pytest
import torch
from support import key_padding, random_pattern, random_qkv, relative_l1
from support.gradients import dense_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, attn, predict, reference

Q, K, V = random_qkv(300, 400, batch=2, heads=(4, 2), dtype=torch.float32)


def blocks(*shape, **options):
    return BlockPattern.from_mask(torch.ones(shape, dtype=torch.bool), **options)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": Q[0]}, ValueError, r"q has shape \(4, 300, 64\)"),
        ({"k": K.numpy()}, TypeError, "k must be a torch.Tensor"),
        ({"v": None}, TypeError, "v must be a torch.Tensor"),
        ({"q": Q.int()}, TypeError, "q has dtype torch.int32"),
        ({"v": V.half()}, TypeError, "v has dtype torch.float16 but q"),
        ({"k": K.to("meta")}, ValueError, "k is on meta"),
        ({"k": K[..., :32]}, ValueError, "head size 32"),
        ({"v": V[:, :, :9]}, ValueError, r"v has .* \(2, 2, 9\)"),
        ({"q": Q[:, :3]}, ValueError, "3 heads"),
        ({"enable_gqa": False}, ValueError, "enable_gqa=False"),
        ({"layout": "HND"}, ValueError, "layout='HND'.*'bshd'"),
        ({"align": "right"}, ValueError, "align='right'"),
        ({"backend": "cuda"}, ValueError, "backend='cuda'"),
        ({"backend": "ck"}, NotImplementedError, "backend='ck'.*cpu"),
        ({"backend": "triton"}, NotImplementedError, "backend='triton'.*cpu"),
        ({"is_causal": "yes"}, TypeError, "is_causal='yes'"),
        ({"scale": float("nan")}, ValueError, "scale=nan"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p=1.5"),
        ({"topk": 40}, ValueError, "topk=40 must lie between 0 and 1"),
        ({"topk": True}, TypeError, "topk=True"),
        ({"topk": [0.5, 0.5]}, ValueError, "2 values but q has 4 heads"),
        ({"topk": 0.5, "cdf": 0.9}, ValueError, "give only one"),
        ({"config": {"topk": 0.5}}, TypeError, "config must be a SpargeConfig"),
        ({"window": 128}, ValueError, "window=128"),
        ({"window": (-2, 0)}, ValueError, r"window=\(-2, 0\)"),
        ({"attn_mask": torch.ones(2, 400, dtype=torch.bool)}, ValueError, r"\(2, 1, 1, 400\)"),
        ({"attn_mask": torch.ones(400, dtype=torch.long)}, TypeError, "attn_mask has dtype"),
        ({"attn_mask": torch.ones(400), "return_lse": True}, NotImplementedError, "return_lse"),
        ({"dropout_p": 0.1, "backend": "ck"}, NotImplementedError, "dropout_p.*backend='ck'"),
        ({"dropout_p": 0.1, "pattern": blocks(1, 1, 3, 4)}, NotImplementedError, "pattern="),
        ({"pattern": torch.ones(1, 1, 3, 4)}, TypeError, "from_mask"),
        ({"pattern": blocks(1, 1, 4, 3)}, ValueError, r"need \(3, 4\)"),
        ({"pattern": blocks(1, 2, 3, 4)}, ValueError, "heads 1 or 4"),
        ({"pattern": blocks(1, 1, 3, 4).to("meta")}, ValueError, "pattern is on meta"),
        ({"pattern": blocks(1, 1, 3, 4, seq_lengths=(300, 401))}, ValueError, "401"),
        ({"pattern": blocks(1, 1, 3, 4), "topk": 0.5}, ValueError, "no effect with pattern"),
        ({"workspace": torch.empty(10**6)}, TypeError, "uint8"),
        ({"workspace": torch.empty(2, 10**6, dtype=torch.uint8)}, ValueError, "vector"),
    ],
)
def test_refusals(changes, error, words):
    with pytest.raises(error, match=words):
        attn(**{"q": Q, "k": K, "v": V} | changes)


@pytest.mark.parametrize(
    "settings",
    [
        {"cdf": -0.1},
        {"topk": []},
        {"topk": [0.5, float("nan")]},
        {"sim_threshold": 2},
        {"pv_threshold": -1},
        {"pv_threshold": None},
        {"block_m": 32},
        {"block_n": 128.0},
        {"quant": "fp8"},
        {"predictor": "max"},
        {"smooth_k": 1},
        {"min_tokens": -1},
        {"dense_tokens": [(0, 1, 2)]},
        {"dense_tokens": 256},
    ],
    ids=str,
)
def test_config_refusals(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        SpargeConfig(**settings)


def test_a_config_is_a_frozen_value():
    config = SpargeConfig(topk=torch.tensor([0.25, 0.5]), dense_tokens=[[-8, None]])
    assert {config} == {SpargeConfig(topk=[0.25, 0.5], dense_tokens=(-8, None))}
    with pytest.raises(AttributeError):
        config.topk = 1.0


def test_a_shortcut_replaces_the_configs_rule():
    replaced = attn(Q, K, V, topk=0.25, config=SpargeConfig(cdf=1.0, keep_diagonal=False))
    assert torch.equal(replaced, attn(Q, K, V, config=SpargeConfig(topk=0.25, keep_diagonal=False)))


def test_the_reference_is_sdpa_under_the_equivalent_mask():
    q, k, v = (x.double() for x in (Q, K, V))
    pattern, padding = random_pattern(q, k, 0.7), key_padding(k, (0, 390), (20, 400))
    cells = pattern.to_mask().repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :300, :400]
    cells = cells & padding & torch.ones(300, 400, dtype=torch.bool).tril(105).triu(-50)
    masks = {"window": (150, 5), "align": "bottom_right"}
    out, _ = reference.attn(q, k, v, padding, pattern=pattern, **masks)
    torch.testing.assert_close(out, sdpa(q, k, v, cells, enable_gqa=True))


@pytest.mark.parametrize(
    ("masks", "served_by"),
    [
        ({}, "sdpa"),
        ({"is_causal": True}, "sdpa"),
        ({"is_causal": True, "align": "bottom_right"}, "torch"),
        ({"window": (40, 40)}, "torch"),
        ({"attn_mask": key_padding(K, (0, 10), (0, 0))}, "torch"),
    ],
)
def test_short_calls_run_dense_and_say_so_once(masks, served_by, notices):
    expected, _ = reference.attn(Q, K, V, topk=1.0, **masks)
    for _ in range(2):
        assert relative_l1(attn(Q, K, V, **masks), expected) < 1e-5
    assert sparge_rocm.backend_for(Q, K, V, **masks) == served_by
    assert predict(Q, K, **masks).density == 1
    assert notices.text.count("shorter than min_tokens") == 1


def test_min_tokens_decides_when_it_is_given():
    def density(min_tokens):
        return predict(Q, K, config=SpargeConfig(topk=0.25, min_tokens=min_tokens)).density

    assert density(None) == density(300) < density(301) == 1


@pytest.mark.parametrize("additive", [False, True])
def test_a_general_mask_runs_dense_with_the_other_masks(additive, notices):
    seen = torch.rand(2, 4, 300, 400, generator=torch.Generator().manual_seed(0)) < 0.5
    seen[:, :, 7] = False
    mask = seen.float().log() if additive else seen
    out = attn(Q, K, V, mask, is_causal=True, topk=0.1)
    torch.testing.assert_close(out, sdpa(Q, K, V, seen.tril(), enable_gqa=True))
    assert not out[:, :, 7].any()
    assert "run dense" in notices.text


def test_key_padding_expanded_over_queries_stays_sparse():
    mask = key_padding(K, (0, 390), (20, 400))
    expanded = attn(Q, K, V, mask.expand(2, 4, 300, 400), topk=0.25)
    assert torch.equal(expanded, attn(Q, K, V, mask, topk=0.25))


def test_dropout_is_sdpas():
    torch.manual_seed(0)
    out = attn(Q, K, V, None, 0.5)
    torch.manual_seed(0)
    torch.testing.assert_close(out, sdpa(Q, K, V, None, 0.5, enable_gqa=True))


@pytest.mark.parametrize("options", [{}, {"topk": 0.5}], ids=str)
@pytest.mark.parametrize("cut", [(0, 300, 400), (2, 0, 400), (2, 300, 0)], ids=str)
def test_empty_inputs(cut, options):
    q, (k, v) = Q[: cut[0], :, : cut[1]], (x[: cut[0], :, : cut[2]] for x in (K, V))
    out, lse = attn(q, k, v, return_lse=True, **options)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(attn(q, k, v, **options), out)
    assert torch.equal(lse, torch.full(q.shape[:3], -torch.inf))
    assert predict(q, k, **options).density == 0

    exact = reference.attn(q, k, v, **options)
    assert torch.equal(exact[0], out.double()) and torch.equal(exact[1], lse.double())
    assert reference.tolerance(q, k, v, **options) == 0
    assert reference.predict(q, k, **options).density == 0


@pytest.mark.parametrize("options", [{}, {"attn_mask": torch.zeros(5, 7)}, {"topk": 0.5}])
def test_no_heads(options):
    q, k, v = (torch.zeros(1, 0, tokens, 16, requires_grad=True) for tokens in (5, 7, 7))
    out = attn(q, k, v, config=SpargeConfig(fill=False), **options)
    gradients = torch.autograd.grad(out.sum(), (q, k, v))
    assert [x.shape for x in (out, *gradients)] == [x.shape for x in (q, q, k, v)]


def test_values_may_be_narrower_than_keys():
    narrow = attn(Q, K, V[..., :24], topk=0.5)
    torch.testing.assert_close(narrow, attn(Q, K, V, topk=0.5)[..., :24])


@pytest.mark.parametrize("options", [{}, {"dropout_p": 1e-12}], ids=str)
def test_padding_may_hold_nan_on_the_dense_paths(options):
    q, k, v = random_qkv(9, 40, batch=2, dim=264, dtype=torch.float32)
    mask = key_padding(k, (3, 30), (0, 0))
    leaves = [x.requires_grad_() for x in (q + 0, *(x.where(mask.mT, torch.nan) for x in (k, v)))]
    out = attn(*leaves, mask, **options)
    assert sparge_rocm.backend_for(*leaves, mask, **options) == "sdpa"
    torch.testing.assert_close(out, sdpa(q, k, v, mask))
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), leaves))


def test_a_wide_head_stays_sparse_when_told_to_and_never_gets_a_square_mask():
    q, k, v = random_qkv(300, dim=264, dtype=torch.float32)
    for options in ({"backend": "torch", "topk": 0.3}, {"pattern": random_pattern(q, k)}):
        expected, _ = reference.attn(q, k, v, **options)
        assert relative_l1(attn(q, k, v, **options), expected) < 1e-5
    assert sparge_rocm.backend_for(q, k, v, topk=0.3, window=(9, 9)) == "torch"
    expected, _ = reference.attn(q, k, v, topk=1, window=(200, 9))
    assert relative_l1(attn(q, k, v, topk=0.3, window=(200, 9)), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_fp32_on_a_gpu_runs_dense_in_linear_memory_and_says_so(dtype, notices):
    q, k, v = random_qkv(300, 2**16, heads=(4, 2), dtype=dtype, device="cuda")
    for masks in ({}, {"attn_mask": key_padding(k, (9, 700))}, {"window": (70, 900)}):
        expected = reference.attn(q, k, v, topk=1, **masks)
        assert relative_l1(attn(q, k, v, topk=0.1, **masks), expected[0]) < 1e-5
        out, lse = attn(q, k, v, topk=0.1, return_lse=True, **masks)
        assert relative_l1(out, expected[0]) < 1e-5 > relative_l1(lse, expected[1])
    assert notices.text.count(f"{dtype} on a GPU run dense") == 1
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attn(k.repeat(1, 2, 1, 1)[:, :, :20000], k, v, topk=0.1)
    assert torch.cuda.max_memory_allocated() - before < 4 * 20000 * 2**16 * dtype.itemsize / 8


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16, torch.float32], ids=str)
def test_general_masks_on_a_gpu(kind):
    q, k, v = random_qkv(301, 403, heads=(4, 2), dtype=torch.bfloat16, device="cuda")
    counts = torch.randint(2, (301, 403), generator=torch.Generator().manual_seed(0)).cuda()
    counts[7] = 0
    mask = counts.bool() if kind == torch.bool else counts.log().to(kind)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attn(*leaves, mask, topk=0.1)
    assert (
        relative_l1(out.detach(), dense_attention(q.double(), k.double(), v.double(), counts)[0])
        < 0.01
    )
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), leaves))


def test_importing_loads_no_back_end():
    script = (
        "import sys, torch, sparge_rocm; sparge_rocm.attn(*[torch.ones(1, 1, 9, 8)] * 3, topk=0.5);"
        "print([*{'triton', 'sparge_rocm._C', 'sparge_rocm.emulator'} & {*sys.modules}])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
