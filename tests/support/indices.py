"""Lists of keys, and the dense tables that they stand for."""

import torch

from support.gradients import dense_attention


def unruly_rows(shape, seq_k, seed, dtype=torch.int64):
    """Lists along the last dimension: duplicates, empty rows and every kind of entry to skip."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(seq_k, shape, generator=generator, dtype=dtype)
    limits = torch.iinfo(dtype)
    wraps_to_a_key = 2**32 if dtype == torch.int64 else -2
    junk = torch.tensor([-1, seq_k, wraps_to_a_key, limits.min, limits.max], dtype=dtype)
    junk = junk[torch.randint(len(junk), shape, generator=generator)]
    rows = rows.where(torch.rand(shape, generator=generator) < 0.7, junk)
    rows[..., -1] = rows[..., 0]
    rows[torch.rand(shape[:-1], generator=generator) < 0.15] = -1
    return rows


def counts_of(indices, seq_k):
    """How often each list names each key."""
    keys = indices.where((indices >= 0) & (indices < seq_k), seq_k).long()
    counts = keys.new_zeros(*keys.shape[:-1], seq_k + 1)
    return counts.scatter_add_(-1, keys, torch.ones_like(keys))[..., :-1]


def assert_attends_densely(results, q, k, v, counts, scale=None):
    """The forward half of `assert_differentiates`, for [B, H, S, D] tensors."""
    exact, exact_lse = dense_attention(q.double(), k.double(), v.double(), counts, scale)
    (out, lse), (plain, _) = results, dense_attention(q, k, v, counts, scale)
    assert (out.shape, out.dtype, lse.dtype) == (plain.shape, plain.dtype, torch.float32)
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-3, rtol=1e-5)
    allowed = 2 * (plain - exact).abs().max() + torch.finfo(q.dtype).eps * exact.abs().max()
    assert (out - exact).abs().max() <= allowed
    assert not out[lse.isneginf()].any()
