"""Regrouped calls and the `fidelity` rule, on every back end."""

import dataclasses
import math

import pytest
import torch
from support import assert_attends, clustered_qkv, key_padding, random_pattern, relative_l1
from support.compiling import GFX942, SM90, assert_fit_gfx942, compiled_kernels
from support.runners import Runner

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, reference
from sparge_rocm.emulator import emulate

EXACTLY = {"atol": 0, "rtol": 0}
CONFIG = SpargeConfig(regroup=True, fidelity=0.7)
SORTERS = [
    Runner("torch", "cpu"),
    Runner("triton", "emulator"),
    pytest.param(Runner("triton", "gpu"), marks=pytest.mark.gpu),
]


@pytest.fixture(params=SORTERS, ids=str)
def sorter(request):
    """CK has no sorting kernels of its own."""
    return request.param


def spread_within_blocks(x, order, size):
    """The mean squared distance of tokens from the mean of their run of `size`."""
    runs = x.double().take_along_dim(order[..., None], 2).split(size, 2)
    return sum((run - run.mean(2, keepdim=True)).square().sum() for run in runs) / order.numel()


@pytest.mark.parametrize(
    ("seq_q", "seq_k", "options"),
    [
        (700, 900, {"heads": (2, 1)}),
        (390, 390, {"batch": 2, "dim": 128, "dtype": torch.bfloat16}),
        (1, 130, {}),
    ],
    ids=str,
)
def test_it_gives_the_references_result_in_the_callers_order(runner, seq_q, seq_k, options):
    q, k, v = clustered_qkv(seq_q, seq_k, device=runner.device, **options)
    runner.check(q, k, v, config=CONFIG)


@pytest.mark.default_cases(r"ck-emulator.*'topk': 0.4")
@pytest.mark.parametrize(
    "settings",
    [
        {"topk": 0.4, "fidelity": None},
        {"cdf": 0.7, "fidelity": None, "fill": False, "predictor": "mean"},
        {"block_m": 64, "sim_threshold": 0.05},
        {"block_m": 256, "block_n": 64, "attention_sink": False},
        {"fidelity": (0.2, 1.0), "regroup": False},
    ],
    ids=str,
)
def test_it_goes_with_other_settings_and_the_other_layout(runner, settings):
    q, k, v = clustered_qkv(600, 1100, heads=(2, 1), device=runner.device)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    runner.check(q, k, v, layout="bshd", config=dataclasses.replace(CONFIG, **settings))


@pytest.mark.default_cases(r"ck-emulator.*300")
@pytest.mark.parametrize("seq_q", [300, 650])
def test_padding_may_hold_anything(runner, seq_q):
    q, k, v = clustered_qkv(seq_q, 650, batch=3, device=runner.device)
    mask = key_padding(k, (0, 500), (200, 650), (0, 0))
    mask[0, ..., 300:333] = False
    clean = runner.check(q, k, v, attn_mask=mask, config=CONFIG)
    k, v = (x.masked_fill(~mask.mT, math.nan) for x in (k, v))
    torch.testing.assert_close(runner.attn(q, k, v, mask, config=CONFIG), clean, **EXACTLY)


def test_what_a_row_sees_shows_and_a_bad_query_spoils_no_other(runner):
    q, k, v = clustered_qkv(600, heads=(2, 2), device=runner.device)
    q[0, 0, 77, 3], k[0, 1, 400, 5] = math.inf, math.nan
    out, lse = runner.attn(q, k, v, config=CONFIG)
    assert lse[0, 0].isnan().nonzero().tolist() == [[77]]
    assert out[0, 0].isfinite().all(1).sum() == 599
    assert out[0, 1].isnan().all()


@pytest.mark.default_cases("ck-emulator")
def test_dense_tokens_stay_exact(runner):
    q, k, v = clustered_qkv(1100, device=runner.device)
    config = SpargeConfig(regroup=True, topk=0, dense_tokens=[(260, 300), (-90, None)])
    out, _ = runner.check(q, k, v, config=config)
    exact, _ = reference.attn(q, k, v, topk=1)
    errors = (out - exact).abs().amax((0, 1, 3))
    allowed = reference.tolerance(q, k, v, topk=1)
    assert errors[260:300].max() <= allowed and errors[-90:].max() <= allowed < errors.max()
    pattern = runner.predict(q, k, config=config)
    blocks = pattern.orders[1][0, 0].argsort() // 128
    assert pattern.to_mask()[..., [0, *blocks[260:300], *blocks[-90:]]].all()


@pytest.mark.default_cases("ck-emulator")
def test_a_pattern_carries_its_orders_and_fills_as_the_call_that_predicts(runner):
    q, k, v = clustered_qkv(500, 700, batch=2, heads=(4, 2), device=runner.device)
    mask = key_padding(k, (0, 600), (50, 700))
    pattern = runner.predict(q, k, mask, config=CONFIG)
    assert 0 < pattern.density < 1
    reused = runner.attn(q, k, v, mask, pattern=pattern, fill=True)
    torch.testing.assert_close(reused, runner.attn(q, k, v, mask, config=CONFIG), **EXACTLY)
    other = key_padding(k, (100, 650), (0, 333))
    for fill in (False, True):
        runner.check(q, k, v, attn_mask=other, pattern=pattern, fill=fill)


@pytest.mark.default_cases("triton")
def test_a_pattern_in_8_bits_reads_neither_padding_nor_dropped_keys(runner):
    q, k, v = clustered_qkv(100, 900, device=runner.device)
    mask, int8 = key_padding(k, (0, 800)), SpargeConfig(quant="int8")
    pattern = runner.predict(q, k, mask, config=SpargeConfig(regroup=True, topk=0.3))
    expected, _ = reference.attn(q, k, v, mask, pattern=pattern)
    dropped = ~pattern.to_mask()[0, 0, 0].repeat_interleave(128)[:900]
    k[0, 0, pattern.orders[1][0, 0, dropped]] = k[0, 0, 800:] = math.nan
    assert (
        relative_l1(runner.attn(q, k, v, mask, pattern=pattern, config=int8)[0], expected) < 0.035
    )


@pytest.mark.parametrize("causal", [False, True])
def test_any_pattern_can_be_filled(runner, causal):
    q, k, v = runner.qkv(500, heads=(2, 1))
    options = {"pattern": random_pattern(q, k, 0.3), "is_causal": causal}
    filled, _ = runner.check(q, k, v, fill=True, **options)
    assert not torch.equal(filled, runner.attn(q, k, v, **options)[0])


@pytest.mark.default_cases("ck-emulator")
def test_the_default_keeps_its_least_number_of_keys(runner):
    q, k, _ = clustered_qkv(128, 6000, clusters=16, device=runner.device)
    q = q[:, :, :1].expand_as(q)  # for which fill is exact
    assert runner.predict(q, k, config=CONFIG).to_mask().sum() <= 2
    kept = runner.predict(q, k, config=SpargeConfig(regroup=True, min_tokens=0)).to_mask()
    assert kept[..., 0] and kept.sum() in (26, 27)


def test_a_block_that_no_probe_asks_for_is_kept_if_others_do_and_its_keys_differ(runner):
    q, k = (torch.zeros(1, 1, n, 64) for n in (128, 1280))
    q[..., 0], k[:, :, 384:512, 0] = 8, 8
    q[:, :, :12, 0], q[:, :, :12, 1], k[:, :, 640:768, 1], k[:, :, 896:1024, 1] = 0, 8, 8, 8
    q[..., 2] = torch.tensor([4, -4]).repeat_interleave(4).repeat(16)
    k[:, :, 896:1024, 2] = torch.tensor([2, -2]).repeat(64)
    q, k = (x.half().to(runner.device) for x in (q, k))

    def kept(**rule):
        config = SpargeConfig(regroup=False, keep_diagonal=False, attention_sink=False, **rule)
        return runner.predict(q, k, config=config).to_mask().flatten().nonzero().flatten().tolist()

    assert kept(cdf=0.99) == [3]
    assert kept(fidelity=0.9) == [7]  # fill is exact for blocks 3 and 5


def test_regrouped_fill_allows_for_the_variance_within_a_group(runner):
    """Scores are 0 for the mean query, and +-0.8 or +-4 for all of the real ones."""
    signs = torch.tensor([1.0, -1.0])
    q, k = torch.zeros(2, 1, 1, 128, 64)
    q[..., 0], k = signs.repeat_interleave(64), k.repeat(1, 1, 3, 1)
    k[..., 0] = signs.repeat(192) * torch.tensor([0, 0.8, 4]).repeat_interleave(128)
    q, k = (x.half().to(runner.device) for x in (q, k))
    mask = torch.tensor([[[[True, False, False]]]], device=q.device)
    orders = [torch.arange(x.shape[2], device=q.device).int()[None, None] for x in (q, k)]
    for given, gains in ((None, (0, 0)), (orders, (0.8**2 / 4, 1))):
        pattern = BlockPattern(mask, (128, 128), (128, 384), _orders=given)
        _, lse = runner.attn(q, k, k, pattern=pattern, fill=True, scale=1.0)
        expected = math.log(128 * (1 + sum(map(math.exp, gains))))
        torch.testing.assert_close(lse, torch.full_like(lse, expected), atol=1e-3, rtol=0)


@pytest.mark.default_cases(r"ck-emulator.*0.2")
@pytest.mark.parametrize("sharpness", [0.2, 1.0])
def test_flat_attention_stays_dense(runner, sharpness):
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(1, 1, n, 64, generator=generator).half() for n in (256, 6000))
    q, k = (sharpness * q).to(runner.device), k.to(runner.device)
    assert runner.predict(q, k, config=SpargeConfig(regroup=True, min_tokens=0)).density == 1


@pytest.mark.default_cases("min_tokens")
@pytest.mark.parametrize(
    "settings",
    [{"min_tokens": 0}, {"topk": 0.3}, {"cdf": 0.9}, {"fidelity": 0.7, "regroup": False}],
    ids=str,
)
def test_auto_takes_ck_for_each_rule_and_for_a_reused_pattern(settings, notices):
    """The self-check has a trial of its own for each, and failing one would only cost speed."""
    q, k, v = clustered_qkv(300, 700)
    config, mask = SpargeConfig(**{"regroup": True, **settings}), key_padding(k, (0, 650))
    pattern = sparge_rocm.predict(q, k, mask, config=config)
    with emulate():
        assert sparge_rocm.backend_for(q, k, v, config=config) == "ck"
        assert sparge_rocm.backend_for(q, k, v, mask, config=config) == "ck"
        assert sparge_rocm.backend_for(q, k, v, mask, pattern=pattern, fill=True) == "ck"
        sparge_rocm.predict(q, k, config=config)
    assert not notices.records


def test_a_workspace_may_hold_anything(runner):
    q, k, v = clustered_qkv(700, 900, heads=(2, 1), device=runner.device)
    with runner.active():
        size = sparge_rocm.workspace_size(q, k, v, config=CONFIG, backend=runner.backend)
    memory = q.new_full([size + 67], 255, dtype=torch.uint8)
    result = runner.attn(q, k, v, config=CONFIG, workspace=memory[3 : size + 3])
    torch.testing.assert_close(result, runner.attn(q, k, v, config=CONFIG), **EXACTLY)
    assert (memory[:3] == 255).all() and (memory[-64:] == 255).all()


@pytest.mark.parametrize(("seq_q", "seq_k"), [(2600, 450), (300, 1500)])
def test_clusters_are_as_tight_as_the_references(sorter, seq_q, seq_k):
    q, k, _ = clustered_qkv(seq_q, seq_k, heads=(2, 1), device=sorter.device)
    ours, theirs = (f(q, k, config=CONFIG).orders for f in (sorter.predict, reference.predict))
    for x, order, expected in zip((q, k), ours, theirs, strict=True):
        places = torch.arange(x.shape[2], device=x.device).expand_as(order)
        assert torch.equal(order.sort().values, places)
        found, best, before = (spread_within_blocks(x, y, 32) for y in (order, expected, places))
        assert found <= 1.05 * best
        assert found < 0.6 * before or x.shape[2] < 1000


@pytest.mark.parametrize("value", [0.0, 1.0, 6e4, math.nan])
def test_tokens_that_are_all_alike_still_get_a_place_each(sorter, value):
    q = torch.full((1, 1, 700, 24), value, dtype=torch.float16, device=sorter.device)
    config = dataclasses.replace(CONFIG, block_m=64, block_n=64)
    for order in sorter.predict(q, q, config=config).orders:
        assert order[0, 0].tolist() == list(range(700))


def test_a_head_that_attends_by_position_keeps_its_order(sorter):
    q, k, _ = clustered_qkv(900, heads=(4, 2), device=sorter.device)
    generator = torch.Generator().manual_seed(0)
    places = torch.randn(30, 64, generator=generator).repeat_interleave(30, 0).to(q.device)
    q[0, 2:] += 2 * places
    k[0, 1] += 2 * places
    for pattern in (sorter.predict(q, k, config=CONFIG), reference.predict(q, k, config=CONFIG)):
        stays = [
            (x[0] == torch.arange(900, device=q.device)).all(1).tolist() for x in pattern.orders
        ]
        assert stays == [[False, False, True, True], [False, True]]


def test_orders_depend_on_nothing_but_the_heads_own_real_tokens(sorter):
    q, k, _ = clustered_qkv(900, batch=2, heads=(4, 2), device=sorter.device)
    mask = key_padding(k, (0, 900), (0, 640))
    q_order, k_order = sorter.predict(q, k, mask, config=CONFIG).orders
    alone = sorter.predict(q[1:, 2:, :640], k[1:, 1:, :640], config=CONFIG).orders
    torch.testing.assert_close((q_order[1:, 2:, :640], k_order[1:, 1:, :640]), alone)


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float16, 64)], ids=str)
def test_the_kernels_fit_gfx942_and_compile_for_hopper(dtype, dim):
    q = torch.empty(1, 2, 8192, dim, dtype=dtype)
    call = q, q, q, key_padding(q, (0, 8000))
    config = SpargeConfig(min_tokens=0, dense_tokens=[(-77, None)])
    only = (
        "list_",
        "sample_",
        "measure_",
        "find_",
        "sketch_",
        "split_",
        "place_",
        "copy_",
        "survey_",
        "choose",
    )
    assert_fit_gfx942(compiled_kernels(GFX942, *call, config=config, only=only))
    kernels = compiled_kernels(SM90, *call, config=config, only=only)
    assert len({name.rstrip("'") for name in kernels}) == len(only)
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= 227 * 1024


def test_a_long_default_call_repeats_its_bits_and_replays_in_a_graph(gpu_runner):
    old, new = (clustered_qkv(9000, heads=(4, 2), device="cuda", seed=seed) for seed in range(2))
    expected = gpu_runner.attn(*new)
    pattern = gpu_runner.predict(*new[:2], config=SpargeConfig(regroup=True))
    assert pattern.density < 0.6
    assert_attends(expected, *new, chosen=pattern)
    graph = torch.cuda.CUDAGraph()
    with gpu_runner.active():
        sparge_rocm.warmup(*old, backend=gpu_runner.backend, return_lse=True)
        with torch.cuda.graph(graph):
            result = sparge_rocm.attn(*old, backend=gpu_runner.backend, return_lse=True)
    for target, x in zip(old, new, strict=True):
        target.copy_(x)
    for _ in range(20):
        graph.replay()
        torch.testing.assert_close(result, expected, **EXACTLY)
