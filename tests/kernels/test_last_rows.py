"""Under the probe, the last 128 real queries of a causal sequence keep every block."""

import pytest
import torch
from support import key_padding

from sparge_rocm import SpargeConfig

CAUSAL = {"is_causal": True, "align": "bottom_right"}


def dense_rows(runner, q, k, **options):
    kept = runner.predict(q, k, topk=0.0, **CAUSAL, **options).to_mask()
    visible = runner.predict(q, k, topk=1.0, **CAUSAL, **options).to_mask()
    return [row.nonzero()[:, 0].tolist() for row in (kept == visible).all(-1).all(1)]


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize(
    ("seq_q", "block_m", "rows"),
    [(384, 128, [2]), (385, 128, [2, 3]), (383, 128, [1, 2]), (300, 64, [2, 3, 4]), (5, 128, [0])],
)
def test_wherever_the_blocks_fall(runner, seq_q, block_m, rows):
    q, k, _ = runner.qkv(seq_q, 1200)
    assert dense_rows(runner, q, k, config=SpargeConfig(block_m=block_m)) == [rows]


def test_wherever_the_padding_falls(runner):
    q, k, _ = runner.qkv(768, 1536, batch=3, heads=(1, 1))
    mask = key_padding(k, (100, 1536), (0, 768 + 300), (0, 768 + 560))
    mask[2, ..., 768 + 200 : 768 + 520] = False  # 40 real queries, a hole, and 88 more before it
    assert dense_rows(runner, q, k, attn_mask=mask) == [[5], [1, 2, 5], [0, 1, 4, 5]]


def test_spargeattns_rule_and_calls_that_are_not_causal_stay_as_they_are(runner):
    q, k, _ = runner.qkv(384, 1200)
    assert dense_rows(runner, q, k, config=SpargeConfig(predictor="mean")) == [[]]
    assert not runner.predict(q, k, topk=0.0).to_mask().all(-1).any()


def test_the_last_query_finds_a_key_that_no_probe_row_looks_at(runner):
    q, k, v = (x.clone() for x in runner.qkv(256, 1280, heads=(1, 1)))
    needle = torch.nn.functional.normalize(v[0, 0, 0].float(), dim=0) * 14
    q[0, 0, -1] = k[0, 0, 333] = needle
    out, _ = runner.attn(q, k, v, topk=0.1, **CAUSAL)
    torch.testing.assert_close(out[0, 0, -1], v[0, 0, 333], atol=0.02, rtol=0)
