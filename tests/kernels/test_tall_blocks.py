"""Blocks of 256 queries and 64 keys."""

import pytest
from support import random_pattern, random_qkv

from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm._api.attn import prepare

TALL = (256, 64)


def tall(**fields):
    return SpargeConfig(block_m=256, block_n=64, **fields)


@pytest.fixture
def runner(runner):
    if runner.backend == "ck":
        pytest.skip("tests/ck covers CK's tall instances")
    return runner


def test_no_other_block_has_a_side_of_256():
    with pytest.raises(ValueError, match="block_m=256 needs block_n=64, not 128"):
        SpargeConfig(block_m=256)
    with pytest.raises(ValueError, match="block_n=256"):
        SpargeConfig(block_m=64, block_n=256)


def test_a_tall_pattern_runs_whole_unless_that_would_widen_the_vote():
    q, k, v = random_qkv(300)
    pattern = BlockPattern.from_lut(*random_pattern(q, k, 0.5, TALL).to_lut(), TALL)
    configs = None, tall(pv_skip="block"), SpargeConfig(pv_skip="block")
    problems = [prepare(q, k, v, pattern=pattern, config=x).problem for x in configs]
    assert [x.block_mask.shape[2:] for x in problems] == [(2, 5), (2, 5), (3, 5)]
    assert [x.options.block_m for x in problems] == [256, 256, 128]


def test_a_tall_pattern_matches_the_reference(runner):
    q, k, v = runner.qkv(400, 600, dim=128)
    runner.check(q, k, v, pattern=random_pattern(q, k, 0.5, TALL), config=tall())


def test_the_probe_and_fill_match_the_reference_under_a_causal_mask(runner):
    q, k, v = runner.qkv(700, 1200)
    options = {"is_causal": True, "align": "bottom_right", "config": tall(topk=0.2, min_tokens=0)}
    runner.check(q, k, v, **options)
    assert not runner.predict(q, k, **options).to_mask()[..., 0, :8].all()  # some are filled in
