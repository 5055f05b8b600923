"""The probe predictor, fill and the default rule, on every back end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_attends,
    assert_selects,
    key_padding,
    random_pattern,
    random_qkv,
    real_qkv,
    relative_l1,
)
from support.runners import Runner

import sparge_rocm
from sparge_rocm import SpargeConfig, reference

UNFORCED = {"attention_sink": False, "keep_diagonal": False}


def ours(**fields):
    return SpargeConfig(**{"predictor": "probe", "fill": True, "min_tokens": 0} | fields)


def white_noise(seq_q, seq_k, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = (seq_q, seq_k, seq_k)
    return [
        torch.randn(1, 1, n, 64, generator=generator).to(device, torch.float16) for n in lengths
    ]


def with_block_scores(runner, scores):
    """One query block that gives every key of block j the score `scores[j]`, at scale 1."""
    q = torch.zeros(1, 1, 128, 64, dtype=torch.float16, device=runner.device)
    k = q.new_zeros(1, 1, 128 * len(scores), 64)
    q[..., 0] = 1
    k[..., 0] = torch.tensor(scores).repeat_interleave(128)
    return q, k


def kept_columns(runner, q, k, config, **masks):
    pattern = runner.predict(q, k, scale=1.0, config=config, **masks)
    return pattern.to_mask()[0, 0, 0].nonzero().flatten().tolist()


def test_probe_finds_one_strong_key_that_the_block_mean_hides(runner):
    q, k = with_block_scores(runner, [1, 1, -1, 1])
    k[:, :, 300, 0] = 12
    assert kept_columns(runner, q, k, ours(topk=0, **UNFORCED)) == [2]
    assert kept_columns(runner, q, k, ours(topk=0, predictor="mean", **UNFORCED)) == [0]


def test_probe_gives_no_mass_to_keys_that_its_rows_cannot_see(runner):
    q, k = with_block_scores(runner, [0, 1, 0, 0])
    mask = key_padding(k, (5, 512))
    k[:, :, :5, 0] = 30
    k[:, :, 500:, 0] = 30  # the last probe row sees up to key 497
    masks = {"attn_mask": mask, "window": (None, 1), "align": "bottom_right"}
    assert kept_columns(runner, q, k, ours(topk=0, **UNFORCED), **masks) == [1]


def test_blocks_without_mass_tie_and_stay_candidates(runner):
    q, k = with_block_scores(runner, [-300, -200, 0, -60, -30])
    assert kept_columns(runner, q, k, ours(topk=0.6, **UNFORCED)) == [0, 2, 4]
    assert kept_columns(runner, q, k, ours(cdf=1, **UNFORCED)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "fields",
    [
        {"cdf": [0.2, 0.5, 0.9, 1.0]},
        {"topk": 0.3, "sim_threshold": [-1.0, 0.05, 0.15, 0.3], **UNFORCED},
        {},
    ],
    ids=str,
)
def test_probe_matches_the_reference(runner, fields):
    q, k, _ = runner.qkv(270, 1500, batch=2, heads=(4, 2))
    mask = key_padding(k, (0, 1400), (300, 1500))
    mask[0, ..., 500:700] = False
    options = {"attn_mask": mask, "window": (1100, 1), "align": "bottom_right", "scale": 0.4}
    pattern = runner.predict(q, k, config=ours(**fields), **options)
    assert_selects(pattern, q, k, config=ours(**fields), **options)
    assert 0.2 < pattern.density < 1


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize(
    ("lengths", "masks"),
    [
        ((1, 1), {}),
        ((1, 700), {}),
        ((129, 517), {}),
        ((530, 530), {"is_causal": True}),
        ((280, 700), {"is_causal": True, "align": "bottom_right"}),
        ((630, 390), {"is_causal": True, "align": "bottom_right"}),
        ((200, 900), {"window": (530, 30), "align": "bottom_right"}),
        ((140, 650), {"window": (0, None)}),
        ((260, 260), {"window": (0, 0)}),
    ],
    ids=str,
)
def test_lengths_and_bands(runner, lengths, masks):
    runner.check(*runner.qkv(*lengths), config=ours(topk=0.3, **UNFORCED), **masks)


@pytest.mark.parametrize(
    "fields",
    [
        {"block_m": 64},
        {"block_n": 64},
        {"predictor": "mean"},
        {"pipeline": "jenga"},
        {"dense_tokens": [(-10, None)]},
    ],
    ids=str,
)
def test_other_settings_with_grouped_heads(runner, fields):
    if runner.backend == "ck" and "block_n" in fields:
        pytest.skip("CK takes block_n=128 only")
    q, k, v = runner.qkv(150, 800, heads=(4, 2))
    runner.check(q, k, v, is_causal=True, align="bottom_right", config=ours(topk=0.2, **fields))


def test_padded_keys_reach_neither_the_probe_nor_the_fill(runner):
    q, k, v = runner.qkv(130, 700, batch=3)
    mask = key_padding(k, (0, 555), (140, 700), (0, 0))
    mask[0, ..., 130:300:3] = False
    options = {"attn_mask": mask, "config": ours(topk=0.2, **UNFORCED)}
    result = runner.check(q, k, v, **options)
    k, v = (x.masked_fill(~mask.mT, 1e4) for x in (k, v))
    torch.testing.assert_close(runner.attn(q, k, v, **options), result, atol=0, rtol=0)


def test_later_values_never_reach_a_causal_row(runner):
    q, k, v = runner.qkv(520)
    options = {"is_causal": True, "config": ours(topk=0, **UNFORCED)}
    out, _ = runner.attn(q, k, v, **options)
    v[:, :, 401:] = 1e4
    assert torch.equal(runner.attn(q, k, v, **options)[0][:, :, :401], out[:, :, :401])


@pytest.mark.parametrize("masks", [{}, {"window": (4500, 0), "align": "bottom_right"}], ids=str)
def test_more_than_one_pooled_tile(runner, masks):
    q, k, v = runner.qkv(130, 2 * 4096 + 700)
    runner.check(q, k, v, config=ours(topk=0.03), **masks)


@pytest.mark.parametrize("is_causal", [False, True])
def test_fill_is_exact_when_keys_and_values_are_constant_within_blocks(runner, is_causal):
    q, k, v = runner.qkv(256, 1024 if is_causal else 1000, heads=(2, 1))
    k, v = (x[:, :, ::128].repeat_interleave(128, 2)[:, :, : x.shape[2]] for x in (k, v))
    masks = {
        "attn_mask": key_padding(k, (150, 1024)),
        "is_causal": is_causal,
        "align": "bottom_right",
    }
    result = runner.attn(q, k, v, config=ours(topk=0), **masks)
    assert_attends(result, q, k, v, pattern=random_pattern(q, k, 1.0), **masks)
    unfilled, _ = runner.attn(q, k, v, config=ours(topk=0, fill=False), **masks)
    assert relative_l1(unfilled, result[0]) > 0.1


def test_fill_is_exact_when_all_queries_are_equal(runner):
    q, k, v = runner.qkv(128, 900)
    q = q[:, :, :1].expand_as(q)
    out, lse = runner.attn(q, k, v, config=ours(topk=0))
    expected, expected_lse = reference.attn(q, k, v, topk=1)
    assert relative_l1(out, expected) < 2e-3
    torch.testing.assert_close(lse.double(), expected_lse, atol=2e-3, rtol=0)


def test_a_pattern_is_never_filled_in(runner):
    q, k, v = runner.qkv(130, 500)
    pattern = random_pattern(q, k)
    result = runner.attn(q, k, v, pattern=pattern, config=ours())
    assert_attends(result, q, k, v, pattern=pattern, config=ours(fill=False))


def test_a_nan_query_that_probe_and_fill_both_sample_spoils_only_its_own_row(runner):
    q, k, v = runner.qkv(149, 600)
    q[0, 0, 16, 3] = torch.nan
    out, _ = runner.attn(q, k, v, config=ours(topk=0.2))
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 0, 16]]


def test_huge_scores_stay_finite(runner):
    q, k, v = runner.qkv(128, 600)
    out, lse = runner.attn(q.sign() * 1e4, k.sign() * 1e4, v, config=ours(topk=0.2))
    assert lse.isfinite().all()
    assert out.abs().max() <= v.abs().max()


@pytest.mark.parametrize("mode", ["warp", "block"])
def test_pv_skip_spares_the_fill(runner, mode):
    """Blocks 1 to 4 are weak enough to skip. Kept block 1 is skipped; the dropped ones are not."""
    q, k = with_block_scores(runner, [0, -5, -6, -6, -6])
    v = torch.zeros_like(k)
    v[:, :, 128:256, 0], v[:, :, 256:, 1] = 100, 100
    config = ours(topk=0.4, pv_skip=mode, pv_threshold=4.0)
    out, _ = runner.check(q, k, v, scale=1.0, config=config)
    assert not out[..., 0].any()
    assert (out[..., 1] > 0.7).all()


@pytest.mark.parametrize(("quant", "bound"), [("int8", 0.035), ("int8_fp8", 0.05)])
def test_fill_with_eight_bits(runner, quant, bound):
    q, k, v = runner.qkv(140, 900, heads=(2, 1))
    k += 2  # smoothing must treat pooled and kept keys alike
    options = {"attn_mask": key_padding(k, (0, 850)), "config": ours(topk=0.2, quant=quant)}
    out, lse = runner.attn(q, k, v, **options)
    expected, expected_lse = reference.attn(
        q, k, v, chosen=runner.predict(q, k, **options), **options
    )
    assert relative_l1(out, expected) <= bound
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.1, rtol=0)


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize(("weak", "kept"), [(4, 16), (5, 11)])
def test_only_the_default_rule_rounds_a_nearly_full_row_up(runner, weak, kept):
    q, k = with_block_scores(runner, [0] * (16 - weak) + [-10] * weak)
    assert len(kept_columns(runner, q, k, ours())) == kept
    assert len(kept_columns(runner, q, k, ours(cdf=0.99))) == 16 - weak


@pytest.mark.parametrize(
    ("lengths", "masks"),
    [
        ((130, 40 * 128 + 1), {}),
        ((641, 641), {"is_causal": True}),
        ((200, 1200), {"window": (700, 130), "align": "bottom_right"}),
    ],
    ids=str,
)
def test_the_default_is_dense_on_white_noise(runner, lengths, masks):
    q, k, v = white_noise(*lengths, runner.device)
    result = runner.attn(q, k, v, config=ours(), **masks)
    assert_attends(result, q, k, v, pattern=random_pattern(q, k, 1.0), **masks)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.tuples(st.integers(1, 3000), st.integers(1, 6000)),
    window=st.tuples(st.none() | st.integers(0, 3000), st.none() | st.integers(0, 1000)),
    align=st.sampled_from(["top_left", "bottom_right"]),
    padding=st.tuples(st.integers(0, 300), st.integers(0, 300)),
    block_m=st.sampled_from([64, 128]),
    block_n=st.sampled_from([64, 128]),
)
def test_white_noise_keeps_every_block_under_any_mask(
    lengths, window, align, padding, block_m, block_n
):
    q, k, _ = white_noise(*lengths)
    mask = key_padding(k, (padding[0], lengths[1] - padding[1]))
    config = ours(block_m=block_m, block_n=block_n)
    pattern = sparge_rocm.predict(q, k, mask, window=window, align=align, config=config)
    assert pattern.density == pattern.to_mask().any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_torch_back_end_in_small_steps_with_a_narrower_v(dtype, monkeypatch):
    monkeypatch.setattr("sparge_rocm.backends.torch.common.cells_at_once", lambda call: 2**14)
    q, k, v = random_qkv(600, 900, batch=2, heads=(4, 2), dtype=dtype)
    Runner("torch", "cpu").check(q, k, v[..., :24], window=(None, 200), config=ours(topk=0.3))


def test_each_idea_lowers_the_error_on_real_activations():
    q, k, v = real_qkv(1024, torch.float32)
    dense = sparge_rocm.attn(q, k, v, is_causal=True, topk=1)
    steps = [{"predictor": "mean", "fill": False}, {"fill": False}, {}]
    configs = [ours(topk=0.5, **UNFORCED, **step) for step in steps]  # equally many blocks
    outs = [sparge_rocm.attn(q, k, v, is_causal=True, config=config) for config in configs]
    errors = [relative_l1(out, dense) for out in outs]
    assert errors[0] > errors[1] > errors[2]


def test_a_causal_output_does_not_depend_on_later_blocks(runner):
    inputs = runner.qkv(768)
    config = SpargeConfig(topk=0.2, predictor="probe", fill=True, keep_diagonal=False)
    before, _ = runner.attn(*inputs, is_causal=True, config=config)
    for x in inputs:
        x[:, :, 512:] += 3
    after, _ = runner.attn(*inputs, is_causal=True, config=config)
    assert torch.equal(before[:, :, :512], after[:, :, :512])
