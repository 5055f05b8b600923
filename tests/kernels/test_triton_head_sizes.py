"""`attn` on Triton with a V whose head size is not that of Q and K."""

import pytest
import torch
from support import cells_of, random_pattern
from support.triton_runners import everywhere, on_gpus

from sparge_rocm import SpargeConfig


def operands(runner, dim, dim_v, *lengths, **options):
    q, k, v = runner.qkv(*lengths, dim=max(dim, dim_v), **options)
    return q[..., :dim], k[..., :dim], v[..., :dim_v]


@pytest.mark.full
@everywhere
def test_192_and_128_with_probe_and_fill(runner):
    q, k, v = operands(runner, 192, 128, 260, 700, dtype=torch.bfloat16)
    runner.check(q, k, v, topk=0.3, is_causal=True, align="bottom_right")


@pytest.mark.full
@everywhere
def test_the_backward_pass(runner):
    q, k, v = operands(runner, 64, 80, 150, 200, heads=(2, 1))
    pattern = random_pattern(q, k, 0.8)
    runner.differentiates(q, k, v, cells_of(pattern, 150, 200), pattern=pattern)


@on_gpus
@pytest.mark.parametrize(
    ("dim", "dim_v", "settings"),
    [
        (192, 128, {"regroup": True}),
        (136, 256, {"predictor": "mean", "sim_threshold": 0.3}),
        (192, 128, {"pv_skip": "block", "pv_threshold": 3.0}),
        (256, 256, {"pv_skip": "block", "pv_threshold": 3.0}),
        (64, 128, {"block_m": 64}),
    ],
    ids=str,
)
def test_other_sizes_and_configs(runner, dim, dim_v, settings):
    q, k, v = operands(runner, dim, dim_v, 500, 900, batch=2, heads=(4, 2))
    runner.check(q, k, v, config=SpargeConfig(topk=0.3, **settings))


@on_gpus
@pytest.mark.parametrize(("dim", "dim_v"), [(64, 128), (128, 40)])
def test_eight_bits(runner, dim, dim_v):
    q, k, v = operands(runner, dim, dim_v, 500, 900, heads=(4, 2))
    exact, rounded = (
        runner.attn(q, k, v, config=SpargeConfig(topk=0.3, quant=quant))[0].float()
        for quant in ("none", "int8_fp8")
    )
    assert (rounded - exact).abs().sum() < 0.08 * exact.abs().sum()


@on_gpus
def test_the_backward_pass_of_192_and_128(runner):
    q, k, v = operands(runner, 192, 128, 300, 500, heads=(4, 2), dtype=torch.bfloat16)
    pattern = random_pattern(q, k, 0.8)
    runner.differentiates(q, k, v, cells_of(pattern, 300, 500), pattern=pattern)
