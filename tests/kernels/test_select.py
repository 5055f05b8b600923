"""Block selection with the mean predictor, on every back end."""

import functools

import pytest
import torch
from support import assert_selects, key_padding

from sparge_rocm import SpargeConfig

mean_config = functools.partial(SpargeConfig, predictor="mean", fill=False)
UNFORCED = {"attention_sink": False, "keep_diagonal": False}


def with_block_masses(runner, masses):
    """One query block whose pooled softmax over the key blocks is `masses`, at scale 1."""
    q = torch.zeros(1, 1, 128, 64, dtype=torch.float16, device=runner.device)
    k = q.new_zeros(1, 1, 128 * len(masses), 64)
    q[..., 0] = 1
    k[..., 0] = torch.tensor(masses).log().repeat_interleave(128)
    return q, k


def kept_columns(runner, masses, **settings):
    config = mean_config(**UNFORCED | settings)
    pattern = runner.predict(*with_block_masses(runner, masses), scale=1.0, config=config)
    return pattern.to_mask().flatten().nonzero().flatten().tolist()


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"cdf": 0.9}, [0, 1, 3]),  # includes the block that crosses the threshold
        ({"cdf": 0.79}, [1, 3]),
        ({"cdf": 0.0}, [1]),
        ({"topk": 0.74}, [1, 3]),
        ({"topk": 0.75}, [0, 1, 3]),
        ({"topk": 0.0}, [1]),
        ({"topk": 0.25, "attention_sink": True}, [0, 1]),  # forced blocks come on top
    ],
    ids=str,
)
def test_the_two_rules(runner, rule, expected):
    assert kept_columns(runner, [0.15, 0.5, 0.05, 0.3], **rule) == expected


@pytest.mark.parametrize("rule", [{"topk": 0.5}, {"cdf": 0.55}], ids=str)
def test_ties_go_to_the_lower_index(runner, rule):
    assert kept_columns(runner, [1, 1, 1, 1, 2, 1], **rule) == [0, 1, 4]


def test_blocks_whose_mass_underflows_are_still_ranked_and_cdf_1_keeps_them(runner):
    q, k = with_block_masses(runner, [1e-3, 1.0, 1e-2, 1e-4])
    masks = [
        runner.predict(q, k, scale=100.0, config=mean_config(**UNFORCED, **rule)).to_mask()
        for rule in ({"topk": 0.5}, {"cdf": 1.0})
    ]
    assert [mask.flatten().tolist() for mask in masks] == [[0, 1, 1, 0], [1, 1, 1, 1]]


def test_topk_counts_visible_blocks_and_density_does_too(runner):
    q, k, _ = runner.qkv(8 * 128)
    pattern = runner.predict(q, k, is_causal=True, config=mean_config(topk=0.5, **UNFORCED))
    assert pattern.to_mask().sum(-1).flatten().tolist() == [1, 1, 1, 2, 2, 3, 3, 4]
    assert pattern.density == 17 / 36


@pytest.mark.default_cases(r"True.*sim_threshold")
@pytest.mark.parametrize(
    "settings",
    [
        {"topk": [0.1, 0.3, 0.6, 1.0], **UNFORCED},
        {"cdf": [0.2, 0.5, 0.9, 1.0]},
        {"topk": 0.3, "sim_threshold": [-1.0, 0.05, 0.15, 0.3], **UNFORCED},
        {"cdf": 0.5, "sim_threshold": 0.15, "smooth_k": False},
        {"topk": 0.0, "dense_tokens": [(130, 140), (-20, None), (700, 600), (5000, None)]},
    ],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
def test_settings_match_the_reference(runner, settings, masked):
    q, k, _ = runner.qkv(530, 1200, batch=2, heads=(4, 2))
    k += 0.5
    options = {"config": mean_config(**settings)}
    if masked:
        mask = key_padding(k, (0, 1000), (300, 1200))
        mask[0, ..., 500:700] = False
        options |= {"attn_mask": mask, "window": (600, 0), "align": "bottom_right"}
    pattern = runner.predict(q, k, **options)
    assert_selects(pattern, q, k, **options)
    assert 0.2 < pattern.density < 1


def test_a_block_is_invisible_when_the_band_meets_only_its_padding(runner):
    q, k, _ = runner.qkv(128, 384)
    mask = key_padding(k, (0, 384))
    mask[..., 128:160] = False
    for right, expected in ((32, [1, 0, 0]), (33, [1, 1, 0])):
        pattern = runner.predict(q, k, attn_mask=mask, window=(None, right), topk=1.0)
        assert pattern.to_mask().flatten().tolist() == expected


@pytest.mark.parametrize("rule", [{"topk": 0.3}, {"cdf": 0.7}], ids=str)
def test_a_row_of_many_blocks(runner, rule):
    q, k, _ = runner.qkv(100, 128 * 300 + 5)
    config = mean_config(**rule)
    assert_selects(runner.predict(q, k, config=config), q, k, config=config)


def test_a_zero_block_is_not_self_similar(runner):
    q, k, _ = runner.qkv(256, 512)
    q[:, :, :128] = 0
    config = mean_config(topk=0, sim_threshold=0.0, **UNFORCED)
    assert runner.predict(q, k, config=config).to_mask().sum(-1).flatten().tolist() == [4, 1]
