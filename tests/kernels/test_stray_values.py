"""Seeded properties of `attn`: what no query sees never matters, and what a row sees shows."""

import math
import random

import pytest
import torch
from support import key_padding, random_pattern, relative_l1

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig

EXACTLY = {"atol": 0, "rtol": 0}
NOT_FINITE = (math.nan, math.inf, -math.inf)
CONFIGS = {
    "probe and fill": SpargeConfig(topk=0.3),
    "means": SpargeConfig(cdf=0.6, predictor="mean", fill=False, sim_threshold=0.05),
    "8 bits": SpargeConfig(topk=0.3, quant="int8_fp8"),
    "pv-skip": SpargeConfig(topk=0.3, fill=False, pv_skip="warp", pv_threshold=3.0),
}
every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def seeds(runner):
    """The emulator is slow, and each seed takes the next kind of value."""
    return range(1 if runner.place == "emulator" else 6)


def with_junk(x, where, seed):
    """NaN, infinities and huge numbers, mixed, in the tokens that `where` marks."""
    choices = torch.tensor([*NOT_FINITE, 6e4, -6e4], dtype=x.dtype)
    picks = torch.randint(5, x.shape, generator=torch.Generator().manual_seed(seed))
    return x.where(~where.to(x.device)[..., None], choices[picks].to(x.device))


@pytest.mark.default_cases(r"padding-8 bits|unused cache-probe|before the window-pv-skip")
@every_config
@pytest.mark.parametrize("kind", ["padding", "unused cache", "before the window"])
def test_keys_that_no_query_sees_change_nothing(runner, config, kind):
    for seed in seeds(runner):
        rng = random.Random(seed)
        seq_q, seq_k = rng.randint(130, 200), rng.randint(700, 900)
        q, k, v = runner.qkv(seq_q, seq_k, seed=seed)
        keys, edge = torch.arange(seq_k), rng.randint(150, 250)
        masks, unseen = {
            "padding": (
                {"attn_mask": key_padding(k, (edge, seq_k - 9))},
                (keys < edge) | (keys >= seq_k - 9),
            ),
            "unused cache": ({"window": (None, 2 * edge)}, keys >= seq_q + 2 * edge),
            "before the window": (
                {"window": (2 * edge, None), "align": "bottom_right"},
                keys < seq_k - seq_q - 2 * edge,
            ),
        }[kind]
        spoilt = (with_junk(x, unseen, seed) for x in (k, v))
        expected = runner.attn(q, k, v, config=config, **masks)
        assert expected[0].isfinite().all()
        torch.testing.assert_close(
            runner.attn(q, *spoilt, config=config, **masks), expected, **EXACTLY
        )


def test_blocks_that_a_pattern_drops_do_not_reach_the_8_bit_scales(runner):
    q, k, v = runner.qkv(40, 512)
    pattern = BlockPattern.from_mask(torch.tensor([[[[1, 0, 1, 0]]]], device=q.device).bool())
    spoilt = (with_junk(x, torch.arange(512) // 128 % 2 == 1, 0) for x in (k, v))
    options = {"pattern": pattern, "config": CONFIGS["8 bits"]}
    torch.testing.assert_close(
        runner.attn(q, *spoilt, **options), runner.attn(q, k, v, **options), **EXACTLY
    )


@pytest.mark.default_cases(r"probe and fill|8 bits")
@every_config
def test_a_later_block_leaves_causal_rows_alone(runner, config):
    for seed in seeds(runner):
        q, k, v = runner.qkv(256, 1024, seed=seed)
        options = {"is_causal": True, "align": "bottom_right", "config": config}
        q = torch.cat([q, q[:, :, :128]], 2)
        spoilt = k.clone(), v.clone()
        for x in spoilt:
            x[:, :, 900 + seed, seed] = NOT_FINITE[seed % 3]
        (out, lse), (clean, clean_lse) = (runner.attn(q, *x, **options) for x in (spoilt, (k, v)))
        assert out[:, :, :256].isfinite().all() and not out[:, :, 270:].isfinite().all(-1).any()
        if config.quant == "none" and config.sim_threshold is None:  # those read K's mean
            torch.testing.assert_close(out[:, :, :256], clean[:, :, :256], **EXACTLY)
            torch.testing.assert_close(lse[:, :, :256], clean_lse[:, :, :256], **EXACTLY)
        else:
            assert relative_l1(out[:, :, :256], clean[:, :, :256]) < 0.05


@every_config
def test_padded_queries_leave_their_neighbours_alone(runner, config):
    for seed in seeds(runner):
        q, k, v = runner.qkv(256, 900, seed=seed)
        start = random.Random(seed).randint(135, 200)
        zeroed, spoilt = q.clone(), q.clone()
        zeroed[:, :, start:], spoilt[:, :, start:] = 0, NOT_FINITE[seed % 3]
        (out, lse), (expected, _) = (runner.attn(x, k, v, config=config) for x in (spoilt, zeroed))
        torch.testing.assert_close(out[:, :, :start], expected[:, :, :start], **EXACTLY)
        assert out[:, :, start:].isnan().all() and lse[:, :, start:].isnan().all()


@pytest.mark.default_cases("int8_fp8")
@pytest.mark.parametrize("quant", ["none", "int8_fp8"])
def test_a_query_that_sees_nothing_may_hold_anything(runner, quant):
    q, k, v = runner.qkv(200)
    options = {"attn_mask": key_padding(k, (70, 200)), "is_causal": True}
    options["config"] = SpargeConfig(topk=0.3, quant=quant)
    out, lse = runner.attn(with_junk(q, torch.arange(200) < 70, 0), k, v, **options)
    assert not out[:, :, :70].any() and (lse[:, :, :70] == -math.inf).all()
    torch.testing.assert_close((out, lse), runner.attn(q, k, v, **options), **EXACTLY)


@every_config
def test_a_key_that_is_not_finite_shows_in_every_row_that_sees_it(runner, config):
    for seed in range(3) if runner.place == "emulator" else range(9):
        q, k, v = runner.qkv(100, 900, heads=(1, 1), seed=seed)
        k = k.clone()
        k[0, 0, random.Random(seed).randrange(300, 900), 5] = NOT_FINITE[seed % 3]
        out, lse = runner.attn(q, k, v, config=config)
        scores = q.float() @ k.float().mT
        shows = (scores.isnan() | (scores == math.inf)).any(-1)  # -inf may simply weigh nothing
        assert shows.any() and out[shows].isnan().all() and lse[shows].isnan().all()


@pytest.mark.parametrize("config", [CONFIGS["probe and fill"], CONFIGS["8 bits"]], ids=["16", "8"])
def test_a_value_that_is_not_finite_shows_through_fill(runner, config):
    for seed in seeds(runner):
        q, k, v = runner.qkv(100, 900, seed=seed)
        dropped = ~runner.predict(q, k, config=config).to_mask()[0, 0, 0]
        v = v.clone()
        v[:, :, 128 * int(dropped.nonzero()[0]) + 7, 3] = NOT_FINITE[(seed + 1) % 3]
        assert not runner.attn(q, k, v, config=config)[0].isfinite().all(-1).any()


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize("masks", [{}, {"is_causal": True}], ids=["full tiles", "masked tiles"])
def test_a_row_whose_scores_are_all_minus_infinity_is_not_an_empty_row(runner, masks):
    q, k, v = (x.clone() for x in runner.qkv(40, 128))
    q[..., 0], k[..., 0] = 1, -math.inf
    out, lse = runner.attn(q, k, v, topk=1.0, **masks)
    assert out.isnan().all() and lse.isnan().all()


@pytest.mark.parametrize("kind", ["left padding", "unused cache"])
def test_unseen_tokens_leave_the_gradients_alone(runner, kind):
    q, k, v = runner.qkv(200, 200 if kind == "left padding" else 300)
    keys, options = (
        torch.arange(k.shape[2]),
        {"is_causal": True, "pattern": random_pattern(q, k, 1.0)},
    )
    unseen, idle = keys >= 200, torch.zeros(200, dtype=torch.bool)
    if kind == "left padding":
        options["attn_mask"], unseen, idle = key_padding(k, (70, 200)), keys < 70, keys < 70

    def gradients(q, k, v, d_out):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        with runner.active():
            out = sparge_rocm.attn(*leaves, backend=runner.backend, **options)
            return torch.autograd.grad(out, leaves, d_out)

    inputs = q, k, v, q.flip(2)
    spoilt = (
        with_junk(x, where, 0)
        for x, where in zip(inputs, (idle, unseen, unseen, idle), strict=True)
    )
    for found, expected in zip(gradients(*spoilt), gradients(*inputs), strict=True):
        assert relative_l1(found, expected) < 1e-3  # atomic additions come in any order


def test_fp8_keeps_the_mass_of_many_faint_keys(runner):
    """One key leads all others by 6 to 16 nats. Half of V's channels tell the two kinds apart."""
    keys = 2048 if runner.place == "emulator" else 32768
    q, k, v = (x.clone() for x in runner.qkv(32, keys, heads=(1, 1)))
    q, k = q * 0, k * 0.05
    q[..., 0], k[..., 0] = torch.linspace(6, 16, 32), 0
    k[0, 0, 0, 0], v[:], v[0, 0, 0, 32:] = 8, 1, 0
    out, _ = runner.attn(q, k, v, config=SpargeConfig(topk=1, quant="int8_fp8"))
    exact = (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
    torch.testing.assert_close(out.double(), exact, atol=0, rtol=0.1)  # the faint keys' own share
    assert (out[..., :32] - 1).abs().max() < 0.02
