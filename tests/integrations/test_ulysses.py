"""A layer's call over ranks against one device. `check_` functions run on every rank."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import random_qkv
from support.ranks import Ranks

from sparge_rocm import SpargeConfig, attn
from sparge_rocm.distributed._balance import Balance
from sparge_rocm.distributed._joint import Shares, within
from sparge_rocm.integrations import Layers, _layers
from sparge_rocm.integrations._diffusion import ulysses

TEXT, IMAGE = [30, 0, 41], [300, 333, 7]
TOKENS = sum(TEXT + IMAGE)
SMALL = SpargeConfig(block_m=64, block_n=64)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(3, tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


def mine(x, first, replicated=False):
    rank = dist.get_rank()
    text, image = x.split([sum(TEXT), sum(IMAGE)], 2) if first else x.split(sum(IMAGE), 2)[::-1]
    parts = [text if replicated else text.split(TEXT, 2)[rank], image.split(IMAGE, 2)[rank]]
    return torch.cat(parts if first else parts[::-1], 2)


def spread(tensors, config, first=True, replicated=False, balance=None, **options):
    text = [sum(TEXT)] * 3 if replicated else TEXT
    shares = Shares.of([a + b for a, b in zip(text, IMAGE, strict=True)], text, first, replicated)
    layer = Layers(config=config)._layer("")._replace(text=span(first))
    local = [mine(x, first, replicated) for x in tensors]
    balance = balance or Balance()
    return ulysses.attend(layer, *local, group=None, shares=shares, balance=balance, **options)


def span(first):
    return (0, sum(TEXT)) if first else (-sum(TEXT), None)


def inputs(heads):
    return random_qkv(TOKENS, TOKENS, batch=2, heads=heads, dim=16, dtype=torch.float32)


def check_equals_one_device():
    padding = torch.arange(TOKENS) % 7 != torch.arange(2).view(2, 1, 1, 1)
    for heads, config, first, replicated, mask in [
        ((4, 4), replace(SMALL, topk=(0.2, 1.0, 0.5, 0.3)), True, False, None),
        ((4, 4), replace(SMALL, cdf=(0.2, 0.9, 0.5, 0.3), regroup=True), False, False, padding),
        ((8, 4), replace(SMALL, cdf=0.4), True, True, padding),
        ((2, 2), replace(SMALL, topk=0.3), False, True, None),  # a rank has no head
    ]:
        tensors = inputs(heads)
        expected = attn(*tensors, mask, config=replace(config, dense_tokens=span(first)))
        out = spread(tensors, config, first, replicated, attn_mask=mask)
        torch.testing.assert_close(out, mine(expected, first, replicated))


def check_gradients_equal_one_device():
    config = replace(SMALL, topk=0.3, fill=False)
    for heads in ((4, 4), (2, 2)):
        tensors = [x.requires_grad_() for x in inputs(heads)]
        expected = attn(*tensors, config=replace(config, dense_tokens=span(True)))
        gradients = [
            [mine(x, True) for x in torch.autograd.grad(out.square().sum(), tensors)]
            for out in (spread(tensors, config), expected)
        ]
        torch.testing.assert_close(*gradients)


def check_padding_for_the_ranks_changes_nothing():
    tensors, config = inputs((3, 3)), replace(SMALL, cdf=0.4)
    short = [x[:, :, :-2].clone() for x in tensors]
    for x in tensors:
        x[:, :, -2:] = torch.nan
    expected = attn(*short, config=replace(config, dense_tokens=span(True)))
    padded = torch.nn.functional.pad(expected, (0, 0, 0, 2))
    torch.testing.assert_close(spread(tensors, config, length=TOKENS - 2), mine(padded, True))


def check_heads_are_dealt_by_density_once():
    tensors, balance = inputs((6, 6)), Balance()
    config = replace(SMALL, cdf=(0.99, 0.99, 0.99, 0.01, 0.01, 0.01))
    with (
        mock.patch.object(_layers, "attn", wraps=attn) as ran,
        mock.patch.object(ulysses, "kept_blocks", wraps=ulysses.kept_blocks) as measured,
    ):
        for _ in range(2):
            spread(tensors, config, balance=balance)
    assert [x.kwargs["config"].cdf for x in ran.call_args_list] == [(0.99, 0.01)] * 2
    assert measured.call_count == 1


def check_dense_calls_are_left_to_the_framework():
    assert spread(inputs((3, 3)), SpargeConfig()) is None


def check_a_wrong_config_raises_on_every_rank():
    with pytest.raises(ValueError, match="topk has 2 values but q has 6 heads"):
        spread(inputs((6, 6)), replace(SMALL, topk=(0.1, 0.2)))


@pytest.mark.parametrize(
    "check", [x for name, x in list(globals().items()) if name.startswith("check_")]
)
def test_on_three_ranks(ranks, check):
    ranks.run(check)


def test_spans_are_found_among_runs():
    runs = [range(4, 8), range(50, 60)]
    assert within([(0, 6), (-45, None), (8, 50)], 100, runs) == [(0, 2), (9, 14)]
