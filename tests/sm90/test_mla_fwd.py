"""The Gluon kernel for token-level selection, at the head sizes that reach it."""

import pytest
import torch
from support.compiling import SM90, assert_fits_hopper, on_target
from support.indices import assert_attends_densely, counts_of, unruly_rows

from sparge_rocm import index_attn, sparse_mla


def operands(seq_q, seq_k, heads, dim, dim_v, shared, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator(device).manual_seed(0)
    shapes = ((seq_q, heads[0], dim), (seq_k, heads[1], dim), (seq_k, heads[1], dim_v))
    q, k, v = (torch.randn(s, generator=generator, device=device, dtype=dtype) for s in shapes)
    return q, k, k[..., :dim_v] if shared else v


def compiled(q, k, v, listed):
    with on_target(SM90) as kernels:
        indices = torch.empty(len(q), 1, listed, dtype=torch.int32)
        index_attn(q, k, v, indices, backend="triton")
    return kernels


def test_the_latent_form_compiles_once_and_with_overlapping_products(tmp_path):
    kernels = [
        compiled(*operands(seq_q, seq_k, (heads, 1), 576, 512, True), listed)["mla_fwd_sm90"]
        for seq_q, seq_k, heads, listed in ((1, 1, 128, 1), (16, 33, 3, 2048))
    ]
    assert kernels[0].hash == kernels[1].hash
    assert_fits_hopper(kernels[0], tmp_path)


def test_rows_that_cannot_be_copied_16_bytes_at_a_time_go_to_the_portable_kernel():
    q, k, v = (x[..., 1:129] for x in operands(2, 9, (32, 1), 144, 144, False))
    assert list(compiled(q, k, v, 8)) == ["gather_fwd"]


LATENT = (576, 512, True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seq_q", "heads", "listed", "channels", "dtype"),
    [
        (150, (128, 1), 200, LATENT, torch.bfloat16),  # several jobs for each program
        (300, (6, 2), 1, LATENT, torch.bfloat16),
        (70, (140, 2), 65, LATENT, torch.bfloat16),
        (1, (128, 1), 2049, LATENT, torch.bfloat16),  # split
        (5, (16, 1), 300, LATENT, torch.bfloat16),
        (300, (40, 2), 450, (128, 128, False), torch.float16),
        (300, (34, 2), 600, (192, 128, False), torch.float16),
        (300, (48, 2), 260, (256, 256, False), torch.bfloat16),
        (300, (20, 1), 330, (128, 256, False), torch.float16),
        (300, (8, 1), 330, (320, 256, True), torch.float16),
    ],
    ids=str,
)
def test_unruly_lists_over_a_cache_with_nan_in_it(seq_q, heads, listed, channels, dtype):
    q, k, v = operands(seq_q, 400, heads, *channels, "cuda", dtype)
    indices = unruly_rows((seq_q, heads[1], listed), 400, listed, torch.int32).cuda()
    indices[(indices == 0) | (indices == 399)] = -1
    counts = counts_of(indices, 400).repeat_interleave(heads[0] // heads[1], 1)
    clean = [x.transpose(0, 1)[None].clone() for x in (q, k, v, counts)]
    k[[0, 399]] = v[[0, 399]] = torch.nan
    results = index_attn(q, k, v, indices, return_lse=True)
    assert_attends_densely([x.transpose(0, 1)[None] for x in results], *clean)


@pytest.mark.gpu
def test_sparse_mla_with_the_latent_and_positional_channels_apart():
    q, k, v = (x.transpose(0, 1)[None] for x in operands(200, 300, (16, 1), *LATENT, "cuda"))
    indices = unruly_rows((1, 200, 1, 270), 300, 0).cuda()
    latent, kpe = v.contiguous(), k[..., 512:].contiguous()
    results = sparse_mla(q[..., :512], latent, latent, indices, q[..., 512:], kpe, return_lse=True)
    assert_attends_densely(results, q, k, v, counts_of(indices, 300).transpose(1, 2).tril())


@pytest.mark.gpu
def test_every_run_gives_the_same_bits_whatever_shared_memory_held():
    q, k, v = operands(600, 32768, (128, 1), *LATENT, "cuda")
    indices = torch.randint(32768, (600, 1, 2048), device="cuda", dtype=torch.int32)
    expected, spoiled = index_attn(q, k, v, indices), torch.full_like(k, torch.nan)
    for _ in range(50):
        torch.cuda.empty_cache()  # copies from new memory are slow, and queue up
        k = k.clone()
        index_attn(q, spoiled, spoiled[..., :512], indices)
        assert torch.equal(index_attn(q, k, k[..., :512], indices), expected)
