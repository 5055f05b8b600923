"""A repeated call skips its checks. One that differs in any way must not."""

from unittest import mock

import pytest
import torch
from support import random_qkv
from support.plans import planning_afresh

import sparge_rocm
from sparge_rocm._core import checks
from sparge_rocm.backends import dispatch

EXACTLY = {"atol": 0, "rtol": 0}


def operands(function, seed):
    torch.manual_seed(seed)
    q, k, v = torch.randn(3, 1, 2, 300, 32)
    indices = torch.randint(300, (1, 300, 1, 16))
    if function == "attn":
        return {"q": q, "k": k, "v": v, "topk": 0.4, "is_causal": True}
    if function == "index_attn":
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        return {"q": q, "k": k, "v": v, "indices": indices[0]}
    return {"q": q, "k": k, "v": v, "indices": indices, "qpe": q[..., :16], "kpe": k[..., 16:]}


def call(function, arguments):
    return getattr(sparge_rocm, function)(**{"return_lse": True, **arguments})


FUNCTIONS = pytest.mark.parametrize("function", ["attn", "index_attn", "sparse_mla"])


@FUNCTIONS
def test_a_repeated_call_checks_nothing_and_reads_its_own_tensors(function):
    with planning_afresh():
        expected = call(function, operands(function, 1))
    with planning_afresh():
        call(function, operands(function, 0))
        with mock.patch.object(checks, "operands", side_effect=AssertionError("checked again")):
            torch.testing.assert_close(call(function, operands(function, 1)), expected, **EXACTLY)


@FUNCTIONS
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("k", lambda k: k.double(), "k has dtype"),
        ("v", lambda v: v[..., :1, :], "must match"),
        ("v", lambda v: None, "v must be a torch.Tensor"),
        ("q", lambda q: q.to_sparse(), "plain strided"),
        ("return_lse", lambda _: 1, "True or False"),
    ],
)
def test_a_call_that_only_resembles_the_last_is_refused(function, name, change, message):
    arguments = operands(function, 0)
    call(function, arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        call(function, {**arguments, name: change(arguments.get(name))})


@FUNCTIONS
@pytest.mark.parametrize("way", ["negative scale", "strided channels", "gradient", "autocast"])
def test_what_changes_the_operands_does_so_every_time(function, way):
    arguments = operands(function, 0)
    call(function, arguments)
    if way == "negative scale":
        arguments["scaling" if function == "sparse_mla" else "scale"] = -0.2
    elif way == "strided channels":
        arguments["k"] = arguments["k"].repeat_interleave(2, -1)[..., ::2]
    elif way == "gradient":
        arguments["q"] = arguments["q"].clone().requires_grad_()
    with torch.autocast("cpu", enabled=way == "autocast"):
        first, again = call(function, arguments), call(function, arguments)
    torch.testing.assert_close(again, first, **EXACTLY)
    assert again[0].requires_grad == (way == "gradient")
    assert again[0].dtype == (torch.bfloat16 if way == "autocast" else torch.float32)


def test_unseen_keys_stay_hidden_in_a_repeated_call():
    q, k, v = random_qkv(200, 500, dtype=torch.float32)
    k[:, :, 200:] = v[:, :, 200:] = torch.nan
    for _ in range(2):
        assert sparge_rocm.attn(q, k, v, is_causal=True, topk=0.5).isfinite().all()


def test_a_growing_k_does_not_flood_the_cache():
    q, k, v = random_qkv(1, 400, heads=(1, 1), dtype=torch.float32)
    with planning_afresh():
        for length in range(300, 380):
            sparge_rocm.attn(q, k[:, :, :length], v[:, :, :length], topk=0.5)
        assert dispatch.plan_slot.cache_info().currsize == 2
