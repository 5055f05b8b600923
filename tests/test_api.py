"""Arguments: each is honoured or refused, and a refusal names it."""

import subprocess
import sys

import pytest
import torch
from support import key_padding, random_pattern, random_qkv, relative_l1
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


def test_values_may_be_narrower_than_keys():
    narrow = attn(Q, K, V[..., :24], topk=0.5)
    torch.testing.assert_close(narrow, attn(Q, K, V, topk=0.5)[..., :24])


def test_a_workspace_of_the_stated_size_works_at_any_address_and_a_smaller_one_raises(runner):
    q, k, v = runner.qkv(130, 400)
    with runner.active():
        size = sparge_rocm.workspace_size(q, k, v, topk=0.5, backend=runner.backend)
    space = torch.full((size + 2,), 255, dtype=torch.uint8, device=q.device)
    result = runner.attn(q, k, v, topk=0.5, workspace=space[1:-1])
    torch.testing.assert_close(result, runner.attn(q, k, v, topk=0.5), atol=0, rtol=0)
    assert space[[0, -1]].tolist() == [255, 255]
    with pytest.raises(ValueError, match=f"needs {size}"):
        runner.attn(q, k, v, topk=0.5, workspace=space[3:])


def test_backward_raises_and_names_the_remedy():
    out = attn(Q.clone().requires_grad_(), K, V, topk=0.5)
    with pytest.raises(NotImplementedError, match="scaled_dot_product_attention"):
        out.sum().backward()


def test_autocast_and_inference_mode_change_nothing():
    expected = attn(Q, K, V, topk=[0.1, 0.5, 0.5, 0.9])
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(attn(Q, K, V, topk=[0.1, 0.5, 0.5, 0.9]), expected)


def test_one_compiled_graph_serves_every_length():
    graphs = []

    def keep_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def call(q, k, v):
        return attn(q, k, v, is_causal=True, topk=0.5)

    compiled = torch.compile(call, backend=keep_graph, fullgraph=True, dynamic=True)
    for tokens in (300, 520):
        inputs = [x.contiguous() for x in random_qkv(tokens, heads=(4, 2))]
        assert torch.equal(compiled(*inputs), call(*inputs))
    assert len(graphs) == 1


def test_a_short_call_compiles_to_sdpa_and_still_says_so(notices):
    compiled = torch.compile(attn, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(Q, K, V), sdpa(Q, K, V, enable_gqa=True))
    assert "shorter than min_tokens" in notices.text


def test_importing_loads_no_back_end():
    script = (
        "import sys, torch, sparge_rocm; sparge_rocm.attn(*[torch.ones(1, 1, 9, 8)] * 3, topk=0.5);"
        "print([*{'triton', 'sparge_rocm._C', 'sparge_rocm.emulator'} & {*sys.modules}])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
