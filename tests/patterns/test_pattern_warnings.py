"""Patterns that are almost surely mistakes run, and say so."""

import pytest
import torch
from support import random_qkv

from sparge_rocm import RangePlan, attn, predict

CAUSAL = {"is_causal": True}


@pytest.mark.parametrize(
    ("edges", "name"),
    [(([100, 300],), "cu_seqlens"), (([0, 9], [4, 9]), "cu_seqlens_k"), (([0, 100, 300],), None)],
)
def test_cu_seqlens_without_their_leading_zero(notices, edges, name):
    RangePlan.from_cu_seqlens(*edges)
    assert f"{name} does not start with 0" in notices.text if name else not notices.text


@pytest.mark.parametrize(
    ("predicted", "used", "warns"),
    [
        (CAUSAL, {}, True),
        (CAUSAL, {**CAUSAL, "align": "bottom_right"}, True),
        ({"window": (50, 0)}, CAUSAL, True),
        (CAUSAL, CAUSAL, False),
        (CAUSAL, {"window": (50, 0)}, False),
        ({"window": (199, 299)}, {}, False),
        ({}, CAUSAL, False),
    ],
)
def test_a_prediction_that_is_used_without_its_mask(notices, predicted, used, warns):
    q, k, v = random_qkv(200, 300, dtype=torch.float32)
    attn(q, k, v, pattern=predict(q, k, topk=1.0, **predicted).to("cpu"), **used)
    assert ("predicted with a causal mask or window" in notices.text) == warns


def test_that_warning_is_traced(notices):
    def attend(q, k, v):
        return attn(q, k, v, pattern=predict(q, k, topk=1.0, is_causal=True))

    qkv = random_qkv(200, dtype=torch.float32)
    out = torch.compile(attend, backend="eager", fullgraph=True, dynamic=True)(*qkv)
    assert "predicted with a causal mask or window" in notices.text
    torch.testing.assert_close(out, attend(*qkv))
