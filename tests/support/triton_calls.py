"""Calls that between them launch every portable Triton kernel, in each form that costs registers.

They are for `compiling.on_target`, under which nothing runs.
"""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import sparge_rocm
from sparge_rocm import BlockPattern, RangePlan, SpargeConfig
from sparge_rocm.backends.triton import qsa_select
from sparge_rocm.backends.triton.gather import config
from support.inputs import key_padding
from support.varlen import Batch

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def assert_no_scratch(kernels):
    assert kernels
    for name, kernel in kernels.items():
        assert ".private_segment_fixed_size: 0\n" in kernel.asm["amdgcn"], name


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def infer(dim, dim_v=None, dtype=torch.bfloat16, padded=False, tokens=1000, **settings):
    q, v = (zeros(1, 2, tokens, channels, dtype=dtype) for channels in (dim, dim_v or dim))
    mask = key_padding(q, (0, 900)) if padded else None
    settings = SpargeConfig(topk=0.3, min_tokens=0, **settings)
    sparge_rocm.attn(q, q, v, mask, config=settings, backend="triton")


def serve(dim, cache=None, page=16, softcap=0.0, **settings):
    batch = Batch([(1, 70), (260, 700)], dim=dim, dtype=torch.bfloat16)
    if cache:
        batch.to_fp8(cache, 1.0, 1.0)
    sparge_rocm.attn_varlen(
        **(batch.paged(page) if page else batch.packed()),
        is_causal=True,
        softcap=softcap,
        config=SpargeConfig(topk=0.3, min_tokens=0, **settings),
        backend="triton",
    )


def train(dim, dim_v=None, dtype=torch.bfloat16, bitmasks=False):
    q, v = (zeros(1, 2, 256, n, dtype=dtype).requires_grad_() for n in (dim, dim_v or dim))
    pattern = BlockPattern.from_mask(torch.eye(2).bool()[None, None], (128, 128))
    if bitmasks:
        blocks = create_block_mask(lambda b, h, i, j: (i + j) % 3 == 0, 1, 1, 256, 256, "cpu")
        pattern = BlockPattern.from_flex(blocks)
    out = sparge_rocm.attn(q, q, v, key_padding(q[:1], (0, 200)), pattern=pattern, backend="triton")
    out.backward(out)


def ranges(dim, loop, **options):
    q, k = (zeros(600, heads, dim).requires_grad_() for heads in (8, 1))
    plan = RangePlan([(0, 250), (250, 600)], [(0, 250), (250, 600)], ["causal"] * 2, loop=loop)
    out = sparge_rocm.range_attn(q, k, k.clone(), plan=plan, backend="triton", **options)
    out.backward(out)


def gather(dim, dim_v=None, heads=128, cache=None, tokens=64, **options):
    """With `dim_v`, in the latent form. An fp8 cache has no backward pass."""
    q, k = zeros(tokens, heads, dim), zeros(256, 1, dim, dtype=cache or torch.bfloat16)
    v, indices = k[..., :dim_v] if dim_v else k.clone(), zeros(tokens, 1, 256, dtype=torch.int32)
    options |= {"k_scale": 0.5, "v_scale": 0.5} if cache else {}
    q.requires_grad_(not cache)
    out = sparge_rocm.index_attn(q, k, v, indices, backend="triton", **options)
    if not cache:
        out.backward(out)


def decode(dim, dim_v=None):
    """With split-KV, as on a GPU that one query would not fill."""
    with mock.patch.object(config, "_splits", lambda *_: 4):
        gather(dim, dim_v, heads=16, tokens=1)


def scaled_rows():
    rows, indices = zeros(256, 1, 656, dtype=FN), zeros(64, 1, 256, dtype=torch.int32)
    sparge_rocm.index_attn(zeros(64, 128, 576), rows, rows, indices, backend="triton")


def mla(dim, heads):
    q, qpe = (zeros(1, heads, 8, channels).requires_grad_() for channels in (dim, 64))
    k, v, kpe = (zeros(1, 1, 500, channels) for channels in (dim, dim, 64))
    indices = zeros(1, 8, 1, 64, dtype=torch.int32)
    out = sparge_rocm.sparse_mla(q, k, v, indices, qpe, kpe, backend="triton")
    out.backward(out)


def qsa(dim, **options):
    q, k, v = (zeros(64, heads, dim).requires_grad_() for heads in (24, 2, 2))
    indices = zeros(64, 32, dtype=torch.int32)
    out = sparge_rocm.qsa_attn(q, k, v, indices, block_size=4, backend="triton", **options)
    out.backward(out)


def select(dim):
    """In two steps, and then in the one that very many blocks take."""
    q, k = zeros(256, 4, dim), zeros(256, 1, dim)
    for most in (qsa_select.MAX_SCORES, 1000):
        with mock.patch.object(qsa_select, "MAX_SCORES", most):
            sparge_rocm.qsa_select(q, k, block_size=4, budget=16, backend="triton")


MEAN = {"predictor": "mean", "fill": False, "sim_threshold": 0.3}
SMALL = {"block_m": 64, "block_n": 64}

CALLS = {
    f"{name}-{dim}": partial(function, dim, **options)
    for name, function, dims, options in [
        ("attn", infer, (64, 72, 128, 256), {}),
        ("attn-fp16-padded", infer, (64, 128, 256), {"dtype": torch.half, "padded": True}),
        ("attn-v128", infer, (64, 192), {"dim_v": 128}),
        ("attn-v64", infer, (256,), {"dim_v": 64}),
        ("attn-small-blocks", infer, (128,), SMALL),
        ("attn-tall-blocks", infer, (128,), {"block_m": 256, "block_n": 64}),
        ("attn-mean", infer, (64, 128, 256), MEAN),
        ("attn-regrouped", infer, (64, 128, 256), {"regroup": True, "tokens": 8192}),
        ("attn-skip", infer, (64, 72, 128, 160, 256), {"pv_skip": "block"}),
        ("attn-skip-v128", infer, (200,), {"pv_skip": "block", "dim_v": 128}),
        ("attn-skip-small-blocks", infer, (64, 128, 256), {"pv_skip": "block", **SMALL}),
        ("attn-int8", infer, (64, 72, 128), {"quant": "int8"}),
        ("attn-int8-padded", infer, (128,), {"quant": "int8", "dtype": torch.half, "padded": True}),
        ("attn-int8-skip", infer, (64, 128), {"quant": "int8", "pv_skip": "warp", **MEAN}),
        ("attn-fp8", infer, (64, 128), {"quant": "int8_fp8"}),
        ("attn-fp8-skip", infer, (128,), {"quant": "int8_fp8", "pv_skip": "warp"}),
        ("paged", serve, (64, 128, 256), {}),
        ("paged-capped", serve, (64, 128, 256), {"softcap": 30.0}),
        ("paged-fn", serve, (128, 256), {"cache": FN}),
        ("paged-fnuz", serve, (64, 128), {"cache": FNUZ, "softcap": 30.0}),
        ("packed-mean", serve, (128,), {"page": 0, **MEAN}),
        ("train", train, (64, 72, 96, 128, 256), {}),
        ("train-v128", train, (192,), {"dim_v": 128}),
        ("train-bitmasks", train, (64, 128), {"bitmasks": True, "dtype": torch.half}),
        ("range-blocks", ranges, (64, 128), {"loop": "q"}),
        ("range-blocks-capped", ranges, (64, 128, 256), {"loop": "q", "softcap": 30.0}),
        ("range-gathers", ranges, (64, 100, 128, 256, 576), {"loop": "k", "softcap": 30.0}),
        ("index", gather, (32, 64, 100, 128, 256, 512), {}),
        ("index-deterministic", gather, (128, 256), {"deterministic": True}),
        ("index-few-heads", gather, (128, 256), {"heads": 4}),
        ("index-narrow-v", gather, (320,), {"dim_v": 64}),
        ("index-fn", gather, (128, 256), {"cache": FN}),
        ("index-latent", gather, (576,), {"dim_v": 512}),
        ("index-latent-fnuz", gather, (576,), {"dim_v": 512, "cache": FNUZ}),
        ("decode", decode, (128,), {}),
        ("decode-latent", decode, (576,), {"dim_v": 512}),
        ("mla", mla, (128, 512), {"heads": 128}),
        ("mla-few-heads", mla, (128,), {"heads": 16}),
        ("qsa", qsa, (128, 256), {}),
        ("qsa-deterministic", qsa, (256,), {"deterministic": True}),
        ("qsa-select", select, (32, 64, 128, 256), {}),
    ]
    for dim in dims
} | {"index-scaled-rows": scaled_rows}
