"""Attention over chosen blocks, on every back end."""

import pytest
import torch
from support import key_padding, random_pattern, real_qkv, relative_l1

from sparge_rocm import BlockPattern, SpargeConfig, reference


def everything(q, k):
    return random_pattern(q, k, kept=1.0)


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize(
    ("seq_q", "seq_k"), [(1, 1), (1, 512), (9, 9), (63, 65), (129, 127), (256, 384), (301, 503)]
)
def test_any_lengths(runner, seq_q, seq_k):
    q, k, v = runner.qkv(seq_q, seq_k, heads=(2, 1))
    runner.check(q, k, v, topk=0.6)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 128), (torch.bfloat16, 64)], ids=str)
def test_dtypes_and_head_sizes_with_batches_and_groups(runner, dtype, dim):
    q, k, v = runner.qkv(200, 400, batch=2, heads=(4, 2), dim=dim, dtype=dtype)
    runner.check(q, k, v, pattern=random_pattern(q, k))


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize(
    ("lengths", "masks"),
    [
        ((400, 400), {"is_causal": True}),
        ((150, 500), {"is_causal": True}),
        ((150, 500), {"is_causal": True, "align": "bottom_right"}),
        ((450, 140), {"is_causal": True, "align": "bottom_right"}),
        ((520, 520), {"window": (270, 30)}),
        ((300, 600), {"window": (0, None), "align": "bottom_right"}),
        ((300, 300), {"window": (0, 0)}),
        ((400, 130), {"window": (20, 500), "is_causal": True}),
    ],
    ids=str,
)
def test_bands(runner, lengths, masks):
    q, k, v = runner.qkv(*lengths)
    runner.check(q, k, v, pattern=random_pattern(q, k, 0.8), **masks)


@pytest.mark.default_cases("True")
@pytest.mark.parametrize("is_causal", [False, True])
def test_key_padding_on_either_side_and_throughout(runner, is_causal):
    q, k, v = runner.qkv(260, 400, batch=3)
    mask = key_padding(k, (0, 267), (140, 400), (0, 0))
    mask[0, ..., 5:40:3] = False
    result = runner.check(q, k, v, attn_mask=mask, is_causal=is_causal, topk=0.5)
    k, v = (x.masked_fill(~mask.mT, 1e4) for x in (k, v))
    padded = runner.attn(q, k, v, attn_mask=mask, is_causal=is_causal, topk=0.5)
    torch.testing.assert_close(padded, result, atol=0, rtol=0)


def test_a_broadcast_pattern_with_an_empty_and_a_full_row(runner):
    q, k, v = runner.qkv(384, 300, batch=2, heads=(2, 2))
    rows = torch.tensor([[0, 0, 0], [1, 1, 1], [0, 0, 1]], dtype=torch.bool, device=q.device)
    out, lse = runner.check(q, k, v, pattern=BlockPattern.from_mask(rows[None, None]))
    assert not out[:, :, :128].any()
    assert (lse[:, :, :128] == -torch.inf).all()


@pytest.mark.parametrize("block_size", [(64, 128), (128, 64), (64, 64)], ids=str)
def test_block_sizes(runner, block_size):
    q, k, v = runner.qkv(200, 330)
    config = SpargeConfig(topk=0.4, block_m=block_size[0], block_n=block_size[1])
    if runner.backend == "ck" and block_size[1] == 64:
        with pytest.raises(NotImplementedError, match="block_n"):
            runner.attn(q, k, v, config=config)
    else:
        runner.check(q, k, v, config=config, is_causal=True, align="bottom_right")


def test_views_of_packed_qkv_in_bshd(runner):
    packed = torch.stack([x.transpose(1, 2) for x in runner.qkv(270, heads=(2, 2))], 2)
    out, _ = runner.check(*packed.unbind(2), layout="bshd", topk=0.5)
    assert out.is_contiguous()


def test_a_last_dimension_that_is_not_contiguous(runner):
    q, k, v = (x.mT.contiguous().mT for x in runner.qkv(140))
    runner.check(q, k, v, pattern=everything(q, k))


def test_keys_and_values_expanded_over_batch_and_heads(runner):
    q, k, v = runner.qkv(130, batch=2, heads=(2, 2))
    k, v = (x[:1, :1].expand_as(q) for x in (k, v))
    runner.check(q, k, v, pattern=everything(q, k))


def test_offsets_past_32_bits(runner):
    tokens, stride = 1100, 2**21
    storage = torch.empty(tokens * stride, dtype=torch.float16, device=runner.device)
    inputs = runner.qkv(tokens)
    q, k, v = (
        storage.as_strided(x.shape, (0, 0, stride, 1), 64 * i).copy_(x)
        for i, x in enumerate(inputs)
    )
    pattern = random_pattern(q, k, 0.3)
    far, near = runner.attn(q, k, v, pattern=pattern), runner.attn(*inputs, pattern=pattern)
    torch.testing.assert_close(far, near, atol=0, rtol=0)


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize("scale", [0.3, 0.0, -0.125])
def test_scales(runner, scale):
    q, k, v = runner.qkv(130, 300)
    runner.check(q, k, v, scale=scale, is_causal=True, align="bottom_right", topk=1.0)


@pytest.mark.default_cases("10000")
@pytest.mark.parametrize("quant", ["none", "int8_fp8"])
@pytest.mark.parametrize("size", [60.0, 1e4])
def test_huge_scores_still_pick_the_right_key(runner, size, quant):
    """Each query equals one key, so it returns that key's value."""
    _, k, v = runner.qkv(256)
    k = k.sign() * size * (1 + 0.3 * k.abs().clamp(max=1))
    config = SpargeConfig(topk=1, quant=quant)
    out, lse = runner.attn(k, k, v, is_causal=True, config=config)
    assert lse.isfinite().all()
    assert relative_l1(out, v) < (1e-3 if quant == "none" else 0.05)


def test_a_nan_query_spoils_only_its_own_row(runner):
    q, k, v = runner.qkv(130, 400)
    q[0, 0, 7, 3] = torch.nan
    out, _ = runner.attn(q, k, v, topk=0.5)
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 0, 7]]


def test_real_activations(runner):
    q, k, v = real_qkv(8192 if runner.device == "cuda" else 1024, device=runner.device)
    if runner.place == "emulator":
        q, k, v = q[:, :3], k[:, :1], v[:, :1]
    out, _ = runner.check(q, k, v, is_causal=True, topk=0.3)
    assert 0 < relative_l1(out, reference.attn(q, k, v, is_causal=True, topk=1)[0]) < 0.1


@pytest.mark.default_cases("72")
@pytest.mark.parametrize("dim", [8, 40, 72, 160, 256])
def test_other_head_sizes(runner, dim):
    q, k, v = runner.qkv(140, 260, dim=dim)
    if runner.backend == "ck":
        with pytest.raises(NotImplementedError, match=str(dim)):
            runner.attn(q, k, v, topk=0.5)
    else:
        runner.check(q, k, v, pattern=random_pattern(q, k, 0.7))
