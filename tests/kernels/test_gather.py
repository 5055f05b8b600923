"""The op over a KeyIndex, against a dense table that is counted cell by cell."""

import os
import random
import subprocess
import sys

import pytest
import torch
from support import random_qkv
from support.compiling import GFX942, SM90, assert_fit_gfx942, assert_fits_hopper, on_target
from support.gradients import assert_differentiates
from support.key_index import ints, random_index
from support.ops import attend_index
from support.runners import Runner

from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.options import TileConfig

TORCH, EMULATOR, GPU = Runner("torch", "cpu"), Runner("triton", "emulator"), Runner("triton", "gpu")


def check(runner, index, counts, heads, dim, dtype=torch.bfloat16, softcap=0.0, **options):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(tokens, count, dim, generator=generator).to(runner.device, dtype)
        for tokens, count in zip((*counts.shape, counts.shape[1]), (*heads, heads[1]), strict=True)
    )
    index = KeyIndex(*(x.to(q.device) if torch.is_tensor(x) else x for x in index))

    def function(q, k, v):
        return attend_index(q, k, v, index, softcap=softcap, backend=runner.backend, **options)

    with runner.active():
        assert_differentiates(function, q, k, v, counts, packed=True, softcap=softcap)


@pytest.mark.parametrize(
    ("runner", "tile"),
    [
        pytest.param(TORCH, TileConfig(), id="torch"),
        pytest.param(EMULATOR, TileConfig(), id="emulator"),
        pytest.param(Runner("ck", "emulator"), TileConfig(), id="ck"),
        pytest.param(GPU, TileConfig(), id="gpu", marks=pytest.mark.gpu),
        pytest.param(GPU, TileConfig(num_splits=1), id="portable", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("queries", "heads", "run", "masks", "softcap"),
    [(48, (6, 2), 8, None, 0.0), (128, (1, 1), 3, "boxes", 2.0), (5, (12, 1), 1, "bits", 0.0)],
    ids=str,
)
def test_ragged_lists(runner, tile, queries, heads, run, masks, softcap):
    groups, keys, copies, dim = 2, 100, 1, 40
    if runner == GPU:  # several jobs for each processor, and lists that go round the rings
        groups, keys, copies, dim = 7, 700, 40, 40 if masks else 128
    for seed in range(1 if runner.place == "emulator" else 2):
        index, counts = random_index(
            seed, queries * groups + 4, 333, queries, run, masks, keys // run
        )
        check(runner, index, counts, [n * copies for n in heads], dim, softcap=softcap, tile=tile)


@pytest.mark.parametrize("seed", range(12))
def test_random_lists_on_the_torch_back_end(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(
        "sparge_rocm.backends.torch.gather_batches._CPU_NUMBERS", 10 ** rng.randint(2, 6)
    )
    queries, run, masks = rng.randint(1, 32), rng.randint(1, 9), (None, "bits", "boxes")[seed % 3]
    index, counts = random_index(seed, rng.randint(4, 70), 40, queries, run, masks, 9)
    heads, dtype = rng.choice([(1, 1), (6, 2), (3, 3)]), rng.choice([torch.half, torch.float32])
    check(TORCH, index, counts, heads, 24, dtype, rng.choice([0.0, 1.5]))


def test_a_backward_pass_after_the_emulation_has_ended():
    index, counts = random_index(0, 100, 333, 48, 8, None, 12)
    q, k, v = (x[0].transpose(0, 1) for x in random_qkv(100, 333, heads=(6, 2), dim=40))

    def function(q, k, v):
        with EMULATOR.active():
            return attend_index(q, k, v, index, backend="triton")

    assert_differentiates(function, q, k, v, counts, packed=True)


def test_the_interpreter_runs_the_gather_kernels():
    script = (
        "from test_gather import *; index = random_index(0, 20, 50, 16, 3, 'boxes', 9);"
        "check(Runner('triton', 'cpu'), *index, (2, 1), 24, torch.half, 2.0, deterministic=True)"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


def compile_call(target, group, dim, dim_v, index, tokens=256, only="", **options):
    """Forward and backward. A `dim_v` below `dim` makes v a view of k."""
    q, k, v = (
        torch.zeros(tokens, heads, dim).bfloat16().requires_grad_() for heads in (group, 1, 1)
    )
    with on_target(target, only) as kernels:
        v = v if dim_v == dim else k[..., :dim_v]
        out, _ = attend_index(q, k, v, index, backend="triton", **options)
        out.backward(out)
    return kernels


def listed(tokens=256, width=64):
    return KeyIndex(torch.zeros(tokens, 1, width, dtype=torch.int64))


RANGES = KeyIndex(ints([0]), ints([[0] * 5]), None, ints([0]), ints([[0] * 6]), 128, 8)


@pytest.mark.default_cases("128")
@pytest.mark.parametrize(
    ("group", "dim", "dim_v", "index"),
    [(1, 128, 128, RANGES), (64, 256, 256, listed()), (128, 576, 512, listed())],
    ids=["128", "256", "576"],
)
def test_gfx942_gather_kernels_use_mfma_and_fit(group, dim, dim_v, index):
    """These are the largest tiles of each head size."""
    kernels = compile_call(GFX942, group, dim, dim_v, index)
    assert_fit_gfx942(kernels)
    assert all("cmpswap" not in kernel.asm["amdgcn"] for kernel in kernels.values())


def test_the_sparse_load_kernel_for_hopper_overlaps_its_products(tmp_path):
    kernels = compile_call(SM90, 1, 128, 128, RANGES, only="gather_fwd")
    assert_fits_hopper(kernels["gather_fwd_sm90"], tmp_path)


@pytest.mark.gpu
def test_sparse_load_gives_the_same_bits_from_cold_memory():
    """Slow copies are when a tile could be taken before it has landed."""
    tokens, generator = 8192, torch.Generator("cuda").manual_seed(0)
    qkv = torch.randn(3, tokens, 16, 128, generator=generator, device="cuda").bfloat16()
    group = torch.arange(tokens // 128, device="cuda", dtype=torch.int32)
    table = torch.stack([group * 128, group * 128 + 128, group * 99, *[group * 99 + 99] * 2], 1)
    indices = torch.randint(tokens - 8, (99 * len(group),), generator=generator, device="cuda")
    index = KeyIndex(indices.int(), table, group_size=128, run_length=8)
    first, _ = attend_index(*qkv, index)
    portable, _ = attend_index(*qkv, index, tile=TileConfig(num_splits=1))
    torch.testing.assert_close(first, portable, atol=4e-3, rtol=2e-2)
    for _ in range(20):
        torch.cuda.empty_cache()
        assert torch.equal(attend_index(*qkv.clone(), index)[0], first)


def test_new_lengths_compile_no_gather_kernel():
    kernels = [
        compile_call(SM90, 16, 32, 32, listed(tokens, width), tokens, tile=TileConfig(num_splits=1))
        for tokens, width in ((256, 64), (3, 1), (77, 1001))
    ]
    assert len({tuple(kernel.hash for kernel in call.values()) for call in kernels}) == 1
    assert ".add.v4.f32" in kernels[0]["gather_bwd"].asm["ptx"]
