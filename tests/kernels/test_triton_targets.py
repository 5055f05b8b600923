"""The Triton kernels, compiled for GPUs that are not here, and run by Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from support import key_padding
from support.compiling import (
    GFX942,
    SM90,
    assert_fit_gfx942,
    assert_fits_hopper,
    compiled_kernels,
    needs_gluon,
    on_target,
)
from support.ops import attend_luts
from support.triton_calls import full

import sparge_rocm
from sparge_rocm import SpargeConfig
from sparge_rocm._core.block_lut import lut_from_pairs

MEAN = {"predictor": "mean", "fill": False}
PROBE = {"predictor": "probe", "fill": True, "regroup": False}


def compile_call(target, dim, dtype, settings, tokens=1000, only=""):
    q = torch.empty(2, 4, tokens, dim, dtype=dtype)
    mask = key_padding(q, (0, 500), (0, 900)) if "quant" in settings else None
    return compiled_kernels(
        target, q, q, q, mask, config=SpargeConfig(topk=0.5, **settings), only=only
    )


@pytest.mark.parametrize(
    ("dim", "dtype", "settings"),
    [
        (128, torch.float16, MEAN),
        full(128, torch.bfloat16, {**PROBE, "sim_threshold": 0.5, "pv_skip": "block"}),
        full(128, torch.float16, {**PROBE, "quant": "int8_fp8"}),
        full(128, torch.bfloat16, {**MEAN, "quant": "int8", "block_m": 64}),
        full(64, torch.bfloat16, {**PROBE, "block_m": 64, "block_n": 64}),
        full(72, torch.float16, MEAN),
        full(256, torch.float16, PROBE),
    ],
    ids=str,
)
def test_gfx942_kernels_use_mfma_no_scratch_and_at_most_64_kib_of_lds(dim, dtype, settings):
    assert_fit_gfx942(compile_call(GFX942, dim, dtype, settings))


@pytest.mark.full
@pytest.mark.parametrize(
    ("dim", "masks", "softcap"),
    [(128, (1, 128, 4), 0.0), (128, (1, 6), 30.0), (256, (1, 6), 30.0)],
    ids=str,
)
def test_gfx942_kernels_over_element_masks_fit_in_both_passes(dim, masks, softcap):
    q, zero = torch.zeros(1, 2, 100, dim, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    lut = lut_from_pairs(zero, zero, zero, 1, torch.zeros(masks))
    if len(masks) == 3:
        lut = lut._replace(boxes=None, bitmasks=lut.boxes)
    with on_target(GFX942) as kernels:
        options = {"softcap": softcap, "backend": "triton"}
        out, _ = attend_luts(q.requires_grad_(), q, q, lut, lut, **options)
        out.backward(torch.zeros_like(out))
    assert len(kernels) == 4
    assert_fit_gfx942(kernels)


@needs_gluon
@pytest.mark.parametrize(
    ("dim", "dtype", "settings"),
    [
        (128, torch.float16, MEAN),
        full(64, torch.bfloat16, {**PROBE, "pv_skip": "block"}),
        full(128, torch.bfloat16, {**PROBE, "quant": "int8_fp8", "pv_skip": "warp"}),
    ],
    ids=str,
)
def test_the_gluon_kernel_compiles_for_sm90_with_overlapping_products(
    dim, dtype, settings, tmp_path
):
    kernel = compile_call(SM90, dim, dtype, settings, only="block_fwd")["block_fwd_sm90"]
    assert_fits_hopper(kernel, tmp_path)


@pytest.mark.parametrize("settings", [MEAN, full(PROBE)], ids=str)
def test_a_new_length_compiles_nothing(settings):
    hashes = [
        {name: k.hash for name, k in compile_call(SM90, 64, torch.half, settings, tokens).items()}
        for tokens in (129, 1024, 40001)
    ]
    assert hashes[0] == hashes[1] == hashes[2]


@pytest.mark.full
def test_nor_does_one_that_regroups():
    short, long = (
        {k.hash for k in compile_call(SM90, 64, torch.half, {}, tokens).values()}
        for tokens in (8192, 40001)
    )
    assert short == long


def test_regrouping_needs_little_more_workspace_than_its_four_copies():
    q = torch.empty(1, 1, 2**17, 128, dtype=torch.float16).expand(1, 8, -1, -1)
    with on_target(SM90):
        size = sparge_rocm.workspace_size(q, q, q, backend="triton")
    assert 4 < size / (q.numel() * q.itemsize) < 4.5


@pytest.mark.parametrize("settings", [MEAN, PROBE], ids=str)
def test_the_workspace_is_under_a_tenth_of_the_inputs_at_131072_tokens(settings):
    q = torch.empty(1, 1, 2**17, 128, dtype=torch.float16).expand(2, 32, -1, -1)
    with on_target(SM90):
        size = sparge_rocm.workspace_size(
            q, q, q, config=SpargeConfig(**settings), backend="triton"
        )
    assert size < 0.1 * 3 * q.numel() * q.itemsize


def test_the_interpreter_matches_the_reference():
    script = (
        "from support.runners import Runner; runner = Runner('triton', 'cpu');"
        "runner.check(*runner.qkv(300, 700), is_causal=True, align='bottom_right', topk=0.3)"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
