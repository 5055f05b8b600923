"""The kernel for lists that hold much of a short sequence."""

import pytest
import torch
from support.compiling import GFX942, assert_fit_gfx942, on_target
from support.indices import assert_attends_densely, counts_of, unruly_rows

from sparge_rocm import sparse_mla
from sparge_rocm.backends.triton.gather import dense_scan
from sparge_rocm.emulator import emulate


def operands(batch, heads, seq_q, seq_k, listed, device="cpu", dtype=torch.int64):
    """`sparse_mla`'s arguments."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(heads[0], seq_q, 128), *[(heads[1], seq_k, 128)] * 2]
    shapes += [(heads[0], seq_q, 64), (1, seq_k, 64)]
    q, k, v, qpe, kpe = (torch.randn(batch, *s, generator=generator).bfloat16() for s in shapes)
    indices = unruly_rows((batch, seq_q, heads[1], listed), seq_k, 0, dtype)
    return [x.to(device) for x in (q, k, v, indices, qpe, kpe)]


def check(q, k, v, indices, qpe, kpe, causal):
    """Every seventh key is taken off the lists, and holds NaN."""
    indices = indices.masked_fill(indices % 7 == 3, -1)
    holes = [x.clone() for x in (k, v, kpe)]
    for x in holes:
        x[:, :, 3::7] = torch.nan
    options = {"align": "bottom_right", "backend": "triton", "return_lse": True}
    results = sparse_mla(q, *holes[:2], indices, qpe, holes[2], causal, **options)
    counts = counts_of(indices, k.shape[2]).transpose(1, 2)
    counts = counts.tril(k.shape[2] - q.shape[2]) if causal else counts
    counts = counts.repeat_interleave(q.shape[1] // k.shape[1], 1)
    wide = torch.cat([q, qpe], 3), torch.cat([k, kpe.expand(*k.shape[:3], -1)], 3)
    assert_attends_densely(results, *wide, v, counts)
    return results


@pytest.mark.default_cases("70-2")
@pytest.mark.parametrize(("seq_k", "splits"), [(70, 1), (70, 2), (7, 2)])
def test_unruly_lists_in_the_emulator(seq_k, splits, monkeypatch):
    tiling = dense_scan._tile_config
    monkeypatch.setattr(dense_scan, "_MIN_ENTRIES", 0)
    monkeypatch.setattr(
        dense_scan, "_tile_config", lambda *x: tiling(*x)._replace(num_splits=splits)
    )
    with emulate("gfx942") as gpu:
        check(*operands(1, (32, 2), 11, seq_k, 52), causal=True)
    assert (gpu.launches[0].kernel, gpu.findings) == ("dense_scan", [])


@pytest.mark.default_cases("16")
@pytest.mark.parametrize("heads", [4, 16])
def test_it_takes_dense_lists_only_and_fits_gfx942(heads):
    with on_target(GFX942) as kernels:
        sparse_mla(*operands(1, (heads, 1), 256, 4096, 2048), backend="triton")
    assert list(kernels) == ["dense_scan"]
    assert_fit_gfx942(kernels)
    with on_target(GFX942, only="dense_scan") as kernels:
        sparse_mla(*operands(1, (heads, 1), 256, 8192, 2048), backend="triton")
    assert not kernels


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "heads", "seq_q", "seq_k", "listed", "causal"),
    [
        (1, (16, 1), 256, 4096, 2048, False),
        (2, (32, 2), 333, 1001, 777, True),
        (1, (16, 1), 1500, 500, 400, True),
        (1, (4, 1), 301, 3000, 2000, True),
        (1, (32, 1), 200, 1100, 2700, False),
    ],
    ids=str,
)
def test_unruly_lists_on_a_gpu(batch, heads, seq_q, seq_k, listed, causal):
    inputs = operands(batch, heads, seq_q, seq_k, listed, "cuda", torch.int32)
    first = check(*inputs, causal)
    for _ in range(10):
        torch.testing.assert_close(check(*inputs, causal), first, atol=0, rtol=0)
