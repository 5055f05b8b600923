"""Keys that a pattern shows to no query, and queries that it shows no key, may hold anything.

A score that is seen and is not finite must show.
"""

import functools
import math
import random

import pytest
import torch
from support import key_padding, random_qkv
from support.gradients import assert_differentiates
from support.ops import Recording
from support.ranges import counts_of, packed_qkv, random_slices
from support.runners import Runner
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from sparge_rocm import BlockPattern, RangePlan, SpargeConfig, attn, range_attn

TORCH = Runner("torch", "cpu")


class Spoil(torch.autograd.Function):
    """Junk in some tokens of a tensor, or with `backward` in those of its gradient."""

    @staticmethod
    def forward(ctx, x, where, backward):
        junk = x.new_tensor([math.nan, math.inf, -math.inf, torch.finfo(x.dtype).max])
        junk = junk[torch.arange(where.numel(), device=x.device).view(where.shape) % 4]
        ctx.spoil = lambda y: torch.where(where[..., None], junk[..., None], y)
        ctx.backward = backward
        return x.clone() if backward else ctx.spoil(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.spoil(gradient) if ctx.backward else gradient, None, None


def assert_junk_is_harmless(function, q, k, v, counts, packed=False):
    """With junk in every such token, the results are those of dense attention without it."""
    seen = counts.to(q.device)[(None,) * (4 - counts.dim())] != 0
    seen = seen.expand(-1, q.shape[1], -1, -1)
    empty, unseen = ~seen.any(3), ~seen.any(2).unflatten(1, (k.shape[1], -1)).any(2)
    if packed:
        empty, unseen = empty[0].T, unseen[0].T

    def spoilt(*inputs):
        places = zip(inputs, (empty, unseen, unseen), strict=True)
        out, lse = function(*(Spoil.apply(x, where, False) for x, where in places))
        return Spoil.apply(out, empty, True), lse

    assert_differentiates(spoilt, q, k, v, counts, packed=packed)


GAPS = [(3, 100), (120, 250), (120, 200)], [(5, 90), (130, 260), (100, 101)], [1, 2, 0]
SLACK = [(0, 100), (100, 250)], [(0, 100), (100, 250)], [1, 1]


@pytest.mark.default_cases(r"ck-emulator.*gaps-q|triton.*slack-k")
@pytest.mark.parametrize("loop", ["q", "k"])
@pytest.mark.parametrize("slices", [GAPS, SLACK], ids=["gaps", "slack"])
def test_tokens_outside_all_ranges(runner, slices, loop):
    if runner.place == "emulator" and (slices, loop) != (GAPS, "q"):
        pytest.skip("the emulator takes one case")
    plan = RangePlan(*slices, loop=loop)
    function = functools.partial(range_attn, plan=plan, backend=runner.backend, return_lse=True)
    with runner.active():
        qkv = packed_qkv(runner, 270, 300, heads=(2, 1))
        assert_junk_is_harmless(function, *qkv, counts_of(slices, 270, 300), packed=True)


def test_slack_in_tiles_of_128(runner):
    """Hopper has kernels of its own for those."""
    if runner.place == "emulator":
        pytest.skip("the emulator takes smaller tiles")
    slices = [(2, 1020)], [(3, 1021)], [0]
    plan = RangePlan(*slices, loop="q")
    assert plan._block == 128
    function = functools.partial(range_attn, plan=plan, backend=runner.backend, return_lse=True)
    qkv = packed_qkv(runner, 1030, heads=(2, 1), dim=128)
    assert_junk_is_harmless(function, *qkv, counts_of(slices, 1030, 1030), packed=True)


@pytest.mark.parametrize("loop", ["q", "k"])
@pytest.mark.parametrize("seed", range(12))
def test_tokens_outside_random_ranges(seed, loop):
    slices = random_slices(330, 400, 2 + seed % 4, seed, (1, 64)[seed % 3 == 2])
    function = functools.partial(range_attn, plan=RangePlan(*slices, loop=loop), return_lse=True)
    qkv = packed_qkv(TORCH, 330, 400, dtype=torch.float32, dim=16)
    assert_junk_is_harmless(function, *qkv, counts_of(slices, 330, 400), packed=True)


def assert_bad_scores_show(function, q, k, v, seen, seed):
    """For packed operands: one channel of a seen key, or of a query that sees, is not finite."""
    rng, seen = random.Random(seed), seen.to(q.device) != 0
    query, key = rng.choice(seen.nonzero().tolist())
    q[..., 0], k[..., 0] = q[..., 0].abs() + 0.1, k[..., 0].abs() + 0.1
    clean = function(q, k, v)
    if seed % 2:
        k[key, :, 0], hit = (math.nan, math.inf)[seed // 2 % 2], seen[:, key]
    else:
        q[query, :, 0] = (math.nan, math.inf, -math.inf)[seed // 2 % 3]
        hit = torch.arange(len(q), device=q.device) == query
    out, lse = function(q.requires_grad_(), k, v)
    assert out[hit].isnan().all() and lse[hit].isnan().all()
    torch.testing.assert_close([out[~hit], lse[~hit]], [x[~hit] for x in clean])
    assert torch.autograd.grad(out, q, torch.ones_like(out))[0][hit].isnan().any(-1).all()


@pytest.mark.parametrize("loop", ["q", "k"])
@pytest.mark.parametrize("softcap", [0.0, 20.0])
@pytest.mark.parametrize("seed", range(6))
def test_a_bad_score_within_ranges_shows(runner, seed, softcap, loop):
    if runner.place == "emulator" and (seed not in (3, 4) or loop == "k" or not softcap):
        pytest.skip("the emulator takes two cases")
    slices = random_slices(150, 200, 4, seed)
    options = {"softcap": softcap, "backend": runner.backend, "return_lse": True}
    function = functools.partial(range_attn, plan=RangePlan(*slices, loop=loop), **options)
    with runner.active():
        qkv = packed_qkv(runner, 150, 200, heads=(1, 1))
        assert_bad_scores_show(function, *qkv, counts_of(slices, 150, 200), seed)


@pytest.mark.parametrize("seed", range(6))
def test_a_bad_score_that_a_mask_mod_keeps_shows(seed):
    settings = (MASK_MODS["holes"], 1, 1, 150, 200, "cpu")
    pattern = BlockPattern.from_flex(create_block_mask(*settings, (128, 32)[seed % 2]))

    def function(*packed):
        results = attn(*(x.transpose(0, 1)[None] for x in packed), pattern=pattern, return_lse=True)
        return [x[0].transpose(0, 1) for x in results]

    qkv = packed_qkv(TORCH, 150, 200)
    assert_bad_scores_show(function, *qkv, create_mask(*settings)[0, 0], seed)


MASK_MODS = {
    "holes": lambda b, h, q, k: (k % 7 != b) & (q % 11 != 3) & (k <= q + 40),
    "by KV head": lambda b, h, q, k: (k % 5 != h // 2) & (k % 3 != h) & (q % 13 != h),
    "ahead": lambda b, h, q, k: (k % 2 == 0) | (k > q + 9),
    "dilated": lambda b, h, q, k: (k % 3 == 0) | (q % 50 == 0),
}


@pytest.mark.parametrize(
    ("name", "masks"),
    [
        ("holes", None),
        ("holes", "padding"),
        ("by KV head", None),
        ("ahead", "causal"),
        ("dilated", "window"),
    ],
)
def test_tokens_that_a_mask_mod_hides(runner, name, masks):
    if runner.place == "emulator" and name != "by KV head":
        pytest.skip("the emulator takes one case")
    batch = 1 if runner.place == "emulator" else 2
    q, k, v = runner.qkv(140, 200, batch=batch, heads=(4, 2), dtype=torch.bfloat16)
    settings = (MASK_MODS[name], batch, 4, 140, 200, q.device)
    seen, options = create_mask(*settings), {}
    if masks == "padding":
        options["attn_mask"] = key_padding(k, (60, 200), (0, 150))
        seen = seen & options["attn_mask"]
    elif masks == "causal":
        seen, options = seen.tril(), {"is_causal": True}
    elif masks == "window":
        seen, options = seen.tril(4).triu(-9), {"window": (9, 4)}
    pattern = BlockPattern.from_flex(create_block_mask(*settings))
    function = functools.partial(
        attn, pattern=pattern, backend=runner.backend, return_lse=True, **options
    )
    with runner.active():
        assert_junk_is_harmless(function, q, k, v, seen)


@pytest.mark.parametrize("seed", range(8))
def test_tokens_that_a_random_mask_and_a_window_hide_together(seed):
    seq_q, seq_k = (300, 410) if seed % 2 else (410, 270)
    left, right = ((None, 20), (0, 0), (40, 70), (200, 3), (90, None))[seed % 5]
    cells = torch.rand(2, seq_q, seq_k, generator=torch.Generator().manual_seed(seed)) < 0.005
    cells[:, :128, 128:256] = seed % 3 == 0
    size = (128, 64, (64, 128), (128, 64))[seed % 4]
    flex = create_block_mask(lambda b, h, q, k: cells[h, q, k], 1, 2, seq_q, seq_k, "cpu", size)
    options = {"window": (left, right), "align": "bottom_right", "return_lse": True}
    function = functools.partial(attn, pattern=BlockPattern.from_flex(flex), **options)
    seen = cells if right is None else cells.tril(seq_k - seq_q + right)
    seen = seen if left is None else seen.triu(seq_k - seq_q - left)
    qkv = random_qkv(seq_q, seq_k, heads=(2, 2), dim=16, dtype=torch.float32)
    assert_junk_is_harmless(function, *qkv, seen)


def test_hidden_keys_do_not_reach_the_scales_of_8_bits():
    q, k, v = random_qkv(140, 200, heads=(4, 2))
    flex = create_block_mask(MASK_MODS["by KV head"], 1, 4, 140, 200, "cpu")
    options = {"pattern": BlockPattern.from_flex(flex), "config": SpargeConfig(quant="int8_fp8")}
    expected = attn(q, k, v, **options)
    for head in range(2):
        k[:, head, head::5] = v[:, head, head::5] = 6e4
    assert torch.equal(attn(q, k, v, **options), expected)


def test_calls_without_such_tokens_get_no_key_mask():
    def masked(function, *inputs, **options):
        with Recording() as recording:
            function(*inputs, **options)
        op, arguments = recording.calls["sparge_rocm::attn"]
        given = dict(zip((x.name for x in op._schema.arguments), arguments, strict=False))
        return given["key_mask"] is not None, given["options_empty_rows"]

    plan, qkv = RangePlan(*SLACK, loop="q"), packed_qkv(TORCH, 251)
    assert masked(range_attn, *(x[:250] for x in qkv), plan=plan) == (False, False)
    assert masked(range_attn, *qkv, plan=plan) == (True, True)
    flex = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 250, 250, "cpu")
    assert masked(attn, *random_qkv(250), pattern=BlockPattern.from_flex(flex)) == (False, False)


def test_a_compiled_call_hides_them_too():
    q, k, v = random_qkv(140, 200, heads=(4, 2), dtype=torch.float32)
    settings = (MASK_MODS["by KV head"], 1, 4, 140, 200, "cpu")
    pattern = BlockPattern.from_flex(create_block_mask(*settings))
    compiled = torch.compile(attn, backend="aot_eager", fullgraph=True)
    function = functools.partial(compiled, pattern=pattern, window=(9, 4), return_lse=True)
    assert_junk_is_harmless(function, q, k, v, create_mask(*settings).tril(4).triu(-9))
