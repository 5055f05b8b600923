"""Objects that a release pickled, after they had been used, open and give the same results."""

from pathlib import Path

import pytest
import torch
from support import random_qkv
from torch.nn.attention.flex_attention import create_block_mask

import sparge_rocm
from sparge_rocm import BlockPattern, RangePlan, SpargeConfig, TokenOrder


def stripes(b, h, query, key):
    return (query + key) % 3 > 0


def make():
    ranges = [[0, 90], [70, 300]], [[5, 200], [211, 299]], ["causal", "full"]
    return {
        "config": SpargeConfig(cdf=(0.3, 0.6), dense_tokens=[(-5, None)]),
        "pattern": BlockPattern.from_mask(torch.ones(1, 1, 3, 3, dtype=torch.bool).tril()),
        "flex": BlockPattern.from_flex(create_block_mask(stripes, 1, 1, 300, 300, "cpu")),
        "loop q": RangePlan(*ranges, loop="q"),
        "loop k": RangePlan(*ranges, loop="k"),
        "order": TokenOrder((15, 20)),
    }


def use(thing):
    q, k, v = (x.requires_grad_() for x in random_qkv(300, heads=(2, 2), dtype=torch.float32))
    if isinstance(thing, SpargeConfig):
        return [sparge_rocm.attn(q, k, v, config=thing)]
    if isinstance(thing, TokenOrder):
        return [thing.apply(q)]
    if isinstance(thing, RangePlan):
        out = sparge_rocm.range_attn(*(x[0].transpose(0, 1) for x in (q, k, v)), plan=thing)
    else:
        out = sparge_rocm.attn(q, k, v, pattern=thing)
    return [out, *torch.autograd.grad(out.square().sum(), (q, k, v))]


@pytest.mark.parametrize("name", ["config", "pattern", "flex", "loop q", "loop k", "order"])
def test_a_released_pickle_opens(name):
    stored = torch.load(
        Path(__file__).parents[1] / "data" / "objects_75a2a54.pt", weights_only=False
    )
    new = make()[name]
    assert type(stored[name]) is type(new)
    assert vars(stored[name]).keys() == vars(new).keys()
    assert name != "config" or stored[name].regroup is False  # as it was calibrated
    torch.testing.assert_close(use(stored[name]), use(new), atol=0, rtol=0)
