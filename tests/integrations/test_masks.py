"""Square and float masks that only encode padding."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from sparge_rocm import SpargeConfig
from sparge_rocm.integrations import _masks, redirect_sdpa

TOKENS = 300
REAL = torch.arange(TOKENS) % 100 < torch.tensor([[70], [100]])
KEYS = REAL[:, None, None]
SQUARE = KEYS & KEYS.mT


def additive(mask, hidden):
    return torch.zeros(mask.shape).masked_fill(~mask, hidden)


def but_one(mask, value):
    mask = mask.clone()
    mask[-1, -1, -1, 5] = value
    return mask


class Stack(torch.nn.Module):
    def forward(self, x, masks):
        for mask in masks:
            x = F.scaled_dot_product_attention(x, x.flip(-1), x, mask)
        return x


@pytest.mark.parametrize(
    ("mask", "pads"),
    [
        (SQUARE, True),
        (SQUARE[0, 0], True),
        (SQUARE.repeat(1, 2, 1, 1), True),
        (KEYS.repeat(1, 1, TOKENS, 1), True),
        (SQUARE & False, True),
        (SQUARE.float(), True),
        (additive(KEYS, -10000.0), True),
        (additive(KEYS, torch.finfo().min), True),
        (additive(SQUARE, -math.inf), True),
        (additive(SQUARE, -10000.0), False),  # its padded rows see every key
        (additive(KEYS, -5.0), False),
        (but_one(SQUARE, False), False),
        (but_one(SQUARE.repeat(1, 2, 1, 1), False), False),
        (but_one(SQUARE.float(), 0.5), False),
        (but_one(additive(KEYS, -math.inf), 1.0), False),
        (SQUARE.tril(), False),
    ],
)
def test_only_padding_stays_sparse_and_every_row_is_sdpas(mask, pads, monkeypatch):
    monkeypatch.setattr(_masks, "_ROWS_AT_ONCE", 128)
    x = torch.randn(2, 2, TOKENS, 16)
    with redirect_sdpa(topk=1.0):
        out = Stack()(x, [mask])
    torch.testing.assert_close(out, Stack()(x, [mask]))
    with redirect_sdpa(config=SpargeConfig(topk=0.2, block_m=64, block_n=64), report=True) as seen:
        Stack()(x, [mask])
    assert (seen.densities["0"] < 1) == pads


@pytest.fixture
def waits(monkeypatch):
    found, tolist = [], torch.Tensor.tolist

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._local_scalar_dense.default:
                found.append(func)
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: found.append(x) or tolist(x))
    with Counting():
        yield found


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mask", [SQUARE, SQUARE.tril()])
def test_a_forward_pass_waits_once(mask, mode, waits):
    masks, counts = _masks.Masks(), []
    with mode():
        for layers in ([mask.clone()] * 3, [mask.clone() for _ in range(3)]):
            masks.begin()
            assert len({masks.padding(x) is None for x in layers}) == 1
            counts.append(len(waits))
    assert counts == [1, 2]


def test_layers_with_different_masks_are_each_read():
    model, x, masks = Stack(), torch.randn(2, 2, TOKENS, 16), [SQUARE, SQUARE.tril(), SQUARE]
    with redirect_sdpa(model, topk=1.0):
        outs = [model(x, masks) for _ in range(2)]
    torch.testing.assert_close(outs, [model(x, masks)] * 2)


def test_a_mask_that_changes_is_never_taken_for_what_it_was():
    model, x, mask = Stack(), torch.randn(2, 2, TOKENS, 16), SQUARE.clone()
    with redirect_sdpa(topk=1.0):
        model(x, [mask])
        out = model(x, [mask.tril_()])
    assert torch.equal(out, model(x, [mask]))
    with redirect_sdpa(model, topk=1.0), pytest.raises(RuntimeError, match="ceased"):
        model(x, [SQUARE, SQUARE.clone()])
        model(x, [SQUARE, mask])
