"""Outputs and gradients against float64, for any pattern that can be written as a dense table."""

import math

import torch


def dense_attention(q, k, v, counts, scale=None, softcap=0.0, sink=None):
    """(out, lse) in the inputs' dtype, as plain PyTorch computes them. Tensors are [B, H, S, D].

    `counts` says how often each cell counts, and broadcasts to [B, Hq, Sq, Sk]. `sink` holds
    logits for the denominator alone, and broadcasts to [B, Hq, Sq, n].
    """
    group, wide = q.shape[1] // k.shape[1], torch.promote_types(q.dtype, torch.float32)
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = _product(q, k.mT).to(wide) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = (scores + counts.to(wide).log()).masked_fill(counts == 0, -math.inf)
    if sink is not None:
        scores = torch.cat([scores, sink.to(wide).expand(*scores.shape[:3], -1)], -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., : k.shape[2]]
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return _product(weights.to(v.dtype), v), lse


def _product(a, b):
    """Rounds as `a @ b` does, which is very slow in 16 bits on a CPU."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def results_of(function, inputs, seed=0):
    """out, lse and each input's gradient, under seeded random gradients of out and lse."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out, lse = function(*inputs)
    generator = torch.Generator().manual_seed(seed)
    # Values that every dtype holds exactly.
    upstream = [
        (16 * torch.randn(x.shape, generator=generator)).round().to(x) / 16 for x in (out, lse)
    ]
    return out.detach(), lse.detach(), *torch.autograd.grad((out, lse), inputs, upstream)


def assert_differentiates(function, q, k, v, counts, *, packed=False, sink=None, **settings):
    """`function(q, k, v)` gives (out, lse), which with their gradients match `dense_attention`.

    An error may be twice that of `dense_attention` in the same dtype, plus a rounding floor. With
    `packed`, q, k, v and out are [T, H, D] and lse is [T, H]. A `sink` is a fourth argument of
    `function`, and is differentiated too. Returns `results_of(function)`.
    """
    inputs = (q, k, v) if sink is None else (q, k, v, sink)
    counts = counts.to(q.device)[(None,) * (4 - counts.dim())]

    def heads_first(x):
        return x.transpose(0, 1)[None] if packed else x

    def dense(q, k, v, sink=None):
        results = dense_attention(*map(heads_first, (q, k, v)), counts, sink=sink, **settings)
        return [x[0].transpose(0, 1) if packed else x for x in results]

    results = results_of(function, inputs)
    exact, plain = results_of(dense, [x.double() for x in inputs]), results_of(dense, inputs)
    out, lse, dq, dk, dv, *_ = results
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), exact[1], atol=1e-3, rtol=1e-5)
    for i, name in ((0, "out"), (2, "dq"), (3, "dk"), (4, "dv"), (5, "sink"))[: len(inputs) + 1]:
        assert (results[i].shape, results[i].dtype) == (plain[i].shape, plain[i].dtype), name
        assert results[i].isfinite().all(), name
        if exact[i].numel():
            allowed = 2 * (plain[i] - exact[i]).abs().max()
            allowed += torch.finfo(q.dtype).eps * exact[i].abs().max()
            error = (results[i] - exact[i]).abs().max()
            assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"

    seen = counts.expand(*heads_first(q).shape[:3], heads_first(k).shape[2]) != 0
    empty, unvisited = ~seen.any(3), ~seen.any(2).unflatten(1, (k.shape[1], -1)).any(2)
    for x, zero in ((out, empty), (dq, empty), (dk, unvisited), (dv, unvisited)):
        assert not heads_first(x)[zero].any()
    return results
