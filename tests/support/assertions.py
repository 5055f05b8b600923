import torch

from sparge_rocm import reference

NEAR_TIE = 1e-3


def assert_attends(result, q, k, v, **arguments):
    """`result` is (out, lse) from `attn` with these arguments."""
    out, lse = result
    expected, expected_lse = reference.attn(q, k, v, **arguments)
    assert (out.shape, out.dtype, lse.dtype) == (expected.shape, q.dtype, torch.float32)
    assert out.isfinite().all()
    assert (out - expected).abs().max() <= reference.tolerance(q, k, v, **arguments)
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-3, rtol=1e-5)
    heads_first = out.transpose(1, 2) if arguments.get("layout") == "bshd" else out
    assert not heads_first[expected_lse.isinf()].any()


def assert_selects(pattern, q, k, **arguments):
    """`pattern` holds the reference's blocks, bar near-ties."""
    kept = pattern.to_mask()
    surely, possibly = (
        reference.predict(q, k, margin=margin, orders=pattern.orders, **arguments).to_mask()
        for margin in (-NEAR_TIE, NEAR_TIE)
    )
    assert kept.shape == surely.shape
    assert (surely & ~kept).nonzero().tolist() == []
    assert (kept & ~possibly).nonzero().tolist() == []
