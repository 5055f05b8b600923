"""The backward pass of `attn` over whole blocks."""

import random

import pytest
import torch
from support import cells_of, key_padding, random_pattern, random_qkv
from support.gradients import dense_attention, results_of
from support.runners import Runner

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, attn

TORCH = Runner("torch", "cpu")
LENGTHS = [(1, 1), (239, 1), (113, 203), (129, 129), (255, 255), (333, 444), (384, 300)]
LONG_LENGTHS = [(500, 512), (1023, 1024), (128, 8192), (4224, 4224)]


def band(q, k, left=None, right=None, bottom_right=False):
    seq_q, seq_k = q.shape[2], k.shape[2]
    offset = torch.arange(seq_k) - torch.arange(seq_q)[:, None] - bottom_right * (seq_k - seq_q)
    seen = (offset >= -(seq_q + seq_k if left is None else left)) & (
        offset <= (seq_q + seq_k if right is None else right)
    )
    return seen.to(q.device)


@pytest.mark.default_cases("113, 203")
@pytest.mark.parametrize("lengths", LENGTHS + LONG_LENGTHS, ids=str)
def test_gradients_at_ragged_lengths(runner, lengths):
    if runner.place == "emulator" and lengths not in [(1, 1), (129, 129), (333, 444)]:
        pytest.skip("the emulator takes a few short cases")
    if runner.device == "cpu" and min(lengths) > 1024:
        pytest.skip("too slow for a CPU")
    q, k, v = runner.qkv(*lengths, dim=128, dtype=torch.bfloat16)
    pattern = random_pattern(q, k, 0.7, seed=1)
    seen = cells_of(pattern, *lengths) & band(q, k, right=0, bottom_right=True)
    runner.differentiates(q, k, v, seen, pattern=pattern, is_causal=True, align="bottom_right")


def test_grouped_heads_padding_and_a_window(runner):
    q, k, v = runner.qkv(200, 390, batch=2, heads=(4, 2))
    mask, pattern = key_padding(k, (0, 300), (140, 390)), random_pattern(q, k, 0.7)
    seen = cells_of(pattern, 200, 390) & mask & band(q, k, 30, 260)
    runner.differentiates(q, k, v, seen, attn_mask=mask, pattern=pattern, window=(30, 260))


def test_unvisited_keys_get_exact_zeros_and_are_never_read(runner):
    q, k, v = runner.qkv(200, 390)
    table = torch.tensor([[[[1, 0, 0, 1], [0, 0, 0, 0]]]], dtype=torch.bool, device=q.device)
    pattern = BlockPattern.from_mask(table)
    expected = runner.differentiates(q, k, v, cells_of(pattern, 200, 390), pattern=pattern)
    k[:, :, 128:384] = v[:, :, 128:384] = torch.nan
    with runner.active():
        options = {"pattern": pattern, "backend": runner.backend, "return_lse": True}
        results = results_of(lambda *x: attn(*x, **options), (q, k, v))
    torch.testing.assert_close(results, expected)
    assert not results[3][:, :, 128:384].any() and not results[4][:, :, 128:384].any()


@pytest.mark.parametrize(
    ("block_size", "dim"), [((256, 384), 64), ((64, 192), 40), ((128, 64), 256)], ids=str
)
def test_compute_tiles_subdivide_blocks(runner, block_size, dim):
    if runner.backend == "ck" and dim != 64:
        pytest.skip("CK takes neither this head size nor these tiles")
    q, k, v = runner.qkv(270, 390, dim=dim)
    pattern = random_pattern(q, k, 0.6, block_size, seed=2)
    runner.differentiates(q, k, v, cells_of(pattern, 270, 390), pattern=pattern)


def test_huge_scores_give_finite_gradients(runner):
    q, k, v = runner.qkv(130, dim=128, dtype=torch.bfloat16)
    options = {"pattern": random_pattern(q, k, 1.0), "backend": runner.backend, "return_lse": True}
    with runner.active():
        results = results_of(lambda *x: attn(*x, is_causal=True, **options), (q * 1e6, k * 1e6, v))
    assert all(x.isfinite().all() for x in results)


@pytest.mark.parametrize("seed", range(12))
def test_random_patterns(runner, seed):
    if runner.place == "emulator" and seed > 1:
        pytest.skip("the emulator takes two cases")
    draw, most = random.Random(seed), 1500 if runner.device == "cuda" else 400
    seq_q, seq_k, heads_k = draw.randint(1, most), draw.randint(1, most), draw.randint(1, 2)
    heads = (heads_k * draw.randint(1, 3), heads_k)
    q, k, v = runner.qkv(seq_q, seq_k, batch=draw.randint(1, 2), heads=heads, seed=seed)
    table = random_pattern(q, k, draw.random(), seed=seed).to_mask()
    pattern = BlockPattern.from_mask(table[: draw.choice((1, None)), : draw.choice((1, None))])
    window = tuple(draw.choice((None, 0, draw.randint(1, 300))) for _ in "lr")
    align, scale = draw.choice(("top_left", "bottom_right")), draw.choice((None, 0.05, -0.1))
    seen = cells_of(pattern, seq_q, seq_k) & band(q, k, *window, align == "bottom_right")
    runner.differentiates(q, k, v, seen, pattern=pattern, window=window, align=align, scale=scale)


@pytest.mark.parametrize("topk", [0.4, 1.0])
def test_a_prediction_without_fill_is_differentiable(runner, topk):
    q, k, v = runner.qkv(256, 640)
    config = SpargeConfig(topk=topk, fill=topk == 1)
    pattern = runner.predict(q, k, config=config)
    assert (pattern.density < 1) == (topk < 1)
    runner.differentiates(q, k, v, cells_of(pattern, 256, 640), config=config)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({}, "fill=False. or with pattern="),
        ({"fill": False, "pv_skip": "warp"}, "pv_skip='none'"),
        ({"quant": "int8"}, "fill=False, quant='none'"),
    ],
)
def test_an_approximation_has_no_backward_pass(settings, remedy):
    q, k, v = random_qkv(130)
    out = attn(q.requires_grad_(), k, v, config=SpargeConfig(topk=0.5, **settings))
    with pytest.raises(NotImplementedError, match=remedy):
        out.sum().backward()


def test_there_is_no_second_derivative():
    q, k, v = random_qkv(9, dtype=torch.float32)
    out = attn(q.requires_grad_(), k, v, topk=1.0)
    (gradient,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused():
    q, k, v = random_qkv(9, dtype=torch.float32)
    listed = torch.zeros(1, 1, 1, dtype=torch.int64)
    for function in (
        lambda x: attn(q, x, v, topk=1.0),
        lambda x: sparge_rocm.index_attn(q[0], x[0], v[0], listed),
    ):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (k.clone(),), (k.clone(),))


def test_float64_and_a_narrower_v():
    q, k, v = random_qkv(150, 200, heads=(2, 1), dim=24, dtype=torch.float64)
    pattern = random_pattern(q, k, 0.7)
    seen = cells_of(pattern, 150, 200)
    results = results_of(lambda *x: attn(*x, pattern=pattern, return_lse=True), (q, k, v[..., :10]))
    expected = results_of(lambda *x: dense_attention(*x, seen), (q, k, v[..., :10]))
    torch.testing.assert_close(results[2:], expected[2:], atol=1e-12, rtol=1e-12)


def test_views_of_one_projection_in_bshd(runner):
    packed = torch.stack(runner.qkv(200, heads=(2, 2)), 2).permute(0, 3, 2, 1, 4).contiguous()
    pattern = BlockPattern.from_mask(
        torch.eye(2, dtype=torch.bool, device=packed.device)[None, None]
    )

    def gradient(layout):
        x = packed.clone().requires_grad_()
        operands = x.unbind(2) if layout == "bshd" else x.transpose(1, 3).unbind(2)
        with runner.active():
            attn(*operands, pattern=pattern, layout=layout, backend=runner.backend).sum().backward()
        return x.grad

    assert gradient("bshd").any()
    torch.testing.assert_close(gradient("bshd"), gradient("bhsd"))


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_an_empty_call_has_zero_gradients(lengths):
    q, k, v = random_qkv(*lengths)
    results = results_of(
        lambda *x: attn(*x, pattern=random_pattern(q, k), return_lse=True), (q, k, v)
    )
    torch.testing.assert_close(results[2:], [torch.zeros_like(x) for x in (q, k, v)])


def test_lists_are_built_once_for_each_set_of_masks():
    q, k, v = random_qkv(300, dtype=torch.float32)
    with torch.inference_mode():
        pattern = random_pattern(q, k, 0.8)
    with torch.profiler.profile() as profile:
        for causal in (True, False, True, False):
            seen = cells_of(pattern, 300, 300) & band(q, k, right=0 if causal else None)
            TORCH.differentiates(q, k, v, seen, pattern=pattern, is_causal=causal)
    assert sum(event.name == "sparge_rocm::build_luts" for event in profile.events()) == 2


def test_training_compiles_to_one_graph():
    def loss(q, k, v):
        pattern = sparge_rocm.predict(q, k, is_causal=True, topk=0.5)
        return attn(q, k, v, is_causal=True, pattern=pattern, return_lse=True)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (300, 520):
        inputs = [x.contiguous() for x in random_qkv(tokens, heads=(4, 2), dtype=torch.float32)]
        with torch.compiler.set_stance("default" if tokens == 300 else "fail_on_recompile"):
            torch.testing.assert_close(results_of(compiled, inputs), results_of(loss, inputs))


def test_deterministic_algorithms_give_the_same_bits(gpu_runner):
    q, k, v = gpu_runner.qkv(4224, heads=(8, 2), dim=128, dtype=torch.bfloat16)
    options = {"pattern": random_pattern(q, k), "backend": gpu_runner.backend, "return_lse": True}
    torch.use_deterministic_algorithms(True)
    try:
        with gpu_runner.active():
            first, *rest = (results_of(lambda *x: attn(*x, **options), (q, k, v)) for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(rest, [first] * 4, atol=0, rtol=0)


@pytest.mark.gpu
def test_a_graph_captures_a_training_step():
    q, k, v = (x.contiguous().requires_grad_() for x in random_qkv(1000, device="cuda"))
    pattern, upstream = random_pattern(q, k), torch.randn_like(q)

    def step():
        return torch.autograd.grad(attn(q, k, v, pattern=pattern), (q, k, v), upstream)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        gradients = step()
    upstream.normal_()
    graph.replay()
    torch.testing.assert_close(gradients, step(), atol=2e-3, rtol=2e-3)
