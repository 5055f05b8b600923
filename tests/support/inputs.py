import functools
import os

import torch

from sparge_rocm import BlockPattern


def random_qkv(
    seq_q,
    seq_k=None,
    *,
    batch=1,
    heads=(1, 1),
    dim=64,
    dtype=torch.float16,
    device="cpu",
    seed=0,
):
    """[B, H, S, D] views into NaN-filled buffers, so that any stray read spoils the result.

    Runs of 64 tokens share an offset of random size, which spreads out both the blocks' scores
    and their self-similarities.
    """
    generator = torch.Generator().manual_seed(seed)

    def make(count, tokens):
        runs = -(-tokens // 64)
        offsets = torch.randn(batch, count, runs, dim, generator=generator)
        offsets *= 1.5 * torch.rand(batch, count, runs, 1, generator=generator)
        x = torch.randn(batch, count, tokens, dim, generator=generator)
        x += offsets.repeat_interleave(64, 2)[:, :, :tokens]
        buffer = torch.full((batch, count, tokens + 8, dim), torch.nan, dtype=dtype, device=device)
        return buffer[:, :, 4 : tokens + 4].copy_(x)

    seq_k = seq_q if seq_k is None else seq_k
    return make(heads[0], seq_q), make(heads[1], seq_k), make(heads[1], seq_k)


def clustered_qkv(seq_q, seq_k=None, *, batch=1, heads=(1, 1), dim=64, clusters=8, **options):
    """As `random_qkv`, but each token lies near one of its KV head's few centres, in no order."""
    q, k, v = random_qkv(seq_q, seq_k, batch=batch, heads=heads, dim=dim, **options)
    generator = torch.Generator().manual_seed(options.get("seed", 0))
    centres = (
        torch.randn(batch, heads[1], clusters, dim, generator=generator) * (5 / dim**0.5) ** 0.5
    )
    for x in (q, k, v):
        own = centres.repeat_interleave(x.shape[1] // heads[1], 1)
        labels = torch.randint(clusters, (*x.shape[:3], 1), generator=generator)
        x.copy_(own.take_along_dim(labels, 2) + 0.5 * torch.randn(x.shape, generator=generator))
    return q, k, v


def random_pattern(q, k, kept=0.5, block_size=(128, 128), seed=0):
    shape = (*q.shape[:2], -(-q.shape[2] // block_size[0]), -(-k.shape[2] // block_size[1]))
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < kept
    return BlockPattern.from_mask(mask.to(q.device), block_size)


def key_padding(k, *spans):
    """A [B, 1, 1, Sk] mask that keeps keys start..stop of each batch item."""
    keys = torch.arange(k.shape[2], device=k.device)
    return torch.stack([(keys >= start) & (keys < stop) for start, stop in spans])[:, None, None]


@functools.cache
def _layer(tokens):
    if path := os.environ.get("SPARGE_ROCM_TEST_QKV"):  # for machines with no network
        return torch.load(path, weights_only=True)
    from sparge_rocm.cli._capture import DEFAULT_MODEL, capture

    return capture(DEFAULT_MODEL, 14, tokens)


def real_qkv(tokens=1024, dtype=torch.float16, device="cpu"):
    """A causal layer of SmolLM2: 9 query heads, 3 KV heads, d = 64."""
    layer = _layer(tokens)
    return tuple(layer[name][:, :, :tokens].to(device, dtype) for name in "qkv")


def cells_of(pattern, seq_q, seq_k):
    """A pattern's blocks as bool [B|1, H|1, Sq, Sk]."""
    block_m, block_n = pattern.block_size
    cells = pattern.to_mask().repeat_interleave(block_m, 2).repeat_interleave(block_n, 3)
    return cells[..., :seq_q, :seq_k]
