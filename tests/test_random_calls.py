"""Seeded random combinations of shapes, masks and settings, against the reference."""

import random

import pytest
import torch
from support import key_padding

from sparge_rocm import SpargeConfig


@pytest.mark.parametrize("first", range(10))
def test_random_calls(runner, first):
    for seed in range(first, 10 if runner.place == "emulator" else 60, 10):
        check_random_call(runner, seed)


def check_random_call(runner, seed):
    draw = random.Random(seed)
    seq_q, seq_k = (draw.choice([draw.randint(1, 130), draw.randint(131, 900)]) for _ in "qk")
    q, k, v = runner.qkv(seq_q, seq_k, batch=2, heads=draw.choice([(1, 1), (2, 1)]), seed=seed)
    options = {"is_causal": draw.random() < 0.4, "align": draw.choice(["top_left", "bottom_right"])}
    if draw.random() < 0.4:
        options["window"] = (draw.randint(-1, 500), draw.randint(-1, 300))
    if draw.random() < 0.5:
        spans = [sorted(draw.randint(0, seq_k) for _ in "ab") for _ in range(2)]
        holes = torch.tensor([draw.random() < 0.05 for _ in range(seq_k)], device=k.device)
        options["attn_mask"] = key_padding(k, *spans) & ~holes
    if draw.random() < 0.5:
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        options["layout"] = "bshd"
    options["config"] = SpargeConfig(
        **{draw.choice(["topk", "cdf"]): draw.random()},
        predictor=draw.choice(["mean", "probe"]),
        fill=draw.random() < 0.5,
        attention_sink=draw.random() < 0.5,
        keep_diagonal=draw.random() < 0.5,
    )
    runner.check(q, k, v, **options)
