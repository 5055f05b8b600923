"""A call's result does not depend on torch's defaults, and it writes only to bytes of its own."""

import contextlib

import pytest
import torch
from support import random_qkv, relative_l1

import sparge_rocm
from sparge_rocm import RangePlan, SpargeConfig, TokenOrder, attn, compat, workspace_size

Q, K, V = (x.contiguous() for x in random_qkv(600, heads=(2, 2), dim=16, dtype=torch.float32))
PACKED = [x[0].transpose(0, 1) for x in (Q, K, V)]
INDICES = (torch.arange(600)[:, None] // torch.arange(1, 9))[None, :, None]
PADDING = (torch.arange(600) < 555)[None, None, None]
BIAS = torch.arange(600.0)[None] / 599
SMALL = SpargeConfig(block_m=64, block_n=64)


def tuned():
    module = compat.SparseAttentionMeansim(l1=0.03, pv_l1=0.04)
    module(4 * Q, K, V, tune_mode=True)
    return module.state_dict(), module.tuning_sparsity, module(4 * Q, K, V)


def calibrated():
    return sparge_rocm.calibrate([(4 * Q, K, V)], max_l1=0.05, max_row_l1=0.2, config=SMALL).cdf


def selected():
    q, k, v = PACKED
    indices = sparge_rocm.qsa_select(q, k[:, 0], block_size=4, budget=16, rope=1e4)
    return sparge_rocm.qsa_attn(q, k, v, indices, block_size=4)


def differentiated():
    q = Q.clone().requires_grad_()
    out = attn(q, K, V, is_causal=True, config=SpargeConfig(topk=0.5, fill=False))
    return torch.autograd.grad(out, q, V)


CALLS = {
    "dense": lambda: attn(Q, K, V, BIAS, is_causal=True),
    "probe": lambda: attn(Q, K, V, PADDING, is_causal=True, cdf=0.7, return_lse=True),
    "8 bits": lambda: attn(Q, K, V, config=SpargeConfig(topk=0.5, quant="int8_fp8")),
    "pv-skip": lambda: attn(Q, K, V, topk=0.5, config=SpargeConfig(pv_skip="warp", pv_threshold=1)),
    "compat": lambda: compat.spas_sage2_attn_meansim_cuda(Q, K, V, return_sparsity=True),
    "ranges": lambda: sparge_rocm.range_attn(*PACKED, plan=RangePlan.from_cu_seqlens([0, 9, 600])),
    "indices": lambda: sparge_rocm.index_attn(*PACKED, INDICES[0]),
    "merge": lambda: sparge_rocm.merge_attn([Q, V], [K[..., 0], K[..., 1]]),
    "order": lambda: TokenOrder((6, 10, 10), method="tiles", tile=(2, 5, 5)).apply(Q, dim=2),
    "mla": lambda: sparge_rocm.sparse_mla(Q, K, V, INDICES, Q, K[:, :1]),
    "qsa": selected,
    "backward": differentiated,
    "calibrate": calibrated,
    "tuner": tuned,
}


@contextlib.contextmanager
def unusual_defaults():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", CALLS)
def test_the_default_dtype_and_device_change_nothing(name):
    with unusual_defaults():
        found = CALLS[name]()
    torch.testing.assert_close(found, CALLS[name](), rtol=0, atol=0)


@pytest.mark.parametrize("quant", ["int8", "int8_fp8"])
@pytest.mark.parametrize("masks", [{}, {"is_causal": True, "attn_mask": PADDING}])
def test_float64_is_quantised_as_float32_is(quant, masks):
    config = SpargeConfig(topk=0.5, quant=quant)
    out = attn(Q.double(), K.double(), V.double(), config=config, **masks)
    assert out.dtype == torch.float64
    assert relative_l1(out, attn(Q, K, V, config=config, **masks)) < 1e-3


@pytest.mark.parametrize("name", ["q", "k", "v", "attn_mask"])
def test_a_workspace_that_overlaps_an_input_is_refused_before_it_is_written(name):
    given = {"q": Q, "k": K, "v": V, "attn_mask": PADDING}
    original, arena = given[name], torch.zeros(Q.nbytes + 1024, dtype=torch.uint8)
    start = -arena.data_ptr() % 256 + 8
    given[name] = arena[start : start + original.nbytes].view(original.dtype).view(original.shape)
    given[name].copy_(original)
    with pytest.raises(ValueError, match=f"workspace shares memory with {name},"):
        attn(**given, topk=0.5, workspace=arena)
    assert torch.equal(given[name], original)


def test_a_workspace_may_lie_beside_or_between_the_bytes_of_an_input():
    size = workspace_size(Q, K, V, topk=0.5)
    arena = torch.zeros(1, 2, 800, 16)
    k = arena[:, :, 100:700].copy_(K)
    memory, expected = arena.view(-1).view(torch.uint8), attn(Q, K, V, topk=0.5)
    gap = 700 * 64
    for workspace in (memory[:size], memory, memory[gap : gap + size], memory[-size:]):
        assert torch.equal(attn(Q, k, V, topk=0.5, workspace=workspace), expected)
        assert torch.equal(k, K)


def test_exactly_the_spans_that_are_empty_at_every_length_are_named(notices):
    bounds = (None, -3, -1, 0, 1, 3)
    for span in ((start, stop) for start in bounds for stop in bounds):
        assert SpargeConfig(dense_tokens=[span]).dense_tokens == (span,)
        empty = not any(range(tokens)[slice(*span)] for tokens in range(9))
        assert (f"span {span}" in notices.text) == empty, span
