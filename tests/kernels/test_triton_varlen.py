"""What the Triton back end promises for a ragged batch, beyond what every back end does."""

import math

import pytest
import torch
from support.compiling import (
    GFX942,
    SM90,
    assert_fit_gfx942,
    assert_fits_hopper,
    missed_on_triton_3_9,
    needs_gluon,
    on_target,
)
from support.triton_runners import everywhere, on_gpus
from support.varlen import Batch, run

import sparge_rocm
from sparge_rocm import SpargeConfig
from sparge_rocm.emulator._device import Controls, emulate_with

LENGTHS = [(1, 70), (260, 700), (5, 21)]
SPARSE = {"is_causal": True, "topk": 0.3}
SERVED = {"dim": 128, "dtype": torch.bfloat16}


def compiled(target, arguments, only=""):
    with on_target(target, only) as kernels:
        sparge_rocm.attn_varlen(**arguments, **SPARSE, backend="triton")
    return kernels


def launches(arguments, controls, **options):
    with emulate_with(controls) as gpu:
        sparge_rocm.attn_varlen(**arguments, **options, backend="triton")
    assert gpu.findings == []
    return gpu.launches


def test_a_new_batch_compiles_nothing():
    def hashes(lengths, skipped=0):
        arguments = Batch(lengths).paged()
        for name in ("cu_seqlens_q", "seqused_k", "block_table"):
            arguments[name] = arguments[name][skipped:]  # which moves them off their alignment
        return {kernel.hash for kernel in compiled(GFX942, arguments).values()}

    first = hashes(LENGTHS)
    assert hashes([(256, 240)]) == first
    assert hashes([(1, 1)] * 16 + [(1024, 5000)], skipped=1) == first
    assert hashes([(1, 1)]) < first


def test_decodes_launch_no_prediction_and_share_a_tile_between_heads():
    arguments = Batch([(1, 300)] * 5, heads=(16, 2)).paged()
    found = launches(arguments, Controls(), **SPARSE)
    assert [x.kernel for x in found] == [
        "check_requests",
        "list_requests",
        "blank_rows",
        "block_fwd",
    ]
    assert found[-1].grid[0] == 5 * 2


@missed_on_triton_3_9("the exact kernel spills 128 bytes, and is slower in each way that avoids it")
def test_gfx942_kernels_need_no_scratch():
    assert_fit_gfx942(compiled(GFX942, Batch(LENGTHS, **SERVED).paged()))


@pytest.mark.full
@missed_on_triton_3_9("with that spill they cost a fifth more")
def test_pages_of_16_cost_gfx942_under_a_tenth_more_than_packed_keys():
    batch = Batch([(128, 4096)], heads=(1, 1), **SERVED)
    controls = Controls(timed=lambda kernel: kernel == "block_fwd")
    packed, paged = (launches(x, controls)[-1].timing for x in (batch.packed(), batch.paged()))
    assert paged.resident == 2
    assert paged.cycles <= 1.1 * packed.cycles


@needs_gluon
def test_the_gluon_kernel_compiles_for_pages_with_overlapping_products(tmp_path):
    kernels = compiled(SM90, Batch(LENGTHS, **SERVED).paged(), only="block_fwd_sm90")
    assert " 0 bytes spill stores" in assert_fits_hopper(kernels["block_fwd_sm90"], tmp_path)


@everywhere
@pytest.mark.parametrize(
    ("change", "spoilt"),
    [
        ({"cu_seqlens_k": [-1, 69, 769, 791]}, [0]),
        ({"cu_seqlens_k": [0, 70, 770, 792]}, [2]),
        ({"cu_seqlens_k": [0, 70, 69, 90]}, [1]),
    ],
    ids=["before", "after", "falling"],
)
def test_packed_keys_outside_k_spoil_their_request(runner, change, spoilt):
    batch = Batch(LENGTHS, device=runner.device)
    arguments = batch.packed()
    arguments |= {name: arguments[name].new_tensor(value) for name, value in change.items()}
    for x in run(runner, arguments, **SPARSE):
        for number in range(3):
            rows = x[batch.rows(number)]
            assert (rows.isnan() if number in spoilt else rows.isfinite()).all()


@everywhere
@pytest.mark.parametrize("scale", [0.0, math.inf, math.nan])
def test_a_bad_k_scale_spoils_every_row(runner, scale):
    batch = Batch(LENGTHS, heads=(2, 2), device=runner.device)
    arguments = batch.to_fp8(torch.float8_e4m3fnuz, 1.0, 1.0).paged()
    k_scale = torch.tensor([1.0, scale], device=runner.device)
    assert all(x.isnan().all() for x in run(runner, arguments, k_scale=k_scale, **SPARSE))


@on_gpus
@pytest.mark.parametrize(
    "settings",
    [
        {"pv_skip": "block", "pv_threshold": (2.0, 1e30, 4.0, 3.0, 2.0, 5.0)},
        {"pv_skip": "warp", "pv_threshold": 3.0, "fill": False},
        {"block_m": 256, "block_n": 64},
        {"block_m": 64, "predictor": "mean", "sim_threshold": 0.3, "smooth_k": False},
        {"predictor": "mean", "sim_threshold": 0.3, "dense_tokens": [(200, 300)]},
    ],
    ids=str,
)
def test_every_config(runner, settings):
    batch = Batch([(700, 5000), (1, 70), (130, 900), (200, 200)], heads=(6, 2), device="cuda")
    options = {"config": SpargeConfig(topk=0.3, **settings), "window": (3000, 0)}
    batch.check(runner, run(runner, batch.paged(), **options), **options)


@on_gpus
@pytest.mark.parametrize(
    ("page", "dim", "dim_v"),
    [(16, 128, 128), (64, 72, 72), (256, 128, 128), (0, 96, 96), (16, 256, 256), (32, 160, 40)],
)
def test_many_rows_of_any_page_and_head_size(runner, page, dim, dim_v):
    """More than Hopper has programs, and with lists that outlast the rest."""
    lengths = [(1000, 17000), (1, 4000), (2500, 2500), (129, 5000), (128, 128), (400, 100)]
    batch = Batch(lengths, heads=(8, 2), dim=dim, dim_v=dim_v, dtype=torch.bfloat16, device="cuda")
    arguments = batch.paged(page) if page else batch.packed()
    batch.check(runner, run(runner, arguments, **SPARSE), **SPARSE)


@on_gpus
def test_a_page_whose_tokens_lie_gigabytes_apart(runner):
    arguments = Batch(LENGTHS, device="cuda").paged()
    near = run(runner, arguments, **SPARSE)
    cache = arguments["k"].new_empty(16, 2, 2**21, 1, 64)
    for side, name in enumerate("kv"):
        given = arguments[name]
        arguments[name] = cache[:, side, : len(given)].transpose(0, 1).copy_(given)
    assert all(map(torch.equal, near, run(runner, arguments, **SPARSE)))
