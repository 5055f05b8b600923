"""The tiles that the portable kernels have for gfx950 alone."""

import functools

import pytest
import torch
from support import assert_attends, cells_of, random_pattern, random_qkv, relative_l1
from support.compiling import on_target
from support.gradients import assert_differentiates
from support.indices import counts_of, unruly_rows
from support.triton_calls import CALLS, assert_no_scratch, full
from triton.backends.compiler import GPUTarget

import sparge_rocm
from sparge_rocm import SpargeConfig, reference
from sparge_rocm.backends.triton.device import SPILLS_SOONER
from sparge_rocm.emulator import emulate

ON_TRITON = {"backend": "triton", "return_lse": True}
BLOCK_CALLS = [name for name in CALLS if name.startswith(("attn-int8", "train", "range-blocks"))]


@pytest.mark.parametrize(
    "call",
    [
        name if name == "attn-int8-128" else full(name)
        for name in ("attn-64", "attn-128", "attn-fp8-64", "paged-64", "paged-128", *BLOCK_CALLS)
    ],
)
def test_block_kernels_need_no_scratch(call):
    with on_target(GPUTarget("hip", "gfx950", 64), only="block_") as kernels:
        CALLS[call]()
    assert_no_scratch(kernels)


@pytest.mark.full
@pytest.mark.parametrize(("dim", "quant"), [(64, "none"), (128, "int8")])
def test_tiles_of_a_whole_block_with_masks_and_fill(dim, quant):
    inputs = random_qkv(300, 1100, dim=dim)
    config = SpargeConfig(topk=0.5, quant=quant)
    options = {"config": config, "is_causal": True, "align": "bottom_right"}
    with emulate("gfx950") as gpu:
        chosen = sparge_rocm.predict(*inputs[:2], backend="triton", **options)
        result = sparge_rocm.attn(*inputs, **ON_TRITON, **options)
    assert gpu.findings == [] and chosen.density < 1
    if quant == "none":
        assert_attends(result, *inputs, chosen=chosen, **options)
    else:
        assert relative_l1(result[0], reference.attn(*inputs, chosen=chosen, **options)[0]) <= 0.02


@pytest.mark.full
@pytest.mark.parametrize("dim", [64, 128])
def test_the_backward_pass_is_right_and_runs_two_waves(dim):
    q, k, v = random_qkv(400, 400, dim=dim, heads=(2, 1), dtype=torch.bfloat16)
    pattern = random_pattern(q, k, 0.7)
    attend = functools.partial(sparge_rocm.attn, pattern=pattern, is_causal=True, **ON_TRITON)
    with emulate("gfx950", timing=True) as gpu:
        assert_differentiates(attend, q, k, v, cells_of(pattern, 400, 400).tril())
    assert gpu.findings == []
    resident = [x.timing.resident for x in gpu.launches if x.kernel == "block_bwd"]
    assert resident == [2, 2] or SPILLS_SOONER


@pytest.mark.parametrize(
    ("heads", "dim", "dim_v"), [(4, 144, 144), full(4, 80, 64), full(40, 528, 512), full(4, 64, 16)]
)
def test_sixteen_leftover_channels_of_a_gather_chain_no_narrow_mfma(heads, dim, dim_v):
    q, k, _ = (x[0].transpose(0, 1) for x in random_qkv(2, 60, dim=dim, heads=(heads, 1)))
    indices = unruly_rows((2, 1, 40), 60, seed=0)
    attend = functools.partial(sparge_rocm.index_attn, indices=indices, **ON_TRITON)
    with emulate("gfx950") as gpu:
        counts = counts_of(indices, 60).transpose(0, 1)
        assert_differentiates(attend, q, k, k[..., :dim_v], counts, packed=True)
    assert gpu.findings == []
