"""The Triton kernels within the limits of a Radeon's registers, of LDS and of HIP's grids."""

import pytest
import torch
from support import random_pattern, random_qkv
from support.compiling import GFX942, compiled_kernels, on_target
from support.plans import planning_afresh
from support.triton_runners import EMULATED
from support.varlen import Batch
from torch.nn.attention.flex_attention import create_block_mask
from triton.backends.compiler import GPUTarget

import sparge_rocm
from sparge_rocm.backends.triton import device
from sparge_rocm.backends.triton.block import bwd, tiling

RDNA3, RDNA4 = (GPUTarget("hip", arch, 32) for arch in ("gfx1100", "gfx1201"))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def serve():
    batch = Batch([(1, 70), (260, 700)], dim=128, dtype=torch.bfloat16)
    sparge_rocm.attn_varlen(**batch.paged(), is_causal=True, topk=0.3, backend="triton")


def train():
    q = zeros(1, 2, 300, 128).requires_grad_()
    out = sparge_rocm.attn(q, q, q, pattern=random_pattern(q, q), backend="triton")
    out.backward(out)


def gather(dim, dim_v):
    q, k, indices = zeros(256, 128, dim), zeros(256, 1, dim), torch.zeros(256, 1, 64).int()
    sparge_rocm.index_attn(q, k, k[..., :dim_v], indices, backend="triton")


@pytest.mark.parametrize(
    ("target", "call"),
    [
        (RDNA3, serve),
        (RDNA3, lambda: gather(128, 128)),
        (RDNA4, train),
        (RDNA4, lambda: gather(576, 512)),
    ],
    ids=["gfx1100-serving", "gfx1100-gather", "gfx1201-training", "gfx1201-mla"],
)
def test_radeon_kernels_use_wmma_and_do_not_spill(target, call):
    with on_target(target) as kernels:
        call()
    assert any("v_wmma" in kernel.asm["amdgcn"] for kernel in kernels.values())
    for name, kernel in kernels.items():
        assert ".private_segment_fixed_size: 0\n" in kernel.asm["amdgcn"], name
        assert kernel.metadata.shared <= 64 * 1024, name


def test_tiles_of_16_keys_honour_a_bitmask_in_both_passes(monkeypatch):
    """The emulator runs no Radeon code, so this gives gfx942 a Radeon's tiles."""
    monkeypatch.setattr(tiling, "_amd_tile", lambda *_: (128, 16))
    monkeypatch.setattr("sparge_rocm.backends.triton.block.fwd.pairs_waves", lambda *_: False)
    monkeypatch.setattr(bwd, "_tile_config", lambda *_: tiling.TileConfig(64, 16, 1, 4, 1))
    q, k, v = random_qkv(128, 256)
    seen = torch.rand(128, 256, generator=torch.Generator().manual_seed(0)) < 0.5
    blocks = create_block_mask(lambda b, h, i, j: seen[i, j], 1, 1, 128, 256, device="cpu")
    with planning_afresh():
        EMULATED.differentiates(q, k, v, seen, pattern=sparge_rocm.BlockPattern.from_flex(blocks))


def test_the_widest_probe_leaves_half_of_lds():
    q = zeros(1, 1, 1000, 256)
    kernels = compiled_kernels(GFX942, q, q, q, topk=0.3, only="probe_keys")
    assert kernels["probe_keys"].metadata.shared <= 32 * 1024


def test_a_gather_beyond_hips_grid_is_folded(monkeypatch):
    q, k, v = (x[0].transpose(0, 1) for x in random_qkv(15, 40, heads=(2, 1)))
    indices = torch.randint(40, (15, 1, 8), generator=torch.Generator().manual_seed(0)).int()

    def run():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        with planning_afresh(), sparge_rocm.emulator.emulate("gfx942") as gpu:
            out = sparge_rocm.index_attn(*leaves, indices, backend="triton")
            d_q = torch.autograd.grad(out, leaves, out)[0]
        assert gpu.findings == []
        return out, d_q, [x.grid[:2] for x in gpu.launches if x.kernel.startswith("gather")]

    *whole, _ = run()
    monkeypatch.setattr(device, "MAX_HIP_THREADS", 4 * 256)
    *folded, grids = run()
    assert grids == [(3, 5), (3, 5)]
    assert all(map(torch.equal, whole, folded))


def test_only_what_hip_cannot_launch_is_folded_or_refused():
    gpu = device.Device(GFX942)
    assert gpu.grid(2**24 - 1, 4, folds=False) == (2**24 - 1, 1)
    assert gpu.grid(524288 * 32, 4, folds=True) == (2**23, 2)
    with pytest.raises(NotImplementedError, match="needs 16777216 workgroups"):
        gpu.grid(2**24, 4, folds=False)
