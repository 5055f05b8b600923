"""Sinks of every size, beside rows that see keys and rows that see none."""

import math

import pytest
import torch
from support.runners import Runner

from sparge_rocm import RangePlan, SpargeConfig, index_attn, range_attn
from sparge_rocm.integrations._layers import Layer

SINKS = [-math.inf, 0.5, 200.0, 1e30, math.inf]
SEEING, QUERIES, KEYS = 6, 9, 20


def operands(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(QUERIES, len(SINKS), 32), (KEYS, 1, 32), (KEYS, 1, 32)]
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    return [x.requires_grad_() for x in (*tensors, torch.tensor(SINKS))]


def by_lists(q, k, v, sink, **options):
    indices = torch.arange(KEYS).repeat(QUERIES, 1, 1)
    indices[SEEING:] = -1
    return index_attn(q, k, v, indices, sink=sink, return_lse=True, **options)


def by_ranges(loop):
    plan = RangePlan([(0, SEEING)], [(0, KEYS)], loop=loop)
    return lambda q, k, v, sink: range_attn(q, k, v, plan=plan, sink=sink, return_lse=True)


def oracle(q, k, v, sink):
    """The sigmoid form, over only the rows that see keys."""
    scores = q[:SEEING].double() @ k[:, 0].double().T / 32**0.5
    share = (scores.logsumexp(2) - sink).sigmoid()
    out = scores.softmax(2) @ v[:, 0].double() * share[..., None]
    return torch.nn.functional.pad(out, (0, 0, 0, 0, 0, QUERIES - SEEING)), scores.logsumexp(2)


def assert_matches(out, inputs, unread=math.nan, **tolerances):
    expected = oracle(*inputs)[0]
    d_out = torch.ones_like(out)
    d_out[SEEING:] = unread  # an empty row passes nothing on
    torch.testing.assert_close(
        (out, *torch.autograd.grad(out, inputs, d_out, retain_graph=True)),
        (expected.to(out.dtype), *torch.autograd.grad(expected.sum(), inputs)),
        **tolerances,
    )


@pytest.mark.parametrize(
    ("attend", "unread"),
    [(by_lists, math.nan), (by_ranges("k"), math.nan), (by_ranges("q"), 1e30)],
    ids=["lists", "loop_k", "loop_q"],
)
def test_out_lse_and_their_gradients(attend, unread):
    inputs = operands()
    out, lse = attend(*inputs)
    assert_matches(out, inputs, unread)
    sink, plain = inputs[3].detach(), oracle(*inputs)[1].detach().float()
    torch.testing.assert_close(lse[:SEEING], plain.logaddexp(sink))
    assert torch.equal(lse[SEEING:], sink.expand(QUERIES - SEEING, -1))
    *others, d_sink = torch.autograd.grad(lse, inputs, torch.ones_like(lse))
    alone = (QUERIES - SEEING) * (sink > -math.inf)
    torch.testing.assert_close(d_sink, (sink - plain).sigmoid().sum(0) + alone)
    assert all(x.isfinite().all() for x in others)


def test_in_the_emulator():
    inputs = operands(torch.float16)
    with Runner("triton", "emulator").active():
        assert_matches(by_lists(*inputs, backend="triton")[0], inputs, atol=2e-2, rtol=4e-3)


@pytest.mark.parametrize("size", [1e30, math.inf])
def test_equal_sinks_share_the_gradient(size):
    sink = torch.full((2, len(SINKS)), size, requires_grad=True)
    out, lse = by_lists(*operands()[:3], sink)
    assert not out.any()
    (d_sink,) = torch.autograd.grad(lse, sink, torch.ones_like(lse))
    assert torch.equal(d_sink, torch.full_like(sink, QUERIES / 2))


def test_no_sink_hides_a_nan_score_and_a_nan_sink_shows():
    q, k, v, sink = (x.detach() for x in operands())
    q[0] = sink[1] = math.nan
    out, lse = by_lists(q, k, v, sink)
    assert all(x.isnan().all() for x in (out[0], lse[0], out[:SEEING, 1], lse[:, 1]))


@pytest.mark.parametrize("tokens_first", [False, True])
def test_a_models_layer(tokens_first):
    inputs = operands()
    # Aligned to the bottom right, the first queries see nothing.
    q, k, v = (x.transpose(0, 1)[None] for x in (inputs[0], inputs[1][:1], inputs[2][:1]))
    layer = Layer("", SpargeConfig(topk=1.0), "torch", None)
    masks = {"is_causal": True, "align": "bottom_right", "attn_mask": None, "scale": None}
    out = layer.attend(q, k, v, tokens_first=tokens_first, sinks=inputs[3], **masks)
    share = (q[0, :, -1] @ k[0, 0, 0] / 32**0.5 - inputs[3]).sigmoid()
    expected = torch.zeros_like(out)
    expected[0, :, -1] = share[:, None] * v[0, 0]
    results = [
        (x, *torch.autograd.grad(x.sum(), inputs, retain_graph=True)) for x in (out, expected)
    ]
    torch.testing.assert_close(*results)


def test_index_attn_compiles_whole():
    inputs = operands()
    assert_matches(torch.compile(by_lists, fullgraph=True, backend="aot_eager")(*inputs)[0], inputs)


def test_index_attn_checks_the_shape():
    with pytest.raises(ValueError, match=r"sink has shape \(3,\)"):
        by_lists(*operands()[:3], torch.zeros(3))
